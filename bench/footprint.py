"""Peak memory against PyTorch's, its growth with the sequence length, and the time to start."""

import statistics
from dataclasses import replace

from runs import pytorch, train
from shapes import SHAPES


def compare_peak(name: str) -> None:
    ours = train(f"{SHAPES[name].flags} --threads 2", 3).peak_rss_mib
    theirs = []
    for mode in ("", "--compile"):
        with pytorch(f"--shape {name} --stock-malloc {mode}") as run:
            theirs.append(run(2).peak_rss_mib)
    print(
        f"{name}: peak RSS {ours:.0f} MiB, {ours / min(theirs):.2f}x PyTorch's lowest "
        f"(eager {theirs[0]:.0f}, compiled {theirs[1]:.0f})",
        flush=True,
    )


def show_growth() -> None:
    for length in (1024, 5120, 10240):
        run = train(f"{replace(SHAPES['long'], seq=length).flags} --threads 2", 1)
        activations = run.tensor_mib - run.state_mib
        print(
            f"length {length}: peak RSS {run.peak_rss_mib:.0f} MiB, "
            f"activations {1024 * activations / length:.1f} KiB a token",
            flush=True,
        )


def show_start() -> None:
    seconds = [train(f"{SHAPES['S'].flags} --threads 2", 1).wall_seconds for _ in range(9)]
    print(
        f"S: launch, one step and exit take {statistics.median(seconds):.3f} s "
        f"({min(seconds):.3f} to {max(seconds):.3f})"
    )


if __name__ == "__main__":
    show_start()
    show_growth()
    compare_peak("G")
    compare_peak("L")
