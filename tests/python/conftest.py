"""Fixtures for tests that drive the built program, which is found in the folder BELLOWS_BIN."""

import contextlib
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Multiplies the time limits, for a program that runs under a sanitizer.
SLOWDOWN = int(os.environ.get("BELLOWS_SLOWDOWN", "1"))


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="where the models run")


def run(*command, **options):
    """Whatever its exit status."""
    words = list(map(str, command))
    return subprocess.run(
        words, capture_output=True, text=True, check=False, timeout=600 * SLOWDOWN, **options
    )


class Server:
    """A `bellows serve` process that is ready to answer, on a free loopback port."""

    def __init__(self, command, log_path):
        self.log_path = log_path
        with log_path.open("w") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            self.url = self.wait_for(r"Serving .* at (http://\S+)/v1", seconds=300)[1]
        except BaseException:
            self.close()
            raise

    @property
    def log(self):
        """All that it has written to stdout and stderr."""
        return self.log_path.read_text()

    def wait_for(self, pattern, seconds=60):
        deadline = time.monotonic() + seconds * SLOWDOWN
        while not (match := re.search(pattern, self.log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"The server never printed {pattern!r}:\n{self.log}")
            time.sleep(0.02)
        return match

    def client(self):
        import openai  # Only the tests that talk to a server need it.

        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=300 * SLOWDOWN
        )

    def close(self):
        self.process.terminate()
        try:
            return self.process.wait(timeout=30 * SLOWDOWN)
        finally:
            self.process.kill()


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(scope="session")
def bellows():
    """The path of the program."""
    program = Path(os.environ.get("BELLOWS_BIN", ROOT / "build/cpu/bin")).resolve() / "bellows"
    if not program.is_file():
        pytest.fail(f"{program} does not exist. Build it, or set BELLOWS_BIN to its folder.")
    return program


@pytest.fixture(scope="session")
def pocket():
    """The folder of the pocket model."""
    return ROOT / "tests/data/pocket/model"


@pytest.fixture(scope="session")
def smollm(bellows):
    """The hub id of a real chat model, once it is in the Hugging Face cache."""
    pull = subprocess.run([bellows, "pull", SMOLLM], capture_output=True, text=True, check=False)
    if pull.returncode != 0:
        pytest.skip(f"{SMOLLM} is not available: {pull.stderr.strip()}")
    return SMOLLM


@pytest.fixture(scope="session")
def serve(bellows, device, tmp_path_factory):
    """`with serve(model, *flags) as server` runs a server, and checks that it ends cleanly."""

    @contextlib.contextmanager
    def running(model, *flags):
        command = [bellows, "serve", model, "--device", device, "--port", "0", *flags]
        server = Server(command, tmp_path_factory.mktemp("server") / "log")
        try:
            yield server
        finally:
            status = server.close()
        assert status == 0, server.log

    return running


@pytest.fixture(scope="session")
def server(serve, pocket):
    """One server of the pocket model, shared by all tests."""
    with serve(pocket, "--served-model-name", "pocket") as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with server.client() as official:
        yield official
