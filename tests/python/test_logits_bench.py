"""The commands `logits` and `bench`, and the flags that all commands share."""

import array
import json
from pathlib import Path

import pytest
from conftest import run

GOLDEN = Path(__file__).resolve().parents[1] / "data/golden/tiny-mixed"
POCKET = Path(__file__).resolve().parents[1] / "data/pocket"
NPY_HEADER_BYTES = 128


def assert_one_line(result, status, text):
    assert result.returncode == status, result.stderr
    assert result.stdout == ""
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert text in result.stderr


@pytest.mark.parametrize("step", [[], ["--step", "1"], ["--step", "7"], ["--step", "37"]], ids=" ".join)
def test_exact_logits_match_the_golden_file(bellows, tmp_path, step):
    files = ["--tokens", GOLDEN / "tokens.txt", "--out", tmp_path / "out.npy"]
    result = run(bellows, "logits", GOLDEN, *files, "--precision", "exact", *step)
    assert result.returncode == 0, result.stderr

    actual, expected = (tmp_path / "out.npy").read_bytes(), (GOLDEN / "logits.npy").read_bytes()
    assert actual[:NPY_HEADER_BYTES] == expected[:NPY_HEADER_BYTES]
    values = [array.array("f", data[NPY_HEADER_BYTES:]) for data in (actual, expected)]
    assert all(abs(ours - theirs) < 1e-3 for ours, theirs in zip(*values, strict=True))


@pytest.mark.parametrize(
    ("ids", "flags", "text"),
    [
        ("", [], "holds no token ids"),
        ("1, 2, three", [], '"three", which is not a token id'),
        ("99999999999", [], "not a token id"),
        ("1 512", [], "token id 512, outside the model's range, 0 to 511"),
        ("1 2 3", ["--ctx", "2"], "holds 3 tokens and the context is 2"),
        ("1", ["--ctx", "262145"], "pass --ctx 262144 or less"),
        ("1", ["--precision", "exact", "--device", "cuda"], "only on the CPU"),
    ],
)
def test_logits_names_the_fault(bellows, tmp_path, ids, flags, text):
    (tmp_path / "ids.txt").write_text(ids)
    files = ["--tokens", tmp_path / "ids.txt", "--out", tmp_path / "out.npy"]
    assert_one_line(run(bellows, "logits", GOLDEN, *files, *flags), 1, text)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["frobnicate"], "frobnicate"),
        (["bench"], "--model is required"),
        (["bench", GOLDEN, "--device", "abacus"], "abacus not in {cpu,cuda}"),
        (["bench", GOLDEN, "--max-batch", "65"], "--max-batch"),
        (["bench", GOLDEN, "--depth", "8,0"], "--depth"),
    ],
)
def test_a_usage_error_exits_with_2(bellows, arguments, text):
    assert_one_line(run(bellows, *arguments), 2, text)


def test_bench_measures_each_depth(bellows, device):
    flags = ["--device", device, "--depth", "1,150", "--batch", "5", "--steps", "3", "--json"]
    result = run(bellows, "bench", *flags, "--model", GOLDEN)
    assert result.returncode == 0, result.stderr

    shallow, deep = map(json.loads, result.stdout.splitlines())
    assert [shallow["depth"], deep["depth"], deep["batch"]] == [1, 150, 5]
    assert deep["bytes_per_step"] > shallow["bytes_per_step"]
    assert all(deep[key] > 0 for key in ["prefill_tok_s", "step_ms", "read_gb_s", "peak_host_bytes"])
    assert (deep["peak_gpu_bytes"] > 0) == (device == "cuda")


def test_bench_refuses_a_depth_beyond_the_context(bellows):
    assert_one_line(run(bellows, "bench", GOLDEN, "--ctx", "100", "--depth", "100"), 1, "lower --depth")


def test_bench_decodes_to_the_last_token_of_a_tiered_context(bellows, device):
    flags = [
        GOLDEN,
        "--device",
        device,
        "--ctx",
        "4096",
        "--max-batch",
        "1",
        "--prefill-chunk",
        "64",
        "--json",
    ]
    resident = json.loads(run(bellows, "plan", *flags).stdout)
    budget = ["--budget-gib", str((resident["gpu_bytes"] - 1) / (1 << 30))]
    result = run(bellows, "bench", *flags, *budget, "--depth", "4032", "--steps", "64")
    assert result.returncode == 0, result.stderr

    measured = json.loads(result.stdout)
    assert measured["last_token"] == 4096
    assert 0 < measured["far_cache_hit_rate"] < 1
    assert measured["peak_gpu_bytes"] < resident["gpu_bytes"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], ("none", False, 0, 1, 1)),
        (["--drafter", POCKET / "drafter", "--mtp", POCKET / "mtp"], ("fixed", True, 4, 8, 3)),
        (["--mtp", POCKET / "mtp"], ("fixed", False, 7, 8, 3)),
        (["--as-served", "--no-lookup"], ("served", None, None, 1, 1)),
    ],
)
def test_bench_says_what_a_timed_step_does(bellows, device, flags, expected):
    result = run(
        bellows,
        "bench",
        POCKET / "model",
        "--device",
        device,
        "--depth",
        "9",
        "--steps",
        "4",
        "--json",
        *flags,
    )
    assert result.returncode == 0, result.stderr

    measured = json.loads(result.stdout)
    fields = ["speculation", "drafter", "mtp_steps", "rows_per_step", "tokens_per_step"]
    assert tuple(measured[field] for field in fields) == expected
    assert measured["decode_tok_s"] == pytest.approx(1000 * expected[-1] / measured["step_ms"])
