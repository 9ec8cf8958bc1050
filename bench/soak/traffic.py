"""What one client does, well behaved or not. Each activity returns its outcome, or raises if the server erred."""

import contextlib
import json
import random
import socket
import time
from collections.abc import Callable
from http.client import HTTPResponse

from dialects import CHAT, DIALECTS, MESSAGES, Dialect, completion_of
from questions import Answer, Json, Question

API_KEY = "soak-key"
CLIENT_SECONDS = 10  # after which the server drops a silent client
INJECTED = b"injected step failure"


class InjectedFailureError(Exception):
    """The request was in a step that was made to fail."""


def http_request(path: str, body: bytes | None = None, key: str = API_KEY, header: str = "") -> bytes:
    lines = [f"{'GET' if body is None else 'POST'} {path} HTTP/1.1", "Host: 127.0.0.1", f"x-api-key: {key}"]
    if body is not None:
        lines += ["Content-Type: application/json", f"Content-Length: {len(body)}"]
    return "\r\n".join([*lines, *filter(None, [header]), "", ""]).encode() + (body or b"")


def body_of(dialect: Dialect, question: Question, **fields: object) -> bytes:
    return json.dumps(dialect.request(question) | {"model": "soak", "temperature": 0} | fields).encode()


def receive(connection: socket.socket) -> tuple[int, bytes]:
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read()


def receive_success(connection: socket.socket) -> bytes:
    status, body = receive(connection)
    if INJECTED in body:
        raise InjectedFailureError
    assert status == 200, f"a valid request got {status}: {body[:300]!r}"
    return body


def events_of(stream: bytes) -> list[Json]:
    return [json.loads(line[5:]) for line in stream.split(b"\n") if line.startswith(b"data: {")]


class Client:
    def __init__(self, port: int, questions: list[Question], seed: int, timeout_seconds: float) -> None:
        self.port = port
        self.timeout_seconds = timeout_seconds
        self.questions = questions
        self.rng = random.Random(seed)
        self.silent: list[tuple[float, socket.socket]] = []  # with the time since when

    def activities(self) -> list[Callable[[], str]]:
        """Each as often as it should occur."""
        rare = [self.ask_raw, self.ask_constrained, self.disconnect, self.stall, self.fall_silent, self.watch]
        return [self.ask] * 8 + [self.send_malformed] * 2 + rare

    def send(self, request: bytes, receive_buffer: int = 0) -> socket.socket:
        connection = socket.socket()
        connection.settimeout(self.timeout_seconds)
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(request)
        return connection

    def fetch(self, path: str, body: bytes | None = None) -> bytes:
        with self.send(http_request(path, body)) as connection:
            return receive_success(connection)

    def pick(self, suits: Callable[[Question], bool] = lambda _: True) -> Question:
        question = self.rng.choice([question for question in self.questions if suits(question)])
        if question.expected is None:
            reply = json.loads(self.fetch(CHAT.path, body_of(CHAT, question, logprobs=True, top_logprobs=20)))
            question.learn(reply["choices"][0]["logprobs"]["content"])
        return question

    def answer(self, dialect: Dialect, question: Question, **fields: object) -> Answer:
        stream = self.rng.random() < 0.5
        body = self.fetch(dialect.path, body_of(dialect, question, stream=stream, **fields))
        return dialect.read_stream(events_of(body)) if stream else dialect.read_whole(json.loads(body))

    def ask(self) -> str:
        dialect, question = self.rng.choice(DIALECTS), self.pick()
        return f"{dialect.path}: {question.judge(self.answer(dialect, question))}"

    def ask_raw(self) -> str:
        question = self.pick(lambda question: not question.thinking and not question.has_tool)
        dialect = completion_of(json.loads(self.fetch("/apply-template", body_of(CHAT, question)))["prompt"])
        return f"{dialect.path}: {question.judge(self.answer(dialect, question))}"

    def ask_constrained(self) -> str:
        """Each request has a new grammar, which allows one answer."""
        word = f"{self.rng.getrandbits(32):x}"
        form = {"type": "json_schema", "json_schema": {"name": "word", "schema": {"enum": [word]}}}
        question = Question(self.rng.choice(self.questions).messages, Answer(json.dumps(word)), max_tokens=64)
        return f"json_schema: {question.judge(self.answer(CHAT, question, response_format=form))}"

    def disconnect(self) -> str:
        """Leaves while the request waits, is read or is answered."""
        dialect, question = self.rng.choice(DIALECTS), self.rng.choice(self.questions)
        with self.send(
            http_request(dialect.path, body_of(dialect, question, stream=self.rng.random() < 0.7))
        ):
            time.sleep(self.rng.choice([0, 0.01, 0.05, 0.2]))
        return "disconnected"

    def stall(self) -> str:
        """Leaves a bulky stream unread for a while, and must still get all of it."""
        question = self.pick()
        body = body_of(CHAT, question, stream=True, logprobs=True, top_logprobs=20)
        with self.send(http_request(CHAT.path, body), receive_buffer=2048) as connection:
            time.sleep(self.rng.uniform(0.1, 2))
            return (
                f"stalled reader: {question.judge(CHAT.read_stream(events_of(receive_success(connection))))}"
            )

    def fall_silent(self) -> str:
        """Sends part of a request, or all of it and never reads. The server must drop the connection."""
        while self.silent and time.monotonic() - self.silent[0][0] > 6 * CLIENT_SECONDS:
            with self.silent.pop(0)[1] as connection, contextlib.suppress(ConnectionResetError):
                connection.settimeout(CLIENT_SECONDS)
                while connection.recv(1 << 16):
                    pass
        request = http_request(CHAT.path, body_of(CHAT, self.rng.choice(self.questions), stream=True))
        sent = self.rng.choice([request, request[: self.rng.randrange(len(request))]])
        self.silent.append((time.monotonic(), self.send(sent, receive_buffer=2048)))
        return "fell silent"

    def send_malformed(self) -> str:
        dialect = self.rng.choice(DIALECTS)
        question = self.rng.choice(self.questions)
        path, valid = dialect.path, body_of(dialect, question)
        wanted, request = self.rng.choice(
            [
                (400, http_request(path, valid[: self.rng.randrange(len(valid))])),
                (400, http_request(path, self.rng.randbytes(200))),
                (400, http_request(path, b"[" * 10_000)),
                (400, http_request(path, body_of(dialect, question, temperature="warm"))),
                (400, http_request(path, body_of(dialect, question, messages=[7], input=[7]))),
                (400, http_request(path, valid, header="Content-Length: -1")),
                (401, http_request(path, valid, key="wrong")),
                (403, http_request(path, valid, header="Origin: https://foreign.example")),
                (404, http_request(f"{path}/{self.rng.getrandbits(64)}", valid)),
                (405, http_request(path)),
                (413, http_request(path, header="Content-Length: 9999999999")),
                (431, http_request(path, valid, header="X-Filler: " + "x" * 70_000)),
            ]
        )
        with self.send(request) as connection:
            status, body = receive(connection)
        assert status == wanted, f"{request[:300]!r} got {status}, not {wanted}: {body[:300]!r}"
        error = json.loads(body)
        assert error["error"]["message"], body
        assert (error.get("type") == "error") == (dialect is MESSAGES), (
            f"{path} has another dialect's {body!r}"
        )
        return f"malformed: refused with {status}"

    def watch(self) -> str:
        for path in ("/health", "/status", "/metrics", "/v1/models", "/"):
            self.fetch(path)
        return "watched"

    def close(self) -> None:
        for _, connection in self.silent:
            connection.close()
