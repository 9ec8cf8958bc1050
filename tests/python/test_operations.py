"""Keys, logs, metrics, signals and the soak, on the real program."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import openai
import pytest
from conftest import SLOWDOWN

ROOT = Path(__file__).parents[2]
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0}
LONG_DRAIN = str(300 * SLOWDOWN)  # seconds: ten times what a test waits for the server to end
KEY = "sk-never-in-the-log"


def http(server, **options):
    return httpx.Client(base_url=server.url, trust_env=False, timeout=300 * SLOWDOWN, **options)


def metrics_of(client):
    lines = re.findall(r"^bellows_(\S+) (\S+)$", client.get("/metrics").text, re.MULTILINE)
    return {name: float(value) for name, value in lines}


def long_reply(client, tokens):
    """A stream that has begun."""
    stream = client.chat.completions.create(
        model="pocket", **HELLO, stream=True, max_tokens=tokens, extra_body={"ignore_eos": True}
    )
    next(stream)
    return stream


@pytest.mark.parametrize("source", ["flag", "file", "variable"])
def test_a_key_is_needed_and_never_logged(serve, pocket, tmp_path, monkeypatch, source):
    (tmp_path / "keys").write_text(f"# the team's\nanother\r\n  {KEY}\n\n")
    monkeypatch.setenv("BELLOWS_API_KEY", KEY if source == "variable" else "overridden")
    flags = {"flag": ["--api-key", KEY], "file": ["--api-key-file", tmp_path / "keys"], "variable": []}
    with serve(pocket, *flags[source]) as server, http(server) as client:
        assert client.get("/health").status_code == 200
        for wrong in ("overridden", KEY + "x", "#"):
            assert client.get(f"/v1/models?key={KEY}", headers={"x-api-key": wrong}).status_code == 401
        assert client.get("/v1/models", headers={"Authorization": f"Bearer {KEY}"}).status_code == 200
    assert KEY not in server.log


@pytest.mark.parametrize(
    ("flags", "variable", "words"),
    [
        (["--api-key", ""], None, "key is empty"),
        ([], "", "BELLOWS_API_KEY is empty"),
        (["--api-key-file", os.devnull], None, "has no key"),
        (["--api-key-file", "/dev/zero"], None, "not a small text file"),
        (["--api-key-file", ""], None, "Cannot read"),
        (["--cors-origin", "app.example"], None, "not an origin"),
        (["--think-guard", "32"], None, "--think-guard"),
        (["--think-guard", "32,20,8"], None, "think guard"),
    ],
)
def test_a_bad_setting_stops_the_server_before_the_model(bellows, tmp_path, flags, variable, words):
    environment = os.environ | ({} if variable is None else {"BELLOWS_API_KEY": variable})
    command = [bellows, "serve", tmp_path / "absent", "--port", "0", *flags]
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, check=False, timeout=60 * SLOWDOWN
    )
    assert result.returncode == 1
    assert re.fullmatch(rf"bellows: .*{words}.*\n", result.stderr)


@pytest.mark.parametrize(("flags", "warns"), [([], True), (["--api-key", KEY], False)])
def test_an_open_server_on_the_network_warns(bellows, tmp_path, flags, warns):
    command = [bellows, "serve", tmp_path / "absent", "--host", "0.0.0.0", "--port", "0", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60 * SLOWDOWN)
    assert ("Anyone who can reach" in result.stderr) == warns


def test_the_log_metrics_and_status_agree_with_the_replies(serve, pocket):
    request = {"messages": [{"role": "user", "content": "Count from 371 to 420"}], "temperature": 0}
    with serve(pocket, "--served-model-name", "pocket", "--ctx", "2048") as server, http(server) as client:
        usages = [client.post("/v1/chat/completions", json=request).json()["usage"] for _ in range(2)]
        client.post("/v1/chat/completions", json=request | {"temperature": "371" * 200})
        client.post("/v1/messages", json=request, headers={"Origin": "https://evil.example"})
        metrics, status = metrics_of(client), client.get("/status").json()

    lines = re.findall(r"(?:GET|POST) /.*", server.log)
    assert len(lines) == 4
    assert not re.search("Count|371371|evil", "".join(lines))
    assert metrics['http_requests_total{route="/v1/chat/completions",status="200"}'] == 2
    assert metrics['http_requests_total{route="/v1/messages",status="403"}'] == 1
    assert metrics["prompt_tokens_total"] == sum(usage["prompt_tokens"] for usage in usages)
    assert metrics["generated_tokens_total"] == sum(usage["completion_tokens"] for usage in usages)
    assert metrics["cached_tokens_total"] == usages[1]["prompt_tokens_details"]["cached_tokens"] > 0
    assert metrics["first_token_seconds_count"] == metrics["queue_seconds_count"] == 2
    assert metrics['memory_bytes{part="weights",tier="device"}'] == status["memory"]["device"]["weights"] > 0
    assert 0 < status["memory"]["host"]["caches"]["used"] <= status["memory"]["host"]["caches"]["capacity"]
    assert (status["model"], status["context"], status["images"]) == ("pocket", 2048, False)


def test_only_running_requests_claim_the_cache(serve, pocket):
    with serve(pocket) as server, server.client() as official, http(server) as client:
        with long_reply(official, 30_000):
            while (metrics := metrics_of(client))["requests_running"] == 0:
                pass
            assert 0 < metrics["cache_claimed_ratio"] < 1
        while (metrics := metrics_of(client))["requests_running"] > 0:
            pass
        assert metrics["cache_claimed_ratio"] == 0 < metrics["saved_points"]


def test_a_full_queue_says_when_to_retry(serve, pocket):
    with serve(pocket, "--max-batch", "1", "--max-queue", "0") as server, server.client() as client:
        with long_reply(client, 30_000), pytest.raises(openai.RateLimitError) as refusal:
            client.chat.completions.create(model="pocket", **HELLO)
        assert int(refusal.value.response.headers["Retry-After"]) > 0


def test_sigterm_lets_a_reply_finish(serve, pocket):
    with serve(pocket, "--drain-seconds", LONG_DRAIN) as server, server.client() as client:
        stream = long_reply(client, 400)
        server.process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(timeout=30 * SLOWDOWN) == 0
    assert server.log.index("Draining") < server.log.index("400 generated")


@pytest.mark.parametrize("second", [signal.SIGTERM, signal.SIGINT])
def test_a_drain_refuses_work_until_a_second_signal_ends_it(serve, pocket, second):
    with (
        serve(pocket, "--drain-seconds", LONG_DRAIN) as server,
        server.client() as client,
        http(server) as plain,
    ):
        stream = long_reply(client, 30_000)
        server.process.terminate()
        server.wait_for("Draining")
        assert plain.get("/health").status_code == 503
        assert plain.post("/v1/chat/completions", json=HELLO).status_code == 503
        server.process.send_signal(second)
        with pytest.raises(openai.APIError, match="server is stopping"):
            list(stream)
        assert server.process.wait(timeout=30 * SLOWDOWN) == 0


@pytest.mark.parametrize("flags", [[], ["--random-weights"]], ids=["known", "learnt"])
def test_a_short_soak(bellows, pocket, device, flags):
    # From two minutes on, the soak judges the growth of memory, and a sanitizer's own grows.
    seconds = min(3 * SLOWDOWN, 110)
    times = {"--seconds": seconds, "--inject-every": seconds / 6, "--timeout": 300 * SLOWDOWN}
    driver = [sys.executable, ROOT / "bench/soak", "--pause", "0.02"]
    driver += [f"{flag}={value}" for flag, value in times.items()]
    server = [bellows.with_name("faulty_bellows"), "serve", pocket, "--device", device, "--threads", "1"]
    command = [*driver, "--chats", "4", "--turns", "2", *flags, "--", *server]
    result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=300 * SLOWDOWN)
    assert result.returncode == 0, result.stdout + result.stderr
    assert ": right\n" in result.stdout
    assert "failed by injection" in result.stdout
    assert "too short to tell whether memory grows" in result.stdout
