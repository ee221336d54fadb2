"""What a Retro step costs against the plain decoder's, with the gate shut and open."""

import argparse
from functools import partial

from runs import interleave, ratio, train
from shapes import Shape

# The proportions of Retro's fine-tuning script: 24 layers, of which 6 have cross-attention.
SHAPE = Shape("llama", 24, 128, 320, 2, 2, 1024, 2, 8000)
VARIANTS = {
    "plain": "",
    "gate 0": "--retro-add-retriever --retro-attention-gate 0",
    "gate 1": "--retro-add-retriever",
}


def measure(variant: str) -> float:
    return train(f"{SHAPE.flags} --threads 2 {VARIANTS[variant]}", 3).steady_seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    seconds = interleave({v: partial(measure, v) for v in VARIANTS}, parser.parse_args().rounds)
    for gate in ("gate 0", "gate 1"):
        print(f"{gate}: a step costs {ratio(seconds[gate], seconds['plain'])} the plain decoder's")
