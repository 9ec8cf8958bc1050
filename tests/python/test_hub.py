"""Downloads, against a hub on a loopback port."""

import json
import re
import resource
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import SLOWDOWN
from mock_hub import REPOSITORY, MockHub, checksum

CHECKPOINT = Path(__file__).resolve().parents[1] / "data/golden/tiny-mixed"
SHARD = "model-00001-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
NEEDED = {
    SHARD,
    "model-00002-of-00002.safetensors",
    INDEX,
    "config.json",
    "generation_config.json",
    "quantization_audit.json",
}


@pytest.fixture
def hub():
    files = {path.name: path.read_bytes() for path in CHECKPOINT.iterdir()}
    mock = MockHub(files | {"other.safetensors": b"unused", "../escape": b"", "onnx/config.json": b""})
    yield mock
    mock.close()


@pytest.fixture
def blobs(tmp_path):
    return tmp_path / "hub/models--forge--tiny/blobs"


@pytest.fixture
def run(bellows, hub, tmp_path):
    def running(*arguments, preexec_fn=None, **variables):
        environment = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": hub.url + "/"} | variables
        return subprocess.run(
            [bellows, *(arguments or ("pull", REPOSITORY))],
            env=environment,
            cwd=tmp_path,
            preexec_fn=preexec_fn,
            capture_output=True,
            text=True,
            timeout=60 * SLOWDOWN,
            check=False,
        )

    return running


def assert_whole(result, hub):
    assert result.returncode == 0, result.stderr
    folder = Path(result.stdout.strip())
    assert folder.name == hub.commit
    assert {path.name for path in folder.iterdir()} == NEEDED
    assert all((folder / name).read_bytes() == hub.files[name] for name in NEEDED)
    assert not list(folder.glob("../../blobs/*.incomplete"))


def assert_refused(result, *phrases):
    assert result.returncode == 1 and not result.stdout
    assert all(phrase in result.stderr.splitlines()[-1] for phrase in phrases), result.stderr


def shard_ranges(hub):
    return [request.range for request in hub.requests if request.server == "store" and request.name == SHARD]


def leave_partial(hub, blobs, data):
    blobs.mkdir(parents=True)
    (blobs / f"{checksum(SHARD, hub.files[SHARD])}.incomplete").write_bytes(data)


def test_fetches_only_what_it_reads_and_only_once(run, hub):
    assert_whole(run(), hub)
    assert hub.downloads() == NEEDED
    hub.requests.clear()
    assert "Volundr" in run("inspect", REPOSITORY, "--verify").stdout
    assert len(hub.requests) == 1


def test_a_new_commit_reuses_unchanged_files(run, hub):
    run()
    hub.requests.clear()
    hub.commit = "2" * 40
    hub.files["generation_config.json"] += b"\n"
    assert_whole(run(), hub)
    assert hub.downloads() == {"generation_config.json"}
    assert_whole(run(HF_HUB_OFFLINE="1"), hub)


@pytest.mark.parametrize("revision", ["refs/pr/7", "1" * 40])
def test_takes_a_revision(run, hub, revision):
    hub.branch = "refs/pr/7"
    assert_refused(run(), "404", "revision")
    assert_whole(run("pull", f"{REPOSITORY}@{revision}"), hub)
    assert_whole(run("pull", f"{REPOSITORY}@{revision}", HF_HUB_OFFLINE="1"), hub)


def test_works_offline_once_cached(run, hub, blobs):
    assert_refused(run(HF_HUB_OFFLINE="true"), "unset HF_HUB_OFFLINE")
    assert not hub.requests
    with socket.socket() as deaf:  # Bound but not listening, so it refuses connections.
        deaf.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert_refused(run(HF_ENDPOINT=nowhere), "check the network")
        run()
        assert_whole(run(HF_ENDPOINT=nowhere), hub)
        (blobs / checksum(SHARD, hub.files[SHARD])).unlink()
        assert_refused(run(HF_ENDPOINT=nowhere), "check the network")
    assert_whole(run(), hub)


def test_resumes_a_broken_transfer(run, hub):
    hub.cuts[SHARD] = [1000, 0, 500]
    assert_whole(run(), hub)
    assert shard_ranges(hub) == [None, "bytes=1000-", "bytes=1000-", "bytes=1500-"]


def test_gives_up_without_progress_and_resumes_in_the_next_run(run, hub):
    hub.cuts[SHARD] = [1000, 0, 0, 0]
    assert_refused(run(), "try again")
    assert_refused(run(HF_HUB_OFFLINE="1"), "not wholly in the cache")
    hub.requests.clear()
    assert_whole(run(), hub)
    assert shard_ranges(hub) == ["bytes=1000-"]


def test_copes_with_a_server_that_ignores_ranges(run, hub, blobs):
    hub.ranges = False
    leave_partial(hub, blobs, hub.files[SHARD][:1000])
    assert_whole(run(), hub)
    assert len(shard_ranges(hub)) == 1


@pytest.mark.parametrize("length", [1000, 10_000_000])
def test_starts_again_if_the_partial_file_was_wrong(run, hub, blobs, length):
    leave_partial(hub, blobs, b"?" * length)
    assert_whole(run(), hub)


@pytest.mark.parametrize("name", [SHARD, "config.json"])
def test_keeps_nothing_with_a_wrong_checksum(run, hub, blobs, name):
    hub.checksums[name] = checksum(name, b"something else")
    assert_refused(run(), name, "wrong checksum")
    assert not list(blobs.glob(hub.checksums[name] + "*"))


def test_the_token_goes_to_the_hub_alone(run, hub, tmp_path):
    hub.token = "hf_made_up"
    assert_refused(run(), "401", "set HF_TOKEN")
    assert_refused(run(HF_TOKEN="hf_wrong"), "401", "not accepted")
    assert_refused(run(HF_TOKEN="hf_made_up\r\nX-Extra: 1"), "unprintable")
    hub.requests.clear()
    (tmp_path / "token").write_text("hf_made_up\n")
    assert_whole(run(), hub)
    assert {(r.server, r.authorization) for r in hub.requests} == {
        ("hub", "Bearer hf_made_up"),
        ("store", None),
    }


@pytest.mark.parametrize(
    ("status", "remedy"), [(403, "terms"), (404, "check the id"), (503, "try again later")]
)
def test_explains_a_refusal(run, hub, status, remedy):
    hub.status = status
    assert_refused(run(), str(status), REPOSITORY, remedy)


def test_no_name_from_the_server_becomes_a_path(run, hub, tmp_path):
    hub.commit = "../../escape"
    assert_refused(run(), "did not answer as a model hub")
    hub.commit = "1" * 40
    hub.checksums["config.json"] = "../../escape"
    assert_refused(run(), "no checksum")
    hub.checksums.clear()
    hub.files[INDEX] = json.dumps({"weight_map": {"x": "../escape"}}).encode()
    assert_refused(run(), "its own folder")
    assert not list(tmp_path.rglob("escape*"))


@pytest.mark.parametrize(
    "model",
    [
        "tiny",
        "a/b/c",
        "../tiny",
        "forge/tiny@../x",
        "forge/tiny@",
        "forge/ti ny",
        "forge/tiny:",
        "forge/tiny:../x",
        "a/b:c:d",
    ],
)
def test_a_malformed_id_makes_no_request(run, hub, model):
    assert_refused(run("pull", model), "not a hub id")
    assert not hub.requests


@pytest.mark.parametrize("command", ["serve", "chat", "bench"])
def test_a_missing_gpu_is_refused_before_the_download(run, hub, command):
    result = run(command, REPOSITORY, "--device", "cuda", "--gpu", "63")
    assert result.returncode == 1 and re.search("no (GPU|NVIDIA driver|CUDA backend)", result.stderr), (
        result.stderr
    )
    assert not hub.requests


def test_a_draft_model_comes_from_the_hub_whatever_its_file_is_called(run, hub, pocket):
    folder = pocket.parent / "mtp"
    hub.files = {
        "config.json": (folder / "config.json").read_bytes(),
        "mtp.safetensors": (folder / "model.safetensors").read_bytes(),
    }
    for offline in "01":
        result = run("plan", pocket, "--device", "cpu", "--mtp", REPOSITORY, HF_HUB_OFFLINE=offline)
        assert "Drafts: 4-bit MTP head" in result.stdout, result.stderr


def test_refuses_a_repository_without_weights_that_it_reads(run, hub):
    hub.files = {"config.json": b"{}", "pytorch_model.bin": b"", "mmproj.gguf": b"GGUF"}
    assert_refused(run(), "neither a GGUF model nor")
    assert not hub.downloads()


def test_refuses_a_file_that_is_longer_than_promised(run, hub):
    hub.sizes[SHARD] = 100
    assert_refused(run(), "longer than the hub said")


def test_checks_the_free_space_first(run, hub, tmp_path):
    hub.sizes[SHARD] = 1 << 40
    if shutil.disk_usage(tmp_path).free >= hub.sizes[SHARD]:
        pytest.skip("this disk has room for the largest file that is accepted")
    assert_refused(run(), "disk space", "HF_HOME")
    assert not shard_ranges(hub)


def test_reports_a_write_that_fails(run, hub):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert_refused(run(preexec_fn=limit_file_size), "cannot write", "free some space")
    assert_whole(run(), hub)


def test_two_processes_share_one_download(run, hub):
    with ThreadPoolExecutor() as pool:
        for result in [pool.submit(run) for _ in range(3)]:
            assert_whole(result.result(), hub)
    assert shard_ranges(hub) == [None]


def test_huggingface_hub_finds_our_files(run, tmp_path):
    library = pytest.importorskip("huggingface_hub")
    folder = run().stdout.strip()
    assert library.snapshot_download(REPOSITORY, cache_dir=tmp_path / "hub", local_files_only=True) == folder
    scan = library.scan_cache_dir(tmp_path / "hub")
    assert not scan.warnings
    assert [repository.nb_files for repository in scan.repos] == [len(NEEDED)]


def test_finds_the_files_of_huggingface_hub(run, hub, tmp_path):
    library = pytest.importorskip("huggingface_hub")
    for name in NEEDED:
        library.hf_hub_download(
            REPOSITORY, name, cache_dir=tmp_path / "theirs", endpoint=hub.url, token=False
        )
    hub.requests.clear()
    assert_whole(run(HF_HUB_CACHE=str(tmp_path / "theirs"), HF_HUB_OFFLINE="1"), hub)
    assert_whole(run(HF_HUB_CACHE=str(tmp_path / "theirs")), hub)
    assert not hub.downloads()


PARTS = [f"Q8_0/tiny-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
BUILDS = ["tiny-Q4_K_M.gguf", "tiny-UD-Q2_K_XL.gguf", *PARTS, "mmproj-F16.gguf", "../tiny-Q5_0.gguf"]
DRAFTS = ["mtp-tiny-Q8_0.gguf", "dflash-tiny-Q8_0.gguf"]


@pytest.fixture
def gguf_hub(hub):
    hub.files = {"config.json": b"{}"} | {name: name.encode() * 1000 for name in BUILDS + DRAFTS}
    return hub


@pytest.mark.parametrize(
    ("tag", "names"),
    [
        ("", BUILDS[:1]),
        (":q2_k_xl@main", BUILDS[1:2]),
        ("@main:tiny-Q4_K_M.gguf", BUILDS[:1]),
        (":Q8_0", PARTS),
        (":mtp-tiny-Q8_0", DRAFTS[:1]),
    ],
)
def test_a_quant_fetches_only_its_files_and_then_works_offline(run, gguf_hub, tag, names):
    assert_refused(run("pull", REPOSITORY + tag, HF_HUB_OFFLINE="1"), "not wholly in the cache")
    gguf_hub.cuts[names[-1]] = [5000]
    first = run("pull", REPOSITORY + tag).stdout.strip()
    snapshot = Path(first.removesuffix(names[0]))
    assert snapshot.name == gguf_hub.commit
    assert gguf_hub.downloads() == set(names)
    assert "bytes=5000-" in [request.range for request in gguf_hub.requests]
    assert all((snapshot / name).read_bytes() == gguf_hub.files[name] for name in names)
    assert run("pull", REPOSITORY + tag, HF_HUB_OFFLINE="1").stdout.strip() == first
    (snapshot / names[-1]).unlink()
    assert_refused(run("pull", REPOSITORY + tag, HF_HUB_OFFLINE="1"), "not wholly in the cache")


def test_a_quant_that_is_not_there_gets_the_choices(run, gguf_hub):
    assert_refused(run("pull", f"{REPOSITORY}:Q5_0"), "no GGUF model named Q5_0", "Q8_0, Q4_K_M, UD-Q2_K_XL")
    del gguf_hub.files["tiny-Q4_K_M.gguf"], gguf_hub.files[PARTS[1]]
    assert_refused(run(), f"write {REPOSITORY}:NAME")
    assert_refused(run("pull", f"{REPOSITORY}:Q8_0"), f"lacks the part {PARTS[1]}")
    assert not gguf_hub.downloads()


def test_safetensors_come_first_unless_a_quant_is_named(run, hub):
    assert_refused(run("pull", f"{REPOSITORY}:Q4_K_M"), "has no GGUF model")
    hub.files["tiny-Q4_K_M.gguf"] = b"GGUF"
    assert_whole(run(), hub)
    assert run("pull", f"{REPOSITORY}:Q4_K_M").stdout.endswith("/tiny-Q4_K_M.gguf\n")


def test_verify_checks_a_download_against_the_cache(run, gguf_hub):
    model = f"{REPOSITORY}:Q8_0"
    assert_refused(run("verify", model), "`pull` it first")
    first = Path(run("pull", model).stdout.strip())
    assert run("verify", model).stdout.count(": ok") == 2
    first.write_bytes(b"damaged")
    result = run("verify", first)
    assert result.returncode == 1 and f"{first.name}: differs" in result.stdout


def test_a_split_model_runs_from_the_cache(run, hub, pocket, tmp_path):
    pytest.importorskip("gguf")
    from gguf_writer import Model

    Model(pocket).write(tmp_path / "pocket-BF16.gguf", split_max_tensors=60)
    hub.files = {f"BF16/{part.name}": part.read_bytes() for part in tmp_path.glob("*.gguf")}
    assert len(hub.files) > 1
    for offline in "01":
        result = run("inspect", f"{REPOSITORY}:BF16", "--verify", HF_HUB_OFFLINE=offline)
        assert "No faults" in result.stdout, result.stderr
