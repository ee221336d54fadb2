"""Times the order of 100 million samples against megatron-core's, interleaved.

bevatron's time is the whole of `bevatron batches`. megatron-core is charged for its compiled helper
and NumPy's two shuffles alone. Needs `pip install --no-deps megatron-core`.
"""

import argparse
import importlib
import importlib.metadata
import json
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import ModuleType

import numpy as np
from numpy.typing import NDArray
from runs import BEVATRON, interleave, ratio

SEED = 1234
VOCABULARY = 50000


def megatron_helpers() -> ModuleType:
    """Imported by itself, since the package around it wants a GPU stack."""
    folder = importlib.metadata.distribution("megatron-core").locate_file("megatron/core/datasets")
    sys.path.append(str(folder))
    return importlib.import_module("helpers_cpp")


def write_data_set(prefix: Path, lengths: NDArray[np.int32], tokens: NDArray[np.uint16]) -> None:
    uint16_code = 8
    tokens.tofile(prefix.with_suffix(".bin"))
    with prefix.with_suffix(".idx").open("wb") as index:
        index.write(b"MMIDIDX\0\0")
        index.write(struct.pack("<QBQQ", 1, uint16_code, len(lengths), len(lengths) + 1))
        index.write(lengths.tobytes())
        index.write((2 * (np.cumsum(lengths, dtype=np.int64) - lengths)).tobytes())
        index.write(np.arange(len(lengths) + 1, dtype=np.int64).tobytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=100_000_000)
    parser.add_argument("--seq-length", type=int, default=1024)
    parser.add_argument("--documents", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    helpers, length = megatron_helpers(), arguments.seq_length
    random = np.random.default_rng(0)
    lengths = random.integers(1, 2 * length, arguments.documents, dtype=np.int32)
    tokens = random.integers(0, VOCABULARY, int(lengths.sum()), dtype=np.uint16)
    # Whole epochs, so that the last one is shuffled with the others.
    epochs = arguments.samples * length // len(tokens) + 1
    samples = (epochs * len(tokens) - 1) // length
    first_tokens = set()

    def theirs() -> float:
        start = time.perf_counter()
        shuffler = np.random.RandomState(SEED)
        documents = np.tile(np.arange(len(lengths), dtype=np.int32), epochs)
        shuffler.shuffle(documents)
        starts = helpers.build_sample_idx_int32(
            lengths, documents, length, epochs, len(tokens), True, 1
        )
        order = np.arange(samples, dtype=np.uint32)
        shuffler.shuffle(order)
        seconds = time.perf_counter() - start
        entry, offset = starts[order[0]]
        first_tokens.add(int(tokens[lengths[: documents[entry]].sum() + offset]))
        return seconds

    def ours(flags: str) -> float:
        flags += f" --tokenizer-type NullTokenizer --vocab-size {VOCABULARY} --seed {SEED}"
        flags += f" --seq-length {length} --train-samples {samples} --micro-batch-size 1"
        command = [BEVATRON, "batches", "--json", "--count", "1", "--split", "1,0,0"]
        start = time.perf_counter()
        result = subprocess.run([*command, *flags.split()], stdout=subprocess.PIPE, check=True)
        seconds = time.perf_counter() - start
        first_tokens.add(json.loads(result.stdout)["tokens"][0][0])
        return seconds

    with tempfile.TemporaryDirectory() as folder:
        write_data_set(Path(folder, "data"), lengths, tokens)
        fresh = f"--data-path {folder}/data"
        cached = f"{fresh} --data-cache-path {folder}/cache"
        ours(cached)
        seconds = interleave(
            {"megatron-core": theirs, "built": lambda: ours(fresh), "cached": lambda: ours(cached)},
            arguments.rounds,
        )
    if len(first_tokens) != 1:
        raise SystemExit("the two programs begin with different samples")
    best = ", ".join(f"{who} {min(times):.2f}" for who, times in seconds.items())
    print(f"{samples:,} samples: {ratio(seconds['megatron-core'], seconds['built'])}")
    print(f"best seconds: {best}")


if __name__ == "__main__":
    main()
