"""A Bellows server on loopback, for the benchmarks that go through HTTP."""

import contextlib
import json
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from http.client import HTTPResponse
from typing import Any

Message = dict[str, str]

REPLY_TOKENS = 8


@dataclass
class Answer:
    first_token_at: float  # on the monotonic clock
    text: str
    prompt_tokens: int
    cached_tokens: int


class Server:
    def __init__(self, port: int, process_id: int) -> None:
        self.process_id = process_id
        self.url = f"http://127.0.0.1:{port}"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def healthy(self) -> bool:
        try:
            with self.opener.open(f"{self.url}/health"):
                return True
        except (urllib.error.URLError, ConnectionError):
            return False

    def post(self, route: str, body: dict[str, Any]) -> HTTPResponse:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + route, json.dumps(body).encode(), headers)
        response: HTTPResponse = self.opener.open(request)
        return response

    def ask(self, messages: list[Message], max_tokens: int = REPLY_TOKENS) -> Answer:
        body = {
            "messages": messages,
            "max_tokens": max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            "enable_thinking": False,
            "seed": 1,
        }
        chunks, first_at = [], 0.0
        with self.post("/v1/chat/completions", body) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    # The chunk with the role waits for the first token, even one that has no text.
                    first_at = first_at or time.monotonic()
                    chunks.append(json.loads(line.removeprefix(b"data: ")))
        *pieces, last = chunks
        if "usage" not in last:
            sys.exit(f"The request failed: {last}")
        text = "".join(piece["choices"][0]["delta"].get("content") or "" for piece in pieces)
        usage = last["usage"]
        return Answer(first_at, text, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"])

    def count(self, messages: list[Message]) -> int:
        """A request for no tokens is templated and tokenised, but never reaches the model."""
        return self.ask(messages, max_tokens=0).prompt_tokens


@contextlib.contextmanager
def serve(command: list[str]) -> Iterator[Server]:
    """Yields as soon as /health is 200, and stops the server cleanly."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([*command, "--port", str(port)], stdin=subprocess.DEVNULL) as process:
        server = Server(port, process.pid)
        try:
            while not server.healthy():
                if process.poll() is not None:
                    sys.exit("The server ended before it was ready.")
                time.sleep(0.01)
            yield server
        finally:
            process.terminate()
