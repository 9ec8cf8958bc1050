"""The arithmetic and the reports of bench/table.py, over stand-ins for the programs that it runs."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

TABLE = Path(__file__).resolve().parents[2] / "bench/table.py"
ROWS = ["1", "8", "16", "48", "128"]

# A step lasts 10 ms. Its norm starts early, as under dependent launch, and a draft follows the accept kernel.
BELLOWS = """
import json, os, sys
assert "--device cuda" in " ".join(sys.argv), "without a GPU, this would time the CPU"
if "CUDA_INJECTION64_PATH" in os.environ:
    step = [(0, 1, "upload"), (1, 4, "_Z20reply_product_kernel"), (2, 6, "_Z11norm_kernel"),
            (6, 7, "_Z18sample_draw_kernel")]
    if "--mtp" in sys.argv:
        step += [(7, 8, "_Z13accept_kernel"), (8, 9, "_Z18wgmma_reply_kernel")]
    for turn in range(1, 25):
        for start, end, name in step:
            print("trace", (10 * turn + start) * 10**6, (10 * turn + end) * 10**6, name)
    sys.exit()
for depth in map(int, sys.argv[-1].split(",")):
    print(json.dumps({"device": "A & B", "depth": depth, "step_ms": 5 + depth / 100_000, "bytes_per_step": 12e9,
                      "read_gb_s": 3000, "prefill_s": 25, "prefill_tok_s": 7000}))
"""


def write_program(path, source):
    path.write_text(f"#!{sys.executable}\n{source}")
    path.chmod(0o755)


@pytest.fixture
def table(tmp_path):
    products = [
        {"device": "A & B", "read_gb_s": 3000, "name": "plain", "outputs": 34816, "inputs": 5120}
        | {"format": f"w{bits}g128", "bits": bits, "floor_us": 7 * bits, "prompt_us": {"2048": 1000}}
        | {"reply_us": dict(zip(ROWS, [20, 33, 25, 60, 100], strict=True))}
        for bits in (2, 3, 4)
    ]
    write_program(tmp_path / "bellows", BELLOWS)
    write_program(tmp_path / "cuda_linear_bench", "\n".join(f"print({json.dumps(p)!r})" for p in products))
    write_program(tmp_path / "without_torch", "")

    def run(*flags):
        command = [sys.executable, TABLE, tmp_path, "--torch-python", tmp_path / "without_torch", *flags]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    return run


def test_figures_stand_beside_targets_and_floors(table, tmp_path):
    result = table("--only", "plain", "drafts", "products", "breakdown", "--chart", tmp_path / "chart.svg")
    assert result.returncode == 0, result.stderr
    for expected in [
        "plain step, depth 1,024 | 5.01 ms | 5.10 ms | 4.00 ms | met |",
        "plain step, depth 219,000 | 7.19 ms | 6.50 ms | 4.00 ms | missed |",
        "drafter and MTP, depth 219,000 | 7.19 ms | 10.50 ms | 4.00 ms | met |",
        "8,192 tokens | 7,000 tok/s | 8,000 tok/s | 13,316 tok/s | missed |",
        "219,000 tokens | 25.0 s | 33.0 s | 16.4 s | met |",
        "3-bit product, 34816 × 5120, the slowest of 1 to 16 rows | 33.0 µs | 30.0 µs | 21.0 µs | missed |",
        "cuBLAS and PyTorch were skipped",
        "The breakdown was skipped",
    ]:
        assert expected in result.stdout
    labels = [element.text for element in ElementTree.parse(tmp_path / "chart.svg").iter()]
    assert {"219,000", "7.19", "4.00"} <= set(labels)


def test_overlapping_kernels_add_up_to_the_step(table, tmp_path):
    (tmp_path / "libtable_trace.so").touch()
    output = table("--only", "breakdown").stdout
    assert "| Matrix products | 3.00 (1) | 3.00 (1) | 1.00 (1) |" in output
    assert "| Norms | 2.00 (1) | 2.00 (1) |  |" in output
    assert "| In all | 10.00 | 9.00 | 1.00 |" in output


def test_a_failed_part_keeps_the_others(table, tmp_path):
    (tmp_path / "cuda_linear_bench").unlink()
    result = table("--only", "products", "int4")
    assert result.returncode == 1
    assert "The part products failed" in result.stdout
    assert "INT4, 8-row step with MTP, depth 1,024 | 5.01 ms" in result.stdout
