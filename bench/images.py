"""Times the decoding and tiling of images against Pillow, on one core, with NVLM's settings.

bevatron's time is the whole `batches` command: start-up, reading the tars, text, checksums and
printing. Pillow is charged only for making normalised fp32 tiles of files that are already in
memory, on a grid that it is told. Both must give the same pixels.
"""

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import xxhash
from PIL import Image
from runs import BEVATRON, interleave, ratio

TILE, PATCH = 448, 14
MEAN = np.array([0.485, 0.456, 0.406], np.float32)[:, None, None]
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)[:, None, None]
FLAGS = (
    f"--vision-model-type internvit --img-h {TILE} --img-w {TILE} --patch-dim {PATCH} "
    "--pixel-shuffle --disable-vision-class-token --use-tiling --max-num-tiles 6 --use-thumbnail "
    "--decoder-seq-length 3200 --tokenizer-type ByteTokenizer --micro-batch-size 1 "
    "--train-iters 1 --num-workers 1 --json"
)
# The file's format and size, and its grid of tiles.
CASES = [
    ("jpeg", (640, 480), (3, 2)),
    ("jpeg", (1920, 1080), (2, 1)),
    ("jpeg", (4032, 3024), (3, 2)),
    ("png", (1024, 768), (3, 2)),
    ("webp", (1024, 768), (3, 2)),
]


def photo_like(kind: str, size: tuple[int, int]) -> bytes:
    """Noise at four scales, the coarser the stronger, as in natural images."""
    rng = np.random.default_rng(0)
    levels = np.zeros((size[1], size[0], 3), np.float32)
    for scale, weight in [(256, 0.6), (32, 0.25), (4, 0.11), (1, 0.04)]:
        layer = rng.integers(0, 256, (size[1] // scale + 1, size[0] // scale + 1, 3), np.uint8)
        levels += np.float32(weight) * np.asarray(Image.fromarray(layer).resize(size))
    file = io.BytesIO()
    Image.fromarray(levels.astype(np.uint8)).save(file, kind, quality=85)
    return file.getvalue()


def pillow_tiles(file: bytes, grid: tuple[int, int]) -> list[np.ndarray]:
    image = Image.open(io.BytesIO(file))
    whole = image.resize((grid[0] * TILE, grid[1] * TILE))
    corners = [(c * TILE, r * TILE) for r in range(grid[1]) for c in range(grid[0])]
    tiles = []
    for tile in [
        *(whole.crop((x, y, x + TILE, y + TILE)) for x, y in corners),
        image.resize((TILE, TILE)),
    ]:
        values = np.asarray(tile).transpose(2, 0, 1).astype(np.float32, order="C")
        values /= 255
        values -= MEAN
        values /= DEVIATION
        tiles.append(values)
    return tiles


def checksum(tile: np.ndarray) -> str:
    patches = tile.reshape(3, TILE // PATCH, PATCH, TILE // PATCH, PATCH).transpose(1, 3, 0, 2, 4)
    return xxhash.xxh3_64_hexdigest(patches.tobytes())


def compare(folder: Path, file: bytes, grid: tuple[int, int], count: int, rounds: int) -> str:
    (folder / "image").write_bytes(file)
    turns = [{"from": "human", "value": "What is it?"}, {"from": "gpt", "value": "Noise."}]
    (folder / "in.json").write_text(json.dumps([{"image": "image", "conversations": turns}]))

    def bevatron(arguments: str) -> bytes:
        command = [BEVATRON, *arguments.split()]
        return subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout

    bevatron("preprocess --input in.json --image-folder . --output-prefix set")
    batches = f"batches --data-path set {FLAGS} --global-batch-size"
    ours = [tile["xxh3"] for tile in json.loads(bevatron(f"{batches} 1"))["tiles"][0]]
    if ours != [checksum(tile) for tile in pillow_tiles(file, grid)]:
        sys.exit("the tiles differ from Pillow's")

    def bevatron_rate() -> float:
        start = time.perf_counter()
        bevatron(f"{batches} {count}")
        return count / (time.perf_counter() - start)

    def pillow_rate() -> float:
        start = time.perf_counter()
        for _ in range(count):
            pillow_tiles(file, grid)
        return count / (time.perf_counter() - start)

    rates = interleave({"bevatron": bevatron_rate, "Pillow": pillow_rate}, rounds)
    medians = " | ".join(f"{statistics.median(values):.1f}" for values in rates.values())
    return f"{len(ours)} | {medians} | {ratio(rates['bevatron'], rates['Pillow'])}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--megapixels", type=float, default=20, help="of files in each round")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print("| File | Tiles | bevatron, images/s | Pillow, images/s | Ratio |\n|---|---|---|---|---|")
    for kind, (width, height), grid in CASES:
        count = max(4, round(arguments.megapixels * 1e6 / (width * height)))
        with tempfile.TemporaryDirectory() as folder:
            file = photo_like(kind, (width, height))
            row = compare(Path(folder), file, grid, count, arguments.rounds)
        print(f"| {kind.upper()} {width} x {height} | {row} |", flush=True)


if __name__ == "__main__":
    main()
