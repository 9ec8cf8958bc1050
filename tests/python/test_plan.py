"""The command `plan`, and budgets as other commands keep them."""

import json
import random
import re
import subprocess
from pathlib import Path

import pytest

GIB = 1 << 30
TINY = Path(__file__).resolve().parents[1] / "data/golden/tiny-mixed"
MIXED = "synth:volundr-32b-mixed"
INT4 = "synth:volundr-32b-int4"


@pytest.fixture(autouse=True)
def no_card(monkeypatch):
    """So that plans do not depend on this machine's card or RAM."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, timeout=300)


@pytest.fixture
def plan(bellows):
    def planned(model, *flags):
        result = run(bellows, "plan", model, "--json", *flags)
        assert result.returncode == 0, result.stderr
        made = json.loads(result.stdout)
        for total, limit in [("gpu_bytes", "budget_bytes"), ("host_bytes", "host_limit_bytes")]:
            assert sum(part[total] for part in made["parts"].values()) == made[total]
            assert made[total] <= made[limit] or made[limit] == 0
        return made

    return planned


@pytest.mark.parametrize(("model", "budget"), [(MIXED, 16), (MIXED, 15), (INT4, 23)])
def test_the_whole_context_fits_without_loss_of_caches_or_speed(plan, model, budget):
    made = plan(model, "--budget-gib", budget)
    assert made["context"] == 262144
    assert made["gpu_bytes"] <= budget * GIB
    assert made["host_bytes"] < 8e9
    assert made["parts"]["saved_points"]["host_bytes"] > 0.9e9
    assert [made["streamed_layers"], made["prefill_chunk"], made["lossy"]] == [0, 2048, ["int8 head"]]


@pytest.mark.parametrize(
    ("profile", "model", "context"),
    [("12gb", MIXED, 32768), ("16gb", MIXED, 262144), ("24gb", INT4, 262144), ("48gb", INT4, 262144)],
)
@pytest.mark.parametrize("flags", [[], ["--cache", "int8"], ["--no-reuse"]], ids=" ".join)
def test_every_profile_plans(plan, profile, model, context, flags):
    made = plan(model, "--profile", profile, *flags)
    assert made["context"] == context
    assert made["gpu_bytes"] < int(profile.removesuffix("gb")) * GIB
    assert ("int8 caches" in made["lossy"]) == ("int8" in flags)


def test_flags_override_a_profile(plan):
    made = plan(MIXED, "--budget-gib", 20, "--profile", "12gb", "--max-batch", 3)
    assert [made["budget_bytes"], made["max_batch"]] == [20 * GIB, 3]


def test_the_table_names_what_is_slow_or_lossy(bellows):
    table = run(bellows, "plan", INT4, "--budget-gib", 16, "--cache", "int8").stdout
    assert re.search(r"^limit +16.0 GiB +7.25 GiB$", table, re.MULTILINE)
    assert "Lossy: int8 head, int8 caches" in table
    assert "stream from host memory" in table
    assert "--profile 16gb" in run(bellows, "plan", MIXED).stdout


@pytest.mark.parametrize("flags", [["--budget-gib", 13], ["--budget-gib", 16, "--host-gib", 0]], ids=str)
def test_a_refusal_names_the_longest_context(bellows, plan, flags):
    result = run(bellows, "plan", MIXED, "--ctx", 262144, *flags)
    assert (result.returncode, result.stdout) == (1, "")
    longest = int(re.fullmatch(r"bellows: too little memory.* --ctx (\d+)\n", result.stderr)[1])
    assert plan(MIXED, *flags)["context"] == plan(MIXED, "--ctx", longest, *flags)["context"] == longest


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf", "1e30", "lots"])
def test_a_budget_must_be_a_size(bellows, value):
    result = run(bellows, "plan", MIXED, f"--budget-gib={value}")
    assert result.returncode == 2
    assert "--budget-gib" in result.stderr


def test_limits_above_the_free_memory_are_lowered(bellows, pocket):
    result = run(bellows, "plan", pocket, "--device", "cpu", "--budget-gib", 1e5, "--host-gib", 1e5, "--json")
    assert "the budget is lowered to" in result.stderr
    assert "--host-gib is lowered to" in result.stderr
    assert json.loads(result.stdout)["budget_bytes"] < 1e5 * GIB


def test_weights_do_not_make_way_for_large_caches(plan, pocket):
    made = plan(pocket, "--device", "cpu", "--budget-gib", 0.03)
    assert made["streamed_layers"] == 0
    assert 2048 < made["context"] < 32768


def test_tiers_and_streaming_change_no_logit(bellows, plan, tmp_path):
    draw = random.Random(1)
    (tmp_path / "ids.txt").write_text(" ".join(str(draw.randrange(256)) for _ in range(2048)))
    common = ["--device", "cpu", "--ctx", 2048, "--max-batch", 1, "--prefill-chunk", 64]

    def logits(*flags):
        files = ["--tokens", tmp_path / "ids.txt", "--out", tmp_path / "out.npy"]
        result = run(bellows, "logits", TINY, *common, *files, *flags)
        assert result.returncode == 0, result.stderr
        return (tmp_path / "out.npy").read_bytes(), result.stderr

    made = plan(TINY, *common)
    while made["streamed_layers"] == 0:
        budget = (made["gpu_bytes"] - (1 << 16)) / GIB
        made = plan(TINY, *common, "--budget-gib", budget)
    tight, log = logits("--budget-gib", budget)
    assert "spill to host memory" in log
    assert "stream from host memory" in log
    assert tight == logits()[0]
