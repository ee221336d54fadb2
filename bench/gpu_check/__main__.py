"""Checks bevatron's results and speed on this machine's GPU, and writes one report."""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpu_check.machine import SAMPLE_TEXT, Machine
from gpu_check.parts import all_checks
from gpu_check.report import Report
from gpu_check.runner import Runner
from gpu_check.survey import SURVEY

# Each process takes about 2 GiB of the GPU, beside PyTorch's two models.
MOST_JOBS = 12


def positive(text: str) -> float:
    if not float(text) > 0:
        raise ValueError(text)
    return float(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    add = parser.add_argument
    for flag, job in (("--only", "run just"), ("--skip", "leave out")):
        text = f"{job} these parts or checks, such as speed or ranks/nccl/tensor"
        add(flag, nargs="+", action="extend", default=[], metavar="NAME", help=text)
    add("--list", action="store_true", help="name the checks, and run none")
    add("--report", type=Path, default=Path("gpu-report.md"), help="the logs go beside it")
    add("--text", type=Path, default=SAMPLE_TEXT, metavar="FILE", help="plain text to train on")
    add("--torch-flags", default="", metavar="FLAGS", help="such as '--attention cudnn'")
    add("--peak-tflops", type=positive, help="for the MFU of a GPU that is not known")
    add("--minutes", type=positive, default=9, help="the whole run ends after this long")
    add("--patience", type=positive, default=1, help="multiplies each check's own time limit")
    add("--jobs", type=int, help="how many small checks run side by side")
    add("--rehearse", action="store_true", help="use small sizes, and PyTorch on the CPU")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu implies --rehearse")
    return parser


def is_among(name: str, parts: Sequence[str]) -> bool:
    return any(f"{name}/".startswith(f"{part.rstrip('/')}/") for part in parts)


def main() -> int:
    start = time.monotonic()
    parser = make_parser()
    asked = parser.parse_args()
    if not asked.text.is_file():
        parser.error(f"--text {asked.text}: there is no such file")
    if asked.jobs is not None and asked.jobs < 1:
        parser.error(f"--jobs {asked.jobs}: expected 1 or more")
    machine = Machine(
        device=asked.device,
        rehearsal=asked.rehearse or asked.device == "cpu",
        text=asked.text,
        torch_flags=asked.torch_flags,
        peak_tflops=asked.peak_tflops,
        patience=asked.patience,
    )

    checks = all_checks(machine)
    for part in asked.only + asked.skip:
        if not any(is_among(check.name, [part]) for check in checks):
            parts = ", ".join(dict.fromkeys(check.name.split("/")[0] for check in checks))
            parser.error(
                f"no check is named {part}; the parts are {parts}; --list has their checks"
            )
    checks = [
        check
        for check in checks
        if (not asked.only or is_among(check.name, asked.only))
        and not is_among(check.name, asked.skip)
    ]
    if not checks:
        parser.error("--skip leaves no check to run")
    if asked.list:
        print("\n".join(check.name for check in checks))
        return 0

    title = "Rehearsal of the GPU check, whose speeds mean nothing"
    names = [check.name for check in (SURVEY, *checks)]
    try:
        report = Report(asked.report, title if machine.rehearsal else "GPU check", names)
    except OSError as error:
        parser.error(f"--report {asked.report}: {error.strerror}")
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    jobs = asked.jobs or min(len(os.sched_getaffinity(0)), MOST_JOBS)
    with tempfile.TemporaryDirectory() as folder, suppress(KeyboardInterrupt):
        Runner(machine, report, Path(folder), start + 60 * asked.minutes).run(SURVEY, checks, jobs)
    return 0 if report.conclude(time.monotonic() - start) else 1


if __name__ == "__main__":
    sys.exit(main())
