"""--kv-budget: its logits against transformers under the documented rule, recall, plans and the server."""

import json
from pathlib import Path

import openai
import pytest
from conftest import run

GIB = 1 << 30
QWEN = "synth:qwen-27b-q3"
STORIES = Path(__file__).resolve().parents[1] / "data/pocket/eval.txt"

# A budget of eight pages: the first, the one being written, the one before it, and five more.
PAGE, BUDGET, CHOICES = 64, 512, 5
QUERY_ROWS, GROUP = 32, 16


def json_of(*command):
    result = run(*command, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def scale_odds(share, factor):
    return factor * share / (factor * share + 1 - share)


class Oracle:
    """A transformers model whose attention reads only the pages that the rule allows."""

    def __init__(self, folder, length):
        self.torch = torch = pytest.importorskip("torch")
        transformers = pytest.importorskip("transformers")
        self.mask = torch.ones(length, length, dtype=torch.bool).tril()
        for row in range(BUDGET, length):
            self.mask[row, PAGE : (row // PAGE - CHOICES - 1) * PAGE] = False
        self.scores = []
        transformers.AttentionInterface.register("budgeted", self.attend)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="budgeted"
        )

    def attend(self, module, query, key, value, _mask, scaling, **_):
        key, value = (each.repeat_interleave(module.num_key_value_groups, 1) for each in (key, value))
        scores = query @ key.transpose(2, 3) * scaling
        self.scores.append(scores[0])
        return (scores.masked_fill(~self.mask, -self.torch.inf).softmax(-1) @ value).transpose(1, 2), None

    def logits(self, ids):
        self.scores = []
        with self.torch.no_grad():
            return self.model(self.torch.tensor([ids]), use_cache=False).logits[0]

    def choose(self, ids, position, earlier):
        """Sets the mask from `position` to its page's end, and returns each page's relevance."""
        self.logits(ids)
        pages = position // PAGE
        shares = self.torch.cat(self.scores)[
            :, position - QUERY_ROWS : position, PAGE : pages * PAGE
        ].softmax(-1)
        groups = shares.unflatten(-1, (pages - 1, -1, GROUP)).sum(-1).amax((0, 1)).tolist()
        groups = [[0], *groups, [0]]
        relevance = {
            page: max(
                *groups[page],
                scale_odds(groups[page - 1][-1], 0.9),
                scale_odds(groups[page + 1][0], 0.8),
                earlier.get(page, 0) / 2,
            )
            for page in range(1, pages)
        }
        ranked = sorted(range(1, pages - 1), key=relevance.get, reverse=True)
        rows = slice(position, (pages + 1) * PAGE)
        for page in range(1, pages - 1):
            self.mask[rows, page * PAGE : (page + 1) * PAGE] = page in ranked[:CHOICES]
        return relevance


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_logits_are_those_of_attention_over_the_chosen_pages(bellows, tmp_path, family):
    import test_transformers as reference  # noqa: PLC0415 (it skips without torch)

    torch = reference.torch
    torch.manual_seed(0)
    model = reference.transformers.AutoModelForCausalLM.from_config(reference.CONFIGS[family]())
    with torch.no_grad():
        reference.randomise(model)
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    ids = torch.randint(reference.VOCABULARY, (1040,)).tolist()
    (tmp_path / "ids.txt").write_text(" ".join(map(str, ids)))

    oracle = Oracle(tmp_path, len(ids))
    oracle.choose(ids, 1024, oracle.choose(ids, 1000, {}))
    files = ["--tokens", tmp_path / "ids.txt", "--out", tmp_path / "out.npy"]
    result = run(
        bellows,
        "logits",
        tmp_path,
        *files,
        "--precision",
        "exact",
        "--kv-budget",
        BUDGET,
        "--reply-from",
        1000,
    )
    assert result.returncode == 0, result.stderr
    logits = torch.from_numpy(reference.np.load(tmp_path / "out.npy"))
    assert (logits - oracle.logits(ids)).abs().max() < 1e-3


def test_pocket_recalls_codes_that_the_recent_tokens_lack(bellows, device, pocket):
    flags = ["--device", device, "--ctx", 4096, "--lengths", 4096, "--kv-budget", 512]
    recall = json_of(bellows, "eval", pocket, *flags, "--mtp", pocket.parent / "mtp")
    assert recall["recalled"] == recall["asked"] == 10
    assert recall["recalled_recent_only"] <= 7  # Pins are found by the sparse layers, which stay exact.


def test_the_planner_suggests_a_budget_and_names_it_as_lossy(bellows, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    plan = [bellows, "plan", QWEN, "--budget-gib", 16]
    exact = json_of(*plan)
    assert exact["context"] < 262144
    assert "KV retrieval" not in exact["lossy"]
    assert any("--kv-budget 32768" in warning for warning in exact["warnings"])
    assert "it fits with the lossy --kv-budget 32768" in run(*plan, "--ctx", 262144).stderr

    budgeted = json_of(*plan, "--kv-budget", 32768, "--mtp", "synth")
    assert (budgeted["context"], budgeted["streamed_layers"], budgeted["warnings"]) == (262144, 0, [])
    assert "KV retrieval" in budgeted["lossy"]
    assert budgeted["gpu_bytes"] <= 16 * GIB
    assert 14 * GIB < budgeted["parts"]["caches"]["host_bytes"] <= 16 * GIB

    assert json_of(*plan, "--kv-budget", 32768, "--host-gib", 6)["context"] < 262144
    covered = [*plan, "--ctx", 8192, "--host-gib", 4]
    assert json_of(*covered, "--kv-budget", 8192) == json_of(*covered)


def test_bench_reads_no_more_beyond_the_budget(bellows, device, pocket):
    flags = ["--device", device, "--depth", 1500, "--steps", 4]
    exact, budgeted = (
        json_of(bellows, "bench", pocket, *flags, *more) for more in ([], ["--kv-budget", 256])
    )
    assert exact["last_token"] == budgeted["last_token"]
    assert exact["bytes_per_step"] - budgeted["bytes_per_step"] > 1200 * 2048


def test_a_server_keeps_the_system_text_or_refuses_it(serve, pocket):
    def ask(client, system):
        messages = [
            {"role": "system", "content": system},
            {"role": "user", "content": STORIES.read_text()[:6000]},
            {"role": "assistant", "content": "Noted."},
            {"role": "user", "content": "Repeat: the old mill"},
        ]
        body = {"chat_template_kwargs": {"enable_thinking": False}}
        reply = client.chat.completions.create(model="any", messages=messages, temperature=0, extra_body=body)
        return reply.choices[0].message.content

    with serve(pocket, "--ctx", "4096", "--kvmem-budget", "512") as server:
        client = server.client()
        assert "Lossy: int8 head, KV retrieval" in server.log
        assert "the old mill" in ask(client, "You are Pocket.")
        with pytest.raises(openai.BadRequestError, match="--kv-budget 512 can keep 320 in view"):
            ask(client, STORIES.read_text()[:2000])
