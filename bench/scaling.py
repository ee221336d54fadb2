"""Two one-thread ranks against one on shape L, and the memory that each layout leaves a rank."""

import argparse
from dataclasses import replace
from functools import partial

from runs import interleave, ratio, train
from shapes import SHAPES

SHAPE = SHAPES["L"]
TENSOR = "--nproc 2 --tensor-model-parallel-size 2"
# The output layer costs as much as four layers, so the last stage gets that many fewer.
PIPELINE = "--nproc 2 --pipeline-model-parallel-size 2 --decoder-first-pipeline-num-layers 6"


def compare_speed(
    label: str, layout: str, micro_batch: int, global_batch: int, rounds: int
) -> None:
    flags = f"{replace(SHAPE, batch=micro_batch).flags} --global-batch-size {global_batch}"

    def measure(ranks: str) -> float:
        return train(f"{flags} --threads 1 {ranks}", 2).steady_seconds

    seconds = interleave({"one": partial(measure, ""), "two": partial(measure, layout)}, rounds)
    print(f"{label}: {ratio(seconds['one'], seconds['two'])} one rank", flush=True)


def show_memory() -> None:
    layouts = {
        "one rank": "",
        "DP 2": "--nproc 2",
        "DP 2, distributed optimizer": "--nproc 2 --use-distributed-optimizer",
        "TP 2": TENSOR,
        "TP 2, sequence parallel": f"{TENSOR} --sequence-parallel",
        "PP 2, 4 + 4 layers": "--nproc 2 --pipeline-model-parallel-size 2",
        "selective recomputation": "--recompute-activations",
        "full recomputation": "--recompute-granularity full --recompute-method uniform",
    }
    for label, layout in layouts.items():
        run = train(f"{SHAPE.flags} {layout}", 1)
        print(
            f"{label}: peak RSS {run.peak_rss_mib:.0f} MiB, tensors {run.tensor_mib:.0f} MiB, "
            f"of which weights, gradients and optimizer {run.state_mib:.0f} MiB",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    count = parser.parse_args().rounds
    compare_speed("DP 2", "--nproc 2", SHAPE.batch, 2 * SHAPE.batch, count)
    compare_speed("TP 2", TENSOR, SHAPE.batch, SHAPE.batch, count)
    compare_speed("PP 2, 8 microbatches of one row", PIPELINE, 1, 8, count)
    show_memory()
