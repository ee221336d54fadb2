"""Ordering 100 million samples against megatron-core (from PyPI), interleaved.

bevatron's time is a whole `batches` command. megatron-core is charged only for building its three
arrays in memory.
"""

import argparse
import struct
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from megatron.core.datasets import gpt_dataset, helpers
from numpy.typing import NDArray
from runs import BEVATRON, interleave, ratio

SAMPLES, LENGTH, DOCUMENTS = 100_000_000, 1024, 10_000_000


def write_data_set(prefix: Path, sizes: NDArray[np.int32]) -> None:
    """The tokens are all zero, so the .bin file takes no space."""
    offsets = 2 * np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(sizes), len(sizes) + 1)
    starts = np.arange(len(sizes) + 1, dtype=np.int64)
    index = header + sizes.tobytes() + offsets[:-1].tobytes() + starts.tobytes()
    prefix.with_suffix(".idx").write_bytes(index)
    with prefix.with_suffix(".bin").open("wb") as tokens:
        tokens.truncate(int(offsets[-1]))


def time_megatron(sizes: NDArray[np.int32]) -> float:
    start = time.perf_counter()
    random = np.random.RandomState(1234)
    tokens = int(sizes.sum(dtype=np.int64))
    epochs = -(-(SAMPLES * LENGTH + 1) // tokens)
    documents = np.arange(len(sizes), dtype=np.int32)
    order = gpt_dataset._build_document_index(documents, epochs, random, False)
    count = len(helpers.build_sample_idx(sizes, order, LENGTH, epochs, tokens)) - 1
    gpt_dataset._build_shuffle_index(count, count, random)
    return time.perf_counter() - start


def time_bevatron(prefix: Path, *more: str) -> float:
    flags = (
        f"--data-path {prefix} --split 1 --tokenizer-type ByteTokenizer --seq-length {LENGTH} "
        f"--micro-batch-size 1 --train-samples {SAMPLES} --count 1 --json"
    )
    start = time.perf_counter()
    subprocess.run([BEVATRON, "batches", *flags.split(), *more], capture_output=True, check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    sizes = np.random.default_rng(0).integers(100, 5000, DOCUMENTS, dtype=np.int32)
    with tempfile.TemporaryDirectory() as folder:
        prefix = Path(folder) / "data"
        write_data_set(prefix, sizes)
        cached = partial(time_bevatron, prefix, "--data-cache-path", f"{folder}/cache")
        cached()
        seconds = interleave(
            {
                "megatron-core": partial(time_megatron, sizes),
                "bevatron": partial(time_bevatron, prefix),
                "cached": cached,
            },
            rounds,
        )
    best = ", ".join(f"{who} {min(times):.2f}" for who, times in seconds.items())
    print(f"{ratio(seconds['megatron-core'], seconds['bevatron'])}; best seconds: {best}")


if __name__ == "__main__":
    main()
