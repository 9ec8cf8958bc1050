"""What a process holds, and whether that grows."""

import re
import shutil
import statistics
import subprocess
from dataclasses import dataclass
from pathlib import Path

MEMORY_SLACK_MIB = 8
MEMORY_SLACK_SHARE = 0.02
LAZY_SLACK = 4  # threads or descriptors that a library opens on its first use


@dataclass
class Usage:
    rss_mib: float
    threads: int
    descriptors: int
    gpu_mib: int | None  # None if nvidia-smi does not list the process

    def __str__(self) -> str:
        gpu = "" if self.gpu_mib is None else f", GPU {self.gpu_mib} MiB"
        return f"RSS {self.rss_mib:.1f} MiB, {self.threads} threads, {self.descriptors} descriptors{gpu}"


def gpu_mib(process_id: int) -> int | None:
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    listing = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    cards = re.findall(rf"^{process_id}, (\d+)$", listing, re.MULTILINE)
    return sum(map(int, cards)) if cards else None


def measure(process_id: int) -> Usage:
    process = Path(f"/proc/{process_id}")
    status = dict(re.findall(r"(\w+):\s+(\d+)", (process / "status").read_text()))
    # Pages of mapped files are the kernel's to drop, and come in as rare tokens are first used.
    rss_kib = int(status["VmRSS"]) - int(status.get("RssFile", 0))
    descriptors = len(list((process / "fd").iterdir()))
    return Usage(rss_kib / 1024, int(status["Threads"]), descriptors, gpu_mib(process_id))


def growth(samples: list[Usage]) -> list[str]:
    """Compares the last quarter of a run with the second. The first is for the caches to fill."""
    quarter = len(samples) // 4
    early, late = samples[quarter : 2 * quarter], samples[-quarter:]
    faults = []
    before, after = (statistics.median(sample.rss_mib for sample in part) for part in (early, late))
    print(f"Median RSS: {before:.1f} MiB in the second quarter, {after:.1f} MiB in the last")
    if after > before * (1 + MEMORY_SLACK_SHARE) + MEMORY_SLACK_MIB:
        faults.append("host memory grew")
    if samples[0].gpu_mib is not None:
        before, after = (max(sample.gpu_mib or 0 for sample in part) for part in (early, late))
        print(f"Most GPU memory: {before} MiB in the second quarter, {after} MiB in the last")
        if after > before:
            faults.append("GPU memory grew")
    else:
        print("GPU memory is not judged: nvidia-smi lists none for the server.")
    return faults


def leftovers(idle_before: Usage, idle_after: Usage) -> list[str]:
    extra = {
        "threads": idle_after.threads - idle_before.threads,
        "descriptors": idle_after.descriptors - idle_before.descriptors,
    }
    return [f"{count} {name} were left over" for name, count in extra.items() if count > LAZY_SLACK]
