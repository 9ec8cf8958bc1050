"""Conversations that outlive the server: --session-dir."""

import contextlib
import json
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from conftest import SLOWDOWN, Server

CASES = json.loads((Path(__file__).parents[1] / "data/pocket/cases.json").read_bytes())["cases"]
STORY = next(case for case in CASES if case["name"] == "pin_500")["request"]["messages"][0]["content"]
FILLER = " ".join(f"{line}." for line in STORY.split(". ") if line.startswith(("The fox", "The cat", "A ")))


def opening(number):
    """Both facts lie outside the window. Pins are recalled from block means, codes from dense rows."""
    facts = f"The pin for Henry is {number}. The code for Alice is {number + 1111}."
    return [{"role": "user", "content": f"{facts} {FILLER} {FILLER}"}]


def follow_up(number, question):
    return [
        *opening(number),
        {"role": "assistant", "content": "Noted."},
        {"role": "user", "content": question},
    ]


def chat(server, messages):
    """The reply, the length of the prompt, and how much of that was not read again."""
    request = {"messages": messages, "temperature": 0, "enable_thinking": False, "max_tokens": 30}
    reply = httpx.post(
        f"{server.url}/v1/chat/completions", json=request, timeout=120 * SLOWDOWN, trust_env=False
    ).json()
    usage = reply["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["message"]["content"], usage["prompt_tokens"], cached


def check_recall(server, number):
    """Returns how many tokens the first question reused."""
    pin, _, cached = chat(server, follow_up(number, "What is the pin for Henry?"))
    code, _, _ = chat(server, follow_up(number, "What is the code for Alice?"))
    assert (pin, code) == (f"The pin for Henry is {number}.", f"The code for Alice is {number + 1111}.")
    return cached


def test_a_restart_with_other_flags_resumes_every_conversation(serve, pocket, tmp_path):
    with serve(pocket, "--session-dir", tmp_path) as server:
        first = {number: chat(server, opening(number)) for number in (4821, 7302)}

    with serve(pocket, "--session-dir", tmp_path, "--max-batch", "1", "--prefill-chunk", "64") as server:
        assert chat(server, opening(4821)) == ("Noted.", first[4821][1], first[4821][1] - 1)
        for number, (reply, length, _) in first.items():
            assert reply == "Noted."
            assert length > 200
            assert check_recall(server, number) >= length - 8
        assert "from disk" in server.log
        assert "Skipping" not in server.log


def test_draft_models_may_come_and_go_between_restarts(serve, pocket, tmp_path):
    drafter, mtp = ["--drafter", pocket.parent / "drafter"], ["--mtp", pocket.parent / "mtp"]
    lengths = {}
    for number, flags in [
        (4821, ["--no-lookup"]),
        (7302, drafter + mtp),
        (1955, ["--drafter", "synth"]),
        (0, []),
    ]:
        with serve(pocket, "--session-dir", tmp_path, *flags) as server:
            for earlier, length in lengths.items():
                assert check_recall(server, earlier) >= length - 8
            lengths[number] = chat(server, opening(number))[1]
            assert "Skipping" not in server.log


def test_damaged_files_cost_only_the_reuse(serve, pocket, tmp_path):
    with serve(pocket, "--session-dir", tmp_path) as server:
        chat(server, opening(4821))
    for segment in tmp_path.glob("*/*.rows"):
        contents = bytearray(segment.read_bytes())
        contents[-1] ^= 1
        segment.write_bytes(contents)

    with serve(pocket, "--session-dir", tmp_path) as server:
        assert check_recall(server, 4821) == 0
        assert "do not match their checksum" in server.log


def test_an_unusable_folder_is_refused_before_loading(bellows, device, pocket, tmp_path):
    (tmp_path / "file").touch()
    command = [
        bellows,
        "serve",
        pocket,
        "--device",
        device,
        "--port",
        "0",
        "--session-dir",
        tmp_path / "file",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60 * SLOWDOWN, check=False)
    assert result.returncode == 1
    assert result.stderr.rstrip().endswith("choose another --session-dir")
    assert "Loaded" not in result.stderr


def kill_while_saving(server, folder, messages, chance):
    """Kills the server soon after it has begun one of the files of a request. Says if that tore a file."""
    [own] = folder.iterdir()
    unfinished = own / "writing.tmp"
    files_first = chance.randrange(4)
    delay = chance.choice([0, 0, 0.001, 0.003])
    before = set(own.iterdir()) | {unfinished}

    with ThreadPoolExecutor() as pool:
        reply = pool.submit(chat, server, messages)
        deadline = time.monotonic() + 60 * SLOWDOWN
        while time.monotonic() < deadline:
            if len(set(own.iterdir()) - before) >= files_first and unfinished.exists():
                break
            if reply.done():
                deadline = min(deadline, time.monotonic() + 0.5)
            time.sleep(0.0002)
        time.sleep(delay)
        server.process.kill()
        server.process.wait()
    return unfinished.exists()


def test_a_kill_during_a_save_never_yields_a_wrong_reply(bellows, device, serve, pocket, tmp_path):
    chance = random.Random(1)
    folder = tmp_path / "sessions"
    command = [bellows, "serve", pocket, "--device", device, "--port", "0", "--session-dir", folder]
    torn = resumed = 0

    for number in chance.sample(range(1000, 8000), 10):
        with contextlib.closing(Server(command, tmp_path / "log")) as server:
            torn += kill_while_saving(server, folder, opening(number), chance)
        with serve(pocket, "--session-dir", folder) as server:
            assert not list(folder.glob("*/*.tmp"))
            resumed += check_recall(server, number) > 200
            assert "Skipping" not in server.log

    assert torn > 0, "no kill landed within a save"
    assert resumed > 0, "no kill came after a point was complete"


def test_tiers_a_small_host_and_a_restart_under_concurrent_requests(bellows, device, serve, pocket, tmp_path):
    shape = ["--ctx", "2048", "--max-batch", "3", "--prefill-chunk", "64", "--no-lookup"]

    def plan(*flags):
        command = [bellows, "plan", pocket, "--device", device, "--json", *shape, *flags]
        return json.loads(
            subprocess.run(command, capture_output=True, timeout=60 * SLOWDOWN, check=True).stdout
        )

    # The budget falls just short of one resident context, and the host holds only a few points.
    alone, three = plan("--max-batch", "1"), plan()
    budget = (
        three["gpu_bytes"] - three["parts"]["caches"]["gpu_bytes"] + alone["parts"]["caches"]["gpu_bytes"] - 1
    )
    host = alone["host_bytes"] - alone["parts"]["saved_points"]["host_bytes"] + 24 * 2**20
    limits = ["--budget-gib", str(budget / 2**30), "--host-gib", str(host / 2**30)]
    tight = plan(*limits)
    assert tight["tiered"], tight

    def recall(server, number):
        facts = f"The pin for Henry is {number}. " + " ".join([FILLER] * 8)
        history = [{"role": "user", "content": facts}, {"role": "assistant", "content": "Noted."}]
        assert chat(server, history[:1])[0] == "Noted."
        pin, length, cached = chat(
            server, [*history, {"role": "user", "content": "What is the pin for Henry?"}]
        )
        assert pin == f"The pin for Henry is {number}."
        assert length > 900
        return cached

    for restarted in (False, True):
        with (
            serve(pocket, *shape, *limits, "--session-dir", tmp_path) as server,
            ThreadPoolExecutor() as pool,
        ):
            assert any(list(pool.map(recall, [server] * 4, (4821, 7302, 1594, 6067))))
            assert ("from disk" in server.log) or not restarted
            assert "Internal error" not in server.log
