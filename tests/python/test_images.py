"""Images through the server and `chat`: dialects, reuse, batching and refusals."""

import base64
import functools
import json
import os
import re
import struct
import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import sighted
from conftest import SLOWDOWN
from sighted import data_url, encoded, picture, user

CHAT = "/v1/chat/completions"
PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
COUNT = "Count from 1 to 30"
NOTED = {"role": "assistant", "content": "Noted."}


@pytest.fixture(scope="module")
def model(pocket, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sighted")
    sighted.make_pocket(pocket, folder)
    return folder


@pytest.fixture(scope="module")
def seeing(serve, model):
    with serve(model, "--prefill-chunk", "64", "--ctx", "8192", "--host-gib", "1") as server:
        yield server


@functools.cache
def http():
    return httpx.Client(timeout=120 * SLOWDOWN, trust_env=False)


def post(server, path, body):
    response = http().post(server.url + path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def ask(server, *messages, **fields):
    """The reply's tokens with their log probabilities, and its usage."""
    options = {
        "temperature": 0,
        "enable_thinking": False,
        "max_tokens": 12,
        "logprobs": True,
        "top_logprobs": 3,
    }
    answer = post(server, CHAT, {"messages": messages} | options | fields)
    return answer["choices"][0]["logprobs"]["content"], answer["usage"]


def cached(usage):
    return usage["prompt_tokens_details"]["cached_tokens"]


def counter(server, name):
    return int(
        re.search(rf"^\w+_{name}_total (\d+)", http().get(f"{server.url}/metrics").text, re.MULTILINE)[1]
    )


def work(server):
    return counter(server, "images_decoded"), counter(server, "images_encoded")


def refusal(server, *messages):
    response = http().post(server.url + CHAT, json={"messages": messages, "stream": True, "max_tokens": 1})
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def test_the_three_dialects_make_one_prompt_of_images_in_messages_and_results(seeing):
    shown, taken = encoded(picture(256, 256, 1), "JPEG"), encoded(picture(256, 320, 2), "WEBP")
    call = {"name": "look", "arguments": "{}"}
    messages = [
        user("See", shown, "this"),
        {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": call}]},
        user("Taken", taken) | {"role": "tool", "tool_call_id": "c"},
    ]
    prompt = post(seeing, "/apply-template", {"messages": messages})["prompt"]
    first, second = (PLACEHOLDER.replace("<|image_pad|>", "<|image_pad|>" * count) for count in (64, 80))
    assert f"user\nSee{first}this<" in prompt
    assert f"<|result|>\nTaken{second}\n<|/result|>" in prompt

    def block(data):
        source = {"type": "base64", "media_type": "image/gif", "data": base64.encodebytes(data).decode()}
        return {"type": "image", "source": source}

    result = {"type": "tool_result", "tool_use_id": "c", "content": [sighted.part("Taken"), block(taken)]}
    anthropic = {
        "messages": [
            user("See", block(shown), "this"),
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
            user(result),
        ],
        "thinking": {"type": "disabled"},
    }

    def items(*given):
        return [
            {"type": "input_text", "text": x}
            if isinstance(x, str)
            else {"type": "input_image", "image_url": data_url(x)}
            for x in given
        ]

    responses = {
        "input": [
            {"role": "user", "content": items("See", shown, "this")},
            {"type": "function_call", "call_id": "c"} | call,
            {"type": "function_call_output", "call_id": "c", "output": items("Taken", taken)},
        ],
        "reasoning": {"effort": "none"},
    }

    before = work(seeing)
    paths = {"/v1/messages/count_tokens": anthropic, "/v1/responses/input_tokens": responses}
    counts = [post(seeing, path, body)["input_tokens"] for path, body in paths.items()]
    assert work(seeing) == before

    tokens = ask(seeing, *messages, max_tokens=1)[1]["prompt_tokens"]
    assert counts == [tokens, tokens]
    usage = post(seeing, "/v1/messages", anthropic | {"max_tokens": 1})["usage"]
    assert usage["cache_read_input_tokens"] == tokens - 1
    usage = post(seeing, "/v1/responses", responses | {"max_output_tokens": 16})["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] == tokens - 1
    assert work(seeing) == (before[0] + 2, before[1] + 2)
    assert http().get(f"{seeing.url}/status").json()["images"]


def test_an_image_in_the_history_is_neither_decoded_nor_encoded_again(seeing):
    history = [user(picture(384, 448, 3), "The code for Alice is 4821.")]
    first = ask(seeing, *history)[1]
    before = work(seeing)
    assert cached(ask(seeing, *history, NOTED, user("Hello"))[1]) >= first["prompt_tokens"] - 1
    assert work(seeing) == before
    ask(seeing, *history, NOTED, user(picture(256, 256, 4), "Hello"), n=2)
    assert work(seeing)[0] == before[0] + 1


def test_images_of_equal_size_share_no_prefix(seeing):
    image = picture(384, 448, 5)
    other = image.copy()
    other.putpixel((447, 383), (0, 0, 0))
    replies = [ask(seeing, user("Hi", each, COUNT)) for each in (image, other, image)]
    text = post(seeing, "/apply-template", {"messages": [user("Hi", image)], "enable_thinking": False})[
        "prompt"
    ]
    before_image = len(post(seeing, "/tokenize", {"content": text.split("<|image_pad|>")[0]})["tokens"])
    assert cached(replies[1][1]) <= before_image
    assert replies[1][0] != replies[0][0]
    assert cached(replies[2][1]) == replies[2][1]["prompt_tokens"] - 1
    assert replies[2][0] == replies[0][0]


def test_batching_speculation_and_parking_change_no_reply(serve, model, pocket, bellows, device):
    chats = [user(picture(256 + 32 * seed, 256, seed), "Count from 1 to 150") for seed in range(3)]
    flags = ["--ctx", "512", "--max-batch", "3", "--prefill-chunk", "64"]

    def reply(server, chat):
        return ask(server, chat, max_tokens=300, ignore_eos=True)

    with serve(model, *flags, "--no-lookup") as server:
        alone = [reply(server, chat)[0] for chat in chats]

    flags += ["--drafter", pocket.with_name("drafter"), "--mtp", pocket.with_name("mtp")]
    if device == "cpu":  # Less than the three need. A GPU's budget has too much else in it for that.
        command = [bellows, "plan", model, "--device", device, *flags, "--json"]
        plan = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        flags += [
            "--budget-gib",
            str((plan["gpu_bytes"] - 0.35 * plan["parts"]["caches"]["gpu_bytes"]) / (1 << 30)),
        ]
    with serve(model, *flags) as server, ThreadPoolExecutor(3) as pool:
        together = list(pool.map(functools.partial(reply, server), chats))
        assert device != "cpu" or counter(server, "parked") > 0
    assert [tokens for tokens, _ in together] == alone
    assert sum(usage["completion_tokens_details"]["accepted_prediction_tokens"] for _, usage in together) > 0


def test_two_ranks_see_what_one_does(serve, model):
    chat = user(picture(288, 256, 1), COUNT)
    replies = []
    for gpus in ("0", "0,0"):
        with serve(model, "--gpu", gpus, "--ctx", "512") as server:
            replies.append(ask(server, chat)[0])
    one, two = replies
    assert [each["token"] for each in two] == [each["token"] for each in one]
    assert [each["logprob"] for each in two] == pytest.approx([each["logprob"] for each in one], abs=0.035)


def test_a_conversation_comes_back_from_disk_unless_the_tower_has_changed(serve, model, pocket, tmp_path):
    flags = ["--ctx", "1024", "--session-dir", tmp_path / "sessions"]
    history = [user(picture(384, 448, 6), "The code for Alice is 4821.")]
    follow_up = [*history, NOTED, user(COUNT)]
    with serve(model, *flags) as server:
        expected, usage = ask(server, *follow_up)
    with serve(model, *flags) as server:
        tokens, again = ask(server, *follow_up)
        assert (tokens, cached(again)) == (expected, usage["prompt_tokens"] - 1)
        assert counter(server, "images_encoded") == 0
    sighted.make_pocket(pocket, tmp_path, seed=1)
    with serve(tmp_path, *flags) as server:
        ask(server, *follow_up)
        assert counter(server, "images_encoded") == 1


def test_a_placeholder_in_a_message_is_text(seeing):
    image = picture(256, 256, 7)
    plain, quoted = (ask(seeing, user(text, image), max_tokens=1)[1] for text in ("", PLACEHOLDER))
    assert 3 < quoted["prompt_tokens"] - plain["prompt_tokens"] <= len(PLACEHOLDER)


def link(url):
    return {"type": "image_url", "image_url": {"url": url}}


def test_what_cannot_be_taken_is_refused_with_the_reason(seeing, server):
    small = encoded(picture(8, 8))
    for messages, reason in [
        ([user(link(f"{seeing.url}/page/icon.svg"))], "fetches nothing"),
        ([user(link("picture.png"))], "not a data URL"),
        ([user(link("data:image/png;base64,*"))], "not valid base64"),
        ([user(link(7))], "image_url.url must be"),
        ([user(b"")], "is empty"),
        ([user(small, b"<svg/>")], "Image 2 of 2 is refused: it is not a PNG, JPEG, WebP, GIF or BMP"),
        ([user(picture(2, 402))], "over 200 times"),
        ([user({"type": "video_url", "video_url": {"url": data_url(small)}})], '"video_url"'),
        ([user(small) | {"role": "system"}, user("Hi")], "a system message"),
        ([user("Hi"), user(small) | {"role": "assistant"}], "an assistant's message"),
        ([user(*[small] * 1001)], "at most 1000"),
        ([user(*[small] * 128)], "longer than the model's context"),
    ]:
        assert reason in refusal(seeing, *messages)
    assert "only text is supported" in refusal(server, user(small))


def png(height, width, rows, *chunks, interlaced=False):
    """RGBA of 8 bits, with `rows` compressed already."""
    header = struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, interlaced)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in [b"IHDR" + header, *chunks, b"IDAT" + rows, b"IEND"]
    )


def zeros(mebibytes):
    """A zlib stream of them, which never ends."""
    packer = zlib.compressobj()
    first, next_one = (packer.compress(bytes(1 << 20)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return first + next_one * (mebibytes - 1)


def patched(data, at, replacement):
    return data[:at] + replacement + data[at + len(replacement) :]


def test_an_interlaced_png_with_gigabytes_of_metadata_is_read(seeing):
    # Of an image 1 wide and 2 high, the first pass has the upper pixel and the last the lower.
    rows = zlib.compress(b"\0\xff\0\0\xff\0\0\0\xff\xff")
    heavy = png(2, 1, rows, b"zTXtnote\0\0" + zeros(2048), b"iCCPname\0\0" + zeros(2048), interlaced=True)
    assert ask(seeing, user(heavy))[0] == ask(seeing, user(png(2, 1, rows)))[0]


def test_damaged_files_and_bombs_are_refused_within_bounded_memory(serve, model, monkeypatch):
    files = {kind: encoded(picture(200, 200), kind) for kind in ["PNG", "JPEG", "WEBP", "GIF", "BMP"]}
    scans = encoded(picture(64, 64), "JPEG", progressive=True)
    frame = files["JPEG"].index(b"\xff\xc0") + 5
    cases = [(data[: len(data) // 2], "cut short") for data in files.values()] + [
        (patched(files["PNG"], 5000, b"\xff" * 50), "as a PNG file"),
        (files["JPEG"][:2000] + b"\xff\xd9", "as a JPEG file"),
        (patched(files["JPEG"], frame - 4, b"\xc9"), "arithmetic-coded"),
        (patched(files["GIF"], 2000, b"\xff" * 900), "as a GIF file"),
        (png(60000, 60000, zeros(64)), "scale it down"),
        (patched(files["JPEG"], frame, b"\xf0\0\xf0\0"), "scale it down"),
        (patched(files["GIF"], 6, b"\xff" * 4), "scale it down"),
        (patched(files["WEBP"], 26, b"\xff\x3f\xff\x3f"), "scale it down"),
        (patched(files["BMP"], 18, struct.pack("<ii", 2**31 - 1, -(2**31))), "scale it down"),
        (png(1, 1, zeros(4096)), "more data than pixels"),
        (scans[:-2] + scans[scans.rindex(b"\xff\xda") : -2] * 2000 + b"\xff\xd9", "over 64 scans"),
        (patched(files["JPEG"], frame, b"\x20\0\x20\0"), "as a JPEG file"),
    ]
    # Each fills 200 MiB before its data runs out.
    cases += [(png(8192 - index, 8192, zeros(200)), "as a PNG file") for index in range(6)]

    # By default ASan holds back 256 MiB of freed memory, which would count here.
    monkeypatch.setenv("ASAN_OPTIONS", "quarantine_size_mb=16:" + os.environ.get("ASAN_OPTIONS", ""))
    with serve(model, "--ctx", "8192", "--host-gib", "0") as server, ThreadPoolExecutor(len(cases)) as pool:

        def peak_mebibytes():
            return (
                int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])
                >> 10
            )

        ask(server, user("Hello"))
        before = peak_mebibytes()
        messages = pool.map(lambda case: refusal(server, user(case[0])), cases)
        for message, (_, reason) in zip(messages, cases, strict=True):
            assert reason in message
        print(f"\n{len(cases)} at once raised the peak by {peak_mebibytes() - before} MiB")
        assert peak_mebibytes() - before < 350
        assert counter(server, "failed_steps") == 0
        ask(server, user(files["PNG"]))


def test_many_huge_canvases_are_refused_before_any_is_decoded(serve, pocket, tmp_path):
    sighted.make_pocket(pocket, tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(
        '{"max_pixels": 65536}'
    )  # so that they fit the context
    canvas = patched(encoded(picture(8, 8), "GIF"), 6, struct.pack("<HH", 8192, 8192))
    with serve(tmp_path, "--ctx", "2048", "--host-gib", "1") as server:
        assert "pixels in all" in refusal(server, user(*(canvas + bytes([n]) for n in range(17))))
        assert work(server) == (0, 0)


def test_chat_attaches_a_file_to_the_next_message(bellows, model, device, tmp_path):
    picture(256, 320).save(tmp_path / "a picture.png")

    def chat(lines):
        command = [bellows, "chat", model, "--device", device, "--ctx", "1024", "--max-tokens", "2"]
        return subprocess.run(command, input=lines, capture_output=True, text=True, check=False, cwd=tmp_path)

    result = chat("Hello\n/clear\n/image a\\ picture.png\n/image 'a picture.png'\nHello\n")
    plain, with_images = map(int, re.findall(r"(\d+) prompt tokens", result.stdout + result.stderr))
    assert with_images == plain + 2 * (80 + 2)
    result = chat(f"/image {model}/config.json\n")
    assert result.returncode != 0
    assert "not a PNG" in result.stderr
