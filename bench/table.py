#!/usr/bin/env python3
"""Measures Bellows on one GPU, and prints each figure beside its target and its floor, in Markdown.

The weights are synthetic, and the targets are for an H100. The seconds below are for that card too.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import load
from served import serve
from table_chart import chart
from table_trace import Breakdown, break_down

Record = dict[str, Any]

PARTS = {
    "plain": "the mixed build's prefill and plain step at each depth (40 s)",
    "drafts": "its 8-row step with the drafter and MTP, at the first and last depth (35 s)",
    "int4": "the INT4 build's 8-row step with MTP (6 s)",
    "http": "the INT4 build with 1, 16 and 48 requests through HTTP (45 s)",
    "products": "matrix products, beside cuBLAS and PyTorch's int4 kernel (25 s)",
    "breakdown": "the plain and the 8-row step by op (12 s)",
}
ON_GPU = ["--device", "cuda"]  # or else a machine without one would spend hours on its CPU
MIXED = ["synth:volundr-32b-mixed", *ON_GPU, "--budget-gib", "16", "--ctx", "262144"]
INT4 = ["synth:volundr-32b-int4", *ON_GPU]
DRAFTS = ["--drafter", "synth", "--mtp", "synth"]

STEP_TARGETS_MS = {
    "plain": {1024: 5.1, 219_000: 6.5},
    "drafts": {1024: 7.5, 219_000: 10.5},
    "int4": {1024: 7.9},
}
STEP_NAMES = {
    "plain": "Mixed, plain step",
    "drafts": "Mixed, 8-row step with drafter and MTP",
    "int4": "INT4, 8-row step with MTP",
}
HTTP_TARGETS = {16: 1400, 48: 2400}
PRODUCT_TARGETS_US = [(4, 1, 16, 36), (4, 48, 48, 55), (4, 128, 128, 110), (2, 1, 16, 24), (3, 1, 16, 30)]

# The weights that a prompt row meets: 54 delta-rule mixers, 18 attention mixers and 72 feed-forwards.
LAYER_WEIGHTS = 5120 * (54 * (16560 + 6144) + 18 * (14336 + 6144) + 72 * 3 * 17408)
PROMPT_ROWS = 2048


@dataclass
class Figure:
    work: str
    value: float
    unit: str
    target: float | None = None
    floor: float | None = None

    def cells(self) -> list[str]:
        def show(value: float | None) -> str:
            digits = {"tok/s": 0, "ms": 2}.get(self.unit, 1)
            return "" if value is None else f"{value:,.{digits}f} {self.unit}"

        verdict = ""
        if self.target is not None:
            met = self.value >= self.target if self.unit == "tok/s" else abs(self.value) <= self.target
            verdict = "met" if met else "missed"
        return [self.work, show(self.value), show(self.target), show(self.floor), verdict]


def markdown(head: list[str], rows: Iterable[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [head, ["---"] * len(head), *rows])


def json_lines(command: list[str]) -> list[Record]:
    return [json.loads(line) for line in subprocess.check_output(command, text=True).splitlines()]


def floor_seconds(step: Record) -> float:
    return float(step["bytes_per_step"] / step["read_gb_s"] / 1e9)


class Run:
    """Each part fills in its own results, and the tables show what there is."""

    def __init__(self, folder: Path, depths: list[int], torch_python: str) -> None:
        self.folder = folder
        self.program = str(folder / "bellows")
        self.depths = depths
        self.torch_python = torch_python
        self.steps: dict[str, list[Record]] = {}
        self.served: list[Figure] = []
        self.our_products: list[Record] = []
        self.other_products: list[Record] = []
        self.breakdowns: dict[str, Breakdown] = {}
        self.notes: list[str] = []

    def bench(self, flags: list[str], depths: Iterable[int]) -> list[Record]:
        return json_lines([self.program, "bench", *flags, "--json", "--depth", ",".join(map(str, depths))])

    def plain(self) -> None:
        self.steps["plain"] = self.bench(MIXED, self.depths)

    def drafts(self) -> None:
        self.steps["drafts"] = self.bench([*MIXED, *DRAFTS], sorted({self.depths[0], self.depths[-1]}))

    def int4(self) -> None:
        self.steps["int4"] = self.bench([*INT4, "--mtp", "synth"], [1024])

    def http(self) -> None:
        flags = [*INT4, "--ctx", "262144", "--max-batch", str(max(HTTP_TARGETS)), "--no-lookup"]
        with contextlib.redirect_stdout(sys.stderr), serve([self.program, "serve", *flags]) as server:
            rates = {requests: load.throughput(server, requests) for requests in (1, *HTTP_TARGETS)}
        for requests, target in HTTP_TARGETS.items():
            midway = load.PROMPT_TOKENS + load.REPLY_TOKENS // 2
            (step,) = self.bench([*flags, "--batch", str(requests), "--steps", "2"], [midway])
            work = f"INT4, {requests} requests through HTTP"
            floor = requests / floor_seconds(step)
            self.served.append(Figure(work, rates[requests][0], "tok/s", target, floor))
        difference = rates[1][1] / load.bench_rate(self.program, flags, 1) - 1
        self.served.append(Figure("One request through HTTP against `bench`", 100 * difference, "%", 3))

    def products(self) -> None:
        self.our_products = json_lines([str(self.folder / "cuda_linear_bench"), "--json"])
        shapes = sorted({f"{product['outputs']}x{product['inputs']}" for product in self.our_products})
        script = Path(__file__).with_name("torch_products.py")
        self.other_products = json_lines([self.torch_python, str(script), *shapes])
        if not self.other_products:
            self.notes.append("cuBLAS and PyTorch were skipped: --torch-python has no PyTorch with CUDA.")

    def breakdown(self) -> None:
        library = self.folder / "libtable_trace.so"
        if not library.exists():
            self.notes.append("The breakdown was skipped: this build found no CUPTI.")
            return
        environment = {**os.environ, "CUDA_INJECTION64_PATH": str(library.resolve())}
        for name, flags in {"Plain": MIXED, "8 rows": [*MIXED, *DRAFTS]}.items():
            command = [self.program, "bench", *flags, "--depth", "1024", "--steps", "24"]
            step, drafts = break_down(subprocess.check_output(command, env=environment, text=True))
            self.breakdowns[name] = step
            if drafts:
                self.breakdowns["Its drafts"] = drafts

    def step_figures(self) -> Iterator[Figure]:
        for part, steps in self.steps.items():
            for step in steps:
                work = f"{STEP_NAMES[part]}, depth {step['depth']:,}"
                target = STEP_TARGETS_MS[part].get(step["depth"])
                yield Figure(work, step["step_ms"], "ms", target, 1e3 * floor_seconds(step))

    def prefill_figures(self) -> Iterator[Figure]:
        rates = [
            PROMPT_ROWS
            * product["outputs"]
            * product["inputs"]
            / product["prompt_us"][str(PROMPT_ROWS)]
            * 1e6
            for product in self.our_products + self.other_products
            if "prompt_us" in product
        ]
        best = max(rates) / LAYER_WEIGHTS if rates else None
        for step in self.steps.get("plain", []):
            work = f"Mixed, prefill of {step['depth']:,} tokens"
            if step["depth"] == 219_000:
                yield Figure(work, step["prefill_s"], "s", 33, step["depth"] / best if best else None)
            else:
                yield Figure(
                    work, step["prefill_tok_s"], "tok/s", 8000 if step["depth"] == 8192 else None, best
                )

    def product_figures(self) -> Iterator[Figure]:
        plain = {product["bits"]: product for product in self.our_products if product["name"] == "plain"}
        for bits, least, most, target in PRODUCT_TARGETS_US if plain else []:
            worst = max(us for rows, us in plain[bits]["reply_us"].items() if least <= int(rows) <= most)
            counts = f"{most} rows" if least == most else f"the slowest of {least} to {most} rows"
            yield Figure(
                f"{bits}-bit product, 34816 × 5120, {counts}", worst, "µs", target, plain[bits]["floor_us"]
            )

    def product_table(self) -> str:
        counts = list(self.our_products[0]["reply_us"])
        rows = []
        for product in sorted(
            self.our_products + self.other_products, key=lambda p: (-p["outputs"], -p["inputs"])
        ):
            label = product.get("kernel") or f"Bellows {product['format']}, {product['name']}"
            prompt_us = product.get("prompt_us", {}).get(str(PROMPT_ROWS))
            times = [product.get("floor_us"), *(product["reply_us"][count] for count in counts), prompt_us]
            shape = f"{product['outputs']} × {product['inputs']}"
            rows.append([shape, label, *("" if us is None else f"{us:.1f}" for us in times)])
        return markdown(["Matrix", "Kernel, µs", "Floor", *counts, f"{PROMPT_ROWS:,} prompt rows"], rows)

    def breakdown_table(self) -> str:
        columns = self.breakdowns.values()
        ops = sorted({op for column in columns for op in column})
        ops.sort(key=lambda op: -sum(column[op].ms for column in columns if op in column))
        rows = [[op, *(str(column.get(op, "")) for column in columns)] for op in ops]
        rows.append(["In all", *(f"{sum(cost.ms for cost in column.values()):.2f}" for column in columns)])
        return markdown(["Mixed, depth 1,024: ms (launches)", *self.breakdowns], rows)

    def report(self) -> Iterator[str]:
        records = [step for steps in self.steps.values() for step in steps] + self.our_products
        if records:
            yield f"Synthetic weights on {records[0]['device']}, whose reads reach {records[0]['read_gb_s']:,.0f} GB/s.\n"
        figures = [*self.step_figures(), *self.served, *self.prefill_figures(), *self.product_figures()]
        if figures:
            yield markdown(
                ["Work", "Measured", "Target", "Floor", ""], (figure.cells() for figure in figures)
            )
        if self.our_products:
            yield self.product_table()
        if self.breakdowns:
            yield self.breakdown_table()
        yield from self.notes

    def chart(self) -> str:
        lines = {
            STEP_NAMES[part]: [(step["depth"], step["step_ms"]) for step in self.steps[part]]
            for part in ("drafts", "plain")
            if part in self.steps
        }
        floors = [(step["depth"], 1e3 * floor_seconds(step)) for step in self.steps["plain"]]
        title = f"Step time in ms: synthetic weights, {self.steps['plain'][0]['device']}"
        return chart(title, {**lines, "The plain step's floor": floors})


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {part:11}{what}" for part, what in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folder", type=Path, help="that holds the built programs, such as build/cuda/bin")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART")
    parser.add_argument(
        "--depths", type=load.counts, default=[1024, 8192, 32768, 219_000], help="such as 1024,8192"
    )
    parser.add_argument("--chart", type=Path, help="where to write step time against depth, as SVG")
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that has PyTorch")
    arguments = parser.parse_args()
    if not arguments.depths:
        parser.error("--depths needs a depth")
    if arguments.chart and "plain" not in arguments.only:
        parser.error("--chart needs the part plain")

    run = Run(arguments.folder, sorted(arguments.depths), arguments.torch_python)
    failed = False
    for part in arguments.only:
        start = time.monotonic()
        try:
            getattr(run, part)()
        except (OSError, ValueError, subprocess.CalledProcessError, SystemExit) as error:
            failed = True  # The other parts have had their GPU time, so they are still shown.
            run.notes.append(f"The part {part} failed: {error}")
        print(f"{part} took {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
    print("\n".join(run.report()))
    if arguments.chart and "plain" in run.steps:
        arguments.chart.write_text(run.chart())
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
