#!/usr/bin/env python3
"""Fills a server's whole context while its memory is sampled from outside."""

import argparse
import base64
import json
import random
import re
import struct
import subprocess
import sys
import tempfile
import threading
import zlib
from pathlib import Path
from typing import Any

from served import Answer, Server, random_words, serve

SAMPLE_MS = 20
REPLY_TOKENS = 256
# Enough earlier conversations that their saved points fill the host's pool.
EARLIER_CONVERSATIONS = 12
EARLIER_TOKENS = 5000
IMAGE_SIDE = 2048  # 4 megapixels, and 4,096 tokens


def host_bytes(process_id: int) -> int:
    """Resident memory that no file backs. Pinned memory is part of it."""
    fields = (line.split() for line in Path(f"/proc/{process_id}/status").read_text().splitlines())
    return sum(int(field[1]) * 1024 for field in fields if field[0] in ("RssAnon:", "RssShmem:"))


def noise_png(side: int) -> bytes:
    generator = random.Random(0)
    rows = b"".join(b"\0" + generator.randbytes(3 * side) for _ in range(side))
    header = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(rows, 1), b"IEND")
    )


def chat_with_image(server: Server, prompt_tokens: int) -> Answer:
    """The image comes last, so that the tower runs while the caches are at their fullest."""
    url = "data:image/png;base64," + base64.b64encode(noise_png(IMAGE_SIDE)).decode()

    def messages(text: str) -> list[Any]:
        parts = [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": url}}]
        return [{"role": "user", "content": parts}]

    with server.post("/tokenize", {"content": random_words(random.Random(0), prompt_tokens)}) as response:
        tokens = json.load(response)["tokens"]
    with server.post(
        "/detokenize", {"tokens": tokens[: prompt_tokens - server.count(messages(""))]}
    ) as response:
        text = json.load(response)["content"]
    return server.ask(messages(text), max_tokens=2 * REPLY_TOKENS)  # the context's end cuts it short


def fill(server: Server, context: int, with_image: bool) -> None:
    samples = [host_bytes(server.process_id)]
    done = threading.Event()

    def sample() -> None:
        while not done.wait(SAMPLE_MS / 1000):
            samples.append(host_bytes(server.process_id))

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    for seed in range(EARLIER_CONVERSATIONS):
        server.complete(EARLIER_TOKENS, 2, seed)
    if with_image:
        answer = chat_with_image(server, context - REPLY_TOKENS)
    else:
        answer = server.complete(context - REPLY_TOKENS, REPLY_TOKENS, EARLIER_CONVERSATIONS)
    drafts = answer.usage["completion_tokens_details"]
    print(
        f"reached token {answer.prompt_tokens + answer.reply_tokens:,}: "
        f"prefill {answer.wait:.1f} s, reply {answer.rate:.0f} tok/s, "
        f"{drafts['accepted_prediction_tokens']} drafts accepted and {drafts['rejected_prediction_tokens']} rejected"
    )
    done.set()
    sampler.join()
    print(f"host peak {max(samples) / 1e9:.2f} GB, mapped files apart")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags, such as --drafter and --mtp, go to the server."
    )
    parser.add_argument("program", help="the bellows program")
    parser.add_argument("model")
    parser.add_argument("--context", type=int, default=262_144)
    parser.add_argument("--with-image", action="store_true", help="end the prompt with a 4-megapixel image")
    arguments, flags = parser.parse_known_args()
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    with tempfile.TemporaryFile("w+") as listing:
        with subprocess.Popen([*query, f"--loop-ms={SAMPLE_MS}"], stdout=listing) as driver:
            try:
                with serve([arguments.program, "serve", arguments.model, *flags]) as server:
                    fill(server, arguments.context, arguments.with_image)
            finally:
                driver.terminate()
        listing.seek(0)
        samples = re.findall(rf"^{server.process_id}, (\d+)$", listing.read(), re.MULTILINE)
    if not samples:
        sys.exit("nvidia-smi lists no memory for the server. It does not under WSL, or in some containers.")
    peak = max(map(int, samples))
    print(f"GPU peak {peak:,} MiB ({peak / 1024:.2f} GiB), of {len(samples):,} samples")


if __name__ == "__main__":
    main()
