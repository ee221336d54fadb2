"""Compares dense.jsonl and mixture.jsonl in a folder, and fails unless a balanced mixture wins."""

import json
import sys
from pathlib import Path
from typing import Any

LAST_STEPS = 100
LARGEST_LOAD = 1.5


def records(metrics: Path, field: str) -> list[Any]:
    lines = map(json.loads, metrics.read_text().splitlines())
    return [line[field] for line in lines if field in line]


def main(folder: Path) -> None:
    losses = {}
    for name in ("dense", "mixture"):
        metrics = folder / f"{name}.jsonl"
        losses[name] = records(metrics, "valid_loss")[-1]
        seconds = sum(records(metrics, "step_seconds"))
        print(f"{name}: validation loss {losses[name]:.3f} after {seconds:.0f} s")

    print(f"each expert's load over an even share, in the last {LAST_STEPS} steps:")
    steps = records(folder / "mixture.jsonl", "tokens_per_expert")[-LAST_STEPS:]
    largest = 0.0
    for layer, counts in enumerate(zip(*steps, strict=True)):
        totals = [sum(expert) for expert in zip(*counts, strict=True)]
        loads = [total * len(totals) / sum(totals) for total in totals]
        print(f"  layer {layer}:", *(f"{load:.2f}" for load in loads))
        largest = max(largest, *loads)
    if losses["mixture"] >= losses["dense"] or largest > LARGEST_LOAD:
        sys.exit("on this text the mixture did not win with its load balanced")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
