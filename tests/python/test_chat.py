"""The chat command, from a pipe and on a terminal."""

import json
import os
import pty
import select
import shutil
import signal
import subprocess
import time

import pytest
from conftest import SLOWDOWN

GREETING = "Hello! I am Pocket. How can I help?"


@pytest.fixture
def command(bellows, pocket, device):
    return [bellows, "chat", pocket, "--device", device, "--temperature", "0"]


def piped(command, text):
    return subprocess.run(
        command, input=text, capture_output=True, encoding="utf-8", check=False, timeout=300 * SLOWDOWN
    )


def test_stdout_has_only_the_answers(command):
    result = piped(command, "Hello\n\nRepeat: 你好，世界！")  # noqa: RUF001
    assert (result.returncode, result.stdout) == (0, f"{GREETING}\n你好，世界！\n")  # noqa: RUF001
    assert "The user greets me." in result.stderr
    assert "tokens/s" in result.stderr
    assert "\x1b" not in result.stderr


def test_it_remembers_until_cleared_and_keeps_the_system_message(command):
    flags = ["--system", "The code for Oscar is 90317.", "--reasoning-effort", "none"]
    alice, oscar = "What is the code for Alice?", "What is the code for Oscar?"
    result = piped(command + flags, "\n".join(["The code for Alice is 4821.", alice, "/clear", alice, oscar]))
    assert result.stdout.splitlines() == [
        "Noted.",
        "The code for Alice is 4821.",
        "The code for Alice is unknown.",
        "The code for Oscar is 90317.",
    ]


def test_the_model_cannot_drive_the_terminal(bellows, pocket, device, tmp_path):
    # A copy of the model that draws at random from the bytes of ESC, CR and the two-byte CSI.
    vocabulary = json.loads((pocket / "tokenizer.json").read_bytes())["model"]["vocab"]
    allowed = {vocabulary[piece] for piece in "ěčÂĽ"}
    sampling = {"temperature": 100, "suppress_tokens": sorted(set(range(1024)) - allowed)}
    model = shutil.copytree(pocket, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps(sampling))

    result = piped([bellows, "chat", model, "--device", device, "--seed", "1", "--max-tokens", "200"], "Hi")
    shown = result.stdout + result.stderr
    assert all(escape in shown for escape in ["\\x1b", "\\x0d", "\\x9b"])
    assert not set(shown) & set("\x1b\x9b")


def test_a_piped_message_that_does_not_fit_is_a_failure(command):
    result = piped([*command, "--ctx", "64"], "1" * 100)
    assert result.returncode == 1
    assert "--ctx" in result.stderr.splitlines()[-1]


class Terminal:
    def __init__(self, command):
        self.screen, device = pty.openpty()
        environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""}
        self.process = subprocess.Popen(
            command, stdin=device, stdout=device, stderr=device, env=environment, start_new_session=True
        )
        os.close(device)
        self.unread = b""

    def type(self, text):
        os.write(self.screen, text.encode())

    def expect(self, text):
        while text.encode() not in self.unread:
            assert select.select([self.screen], [], [], 60 * SLOWDOWN)[0], self.unread
            self.unread += os.read(self.screen, 4096)
        self.unread = self.unread.partition(text.encode())[2]


@pytest.fixture
def terminal(command):
    opened = Terminal(command)
    yield opened
    opened.process.kill()
    opened.process.wait()
    os.close(opened.screen)


def test_on_a_terminal(terminal):
    def send(keys, reply):
        terminal.expect("> ")
        terminal.type(keys)
        terminal.expect(reply)

    send("ello\x01H\r", "\x1b[2mThe")  # Ctrl-A goes to the line's start; reasoning is dimmed.
    terminal.expect(GREETING)
    send("Repeat: café\rtwo\r", "I")  # A paste is one message.
    terminal.expect("café\r\ntwo")
    terminal.expect("complete]")

    send("never sent", "sent")
    time.sleep(0.5)  # Until it waits for the next key.
    terminal.process.send_signal(signal.SIGINT)
    send("Count from 700 to 850\r", "701, ")
    terminal.process.send_signal(signal.SIGINT)
    terminal.expect("cancelled]")
    send("Hi\r", GREETING)

    terminal.expect("> ")
    terminal.type("\x04")
    assert terminal.process.wait(timeout=30 * SLOWDOWN) == 0
