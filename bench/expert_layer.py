"""Times the forward and backward passes of a mixture against the MLP of equal active size.

The model is little else: its attention has one head of 16 channels, and its vocabulary 256 ids. The
time of a microbatch is what one more adds to a step, which leaves the optimizer out.
"""

import argparse
import statistics
from functools import partial

from runs import interleave, ratio, train

MIXTURES = [(8, 2), (64, 8)]  # Experts, and those that a token chooses.
LENGTH = 64
MODEL = f"""--num-layers 1 --num-attention-heads 1 --kv-channels 16 --swiglu --disable-bias-linear
--normalization RMSNorm --position-embedding-type none --hidden-dropout 0 --attention-dropout 0
--mock-data --vocab-size 256 --seq-length {LENGTH} --lr 1e-6"""


def microbatch_seconds(flags: str, rows: int, more: int) -> float:
    few, many = (
        train(f"{flags} --micro-batch-size {rows} --global-batch-size {rows * count}", 4)
        for count in (1, 1 + more)
    )
    return (many.steady_seconds - few.steady_seconds) / more


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--precisions", nargs="+", choices=["fp32", "bf16"], default=["fp32", "bf16"]
    )
    parser.add_argument("--hidden", type=int, default=1024)
    parser.add_argument("--active-width", type=int, default=3072)
    parser.add_argument("--tokens-per-expert", type=int, default=512)
    parser.add_argument("--microbatches", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    for experts, chosen in MIXTURES:
        rows = arguments.tokens_per_expert * experts // chosen // LENGTH
        for precision in arguments.precisions:
            dense = f"{MODEL} --hidden-size {arguments.hidden} --threads {arguments.threads}"
            dense += f" --ffn-hidden-size {arguments.active_width}" + " --bf16" * (
                precision == "bf16"
            )
            mixture = f"{dense} --num-experts {experts} --moe-router-topk {chosen}"
            mixture += f" --moe-ffn-hidden-size {arguments.active_width // chosen}"
            mixture += " --moe-aux-loss-coeff 0.01"
            measure = partial(microbatch_seconds, rows=rows, more=arguments.microbatches)
            times = interleave(
                {"dense": partial(measure, dense), "mixture": partial(measure, mixture)},
                arguments.rounds,
            )
            print(
                f"{experts} experts, top {chosen}, {precision}: "
                f"{ratio(times['mixture'], times['dense'])} the dense layer's time, "
                f"which is {statistics.median(times['dense']):.3f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
