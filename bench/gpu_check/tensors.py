"""Reads the fp32 tensors of logits files and checkpoints."""

import json
import re
from array import array
from collections import defaultdict
from pathlib import Path

Tensors = dict[str, "array[float]"]  # Each is flat, row by row.


def read_safetensors(file: Path, prefix: str = "") -> Tensors:
    """The tensors whose names start with `prefix`, which is taken off."""
    stored = file.read_bytes()
    data = 8 + int.from_bytes(stored[:8], "little")
    tensors = {}
    for name, entry in json.loads(stored[8:data]).items():
        if name.startswith(prefix) and entry.get("dtype") == "F32":
            first, end = entry["data_offsets"]
            tensors[name.removeprefix(prefix)] = array("f", stored[data + first : data + end])
    return tensors


def read_mean_gradients(run: Path) -> Tensors:
    """Adam's running means, or SGD's momenta, in the newest checkpoint of a run on any layout."""
    rows = defaultdict(list)
    for shard in max(run.glob("iter_*")).glob("*.safetensors"):
        means = read_safetensors(shard, "adam_mean.") | read_safetensors(shard, "sgd_momentum.")
        for piece, values in means.items():
            name, _, place = piece.partition("[")
            top, bottom, left, *_ = [*map(int, re.findall(r"\d+", place or "0:1")), 0]
            width = len(values) // (bottom - top)
            for row in range(bottom - top):
                rows[name].append((top + row, left, values[row * width : (row + 1) * width]))
    return {
        name: array("f", b"".join(values.tobytes() for _, _, values in sorted(parts)))
        for name, parts in rows.items()
    }
