"""Running bevatron and the PyTorch baseline for the benchmarks, and comparing their times."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

BENCH = Path(__file__).resolve().parent
BEVATRON = os.environ.get("BEVATRON", str(BENCH.parent / "build" / "bevatron"))


@dataclass(frozen=True)
class Run:
    seconds: list[float]  # Of each step.
    peak_rss_mib: float  # Of the largest process.
    tensor_mib: float = 0  # The peak of the rank that held most.
    state_mib: float = 0  # Weights, gradients and optimizer state of the first rank.
    wall_seconds: float = 0
    log: str = ""

    @property
    def steady_seconds(self) -> float:
        """Of a step, leaving out the first, which faults its memory in."""
        return statistics.median(self.seconds[1:])


def train(flags: str, steps: int) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder) / "metrics.jsonl"
        command = [BEVATRON, "train", *flags.split(), "--train-iters", str(steps)]
        command += ["--eval-iters", "0", "--metrics-file", str(metrics)]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout is not None
            log = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        wall_seconds = time.perf_counter() - start
        memory = re.search(r"peak tensor memory\D+([\d.]+) MiB\D+([\d.]+) MiB", log)
        if status != 0 or memory is None:
            sys.exit(f"failed: {' '.join(command)}")
        lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    if any(line["skipped"] for line in lines):
        sys.exit(f"a skipped step would flatter the time of: {' '.join(command)}")
    seconds = [line["step_seconds"] for line in lines]
    rss_mib = usage.ru_maxrss / 1024
    return Run(seconds, rss_mib, float(memory[1]), float(memory[2]), wall_seconds, log)


@contextmanager
def pytorch(flags: str, script: str = "torch_step.py") -> Iterator[Callable[[int], Run]]:
    """Keeps a baseline process, compiled once, and gives a function that runs steps in it."""
    with subprocess.Popen(
        [sys.executable, str(BENCH / script), *flags.split()],
        env=os.environ | {"OMP_PROC_BIND": "true"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def run(steps: int) -> Run:
            assert process.stdin is not None and process.stdout is not None
            print(steps, file=process.stdin, flush=True)
            result = json.loads(process.stdout.readline())
            return Run(result["seconds"], result["peak_rss_mib"])

        yield run


def interleave(
    contenders: Mapping[str, Callable[[], float]], rounds: int
) -> dict[str, list[float]]:
    """Measures each contender once a round, so that a busy spell of the machine hits all alike."""
    results: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            results[name].append(measure())
    return results


def ratio(numerators: list[float], denominators: list[float]) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
