"""--tp: a model split among ranks, here all on one device."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import run
from test_serve import CASES, whole
from test_sessions import chat, check_recall, opening

GIB = 2**30
SPLIT = ["--gpu", "0,0"]


@pytest.fixture
def plan(bellows, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return lambda model, flags: run(bellows, "plan", f"synth:{model}", "--json", *flags.split())


@pytest.mark.parametrize(
    ("model", "flags", "ranks", "budget"),
    [
        ("volundr-32b-int4", "--tp 2", 2, 16),
        ("volundr-32b-int4", "--gpu 2,0 --drafter synth --mtp synth", 2, 15.5),
        ("volundr-32b-bf16", "--tp 2 --device 1", 2, 46),
        ("volundr-32b-bf16", "--tp 4", 4, 23),
        ("volundr-32b-q4_k_m", "--tp 4", 4, 11.5),
    ],
)
def test_the_whole_context_fits_each_gpu(plan, model, flags, ranks, budget):
    result = plan(model, f"{flags} --budget-gib {budget}")
    assert result.returncode == 0, result.stderr
    made = json.loads(result.stdout)
    assert (made["ranks"], made["context"], made["streamed_layers"]) == (ranks, 262144, 0)
    assert made["gpu_bytes"] <= budget * GIB
    assert sum(part["host_bytes"] for part in made["parts"].values()) == made["host_bytes"]
    assert made["host_bytes"] <= made["host_limit_bytes"]


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        ("volundr-32b-int4", "--tp 3", "--tp"),
        ("volundr-32b-int4", "--gpu 0,1,2", "among 2 or 4 GPUs, not 3"),
        ("volundr-32b-int4", "--tp 4 --gpu 0,1", "one for each rank"),
        ("volundr-32b-int4", "--gpu 0,0,1,1", "or the same for all"),
        ("volundr-32b-int4", "--gpu 0,", "a list such as 0,1"),
        ("volundr-32b-int4", "--gpu 0;1", "a list such as 0,1"),
        ("volundr-32b-bf16", "--tp 2 --budget-gib 16", "too little memory"),
        ("qwen-27b-q3", "--tp 2 --kv-budget 8192", "--kv-budget works on one GPU"),
        ("qwen-35b-a3b-q4_k_m", "--tp 2", "experts runs on one GPU"),
    ],
)
def test_what_cannot_be_split_is_refused(plan, model, flags, words):
    result = plan(model, flags)
    assert result.returncode != 0
    assert words in result.stderr


def test_bench_can_time_one_rank_alone(bellows, pocket, pytestconfig):
    def bench(*flags):
        return run(
            bellows,
            "bench",
            pocket,
            "--device",
            pytestconfig.getoption("device"),
            "--depth",
            64,
            "--json",
            *flags,
        )

    whole_model, share, both = (
        json.loads(bench(*flags).stdout) for flags in ([], ["--one-rank-of", 2], SPLIT)
    )
    assert share["bytes_per_step"] == both["bytes_per_step"] < whole_model["bytes_per_step"]
    assert "leave out --tp" in bench("--one-rank-of", 2, *SPLIT).stderr


def test_several_gpus_never_fall_back_to_the_cpu(bellows, pocket, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert run(bellows, "bench", pocket, "--depth", 8, "--gpu", "1").returncode == 0
    assert "--device cpu" in run(bellows, "bench", pocket, "--depth", 8, "--gpu", "0,1").stderr


def test_doctor_wants_different_gpus(bellows):
    assert "names a GPU twice" in run(bellows, "doctor", *SPLIT).stderr


def test_the_pocket_cases_hold_when_batched_and_drafted(serve, pocket):
    cases = [case for case in CASES.values() if case["expected"]["prompt_tokens"] < 1000]
    drafts = ["--drafter", pocket.with_name("drafter"), "--mtp", pocket.with_name("mtp")]
    with serve(pocket, *SPLIT, "--ctx", "2048", *drafts) as server, ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda case: whole(server.client(), case["request"]), cases))
        assert "Ranks: 2" in server.log
    assert replies == [case["expected"] for case in cases]


def test_saved_conversations_return_to_the_same_number_of_ranks(serve, pocket, tmp_path):
    flags = ["--ctx", "2048", "--session-dir", tmp_path, "--mtp", pocket.with_name("mtp")]
    with serve(pocket, *SPLIT, *flags) as server:
        _, length, _ = chat(server, opening(4821))
    with serve(pocket, *flags) as server:
        assert check_recall(server, 4821) == 0
    with serve(pocket, *SPLIT, *flags) as server:
        assert check_recall(server, 4821) >= length - 8
        assert "from disk" in server.log
        assert "Skipping" not in server.log
