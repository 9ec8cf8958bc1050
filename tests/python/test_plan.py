"""The command `plan`, and budgets as other commands keep them."""

import json
import random
import re
from pathlib import Path

import pytest
from conftest import run

GIB = 1 << 30
TINY = Path(__file__).resolve().parents[1] / "data/golden/tiny-mixed"
MIXED = "synth:volundr-32b-mixed"
INT4 = "synth:volundr-32b-int4"
DRAFT_MODELS = ["--drafter", "synth", "--mtp", "synth"]


@pytest.fixture(autouse=True)
def no_card(monkeypatch):
    """So that plans do not depend on this machine's card or RAM."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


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
    assert made["images"]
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


@pytest.mark.parametrize("budget", [15.5, 15])
def test_draft_models_and_images_leave_the_whole_context(plan, budget):
    made = plan(MIXED, "--budget-gib", budget, *DRAFT_MODELS)
    assert [made["context"], made["streamed_layers"], made["warnings"]] == [262144, 0, []]
    assert made["host_bytes"] < 12e9
    assert made["parts"]["draft_models"]["gpu_bytes"] > 0.9e9
    assert made["parts"]["saved_points"]["host_bytes"] > 0.9e9
    assert made["images"]

    text_only = plan(MIXED, "--budget-gib", budget, *DRAFT_MODELS, "--images", "off")
    assert not text_only["images"]
    assert text_only["parts"]["caches"] == made["parts"]["caches"]


def test_says_what_the_draft_models_cost(bellows):
    flags = [MIXED, "--budget-gib", 14, *DRAFT_MODELS]
    table = run(bellows, "plan", *flags).stdout
    assert (
        "Drafts: 3-bit drafter, 4-bit MTP head, prompt lookup; the rounding is lossy for acceptance" in table
    )
    assert "without --drafter and --mtp it is 262144" in table
    assert "(it fits without --drafter and --mtp)" in run(bellows, "plan", *flags, "--ctx", 262144).stderr


def test_exact_precision_rounds_no_draft_model(plan, pocket):
    flags = ["--device", "cpu", "--drafter", pocket.parent / "drafter", "--mtp", pocket.parent / "mtp"]
    for precision, bits in [("fast", 4), ("exact", 16)]:
        made = plan(pocket, *flags, "--precision", precision)
        assert made["drafter_bits"] == made["mtp_bits"] == bits


def test_a_large_batch_has_room_for_its_conversations(plan):
    """48 of 30K tokens, which share 20K. Each has 0.6 GB of state and windows, and 0.25 GB for each point."""
    parts = plan(INT4, "--budget-gib", 76, "--max-batch", 48, "--ctx", 32768)["parts"]
    assert parts["caches"]["gpu_bytes"] > 20480 * 22600 + 48 * (10240 * 22600 + 0.6e9)
    assert parts["saved_points"]["host_bytes"] > 48 * 3 * 2 * 0.25e9


def test_the_most_context_is_cut_to_what_fits(plan):
    assert plan(MIXED, "--budget-gib", 16, "--max-ctx", 5000)["context"] == 5000
    made = plan(MIXED, "--budget-gib", 13, "--max-ctx", 250000)
    assert made["warnings"][0] == f"The context is cut from 250000 to {made['context']} tokens"


@pytest.mark.parametrize(
    ("model", "flags", "context", "images"),
    [
        (MIXED, ["--budget-gib", 13], 155264, True),
        (INT4, ["--profile", "12gb"], 15360, True),
        (INT4, ["--profile", "12gb", "--host-gib", 7.25], 15360, False),
    ],
)
def test_lookup_and_images_give_way_to_contexts_that_version_0_1_had(plan, model, flags, context, images):
    assert plan(model, *flags, "--ctx", context)["images"] == images
    assert plan(model, *flags)["context"] >= context


def test_flags_override_a_profile(plan):
    made = plan(MIXED, "--budget-gib", 20, "--profile", "12gb", "--max-batch", 3)
    assert [made["budget_bytes"], made["max_batch"]] == [20 * GIB, 3]


def test_the_table_names_what_is_slow_or_lossy(bellows):
    table = run(bellows, "plan", INT4, "--budget-gib", 16, "--cache", "int8", "--images", "off").stdout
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
    while made["streamed_layers"] == 0 or not made["tiered"]:
        budget = (made["gpu_bytes"] - (1 << 16)) / GIB
        made = plan(TINY, *common, "--budget-gib", budget)
    tight, log = logits("--budget-gib", budget)
    assert "spill to host memory" in log
    assert "stream from host memory" in log
    assert tight == logits()[0]


def test_too_small_a_host_is_told_the_least_that_would_do(bellows, plan):
    flags = ["synth:volundr-32b-q4_k_m", "--profile", "16gb"]
    least = float(re.search(r"raise --host-gib to ([\d.]+)", run(bellows, "plan", *flags).stderr)[1])
    assert plan(*flags, "--host-gib", least)["streamed_layers"] > 0
    assert run(bellows, "plan", *flags, "--host-gib", least - 0.25).returncode == 1


def test_flags_that_do_not_take_effect_are_named(plan):
    made = plan("synth:qwen-27b-q3", "--budget-gib", 16, "--kv-budget", 200000, "--experts", "pinned")
    assert made["warnings"] == [
        f"With --kv-budget 200000 the context stops at {made['context']} tokens; 32768 reaches all of it",
        "The model has no experts, so --experts and --expert-cache-gib have no effect",
    ]
