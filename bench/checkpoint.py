"""Times checkpoints of GPT-2 124M with Adam's state against plain file access, turn by turn.

The yardsticks move as many bytes through the same folder: one write and fsync from memory, and one
read into new memory with huge pages, which is what the trainer loads into. Loads are timed from the
page cache and from the disk. A read into memory that has been touched before is shown as well.
"""

import argparse
import json
import mmap
import os
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MIB = 1 << 20
TRAIN = """train --num-layers 12 --hidden-size 768 --num-attention-heads 12
    --max-position-embeddings 1024 --seq-length 8 --micro-batch-size 1 --mock-data
    --tokenizer-type NullTokenizer --vocab-size 50256 --lr 1e-4 --train-iters 2 --eval-iters 0"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bevatron", type=Path, default=ROOT / "build" / "bevatron")
    parser.add_argument("--folder", type=Path, help="on the disk to measure; needs 5 GB")
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


def run(*command: str | Path) -> tuple[str, int]:
    """The command's output and its peak resident bytes."""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        raise SystemExit(output)
    return output, usage.ru_maxrss * 1024


def train(bevatron: Path, verb: str, *flags: str | Path) -> float:
    """The seconds that the trainer reports for the checkpoint that it `verb`."""
    output, _ = run(bevatron, *TRAIN.split(), *flags)
    report = re.search(rf"{verb} checkpoint of iteration 1 .* in ([\d.]+) s", output)
    if report is None:
        raise SystemExit(f"no line says that a checkpoint was {verb}:\n{output}")
    return float(report[1])


def save(bevatron: Path, folder: Path) -> float:
    shutil.rmtree(folder, ignore_errors=True)
    os.sync()
    return train(bevatron, "saved", "--save", folder, "--save-interval=1", "--exit-interval=1")


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def evict(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def plain_write(path: Path, data: bytearray) -> float:
    path.unlink(missing_ok=True)
    os.sync()
    start = time.perf_counter()
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return time.perf_counter() - start


def new_memory(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def refresh_free_memory(size: int) -> None:
    """A virtual machine may hand idle pages to its host, and whoever runs next would pay for it."""
    with new_memory(size) as memory:
        memory[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)


def plain_read(path: Path, data: bytearray | mmap.mmap) -> float:
    start = time.perf_counter()
    with path.open("rb") as file:
        if file.readinto(data) != len(data):
            raise SystemExit(f"{path} is cut short")
    return time.perf_counter() - start


def report_conversions(bevatron: Path, checkpoint: Path, scratch: Path) -> None:
    described = json.loads(run(bevatron, "inspect", checkpoint, "--json")[0])
    largest = max(4 * rows * cols for rows, cols in (t["shape"] for t in described["tensors"]))
    print(f"convert's peak memory (the largest tensor has {largest / MIB:.0f} MiB):")
    for other in ("hf", "megatron"):
        there, back = scratch / other, scratch / "native"
        _, out = run(bevatron, "convert", "--load", checkpoint, "--save", there, "--to", other)
        _, home = run(bevatron, "convert", "--load", there, "--save", back, "--to", "native")
        print(f"  to {other}: {out / MIB:.0f} MiB; from {other}: {home / MIB:.0f} MiB")
        shutil.rmtree(there)
        shutil.rmtree(back)


def report_times(bevatron: Path, checkpoint: Path, plain: Path, rounds: int) -> None:
    size = sum(path.stat().st_size for path in files_in(checkpoint))
    data = bytearray(os.urandom(MIB)) * round(size / MIB)
    pairs: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def load() -> tuple[float, float]:
        refresh_free_memory(2 * len(data))
        ours = train(bevatron, "loaded", "--load", checkpoint)
        refresh_free_memory(2 * len(data))
        with new_memory(len(data)) as memory:
            return ours, plain_read(plain, memory)

    for _ in range(rounds):
        pairs["save"].append((save(bevatron, checkpoint), plain_write(plain, data)))
        ours, theirs = load()
        pairs["load, cached"].append((ours, theirs))
        pairs["the same, against touched memory"].append((ours, plain_read(plain, data)))
        evict([plain, *files_in(checkpoint)])
        pairs["load, from disk"].append(load())

    print(f"{size / MIB:.0f} MiB, medians of {rounds} rounds:")
    for name, times in pairs.items():
        ours, theirs = (statistics.median(column) for column in zip(*times, strict=True))
        ratios = sorted(a / b for a, b in times)
        print(
            f"  {name}: {ours:.3f} s against {theirs:.3f} s, {statistics.median(ratios):.2f}x "
            f"({ratios[0]:.2f}x to {ratios[-1]:.2f}x)"
        )


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        scratch = Path(name)
        checkpoint = scratch / "checkpoint"
        save(arguments.bevatron, checkpoint)
        # First, because a child's peak memory starts from this process's own.
        report_conversions(arguments.bevatron, checkpoint, scratch)
        report_times(arguments.bevatron, checkpoint, scratch / "plain", arguments.rounds)


if __name__ == "__main__":
    main()
