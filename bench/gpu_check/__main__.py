"""Checks bevatron's results and speed on this machine's GPU, and writes one report."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from gpu_check import correctness, speed
from gpu_check.machine import CannotRunError, CheckError, Machine

CORRECTNESS_SHARE = 0.4  # Of the time, at most.
TITLES = {
    "cuda": "GPU check",
    "cpu": "Rehearsal of the GPU check on the CPU, whose speeds mean nothing",
}


@dataclass(frozen=True)
class Result:
    name: str
    outcome: str
    summary: str
    evidence: str
    seconds: float


def attempt(name: str, check: Callable[[], str]) -> Result:
    start = time.monotonic()
    try:
        outcome, text = "passed", check()
    except CannotRunError as reason:
        outcome, text = "not run", str(reason)
    except (CheckError, OSError, ValueError) as error:
        outcome, text = "FAILED", str(error)
    summary, _, evidence = text.partition("\n")
    return Result(name, outcome, summary, evidence, time.monotonic() - start)


@dataclass
class Report:
    """Its file is rewritten after every check, so an interrupted run leaves what it found."""

    file: Path
    title: str
    results: list[Result] = field(default_factory=list)

    def run(self, checks: Mapping[str, Callable[[], str]], at_once: int = 1) -> None:
        with ThreadPoolExecutor(at_once) as pool:
            for result in pool.map(attempt, checks, checks.values()):
                print(f"{result.outcome:<8}{result.name}: {result.summary}", flush=True)
                self.results.append(result)
                self.write("Unfinished.")

    def count(self, outcome: str) -> int:
        return sum(result.outcome == outcome for result in self.results)

    def write(self, verdict: str) -> None:
        lines = [f"# {self.title}", "", verdict, ""]
        lines += ["| Check | Outcome | Result | Seconds |", "|---|---|---|---|"]
        lines += [
            f"| {r.name} | {r.outcome} | {r.summary} | {r.seconds:.0f} |" for r in self.results
        ]
        for result in self.results:
            if result.evidence:
                lines += ["", f"## {result.name}", "", "```", result.evidence.rstrip(), "```"]
        self.file.write_text("\n".join(lines) + "\n")


def check_machine(machine: Machine, report: Report, peak_tflops: float | None) -> None:
    report.run({"machine": machine.survey, "data": partial(correctness.prepare_text, machine)})
    if report.count("FAILED") > 0:
        return
    end = machine.deadline
    machine.deadline -= (1 - CORRECTNESS_SHARE) * (end - time.monotonic())
    report.run(correctness.checks(machine), at_once=max(1, len(os.sched_getaffinity(0)) // 3))
    machine.deadline = end
    report.run(speed.checks(machine, peak_tflops))


def main() -> int:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses, at small sizes"
    )
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=7.75, help="checks fail after this long")
    parser.add_argument("--peak-tflops", type=float, help="for the MFU of a GPU that is not known")
    arguments = parser.parse_args()

    start = time.monotonic()
    report = Report(arguments.report, TITLES[arguments.device])
    try:
        report.write("Unfinished.")
    except OSError as error:
        parser.error(f"--report {arguments.report}: {error.strerror}")
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(arguments.device, Path(folder), start + 60 * arguments.minutes)
        check_machine(machine, report, arguments.peak_tflops)
    verdict = (
        f"{report.count('passed')} passed, {report.count('FAILED')} failed and "
        f"{report.count('not run')} not run, in {time.monotonic() - start:.0f} s."
    )
    report.write(verdict)
    print(f"{verdict} The report is {report.file}")
    return 1 if report.count("FAILED") > 0 else 0


if __name__ == "__main__":
    sys.exit(main())
