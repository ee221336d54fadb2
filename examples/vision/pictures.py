"""Draws pictures of six noisy colour tiles, and writes a LLaVA-style data set of them."""

import json
import random
import struct
import sys
import zlib
from pathlib import Path

QUESTION = "Which tile is red?"
SIDE, COLUMNS, ROWS = 28, 3, 2
RED = (200, 40, 40)
COLOURS = [RED, (40, 180, 40), (40, 40, 200), (200, 200, 40), (40, 200, 200), (200, 40, 200)]
NOISE = 40
TRAINING_PICTURES = 600

Tile = list[bytes]  # Rows of RGB pixels.


def draw_tile(colour: tuple[int, int, int], draw: random.Random) -> Tile:
    levels = [range(level - NOISE, level + NOISE + 1) for level in colour]
    rows = []
    for _ in range(SIDE):
        row = bytearray(3 * SIDE)
        for channel, choices in enumerate(levels):
            row[channel::3] = bytes(draw.choices(choices, k=SIDE))
        rows.append(bytes(row))
    return rows


def draw_tiles(draw: random.Random) -> tuple[list[Tile], int]:
    """The tiles in reading order, and the place of the red one, from 0."""
    colours = draw.sample(COLOURS, len(COLOURS))
    return [draw_tile(colour, draw) for colour in colours], colours.index(RED)


def save_png(tiles: list[Tile], path: Path) -> None:
    def chunk(kind: bytes, data: bytes) -> bytes:
        checksum = zlib.crc32(kind + data)
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", checksum)

    lines = b"".join(
        b"\0" + b"".join(tile[y] for tile in tiles[first : first + COLUMNS])
        for first in range(0, len(tiles), COLUMNS)
        for y in range(SIDE)
    )
    header = struct.pack(">IIBBBBB", COLUMNS * SIDE, ROWS * SIDE, 8, 2, 0, 0, 0)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(lines, 1)) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def answer_for(place: int) -> str:
    return str(place + 1)


def main() -> None:
    folder = Path(sys.argv[1])
    (folder / "pictures").mkdir()
    draw = random.Random(1)
    records = []
    for number in range(TRAINING_PICTURES):
        tiles, place = draw_tiles(draw)
        save_png(tiles, folder / "pictures" / f"{number}.png")
        turns = [
            {"from": "human", "value": f"<image>\n{QUESTION}"},
            {"from": "gpt", "value": answer_for(place)},
        ]
        records.append({"id": str(number), "image": f"{number}.png", "conversations": turns})
    (folder / "records.json").write_text(json.dumps(records, indent=1))


if __name__ == "__main__":
    main()
