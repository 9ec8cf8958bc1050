"""A Bellows server on loopback, for the benchmarks that go through HTTP."""

import contextlib
import json
import random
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
TEXT = "the river was wide and an old boat lay by the mill where a fox had made her home in spring"


@dataclass
class Answer:
    sent_at: float  # on the monotonic clock, like the next
    chunks_at: list[float]
    text: str
    usage: dict[str, Any]

    @property
    def first_token_at(self) -> float:
        return self.chunks_at[0]

    @property
    def wait(self) -> float:
        """Seconds to the first token."""
        return self.first_token_at - self.sent_at

    @property
    def rate(self) -> float:
        """Tokens a second after the first."""
        return (self.reply_tokens - 1) / (self.chunks_at[-1] - self.first_token_at)

    @property
    def prompt_tokens(self) -> int:
        return int(self.usage["prompt_tokens"])

    @property
    def cached_tokens(self) -> int:
        return int(self.usage["prompt_tokens_details"]["cached_tokens"])

    @property
    def reply_tokens(self) -> int:
        return int(self.usage["completion_tokens"])


def random_words(generator: random.Random, words: int) -> str:
    return " ".join(generator.choices(TEXT.split(), k=words))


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

    def stream(self, route: str, body: dict[str, Any]) -> Answer:
        sent_at, chunks_at, lines = time.monotonic(), [], []
        with self.post(
            route, {**body, "stream": True, "stream_options": {"include_usage": True}}
        ) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    # The chunk with the role waits for the first token, even one that has no text.
                    chunks_at.append(time.monotonic())
                    lines.append(line.removeprefix(b"data: "))
        *pieces, last = map(json.loads, lines)
        if "usage" not in last:
            sys.exit(f"The request failed: {last}")
        text = "".join(piece["choices"][0].get("delta", {}).get("content") or "" for piece in pieces)
        return Answer(sent_at, chunks_at, text, last["usage"])

    def ask(self, messages: list[Message], max_tokens: int = REPLY_TOKENS) -> Answer:
        body = {
            "messages": messages,
            "max_tokens": max_tokens,
            "ignore_eos": True,
            "enable_thinking": False,
            "seed": 1,
        }
        return self.stream("/v1/chat/completions", body)

    def complete(self, prompt_tokens: int, reply_tokens: int, seed: int) -> Answer:
        """Goes on from seeded random tokens, drawing from the whole vocabulary, as this route does."""
        prompt = random.Random(seed).choices(range(200_000), k=prompt_tokens)
        return self.stream(
            "/v1/completions", {"prompt": prompt, "max_tokens": reply_tokens, "ignore_eos": True}
        )

    def tokens_per_word(self) -> float:
        words = 5000
        return self.count([{"role": "user", "content": random_words(random.Random(0), words)}]) / words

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
