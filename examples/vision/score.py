"""Asks a trained model about new pictures, and fails unless it answers from what it sees."""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

from pictures import QUESTION, Tile, answer_for, draw_tiles, save_png

PICTURES = 200


def ask(bevatron: str, model: str, tiles: list[Tile]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        picture = Path(folder, "picture.png")
        save_png(tiles, picture)
        command = [bevatron, "generate", "--load", model, "--image", str(picture)]
        command += ["--prompt", QUESTION, "--temperature", "0", "--tokens", "4", "--threads", "1"]
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(result.stderr)
    return result.stdout.strip()


def share_right(answers: list[str], places: list[int]) -> float:
    right = [answer == answer_for(place) for answer, place in zip(answers, places, strict=True)]
    return sum(right) / len(right)


def main() -> None:
    bevatron, model = sys.argv[1:]
    draw = random.Random(2)
    pictures = [draw_tiles(draw) for _ in range(PICTURES)]
    places = [place for _, place in pictures]
    answers = [ask(bevatron, model, tiles) for tiles, _ in pictures]
    rotated = [ask(bevatron, model, tiles[-1:] + tiles[:-1]) for tiles, _ in pictures]

    own = share_right(answers, places)
    # All samples ask the same, so given the next one's picture a sample gets the next one's answer.
    swapped = share_right(answers[1:] + answers[:1], places)
    moved = share_right(rotated, [(place + 1) % len(tiles) for tiles, place in pictures])
    print(f"right on new pictures:           {own:6.1%} (at least 95%)")
    print(f"right given another's picture:   {swapped:6.1%} (at most 25%)")
    print(f"right with tiles moved one slot: {moved:6.1%} (at least 95%)")
    if own < 0.95 or swapped > 0.25 or moved < 0.95:
        sys.exit("error: the model has not learned to find the red tile")


if __name__ == "__main__":
    main()
