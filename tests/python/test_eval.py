"""The command `eval`, on the pocket model and on copies of it with a part broken."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from conftest import run

STORIES = Path(__file__).resolve().parents[1] / "data/pocket/eval.txt"

# Pocket's README rounds to 5e-5. Sixteen-bit arithmetic moves a log-probability by about 0.01 either way, so the
# mean of 20,000 by 7e-5 and a perplexity of 1.72 by 1.2e-4. The two published figures are 1.9e-3 apart.
PERPLEXITY_TOLERANCE = 5e-4


@pytest.fixture(scope="module")
def evaluate(bellows, device):
    """`evaluate(model, *flags)` returns the lines of JSON."""

    def results(model, *flags):
        result = run(bellows, "eval", model, "--device", device, "--json", *flags)
        assert result.returncode == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    return results


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """About 400 tokens: more than pocket's window, and than a step on the CPU."""
    path = tmp_path_factory.mktemp("text") / "story.txt"
    path.write_text(STORIES.read_text()[:1500])
    return path


def copy_with_zeros(model, folder, tensors):
    """A copy in which the tensors that match the pattern are zero."""
    shutil.copytree(model, folder)
    data = bytearray((folder / "model.safetensors").read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    chosen = [entry for name, entry in json.loads(data[8:start]).items() if re.search(tensors, name)]
    assert chosen
    for begin, end in (entry["data_offsets"] for entry in chosen):
        data[start + begin : start + end] = bytes(end - begin)
    (folder / "model.safetensors").write_bytes(data)
    return folder


def copy_with_edit(model, folder, file, edit):
    shutil.copytree(model, folder)
    document = json.loads((folder / file).read_text())
    edit(document)
    (folder / file).write_text(json.dumps(document))
    return folder


@pytest.mark.parametrize(
    ("flags", "pieces", "published"),
    [([], 1, 1.7224), (["--piece", "2048"], 10, 1.7243)],
    ids=["whole", "pieces"],
)
def test_perplexity_is_the_published_one(evaluate, pocket, flags, pieces, published):
    (result,) = evaluate(pocket, "--text", STORIES, "--head", "bf16", *flags)
    assert (result["pieces"], result["scored_tokens"]) == (pieces, 20069 - pieces)
    assert result["perplexity"] == pytest.approx(published, abs=PERPLEXITY_TOLERANCE)


def test_a_text_longer_than_the_context_is_cut_into_pieces(evaluate, pocket, story):
    (cut,) = evaluate(pocket, "--text", story, "--ctx", "128")
    assert cut["pieces"] > 1
    assert [cut] == evaluate(pocket, "--text", story, "--piece", "128")


def test_a_configuration_does_not_diverge_from_itself(evaluate, pocket, story):
    """The reference inherits --head. Nor does the size of a step change a bit."""
    likelihood, kl = evaluate(pocket, "--text", story, "--head", "bf16", "--against", "--prefill-chunk 64")
    assert kl["positions"] == likelihood["scored_tokens"]
    assert (kl["mean_kl"], kl["max_kl"], kl["top1_agreement"]) == (0, 0, 1)
    assert kl["reference_perplexity"] == likelihood["perplexity"]


@pytest.mark.parametrize(
    "flag", [("--head", "int8", "bf16"), ("--cache", "int8", "bf16")], ids=lambda flag: flag[0]
)
def test_a_lossy_option_costs_a_little(evaluate, pocket, story, flag):
    name, lossy, plain = flag
    _, kl = evaluate(pocket, "--text", story, name, lossy, "--against", f"{name} {plain}")
    assert kl["max_kl"] > 0
    assert kl["mean_kl"] < 2e-3


def test_results_agree_with_numpy(bellows, device, evaluate, pocket, story, tmp_path):
    """Two checkpoints, a likely token suppressed, and fewer positions than tokens."""
    np = pytest.importorskip("numpy")
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(str(pocket / "tokenizer.json"))
    ids = tokenizer.encode(story.read_text()).ids
    (tmp_path / "ids.txt").write_text(" ".join(map(str, ids)))
    suppressed = sorted(set(tokenizer.encode(STORIES.read_text()).ids) - set(ids))
    reference = copy_with_zeros(pocket, tmp_path / "the reference", "down_proj")
    model = copy_with_edit(
        pocket,
        tmp_path / "model",
        "generation_config.json",
        lambda config: config.update(suppress_tokens=suppressed),
    )

    def log_probabilities(folder):
        files = ["--tokens", tmp_path / "ids.txt", "--out", tmp_path / "logits.npy"]
        assert run(bellows, "logits", folder, "--device", device, *files).returncode == 0
        logits = np.load(tmp_path / "logits.npy")[:-1, : tokenizer.get_vocab_size()].astype(np.float64)
        logits[:, suppressed] = -1e9
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    def perplexity(rows):
        return np.exp(-rows[np.arange(len(rows)), ids[1:]].mean())

    ours, theirs = log_probabilities(model), log_probabilities(reference)
    last_of_runs = [-(-len(ours) * run // 100) - 1 for run in range(1, 101)]
    kls = (np.exp(theirs) * (theirs - ours)).sum(axis=1)[last_of_runs]
    agreement = (ours.argmax(axis=1) == theirs.argmax(axis=1))[last_of_runs].mean()
    assert 0 < agreement < 1

    likelihood, kl = evaluate(model, "--text", story, "--against", f"'{reference}'", "--positions", "100")
    assert likelihood["perplexity"] == pytest.approx(perplexity(ours), rel=1e-5)
    assert kl == {
        "measure": "kl",
        "mean_kl": pytest.approx(kls.mean(), rel=1e-5),
        "max_kl": pytest.approx(kls.max(), rel=1e-5),
        "top1_agreement": pytest.approx(agreement),
        "positions": 100,
        "reference_perplexity": pytest.approx(perplexity(theirs), rel=1e-5),
    }


def test_by_default_needles_are_sought_up_to_the_context(evaluate, pocket):
    results = evaluate(pocket, "--ctx", "2500")
    assert [result["length"] for result in results] == [1024, 2048, 2500]
    for result in results:
        assert result["recalled"] == result["asked"] == 10
        needles = result["needles"]
        assert [(needle["depth"], needle["kind"]) for needle in needles] == [
            (depth, kind) for depth in (0, 25, 50, 75, 100) for kind in ("code", "pin")
        ]
        for needle in needles:
            assert needle["reply"].strip() == "The {kind} for {name} is {digits}.".format(**needle)
            assert result["length"] - 80 < needle["prompt_tokens"] < result["length"]


def test_int8_caches_still_recall(evaluate, pocket):
    (result,) = evaluate(pocket, "--cache", "int8", "--lengths", "1024")
    assert result["recalled"] == result["asked"] == 10


@pytest.mark.parametrize(
    "filler", ["The owl went home.\nIt was late. ", "海" * 500], ids=["short", "no full stops"]
)
def test_any_filler_makes_up_the_length(evaluate, pocket, tmp_path, filler):
    (tmp_path / "filler.txt").write_text(filler)
    (result,) = evaluate(pocket, "--filler", tmp_path / "filler.txt", "--lengths", "1000", "--depths", "50")
    assert all(550 < needle["prompt_tokens"] < 1000 for needle in result["needles"])


def test_the_seed_and_the_length_decide_the_needles(evaluate, pocket):
    def needles(*flags):
        return evaluate(pocket, "--depths", "50", "--samples", "2", *flags)[-1]["needles"]

    first = needles("--lengths", "300")
    assert first[:2] != first[2:]
    assert first == needles("--lengths", "300,200")
    assert first != needles("--lengths", "300", "--seed", "1")


def test_a_model_without_attention_recalls_nothing(evaluate, pocket, tmp_path):
    broken = copy_with_zeros(pocket, tmp_path / "model", r"layers\.[134]\..*o_proj")
    (result,) = evaluate(broken, "--lengths", "512", "--depths", "0,50")
    assert (result["recalled"], result["asked"]) == (0, 4)


def test_a_model_without_an_indexer_misses_the_pins_that_it_does_not_select(evaluate, pocket, tmp_path):
    """All blocks tie, so it reads the first 64 tokens and its window. That shows where the needles are."""
    broken = copy_with_zeros(pocket, tmp_path / "model", r"idx_q")
    (result,) = evaluate(broken, "--lengths", "1024", "--depths", "0,50,100")
    assert [(needle["kind"], needle["depth"]) for needle in result["needles"] if not needle["recalled"]] == [
        ("pin", 50)
    ]


def test_tables_show_all_three_measures(bellows, device, pocket, story):
    flags = ["--text", story, "--against", "", "--lengths", "400", "--depths", "90,10", "--filler", STORIES]
    result = run(bellows, "eval", pocket, "--device", device, *flags)
    assert result.returncode == 0, result.stderr
    assert re.search(r"^perplexity +1\.\d{4} over \d+ tokens, as one sequence$", result.stdout, re.MULTILINE)
    assert "top-1 agreement  100.00%" in result.stdout
    header, row = (line.split() for line in result.stdout.splitlines()[-2:])
    assert header == ["length", "10%", "90%", "code", "pin", "seconds"]
    assert row[:-1] == ["400", "2/2", "2/2", "2/2", "2/2"]
    assert "Length 400: recalled 4 of 4" in result.stderr


def assert_refused(result, status, text):
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    assert text in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("content", "flags", "status", "text"),
    [
        (b" \n", ["--text", "file"], 1, "holds no text"),
        (b"", ["--filler", "file"], 1, "holds no text"),
        (b"caf\xe9 au lait", ["--text", "file"], 1, "not UTF-8"),
        (b"a", ["--text", "file"], 1, "too short"),
        (b"", ["--text", "absent"], 1, "absent"),
        (b"a b", ["--text", "file", "--piece", "40000"], 1, "exceeds the context of 32768"),
        (b"a b", ["--text", "file", "--against", "./absent"], 1, "there is no folder"),
        (b"a b", ["--text", "file", "--against", "--head int3"], 2, "--against: --head"),
        (b"a b", ["--text", "file", "--against", "--json"], 2, "--against: "),
        (b"", ["--against", "--head bf16"], 2, "requires --text"),
        (b"", ["--depths", "101"], 2, "--depths"),
        (b"", ["--depths", "0,1,2,3,4,5,6,7,8,9,10,11"], 1, "at most 11"),
        (b"", ["--ctx", "512", "--lengths", "513"], 1, "exceeds the context of 512"),
        (b"", ["--lengths", "20"], 1, "more than a length of 20"),
    ],
)
def test_bad_input_is_named(bellows, device, pocket, tmp_path, content, flags, status, text):
    (tmp_path / "file").write_bytes(content)
    assert_refused(run(bellows, "eval", pocket, "--device", device, *flags, cwd=tmp_path), status, text)


def test_a_reference_with_other_tokens_is_refused(bellows, pocket, story, tmp_path):
    other = copy_with_edit(
        pocket, tmp_path / "model", "tokenizer.json", lambda data: data["model"]["merges"].clear()
    )
    assert_refused(
        run(bellows, "eval", pocket, "--text", story, "--against", other), 1, "have different tokens"
    )


def test_a_text_with_a_suppressed_token_is_refused(bellows, pocket, story, tmp_path):
    full_stop = json.loads((pocket / "tokenizer.json").read_text())["model"]["vocab"]["."]
    model = copy_with_edit(
        pocket,
        tmp_path / "model",
        "generation_config.json",
        lambda config: config.update(suppress_tokens=[full_stop]),
    )
    assert_refused(
        run(bellows, "eval", model, "--text", story), 1, '".", a token that the model never writes'
    )


def test_a_missing_temporary_folder_is_named(bellows, pocket, story, tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path / "absent")}
    assert_refused(
        run(bellows, "eval", pocket, "--text", story, "--against", "", env=environment), 1, "set TMPDIR"
    )
