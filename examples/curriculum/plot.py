"""Draws validation loss against training time from with.jsonl and without.jsonl in a folder."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def curve(metrics: Path) -> tuple[list[float], list[float]]:
    """Seconds spent in training steps at each validation, and its loss."""
    elapsed = 0.0
    seconds, losses = [], []
    for record in map(json.loads, metrics.read_text().splitlines()):
        elapsed += record.get("step_seconds", 0)
        if "valid_loss" in record:
            seconds.append(elapsed)
            losses.append(record["valid_loss"])
    return seconds, losses


def main(folder: Path) -> None:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name in ("without", "with"):
        seconds, losses = curve(folder / f"{name}.jsonl")
        axes.plot(seconds, losses, marker=".", label=f"{name} the curriculum")
        print(f"{name} the curriculum: validation loss {losses[-1]:.3f} after {seconds[-1]:.1f} s")
    axes.set(xlabel="training time (s)", ylabel="validation loss at length 256")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(folder / "loss.png", dpi=110)
    print(f"wrote {folder / 'loss.png'}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
