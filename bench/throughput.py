"""Tokens per second against PyTorch's quickest way on this machine, and the share of the peak.

Our fp32 meets its quickest fp32, on MKL or oneDNN. Our bf16 meets its quickest of any precision.
Each way is tried eagerly and compiled, and the two quickest then take turns with ours.
"""

import argparse
import re
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from runs import Run, interleave, pytorch, ratio, train
from shapes import SHAPES

OUR_PRECISIONS = {"fp32": "", "bf16": "--bf16"}
THEIR_FP32 = {"fp32 on MKL": "", "fp32 on oneDNN": "--onednn"}
# Without oneDNN's kernels for it, a step in bf16 takes twenty times as long.
THEIR_BF16 = {"bf16 autocast": "--bf16"} if torch.ops.mkldnn._is_mkldnn_bf16_supported() else {}
THEIR_WAYS = THEIR_FP32 | THEIR_BF16
THEIR_MODES = {"eager": "", "compiled": "--compile"}
PARTS = {
    "step": "whole step",
    "products": "matmul, [a-z ]+",
    "attention": "attention",
    "its backward": "attention, backward",
}


def choose_rivals(baseline: str, steps: int) -> dict[str, dict[str, str]]:
    """The names and flags of PyTorch's two quickest ways, by our precision."""
    seconds, flags = {}, {}
    for way, way_flags in THEIR_WAYS.items():
        for mode, mode_flags in THEIR_MODES.items():
            name = f"{mode} {way}"
            flags[name] = f"{baseline} {way_flags} {mode_flags}"
            with pytorch(flags[name]) as run:
                seconds[name] = min(run(steps).seconds)
    ranked = sorted(seconds, key=seconds.__getitem__)
    in_fp32 = [name for name in ranked if name.endswith(tuple(THEIR_FP32))]
    return {
        "fp32": {name: flags[name] for name in in_fp32[:2]},
        "bf16": {name: flags[name] for name in ranked[:2]},
    }


def share_of_peak(log: str, label: str) -> float:
    """In percent, from the profile, which holds each op against the units that it uses."""
    rows = re.findall(rf"^{label} +\d+ +([\d.]+) +[\d.]+% +[\d.]+ +(\d+)%", log, re.MULTILINE)
    return statistics.fmean([float(row[1]) for row in rows], [float(row[0]) for row in rows])


def shares_of_peak(logs: list[str]) -> str:
    shares = [
        f"{part} {statistics.median(share_of_peak(log, label) for log in logs):.0f}%"
        for part, label in PARTS.items()
    ]
    return f"of {re.findall('limits are (.*) and', logs[0])[0]}: {', '.join(shares)}"


def step_seconds(run: Callable[[int], Run], steps: int) -> float:
    return run(steps).steady_seconds


def compare(name: str, threads: int, rounds: int) -> dict[str, list[float]]:
    """Prints the comparison, and returns each round's ratio by our precision."""
    shape = SHAPES[name]
    steps = 1 + max(2, round(2e11 / shape.flops_per_step))  # About a second's worth.
    baseline = f"--shape {name} --threads {threads}"
    rivals = choose_rivals(baseline, max(2, steps // 2))
    logs: dict[str, list[str]] = {precision: [] for precision in OUR_PRECISIONS}

    def run_ours(precision: str, count: int) -> Run:
        flags = f"{shape.flags} --threads {threads} {OUR_PRECISIONS[precision]}"
        run = train(f"{flags} --timing-log-level 1", count)
        logs[precision].append(run.log)
        return run

    runs: dict[str, Callable[[int], Run]] = {p: partial(run_ours, p) for p in OUR_PRECISIONS}
    with ExitStack() as processes:
        for rival, flags in (rivals["fp32"] | rivals["bf16"]).items():
            runs[rival] = processes.enter_context(pytorch(flags))
            runs[rival](1)
        timers = {who: partial(step_seconds, run, steps) for who, run in runs.items()}
        seconds = interleave(timers, rounds)
    median = {who: statistics.median(times) for who, times in seconds.items()}
    ratios = {}
    for precision in OUR_PRECISIONS:
        best = min(rivals[precision], key=median.__getitem__)
        ratios[precision] = [t / o for t, o in zip(seconds[best], seconds[precision], strict=True)]
        print(
            f"{name}, {precision}: {ratio(seconds[best], seconds[precision])} PyTorch's {best}; "
            f"{shape.tokens / median[precision]:,.0f} against {shape.tokens / median[best]:,.0f} "
            f"tokens per second; {shares_of_peak(logs[precision])}"
        )
    print(f"{name}: bf16 is {ratio(seconds['fp32'], seconds['bf16'])} our fp32", flush=True)
    return ratios


def draw(ratios: dict[str, list[float]], file: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.bar(list(ratios), [statistics.median(r) for r in ratios.values()], color="#7aa6d6")
    for name, rounds in ratios.items():
        axes.plot([name] * len(rounds), rounds, "k.")
    axes.axhline(1, color="black", linewidth=1)
    axes.set(ylabel="times PyTorch's tokens per second", xlabel="shape (a dot per round)")
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["S", "G", "L"], help=", ".join(SHAPES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", help="draw the ratios into this image (needs matplotlib)")
    parser.add_argument("--chart-precision", choices=OUR_PRECISIONS, default="fp32")
    arguments = parser.parse_args()
    results = {s: compare(s, arguments.threads, arguments.rounds) for s in arguments.shapes}
    if arguments.chart:
        draw({s: r[arguments.chart_precision] for s, r in results.items()}, arguments.chart)
