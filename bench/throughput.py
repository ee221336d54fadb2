"""Tokens per second against the better of PyTorch's eager and compiled modes, interleaved."""

import argparse
import statistics

from runs import interleave, pytorch, ratio, train
from shapes import SHAPES


def compare(name: str, threads: int, rounds: int) -> list[float]:
    """Prints the comparison, and returns each round's ratio."""
    shape = SHAPES[name]
    steps = 1 + max(2, round(2e11 / shape.flops_per_step))  # About a second's worth.
    baseline = f"--shape {name} --threads {threads}"
    flags = f"{shape.flags} --threads {threads}"
    with pytorch(baseline) as eager, pytorch(f"{baseline} --compile") as compiled:
        eager(1)
        compiled(1)
        seconds = interleave(
            {
                "bevatron": lambda: train(flags, steps).steady_seconds,
                "eager": lambda: eager(steps).steady_seconds,
                "compiled": lambda: compiled(steps).steady_seconds,
            },
            rounds,
        )
    median = {who: statistics.median(times) for who, times in seconds.items()}
    best = min("eager", "compiled", key=lambda who: median[who])
    rates = ", ".join(f"{who} {shape.tokens / time:,.0f}" for who, time in median.items())
    print(
        f"{name}: {ratio(seconds[best], seconds['bevatron'])} PyTorch; tokens per second: {rates}; "
        f"{shape.flops_per_step / median['bevatron'] / 1e9:.0f} GFLOP/s",
        flush=True,
    )
    return [theirs / ours for theirs, ours in zip(seconds[best], seconds["bevatron"], strict=True)]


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
    arguments = parser.parse_args()
    results = {s: compare(s, arguments.threads, arguments.rounds) for s in arguments.shapes}
    if arguments.chart:
        draw(results, arguments.chart)
