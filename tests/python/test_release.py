"""The tarball, the installer and the container's scripts, used as a stranger would use them."""

import contextlib
import json
import re
import shlex
import shutil
import subprocess
import tarfile
from pathlib import Path

import httpx
import pytest
import yaml
from conftest import ROOT, SLOWDOWN, Server
from mock_hub import REPOSITORY, MockHub

SYSTEM_PATH = "/usr/bin:/bin"
DOCKER = ROOT / "deploy/docker"


def run(*command, status=0, **variables):
    """With no environment but a PATH and these variables."""
    environment = {"PATH": SYSTEM_PATH} | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(command, env=environment, cwd="/", capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stderr
    return result


def assert_answers(server):
    body = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0}
    reply = httpx.post(
        f"{server.url}/v1/chat/completions", json=body, trust_env=False, timeout=120 * SLOWDOWN
    ).json()
    assert reply["choices"][0]["message"]["content"].strip() == "Hello! I am Pocket. How can I help?"


@pytest.fixture(scope="module")
def tarball(bellows, tmp_path_factory):
    build, folder = bellows.parents[1], tmp_path_factory.mktemp("package")
    if not (build / "CPackConfig.cmake").exists():
        pytest.skip("BELLOWS_BIN is not in a build folder")
    cpack = re.search(r"^CMAKE_CPACK_COMMAND:\w+=(.*)", (build / "CMakeCache.txt").read_text(), re.MULTILINE)
    run(cpack[1], "--config", build / "CPackConfig.cmake", "-B", folder)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def unpacked(tarball, tmp_path_factory):
    folder = tmp_path_factory.mktemp("a folder with spaces")
    with tarfile.open(tarball) as archive:
        archive.extractall(folder, filter="data")
    return next(folder.iterdir())


def test_the_tarball_serves_with_its_own_libraries_and_the_systems(unpacked, pocket, device, tmp_path):
    command = ["env", "-i", unpacked / "bin/bellows", "serve", pocket, "--device", device, "--port", "0"]
    with contextlib.closing(Server(command, tmp_path / "log")) as server:
        assert_answers(server)
        maps = Path(f"/proc/{server.process.pid}/maps").read_text()
    loaded = {Path(path) for path in re.findall(r" (/.*\.so[.\d]*)$", maps, re.MULTILINE)}
    bundled = set((unpacked / "lib/bellows").iterdir())
    assert bundled <= loaded
    for library in loaded - bundled:
        assert re.match(r"/(usr/)?lib|/usr/local/nvidia", str(library))
        assert re.match(r"ld-|lib(c|crypto|cuda|dl|m|nvidia-.*|pthread|rt|zstd|z)[-.]", library.name)


def test_the_tarball_has_one_version_and_its_licences(unpacked, bellows):
    version = re.search(r"project\(bellows VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
    assert run(unpacked / "bin/bellows", "--version").stdout == f"bellows {version}\n"
    assert unpacked.name.startswith(f"bellows-{version}-")
    assert (unpacked / "bin/bellows").stat().st_size < bellows.stat().st_size  # stripped
    for package in ("fmt", "libstdcxx", "ncurses", "pcre2-static", "xgrammar"):
        texts = (unpacked / "share/doc/bellows/licenses" / package).iterdir()
        assert any("copyright" in text.read_text().lower() for text in texts), package


def test_the_tarball_downloads_with_the_systems_libcurl_or_asks_for_it(unpacked, tmp_path):
    files = {path.name: path.read_bytes() for path in (ROOT / "tests/data/golden/tiny-mixed").iterdir()}
    has_curl = "libcurl.so.4 " in run("/sbin/ldconfig", "--print-cache").stdout
    with contextlib.closing(MockHub(files)) as hub:
        command = [unpacked / "bin/bellows", "pull", REPOSITORY]
        result = run(*command, status=0 if has_curl else 1, HF_HOME=tmp_path, HF_ENDPOINT=hub.url)
    if has_curl:
        assert (Path(result.stdout.strip()) / "config.json").read_bytes() == files["config.json"]
    else:
        assert "needs libcurl.so.4" in result.stderr


def files_under(folder):
    return {path for path in folder.rglob("*") if path.is_symlink() or path.is_file()}


def publish(repository, tarball):
    """Commits a stand-in for the project, whose build notes its flag and gives the tarball at once."""
    script = repository / "scripts/package"
    script.parent.mkdir(parents=True, exist_ok=True)
    log = shlex.quote(str(repository.with_name("builds")))
    script.write_text(f'#!/bin/sh\necho "$1" >>{log}\necho {shlex.quote(str(tarball))}\n')
    script.chmod(0o755)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "--message", "Release"]):
        run(*git, *step)


def test_install_upgrade_and_uninstall_touch_nothing_of_the_users(tarball, tmp_path):
    home, repository = tmp_path / "my home", tmp_path / "repository"
    program, installer = home / ".local/bin/bellows", home / ".local/bin/bellows-install"
    publish(repository, tarball)
    run(ROOT / "install", "--cpu", f"file://{repository}", HOME=home)
    first = program.resolve()
    theirs = {first.with_name("notes"), home / ".local/bin/other", home / ".local/share/sessions"}
    for path in theirs:
        path.write_text("mine")

    publish(repository, repository / "scripts/package")  # no tarball
    assert "no program that runs" in run(installer, "--upgrade", status=1).stderr
    assert program.resolve() == first

    publish(repository, shutil.copy(tarball, tmp_path))
    run(installer, "--upgrade")
    assert (tmp_path / "builds").read_text() == 3 * "--cpu\n"
    assert not first.exists()
    assert run(program, "--version").stdout.startswith("bellows ")
    assert all(path.exists() for path in files_under(home))

    run(installer, "--uninstall")
    assert files_under(home) == theirs


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["/absent.tar.gz"], "no file"),
        (["file:///absent#main"], "cannot fetch main"),
        (["--upgrade"], "name a URL"),
        (["--uninstall"], "nothing is installed"),
        (["--gpu"], "no option"),
    ],
)
def test_the_installer_refuses_clearly(tmp_path, arguments, words):
    result = run(ROOT / "install", "--prefix", tmp_path, *arguments, status=1)
    assert re.fullmatch(rf"bellows: .*{words}.*", result.stderr.splitlines()[-1])
    assert not files_under(tmp_path)


def test_the_installer_leaves_another_program_of_its_name(tarball, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/bellows").write_text("mine")
    assert "in the way" in run(ROOT / "install", "--prefix", tmp_path, tarball, status=1).stderr
    assert (tmp_path / "bin/bellows").read_text() == "mine"


@pytest.mark.parametrize(
    ("given", "passed", "port"),
    [
        ("", "--host 0.0.0.0", ""),
        ("-m /m --jinja", "--host 0.0.0.0 -m /m --jinja", ""),
        ("--profile 24gb -- --port 80", "--host 0.0.0.0 --profile 24gb -- --port 80", "80"),
        ("serve /m --port 1 --port=2", "serve --host 0.0.0.0 /m --port 1 --port=2", "2"),
        ("--version", "--version", None),
        ("-V", "-V", None),
        ("plan /m", "plan /m", None),
    ],
)
def test_the_entry_point_opens_a_server_to_the_network(tmp_path, given, passed, port):
    (tmp_path / "bellows").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "bellows").chmod(0o755)
    result = run(DOCKER / "entrypoint", *given.split(), PATH=f"{tmp_path}:{SYSTEM_PATH}", TMPDIR=tmp_path)
    assert result.stdout.strip() == passed
    assert [path.read_text().strip() for path in tmp_path.glob("*-port")] == ([] if port is None else [port])


@pytest.mark.parametrize(
    ("given", "serving", "status"), [("", 30000, 0), ("", 8080, 0), ("", 80, 1), (80, 80, 0), (80, 8080, 1)]
)
def test_the_health_check_asks_the_port_that_was_given_or_implied(tmp_path, given, serving, status):
    (tmp_path / "curl").write_text(f'#!/bin/sh\ncase "$*" in *:{serving}/health) ;; *) exit 7 ;; esac\n')
    (tmp_path / "curl").chmod(0o755)
    (tmp_path / "bellows-port").write_text(f"{given}\n")
    run(DOCKER / "healthcheck", status=status, PATH=f"{tmp_path}:{SYSTEM_PATH}", TMPDIR=tmp_path)


@pytest.mark.skipif(not shutil.which("curl", path=SYSTEM_PATH), reason="curl is not installed")
def test_the_container_serves_agens_engines_arguments_and_is_healthy(bellows, pocket, tmp_path):
    start = ["env", "-i", f"PATH={bellows.parent}:{SYSTEM_PATH}", f"TMPDIR={tmp_path}", DOCKER / "entrypoint"]
    theirs = ["--model", pocket, "--tp", "1", "--", "--wctx", "6000", "--host", "127.0.0.1", "--port", "0"]
    with contextlib.closing(Server([*start, *theirs, "--device", "cpu"], tmp_path / "log")) as server:
        assert "serve --profile 16gb" in server.log
        assert_answers(server)
        (tmp_path / "bellows-port").write_text(server.url.rpartition(":")[2])  # what port 0 became
        run(DOCKER / "healthcheck", TMPDIR=tmp_path)
    assert server.process.returncode == 0
    run(DOCKER / "healthcheck", status=1, TMPDIR=tmp_path)


@pytest.fixture(scope="module")
def manifests():
    files = (ROOT / "deploy/kubernetes").iterdir()
    documents = (document for path in files for document in yaml.safe_load_all(path.read_text()))
    return {(document["kind"], document["metadata"]["name"]): document for document in documents}


def container(manifests, name):
    return manifests["Deployment", name]["spec"]["template"]["spec"]["containers"][0]


def test_the_endpoint_picker_finds_its_gauges(manifests, server):
    names = re.findall(r'-metric=(\w+)"', json.dumps(container(manifests, "bellows-picker")["args"]))
    metrics = httpx.get(f"{server.url}/metrics", trust_env=False).text
    assert len(names) == 3
    assert all(f"# TYPE {name} gauge\n" in metrics for name in names)


def test_the_route_leads_through_the_pool_to_the_replicas(manifests):
    pool = manifests["InferencePool", "bellows"]["spec"]
    labels = manifests["Deployment", "bellows"]["spec"]["template"]["metadata"]["labels"]
    picker = manifests["Service", pool["endpointPickerRef"]["name"]]["spec"]
    assert pool["selector"]["matchLabels"] == labels
    assert pool["targetPorts"][0]["number"] == container(manifests, "bellows")["ports"][0]["containerPort"]
    assert pool["endpointPickerRef"]["port"]["number"] == picker["ports"][0]["port"]
    for rule in manifests["HTTPRoute", "bellows"]["spec"]["rules"]:
        assert all((each.get("kind", "Service"), each["name"]) in manifests for each in rule["backendRefs"])


def test_the_program_takes_the_flags_that_are_deployed(bellows, manifests, tmp_path):
    compose = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]["bellows"]
    for command, _model, *flags in (container(manifests, "bellows")["args"], compose["command"]):
        flags = [re.sub(r"\$\{\w+:-(.*)\}", r"\1", flag) for flag in flags]
        result = run(bellows, command, tmp_path / "absent", *flags, "--port=0", status=1)  # not 2, for usage
        assert "absent" in result.stderr
