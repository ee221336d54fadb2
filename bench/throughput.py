"""Tokens per second against the better of PyTorch's eager and compiled modes, interleaved."""

import argparse
import statistics

from runs import interleave, pytorch, ratio, train
from shapes import SHAPES


def compare(name: str, threads: int, rounds: int) -> None:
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["S", "G", "L"], help=", ".join(SHAPES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for shape_name in arguments.shapes:
        compare(shape_name, arguments.threads, arguments.rounds)
