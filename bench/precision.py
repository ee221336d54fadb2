"""Speed and activation memory of the 16-bit types against fp32, and the cost of a short step."""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

from runs import interleave, ratio, train
from shapes import SHAPES

PRECISIONS = {"fp32": "", "bf16": "--bf16", "fp16": "--fp16 --loss-scale 1024"}


def write_curriculum(path: Path, length: int) -> None:
    schedule = {"difficulty": [length, 8 * length], "max_step": [100]}
    curriculum = {
        "enabled": True,
        "curriculum_type": "seqlen",
        "min_difficulty": length,
        "max_difficulty": 8 * length,
        "schedule_type": "fixed_discrete",
        "schedule_config": schedule,
    }
    path.write_text(json.dumps({"curriculum_learning": curriculum}))


def compare(name: str, folder: Path, rounds: int) -> None:
    write_curriculum(folder / "short.json", SHAPES[name].seq // 8)
    variants = PRECISIONS | {"short": f"--deepspeed --deepspeed_config {folder / 'short.json'}"}
    activations = {}

    def measure(variant: str) -> float:
        run = train(f"{SHAPES[name].flags} --threads 2 {variants[variant]}", 3)
        activations[variant] = run.tensor_mib - run.state_mib
        return run.steady_seconds

    seconds = interleave({variant: partial(measure, variant) for variant in variants}, rounds)
    for narrow in ("bf16", "fp16"):
        print(
            f"{name}, {narrow}: {ratio(seconds['fp32'], seconds[narrow])} fp32's speed, "
            f"{activations[narrow] / activations['fp32']:.2f}x its activation memory"
        )
    cost = ratio(seconds["short"], seconds["fp32"])
    print(f"{name}: a step at an eighth of the length costs {cost} a full one", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["G", "L"], help=", ".join(SHAPES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for shape_name in arguments.shapes:
            compare(shape_name, Path(scratch), arguments.rounds)
