"""Agens Engine's and llama.cpp's commands, flags and variables."""

import functools
import hashlib
import json
import re
import shutil
import sys
from pathlib import Path

import httpx
import pytest
from conftest import SLOWDOWN, run

ROOT = Path(__file__).parents[2]
MIXED = "synth:volundr-32b-mixed"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0}
PLACEHOLDER = r"[<[{]|[A-Z_]+\b|MiB|\w+,\w"  # of a value, in llama-server's help
OBSOLETE = {
    "--max-convs": "64",
    "--sessions": "4",
    "--no-fork": "1",
    "--gpu-gib": "40",
    "--pool": "65536",
    "--prefix-cache-gib": "16",
    "--prefix-cache-mem": "host",
    "--image": "latest",
}


@pytest.fixture(scope="module")
def plan(bellows):
    @functools.cache
    def planned(flags):
        result = run(bellows, "plan", MIXED, "--profile", "24gb", "--json", *flags.split())
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return planned


def chat(server, **fields):
    url = f"{server.url}/v1/chat/completions"
    return httpx.post(url, json=HELLO | fields, trust_env=False, timeout=300 * SLOWDOWN).json()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--wctx 36868", "--ctx 32772"),
        ("--wctx 8192 --wctx=36868", "--ctx 32772"),
        ("--mode personal", "--max-batch 1"),
        ("--vision 0", "--images off"),
        ("--spec-drafter synth", "--drafter synth"),
        ("--spec-copy 0", "--no-lookup"),
        ("-c 0 --ctx-size 5000", "--ctx 5000"),
        ("-np 2", "--max-batch 2"),
        ("-ub 256", "--prefill-chunk 256"),
        ("-ctk q4_0 -ctv f16", "--cache int8"),
        ("--spec-type none", "--no-lookup"),
        ("--no-mmproj", "--images off"),
        ("-m synth:qwen-27b-q3 --kvmem-budget 8192", "--model synth:qwen-27b-q3 --kv-budget 8192"),
        ("-m synth:qwen-27b-q3 --spec-type ngram-mod,draft-mtp", "--model synth:qwen-27b-q3 --mtp builtin"),
        ("-- --max-batch 9 --max-batch 2", "--max-batch 2"),
    ],
)
def test_an_old_flag_gives_the_plan_of_ours(plan, theirs, ours):
    assert plan(theirs) == plan(ours) != plan("")


def test_the_last_value_counts_even_if_it_is_the_default(plan):
    assert plan("--mode personal --spec-copy 0 --mode server --spec-copy 1 --tp 2 --tp 1 --device 0") == plan(
        ""
    )


def test_llama_cpps_automatic_values_are_the_defaults(plan):
    assert plan("-c 999 -c 0 -np -1 --threads -1 -ngl 0 -ngl all -ctk f16 -fa --fit on --jinja") == plan("")


@pytest.mark.parametrize("flags", ["-ngl 0", "-dev none", "-c 0 --device none"])
def test_no_layers_on_the_gpu_means_the_cpu(bellows, pocket, flags):
    def device(*words):
        return json.loads(run(bellows, "plan", "--json", *words, pocket).stdout)["device"]

    assert device(*flags.split()) == device("--device", "cpu") != device("-ngl", 1, "-fa")


def test_wctx_is_cut_to_what_fits(plan):
    cut = plan("--budget-gib 13 --wctx 999999")
    assert cut["context"] == plan("--budget-gib 13")["context"] < 262144
    assert "cut from 995903" in cut["warnings"][0]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--wctx 4096", "context plus 4096"),
        ("--wctx 9e9", "context plus 4096"),
        ("--mode turbo", "server or personal"),
        ("--vision yes", "0 or 1"),
        ("--pool", "needs a value"),
        ("--spec-type draft-mtp,draft-eagle3", "no drafts of the kind 'draft-eagle3'"),
        ("-md small.gguf", "--drafter"),
        ("-ngl many", "auto or all"),
        ("-c -5", "--ctx"),
        ("-n 0", "above 0"),
        ("-ctk q9", "f16 or q8_0"),
        ("-ts 3,1", "split evenly"),
        ("-dev CUDA0,ROCm1", "such as CUDA0,CUDA1"),
        ("-dev Vulkan0", "such as CUDA0"),
        ("--kvmem-method recency", "only by retrieval"),
        ("--rope-scaling yarn", "leave the flag out"),
        ("-hff model.gguf", "org/name:QUANT"),
        ("--jinja=1", "takes no value"),
        ("-c 0 --api-key one,two", "--api-key-file"),
        ("--turbo 1", "not expected"),
    ],
)
def test_a_bad_old_flag_is_a_usage_error(bellows, pocket, flags, words):
    result = run(bellows, "serve", pocket, "--port", 0, *flags.split())
    assert result.returncode == 2
    assert re.fullmatch(rf"bellows: .*{words}.*\n", result.stderr)


def test_a_whole_old_command_line_serves(serve, pocket, tmp_path, monkeypatch):
    monkeypatch.setenv("AGENS_M1_PREFILL_CHUNK", "512")
    monkeypatch.setenv("AGENS_UNHEARD_OF", "private")
    shutil.copytree(pocket, tmp_path / "text", ignore=shutil.ignore_patterns("*.safetensors"))
    template = tmp_path / "text/chat_template.jinja"
    template.write_text(
        "{% if messages|length > 1 %}{{ raise_exception('mine') }}{% endif %}" + template.read_text()
    )
    flags = [word for flag in OBSOLETE.items() for word in flag]
    flags += ["--wctx", "36868", "--mode", "personal", "--tp", "1", "--device", "0", "--vision", "0"]
    flags += ["--spec-drafter", pocket.parent / "drafter", "--mtp", pocket.parent / "mtp", "--spec-copy", "1"]
    flags += ["--model-dir", tmp_path / "text", "--think-guard", "32,20", "--max-tokens-default", "0"]
    with serve(pocket, *flags) as server:
        assert "I am Pocket" in chat(server)["choices"][0]["message"]["content"]
        assert "mine" in chat(server, messages=HELLO["messages"] * 2)["message"]
    for flag in OBSOLETE:
        assert f"{flag} has no effect" in server.log
    assert re.search("AGENS_M1_PREFILL_CHUNK has no effect.*--prefill-chunk", server.log)
    assert "AGENS_UNHEARD_OF has no effect" in server.log
    assert "private" not in server.log


def test_a_whole_llama_server_line_serves(serve, pocket, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "512")
    idle = (
        "--jinja, -ngl 99, -fa on, -ot exps=CPU, --cpu-moe, --n-cpu-moe 9, --no-repack, --kvmem-gen-reserve 9"
    )
    flags = "-c 4096 -a mine,other -t 1 -np 2 -n 9 --temp 3 --top-k 0 --min-p 0 -s 5 --reasoning-budget 0"
    with serve(pocket, *flags.split(), *idle.replace(",", "").split()) as server:
        assert httpx.get(f"{server.url}/v1/models", trust_env=False).json()["data"][0]["id"] == "mine"
        usual = chat(server, temperature=None, ignore_eos=True)
        assert (usual["usage"]["completion_tokens"], usual["usage"]["reasoning_tokens"]) == (9, 0)
        for seed, is_same in [(5, True), (6, False)]:
            spelled_out = chat(server, temperature=3, top_k=-1, seed=seed, ignore_eos=True)
            assert (spelled_out["choices"] == usual["choices"]) == is_same
    for flag in [*idle.split(", "), "LLAMA_ARG_CTX_SIZE"]:
        assert f"{flag.split()[0]} has no effect" in server.log


def test_template_variables_are_defaults(serve, pocket):
    with serve(pocket, "--reasoning", "off", "--chat-template-kwargs", '{"unused": [1, 2]}') as server:
        assert chat(server)["usage"]["reasoning_tokens"] == 0
        assert chat(server, enable_thinking=True)["usage"]["reasoning_tokens"] > 0


@pytest.mark.parametrize("flags", ["--top-p 2", "--temperature hot", "--chat-template-kwargs {"])
def test_a_bad_default_is_refused_by_its_flag(bellows, pocket, flags):
    result = run(bellows, "serve", pocket, "--port", 0, *flags.split())
    assert result.returncode == 1
    assert re.fullmatch(rf"bellows: {flags.split()[0]}: .*\n", result.stderr)


def test_llama_servers_flags_need_no_command(bellows, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    result = run(bellows, "-hf", "org/absent", "--port", 0)
    assert result.returncode == 1
    assert "'serve --port 8080'" in result.stderr
    assert re.search(r"^bellows: .*org/absent", result.stderr, re.MULTILINE)


def test_the_reasoning_flags_are_defaults(serve, pocket):
    with serve(pocket, "--reasoning-budget", "2", "--reasoning-effort", "none") as server:
        assert chat(server)["usage"]["reasoning_tokens"] == 0
        cut = chat(server, reasoning_effort="xhigh", max_tokens=20)["usage"]["reasoning_tokens"]
        whole = chat(server, reasoning_effort="xhigh", reasoning_budget=100)["usage"]["reasoning_tokens"]
        assert 0 < cut <= 3 < whole


def test_the_containers_flags_need_no_command(bellows, tmp_path):
    result = run(bellows, "--model", tmp_path / "absent", "--images", "on", "--tp", 1, "--", "--port", 0)
    assert result.returncode == 1
    assert "serve --profile 16gb" in result.stderr
    assert re.search(r"^bellows: .*absent", result.stderr, re.MULTILINE)


def test_the_other_commands(bellows, pocket):
    assert (
        run(bellows, "-V").stdout == run(bellows, "version").stdout == run(bellows, "--version").stdout != ""
    )
    assert run(bellows, "validate", pocket).stdout == run(bellows, "inspect", pocket).stdout != ""
    assert "Loaded in" in run(bellows, "load", pocket).stderr
    assert "GPU" in run(bellows, "devices").stdout
    assert run(bellows, "unheard-of").returncode == 2


def test_verify_names_each_file_that_differs(bellows, tmp_path):
    sums = ""
    for name in ("whole", "with space", "changed", "lost"):
        (tmp_path / name).write_text(name)
        sums += f"{hashlib.sha256(name.encode()).hexdigest()}  {name}\n"
    assert "has no SHA256SUMS" in run(bellows, "verify", tmp_path).stderr
    (tmp_path / "SHA256SUMS").write_text(sums)
    assert run(bellows, "verify", tmp_path, 2).returncode == 0

    (tmp_path / "changed").write_text("Changed")
    (tmp_path / "lost").unlink()
    result = run(bellows, "verify", tmp_path)
    assert (result.returncode, result.stdout) == (
        1,
        "whole: ok\nwith space: ok\nchanged: differs\nlost: missing\n",
    )


def rows_of(source):
    """Each alias in a table: its spellings, and whether it takes a value."""
    rows = re.findall(r'\.theirs =((?:\s*"[^"]*")+),\s*(\.takes = Takes::Nothing)?', source.read_text())
    return [(names.replace('"', " ").split(), not bare) for names, bare in rows]


def test_the_manual_lists_every_alias():
    names = re.findall(r'\{"([A-Z_0-9]+)", ', (ROOT / "src/cli/aliases/aliases.cpp").read_text())
    for table in ("aliases.cpp", "llama_cpp_flags.cpp"):
        names += [name for spellings, _ in rows_of(ROOT / "src/cli/aliases" / table) for name in spellings]
    manual = (ROOT / "docs/migration.md").read_text()
    assert len(names) > 150
    assert [name for name in names if not re.search(f"`{name}[ `]", manual)] == []


def test_llama_server_spells_its_flags_so():
    program = Path(sys.prefix) / "bin/llama-server"
    if not program.exists():
        pytest.skip("needs llama.cpp's llama-server beside this Python")
    takes_value = {}
    for flags, gap, rest in re.findall(
        r"^((?:-[\w.-]+, +)*-[\w.-]+)( *)(.*)", run(program, "--help").stdout, re.M
    ):
        takes_value |= dict.fromkeys(re.split(", +", flags), gap == " " and bool(re.match(PLACEHOLDER, rest)))
    for spellings, has_value in rows_of(ROOT / "src/cli/aliases/llama_cpp_flags.cpp"):
        for name in spellings:
            is_kvmems = name.startswith("--kvmem-") or name.endswith("kv-dtype")
            assert is_kvmems or takes_value.get(name) == has_value, name
