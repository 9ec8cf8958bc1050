"""Runs a server under mixed and hostile traffic, checks every reply, and checks that nothing grows.

The server must be faulty_bellows, which fails a step on SIGUSR1. For example:

    python3 bench/soak --seconds 1800 -- build/cpu/bin/faulty_bellows serve tests/data/pocket/model --host-gib 0.1
"""

import argparse
import collections
import json
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from questions import open_questions, pocket_questions
from traffic import API_KEY, CLIENT_SECONDS, Client, InjectedFailureError
from usage import Usage, growth, leftovers, measure

INJECTED_OUTCOME = "failed by injection"
SAMPLES = 60
SHORTEST_FOR_GROWTH_SECONDS = 120
SETTLE_SECONDS = 60
FAULTS_SHOWN = 20


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--clients", type=int, default=6)
    parser.add_argument(
        "--pause", type=float, default=2, help="a client's mean rest between requests, in seconds"
    )
    parser.add_argument("--inject-every", type=float, default=10, metavar="SECONDS")
    parser.add_argument(
        "--timeout", type=float, default=300, metavar="SECONDS", help="how long a client waits for the server"
    )
    parser.add_argument("--chats", type=int, default=60, help="how many different conversations there are")
    parser.add_argument("--turns", type=int, default=8, help="the most in one, of about 60 tokens each")
    parser.add_argument(
        "--random-weights", action="store_true", help="learn each answer from its first occurrence"
    )
    parser.add_argument("--log", type=Path, help="where the server's output goes")
    parser.add_argument("command", nargs="+", help="faulty_bellows serve MODEL [FLAGS]")
    return parser.parse_args()


def wait_for_port(server: subprocess.Popen[bytes], log: Path) -> int:
    while not (ready := re.search(r"Serving .* at http://\S+:(\d+)/v1", log.read_text())):
        if server.poll() is not None:
            sys.exit(f"The server ended before it was ready:\n{log.read_text()}")
        time.sleep(0.05)
    return int(ready[1])


class Soak:
    def __init__(self, options: argparse.Namespace, server: subprocess.Popen[bytes], port: int) -> None:
        self.options = options
        self.server = server
        make_questions = open_questions if options.random_weights else pocket_questions
        questions = make_questions(options.chats, options.turns)
        self.clients = [Client(port, questions, seed, options.timeout) for seed in range(options.clients)]
        self.stop = threading.Event()
        self.outcomes: list[str] = []
        self.faults: list[str] = []
        self.injections = 0

    def run(self) -> None:
        idle = measure(self.server.pid)
        print(f"Idle before: {idle}", flush=True)
        threads = [threading.Thread(target=self.act, args=[client], daemon=True) for client in self.clients]
        threads.append(threading.Thread(target=self.inject, daemon=True))
        for thread in threads:
            thread.start()
        samples = self.sample()
        self.stop.set()
        for thread in threads:
            thread.join()
        if self.server.poll() is not None:
            self.faults.append("the server died")
            return
        self.check_idle(idle)
        self.check_injections()
        if self.options.seconds >= SHORTEST_FOR_GROWTH_SECONDS:
            self.faults += growth(samples)
        else:
            print("The run is too short to tell whether memory grows.")

    def act(self, client: Client) -> None:
        while not self.stop.is_set():
            for activity in client.rng.sample(activities := client.activities(), len(activities)):
                if self.stop.wait(client.rng.uniform(0, 2 * self.options.pause)):
                    break
                try:
                    self.outcomes.append(activity())
                except InjectedFailureError:
                    self.outcomes.append(INJECTED_OUTCOME)
                except Exception as error:  # a reply of the wrong form can raise anything
                    self.faults.append(f"{activity.__name__}: {error!r}")
                    if len(self.faults) == 1:
                        print(f"The first fault: {self.faults[0]}", flush=True)
        client.close()

    def inject(self) -> None:
        while not self.stop.wait(self.options.inject_every):
            self.server.send_signal(signal.SIGUSR1)
            self.injections += 1

    def sample(self) -> list[Usage]:
        start = time.monotonic()
        samples = []
        for index in range(1, SAMPLES + 1):
            time.sleep(max(0, start + self.options.seconds * index / SAMPLES - time.monotonic()))
            if self.server.poll() is not None:
                break
            samples.append(measure(self.server.pid))
            if index % (SAMPLES // 10) == 0:
                tally = f"{len(self.outcomes)} done, {len(self.faults)} faults"
                print(f"{time.monotonic() - start:5.0f} s: {samples[-1]}; {tally}", flush=True)
        return samples

    def check_idle(self, before: Usage) -> None:
        """Every client has left, so the server should soon hold nothing for any."""
        deadline = time.monotonic() + SETTLE_SECONDS
        while True:
            status = json.loads(self.clients[0].fetch("/status"))
            time.sleep(0.2)
            after = measure(self.server.pid)
            faults = leftovers(before, after)
            faults += [
                f"{status[state]} requests are still {state}"
                for state in ("running", "waiting")
                if status[state]
            ]
            if not faults or time.monotonic() > deadline:
                break
        print(f"Idle after: {after}")
        self.faults += faults

    def check_injections(self) -> None:
        metrics = dict(
            re.findall(r"^bellows_(\S+) (\S+)$", self.clients[0].fetch("/metrics").decode(), re.MULTILINE)
        )
        failed_steps = int(float(metrics["failed_steps_total"]))
        names = (
            "steps_total",
            "parked_total",
            "prompt_tokens_total",
            "cached_tokens_total",
            "generated_tokens_total",
        )
        print(", ".join(f"{name} {metrics[name]}" for name in names))
        print(f"{self.injections} failures were ordered, and {failed_steps} steps failed")
        if not 0 < failed_steps <= self.injections:
            self.faults.append("the steps that failed are not those that were made to")


def main() -> int:
    options = parse_arguments()
    flags = ["--port", "0", "--api-key", API_KEY, "--client-seconds", str(CLIENT_SECONDS)]
    with tempfile.TemporaryDirectory() as folder:
        log = options.log or Path(folder) / "log"
        with (
            log.open("w") as output,
            subprocess.Popen([*options.command, *flags], stdout=output, stderr=output) as server,
        ):
            try:
                soak = Soak(options, server, wait_for_port(server, log))
                soak.run()
            finally:
                server.terminate()
        if server.returncode != 0:
            soak.faults.append(
                f"the server ended with status {server.returncode}:\n{log.read_text()[-4000:]}"
            )

    for outcome, count in sorted(collections.Counter(soak.outcomes).items()):
        print(f"{count:8,}  {outcome}")
    for fault in soak.faults[:FAULTS_SHOWN]:
        print(f"FAULT {fault}")
    print(f"{len(soak.faults)} faults")
    return 1 if soak.faults else 0


if __name__ == "__main__":
    sys.exit(main())
