"""GGUF files against llama.cpp, and against the safetensors that they were written from."""

import functools
import json
from pathlib import Path

import pytest
from conftest import run

np = pytest.importorskip("numpy")
gguf = pytest.importorskip("gguf")

import llama_cpp  # noqa: E402
import random_models  # noqa: E402
from gguf_writer import Model, vocabulary_keys  # noqa: E402

DATA = Path(__file__).resolve().parents[1] / "data"
CASES = json.loads((DATA / "pocket/cases.json").read_bytes())["cases"]
SHORT_CASES = [case for case in CASES if case["expected"]["prompt_tokens"] < 600]
IDS = np.random.default_rng(1).integers(980, size=90).tolist()
MAX_KL = 2e-3

# Each recipe of llama-quantize, and the type that it is here for.
RECIPES = {kind: kind for kind in ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q2_K", "Q6_K", "IQ4_XS")}
RECIPES |= {f"{kind}_M": kind for kind in ("Q3_K", "Q4_K", "Q5_K")}


def output(*command):
    result = run(*command)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_refused(result, phrase):
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1, result.stderr
    assert phrase in result.stderr


def kl_by_position(expected, actual):
    assert expected.shape == actual.shape
    expected, actual = (
        x - np.logaddexp.reduce(x, -1, keepdims=True) for x in map(np.float64, (expected, actual))
    )
    return (np.exp(expected) * (expected - actual)).sum(-1)


def mean_kl(expected, actual):
    return kl_by_position(expected, actual).mean()


@pytest.fixture
def logits(bellows, tmp_path):
    def running(model, ids, *flags):
        (tmp_path / "ids.txt").write_text(" ".join(map(str, ids)))
        output(
            bellows, "logits", model, "--tokens", tmp_path / "ids.txt", "--out", tmp_path / "out.npy", *flags
        )
        return np.load(tmp_path / "out.npy")

    return running


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Gives a family's random model: its folder, and the same as a BF16 GGUF file."""

    @functools.cache
    def written(family):
        folder = random_models.write_model(tmp_path_factory.mktemp(family), family)
        return folder, Model(folder).write(folder / "model.gguf")

    return written


@pytest.mark.parametrize("family", random_models.CONFIGS)
def test_a_file_gives_the_logits_of_its_safetensors(logits, tiny, family):
    expected, actual = (logits(model, IDS, "--precision", "exact") for model in tiny(family))
    # Llama 3's divisors of the rotary frequencies are stored in fp32, and nothing else is rounded.
    assert np.abs(expected - actual).max() <= (1e-4 if family == "llama" else 0)


def test_experts_may_have_a_tensor_for_the_gate_and_one_for_up(logits, tiny, tmp_path):
    folder, fused = tiny("qwen3_5_moe")
    model = Model(folder)
    for name in [name for name in model.tensors if "gate_up" in name]:
        halves = np.split(model.tensors.pop(name), 2, axis=1)
        model.tensors |= {
            name.replace("gate_up", part): half for part, half in zip(("gate", "up"), halves, strict=True)
        }
    apart = model.write(tmp_path / "apart.gguf")
    assert np.array_equal(*(logits(file, IDS, "--precision", "exact") for file in (fused, apart)))


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_matrices_that_read_one_input_may_be_joined(logits, tiny, device, tmp_path, family):
    model = Model(tiny(family)[0])
    apart = model.write(tmp_path / "apart.gguf", "Q8_0")
    model.join("attn_qkv_gate", "attn_qkv", "attn_gate")
    model.join("ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    model.join("attn_qkv", "attn_q", "attn_k", "attn_v")
    assert not {"attn_v", "attn_gate", "ssm_alpha"} & {name.split(".")[-2] for name in model.tensors}
    joined = model.write(tmp_path / "joined.gguf", "Q8_0")
    assert np.array_equal(*(logits(file, IDS, "--device", device) for file in (apart, joined)))


@llama_cpp.required
@pytest.mark.parametrize(
    ("family", "recipe"),
    [*((family, recipe) for family in ("llama", "qwen3_5") for recipe in RECIPES), ("qwen3", "Q4_K_M")],
)
def test_a_quantised_file_gives_the_logits_of_llama_cpp(logits, tiny, device, tmp_path, family, recipe):
    file = llama_cpp.quantize(tiny(family)[1], tmp_path / "model.gguf", recipe)
    assert RECIPES[recipe] in {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    expected = llama_cpp.logits(file, IDS)
    for step in ("64", "7"):
        kl = mean_kl(expected, logits(file, IDS, "--device", device, "--step", step))
        print(f"\n{family} {recipe} --step {step}: mean KL {kl:.2g}")
        assert kl < MAX_KL


@llama_cpp.required
def test_a_quantised_mixture_gives_the_logits_of_llama_cpp(logits, tiny, device, tmp_path):
    file = llama_cpp.quantize(tiny("qwen3_5_moe")[1], tmp_path / "model.gguf", "Q4_K_M")
    kl = kl_by_position(llama_cpp.logits(file, IDS), logits(file, IDS, "--device", device))
    print(f"\nmean KL {kl.mean():.2g}, median {np.median(kl):.2g}, largest {kl.max():.2g}")
    # Where two experts nearly tie, rounding chooses, and that one position would decide a mean.
    assert np.quantile(kl, 0.9) < MAX_KL


@llama_cpp.required
def test_a_real_model_gives_the_ids_and_logits_of_llama_cpp(bellows, smollm, logits, device, tmp_path):
    from test_text_oracles import ask

    model = Model(output(bellows, "pull", smollm).strip(), pre="smollm")
    file = llama_cpp.quantize(model.write(tmp_path / "bf16.gguf"), tmp_path / "model.gguf", "Q4_K_M")
    text = (
        "<|im_start|>user\nWhy does a smith blow air into a forge?<|im_end|>\n<|im_start|>assistant\n"
        "Air brings oxygen to the charcoal, so the fire burns faster and hotter. Iron must reach about 1,200 "
        "degrees Celsius before it can be welded, and an open fire is far cooler than that.<|im_end|>\n"
    )
    (ids,) = llama_cpp.token_ids(file, [text])
    assert ask([text], "encode", file)[0]["ids"] == ids
    kl = mean_kl(llama_cpp.logits(file, ids), logits(file, ids, "--device", device))
    print(f"\nmean KL {kl:.2g}")
    assert kl < MAX_KL


@llama_cpp.required
def test_refuses_another_type_by_name(bellows, tiny, tmp_path):
    file = llama_cpp.quantize(tiny("llama")[1], tmp_path / "model.gguf", "IQ4_NL")
    assert_refused(run(bellows, "plan", file), "has type IQ4_NL, which is not supported")


@llama_cpp.required
def test_opens_what_llama_cpp_has_split(logits, tiny, tmp_path):
    file = tiny("llama")[1]
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", "8", file, tmp_path / "split")
    last = max(tmp_path.glob("split-*-of-00003.gguf"))
    assert np.array_equal(*(logits(model, IDS, "--precision", "exact") for model in (file, last)))


TEXTS = [
    "The smith's forge: I'LL heat 1234567 bars to 1,200.5 degrees, won't I?!\n\n  Yes.\r\n",
    "def f(x):\n\treturn {'a': [1, 22, 333]}  # naïve   \n",
    "你好，世界 日本語 한국어 Привет مَرْحَبًا தமிழ் हिन्दी สวัสดี 👩‍👩‍👧 cafe\u0301 ٤٢ ½",
    "<|im_start|>user\n<think> unmergeable</think><|im_end|> <|im_ end  ",
]


@pytest.fixture(scope="module")
def greedy_vocabulary():
    """Its merges cross the ends of words, so any difference in where a text is cut changes the ids."""
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1000, initial_alphabet=byte_level.alphabet())
    pieces = [text[i : i + size] for text in TEXTS for size in (2, 3) for i in range(len(text))]
    tokenizer.train_from_iterator(pieces, trainer)
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    description = json.loads(tokenizer.to_str())
    description["model"]["vocab"]["Ġunmergeable"] = tokenizer.get_vocab_size()
    return description


@llama_cpp.required
@pytest.mark.parametrize(
    "pre",
    [
        "qwen2",
        "deepseek-r1-qwen",
        "qwen35",
        "llama-bpe",
        "llama3",
        "llama-v3",
        "smaug-bpe",
        "smollm",
        "gpt-2",
    ],
)
def test_the_tokenizer_gives_the_ids_of_llama_cpp(tiny, greedy_vocabulary, tmp_path, pre):
    from test_text_oracles import ask

    model = Model(tiny("qwen3_5" if pre == "qwen35" else "llama")[0])
    model.keys |= vocabulary_keys(greedy_vocabulary, random_models.VOCABULARY, pre)
    start = model.keys["tokenizer.ggml.tokens"].index("<|im_end|>")
    model.keys |= {f"tokenizer.ggml.{role}_token_id": start for role in ("bos", "eos", "padding")}
    file = model.write(tmp_path / "model.gguf")
    assert [answer["ids"] for answer in ask(TEXTS, "encode", file)] == llama_cpp.token_ids(file, TEXTS)


@pytest.mark.parametrize("name", ["tiny-mixed", "real-heads-mixed"])
def test_a_golden_model_gives_its_logits(logits, tmp_path, name):
    folder = DATA / "golden" / name
    file = Model(folder).write(tmp_path / "model.gguf", "F32")
    ids = (folder / "tokens.txt").read_text().split()
    actual = logits(file, ids, "--precision", "exact")
    assert np.abs(actual - np.load(folder / "logits.npy")).max() < 1e-3


def assert_answers_as_pocket(server, cases):
    with server.client() as client:
        for case in cases:
            request, expected = case["request"], case["expected"]
            reply = client.chat.completions.create(model="pocket", messages=[], extra_body=request)
            message = reply.choices[0].message
            calls = message.tool_calls and [call.function.to_dict() for call in message.tool_calls]
            actual = {
                "reasoning_content": message.reasoning_content,
                "content": message.content,
                "tool_calls": calls,
                "finish_reason": reply.choices[0].finish_reason,
                "prompt_tokens": reply.usage.prompt_tokens,
            }
            assert actual == {key: expected[key] for key in actual}, case["name"]


def test_pocket_is_the_same_model_when_split(bellows, serve, logits, pocket, tmp_path):
    from test_text_oracles import ask

    first = Model(pocket, pre="qwen35").write(tmp_path / "pocket.gguf", split_max_tensors=50)
    assert np.array_equal(*(logits(model, IDS, "--precision", "exact") for model in (pocket, first)))
    assert ask(TEXTS, "encode", first) == ask(TEXTS, "encode", pocket)
    with serve(tmp_path, "--served-model-name", "pocket") as server:
        assert_answers_as_pocket(server, SHORT_CASES)


def volundr_q4_k_m(name):
    """The types of the published file."""
    part = name.split(".")[2] if name.startswith("blk.") else name
    if part in ("engram_embd", "indexer"):
        return "BF16"
    if part in ("ffn_down", "attn_v"):
        return "Q6_K"
    return "Q4_K" if part in ("ffn_gate", "ffn_up", "attn_q", "attn_k", "attn_output") else "Q8_0"


@pytest.mark.parametrize("recipe", ["Q8_0", pytest.param("Q4_K_M", marks=llama_cpp.required)])
def test_quantised_pocket_answers_with_its_drafters(serve, pocket, tmp_path, recipe):
    types = ("Q8_0",) if recipe == "Q8_0" else (volundr_q4_k_m, llama_cpp.quantize_tensor)
    file = Model(pocket).write(tmp_path / "pocket.gguf", *types)
    drafts = ["--drafter", pocket.parent / "drafter", "--mtp", pocket.parent / "mtp"]
    with serve(file, "--served-model-name", "pocket", *drafts) as server:
        assert_answers_as_pocket(server, SHORT_CASES[::4])


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_built_in_head_drafts_and_changes_no_reply(serve, tiny, tmp_path, family):
    file = Model(tiny(family)[0]).write(tmp_path / "model.gguf", "Q8_0")
    replies = []
    for flags in ([], ["--mtp", "builtin"]):
        with serve(file, *flags) as server, server.client() as client:
            reply = client.completions.create(model="any", prompt=IDS, max_tokens=24, temperature=0)
            replies.append(reply.choices[0].text)
    assert "MTP head" in server.log
    assert replies[0] == replies[1] != ""


@pytest.mark.parametrize("is_misread", [False, True])
def test_a_trained_head_guesses_right(serve, pocket, tmp_path, is_misread):
    """A head that was misread would change no reply, only the share of its drafts that are right."""
    model = Model(pocket, head=pocket.parent / "mtp")
    if is_misread:
        name = f"blk.{model.layers}.nextn.eh_proj.weight"
        model.tensors[name] = np.roll(model.tensors[name], model.config["hidden_size"], axis=1)
    file = model.write(tmp_path / "pocket.gguf")
    with serve(file, "--mtp", "builtin", "--no-lookup") as server, server.client() as client:
        story = [{"role": "user", "content": "Tell me a story."}]
        reply = client.chat.completions.create(model="any", messages=story, max_tokens=64, temperature=0)
    drafts = reply.usage.completion_tokens_details
    assert (drafts.accepted_prediction_tokens > 2 * drafts.rejected_prediction_tokens) != is_misread


def test_inspect_names_the_types_and_a_folder_names_its_only_model(bellows, tiny, tmp_path):
    model = Model(tiny("qwen3_5")[0])
    model.write(tmp_path / "tiny-Q4_0.gguf", "Q4_0")
    (tmp_path / "mmproj-F16.gguf").touch()
    report = " ".join(output(bellows, "inspect", tmp_path, "--verify").split())
    for phrase in (
        "Qwen3.5",
        f"in {len(model.tensors)} tensors",
        "Q4_0",
        "Tokenizer embedded",
        "--mtp builtin",
    ):
        assert phrase in report
    assert "from blk.0.ssm_out.weight" in output(bellows, "inspect", tmp_path, "--tensors")
    assert_refused(run(bellows, "plan", tmp_path, "--quantize", "4"), "leave out --quantize")
    (tmp_path / "tiny-Q8_0.gguf").touch()
    assert_refused(run(bellows, "inspect", tmp_path), "several GGUF models (Q4_0, Q8_0)")


def test_an_unknown_way_to_cut_words_is_named_and_can_be_replaced(bellows, tiny, tmp_path):
    folder, known = tiny("llama")
    unknown = Model(folder, pre="novel").write(tmp_path / "model.gguf")
    (tmp_path / "text.txt").write_text("The fox went to the river and found a small boat.")
    text = ["--text", tmp_path / "text.txt", "--json"]
    assert "Tokenizer unusable" in " ".join(output(bellows, "inspect", unknown).split())
    assert_refused(run(bellows, "eval", unknown, *text), "--tokenizer")
    assert output(bellows, "eval", unknown, *text, "--tokenizer", folder) == output(
        bellows, "eval", known, *text
    )


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
def test_quantize_rounds_safetensors_and_gguf_alike(bellows, logits, tiny, device, family):
    folder, file = tiny(family)
    stored = logits(folder, IDS, "--device", device)
    rounded = {bits: logits(folder, IDS, "--device", device, "--quantize", bits) for bits in "84"}
    assert 0 < 10 * mean_kl(stored, rounded["8"]) < mean_kl(stored, rounded["4"]) < 0.2
    assert mean_kl(rounded["4"], logits(file, IDS, "--device", device, "--quantize", "4")) < 1e-4

    plans = [
        json.loads(output(bellows, "plan", file, "--json", *flags)) for flags in ([], ["--quantize", "4"])
    ]
    assert ["4-bit weights" in plan["lossy"] for plan in plans] == [False, True]
    assert plans[1]["parts"]["weights"]["gpu_bytes"] < plans[0]["parts"]["weights"]["gpu_bytes"]


def test_conversations_are_saved_for_each_width(serve, pocket, tmp_path):
    from test_sessions import chat, opening

    reused = []
    for bits in "484":
        with serve(pocket, "--session-dir", tmp_path, "--quantize", bits) as server:
            reply, _, cached = chat(server, opening(4821))
            assert reply == "Noted."
            reused.append(cached > 0)
    assert reused == [False, False, True]
