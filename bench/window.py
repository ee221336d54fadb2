"""The time of attention in a sliding window, over that of full causal attention, interleaved.

The times are those of the attention ops, forward and backward, in the trace of a training run.
"""

import argparse
import json
import statistics
import tempfile
from functools import partial
from pathlib import Path

from runs import interleave, ratio, train
from shapes import Shape

HEADS = 4
STEPS = 3


def attention_seconds(flags: str) -> float:
    """Of a step, leaving out the first."""
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        train(f"{flags} --trace-file {trace}", STEPS)
        events = json.loads(trace.read_text())["traceEvents"]
    passes = [float(event["dur"]) for event in events if event["name"].startswith("attention")]
    assert len(passes) == 2 * STEPS
    return sum(passes[2:]) / (STEPS - 1) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--head-sizes", type=int, nargs="+", default=[64, 96, 256])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for size in arguments.head_sizes:
        shape = Shape("llama", 1, HEADS * size, 64, HEADS, 2, arguments.length, 1, 256)
        full = f"{shape.flags} --threads {arguments.threads}"
        window = f"{full} --window-size {arguments.window - 1},0"
        seconds = interleave(
            {
                "full": partial(attention_seconds, full),
                "window": partial(attention_seconds, window),
            },
            arguments.rounds,
        )
        times = ", ".join(f"{who} {statistics.median(each):.3f} s" for who, each in seconds.items())
        print(f"heads of {size}: {ratio(seconds['window'], seconds['full'])}; {times}", flush=True)


if __name__ == "__main__":
    main()
