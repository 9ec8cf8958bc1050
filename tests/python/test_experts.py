"""A mixture of experts through the commands. test_transformers.py checks its logits."""

import json
import math
import subprocess

import pytest
from conftest import SLOWDOWN

np = pytest.importorskip("numpy")
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from test_transformers import CONFIGS, VOCABULARY, randomise  # noqa: E402

GIB = 1 << 30
FULL_SIZE = "synth:qwen-35b-a3b-q4_k_m"


def run(*command):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=False, timeout=120 * SLOWDOWN
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS["qwen3_5_moe"]())
    with torch.no_grad():
        randomise(model)
    folder = tmp_path_factory.mktemp("mixture")
    model.to(torch.bfloat16).save_pretrained(folder / "as_saved")
    model.save_pretrained(folder / "stacked", save_original_format=False)
    (folder / "ids.txt").write_text(" ".join(map(str, torch.randint(VOCABULARY, (90,)).tolist())))
    return folder


@pytest.mark.parametrize("steps", [[], ["--step", 3]], ids=["prompt", "reply"])
def test_neither_storage_nor_placement_changes_a_logit(bellows, device, tiny, tmp_path, steps):
    def logits(storage, note, *flags):
        files = ["--tokens", tiny / "ids.txt", "--out", tmp_path / "logits.npy"]
        assert (
            note in run(bellows, "logits", tiny / storage, *files, "--device", device, *steps, *flags).stderr
        )
        return np.load(tmp_path / "logits.npy")

    resident = logits("as_saved", "Experts: all stay")
    for source, note in [("pinned", "from pinned memory"), ("mapped", "from the mapped checkpoint")]:
        cached = logits("stacked", note, "--experts", source, "--expert-cache-gib", 0.0014)
        assert np.array_equal(cached, resident)


def test_bench_reports_the_hit_rate(bellows, device, tiny):
    flags = ["--device", device, "--experts", "mapped", "--expert-cache-gib", 0.0012, "--json"]
    assert 0 < json.loads(run(bellows, "bench", tiny / "stacked", *flags).stdout)["expert_cache_hit_rate"] < 1


def test_the_plan_says_where_experts_live(bellows, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def plan(*flags):
        made = json.loads(run(bellows, "plan", FULL_SIZE, "--json", "--budget-gib", 16, *flags).stdout)
        for total in ["gpu_bytes", "host_bytes"]:
            assert sum(part[total] for part in made["parts"].values()) == made[total]
        return made

    pinned = plan("--ctx", 32768)
    assert pinned["experts"]["pinned_layers"] == 40 and pinned["experts"]["slots"] > 140
    assert pinned["parts"]["experts"]["host_bytes"] > 17 * GIB and not pinned["warnings"]

    short = plan("--host-gib", 4)
    assert short["experts"]["mapped_layers"] > 30 and "--host-gib" in short["warnings"][0]

    retrieving = plan("--kv-budget", 32768)
    assert retrieving["context"] == 262144 and retrieving["experts"]["slots"] > 130


def published_shapes(config):
    """Every tensor that transformers has, and an MTP head, which it lacks. The head's experts are not stacked."""
    with torch.device("meta"):
        model = transformers.Qwen3_5MoeForConditionalGeneration(config)
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    text, last = config.text_config, "model.language_model.layers.39."
    width, inner = text.hidden_size, text.moe_intermediate_size
    layer = {
        name.removeprefix(last): shape
        for name, shape in shapes.items()
        if name.startswith(last) and ".experts." not in name
    }
    for expert in range(text.num_experts):
        for part, shape in [("gate", [inner, width]), ("up", [inner, width]), ("down", [width, inner])]:
            layer[f"mlp.experts.{expert}.{part}_proj.weight"] = shape
    head = {f"layers.0.{name}": shape for name, shape in layer.items()} | {"fc.weight": [width, 2 * width]}
    head |= {f"{norm}.weight": [width] for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    return shapes | {f"mtp.{name}": shape for name, shape in head.items()}


def write_hollow(path, shapes):
    """A safetensors file of zeros, which take no room on the disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def test_the_35b_as_transformers_lays_it_out_is_read_whole(bellows, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    # The sizes that transformers has by default are the 35B-A3B's.
    config = transformers.Qwen3_5MoeConfig(vision_config={"out_hidden_size": 2048})
    config.save_pretrained(tmp_path)
    write_hollow(tmp_path / "model.safetensors", published_shapes(config))
    flags = ["--json", "--budget-gib", 16, "--quantize", 4, "--mtp", "builtin"]
    made = json.loads(run(bellows, "plan", tmp_path, *flags).stdout)
    (tmp_path / "model.safetensors").unlink()
    assert (made["experts"]["count"], made["experts"]["pinned_layers"]) == (256, 40)
    assert made["images"] and made["mtp_bits"] == 4 and not made["warnings"]
