"""Embedding chunks with all-MiniLM-L6-v2 against transformers, interleaved, loading apart.

Both sides tokenize. transformers gets batches of texts of similar length, so it pads little.
"""

import argparse
import json
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from runs import BENCH, BEVATRON, interleave, ratio
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CHUNK_BYTES = 256  # About 64 tokens of English.
BATCH = 32


def bevatron(*words: object) -> str:
    command = [BEVATRON, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def read_chunks(count: int) -> list[str]:
    """The words of this repository's manual, as ASCII."""
    pages = " ".join(page.read_text() for page in sorted((BENCH.parent / "docs").rglob("*.md")))
    text = " ".join(re.findall(r"[A-Za-z]+[.,]?", pages))
    text *= count * CHUNK_BYTES // len(text) + 1
    return [text[at * CHUNK_BYTES :][:CHUNK_BYTES] for at in range(count)]


def compare(chunks: list[str], threads: int, rounds: int, work: Path) -> None:
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    expected = torch.empty(len(chunks), model.config.hidden_size)
    (work / "text.jsonl").write_text("".join(json.dumps({"text": c}) + "\n" for c in chunks))
    byte_flags = ["--tokenizer-type", "ByteTokenizer"]
    bevatron(
        "preprocess", "--input", work / "text.jsonl", "--output-prefix", work / "d", *byte_flags
    )

    @torch.inference_mode()
    def theirs() -> float:
        start = time.perf_counter()
        ids = tokenizer(chunks).input_ids
        order = sorted(range(len(chunks)), key=lambda at: len(ids[at]))
        for first in range(0, len(chunks), BATCH):
            rows = order[first : first + BATCH]
            batch = tokenizer.pad({"input_ids": [ids[at] for at in rows]}, return_tensors="pt")
            states = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
            expected[rows] = torch.nn.functional.normalize(states.sum(dim=1))
        return time.perf_counter() - start

    def ours() -> float:
        shutil.rmtree(work / "project", ignore_errors=True)
        flags = f"--split 1 --retro-gpt-chunk-length {CHUNK_BYTES} --threads {threads}".split()
        paths = ["--retro-project-dir", work / "project", "--data-path", work / "d_text_document"]
        log = bevatron("retro", "build", "--retro-embedder", folder, *paths, *byte_flags, *flags)
        return float(re.findall(r"embedding: \S+ chunks in ([\d.]+) s", log)[0])

    theirs()
    seconds = interleave({"transformers": theirs, "bevatron": ours}, rounds)
    (block,) = (work / "project/retrieval/embeddings").iterdir()
    difference = (load_file(block)["embeddings"] - expected).abs().max().item()
    if difference > 1e-4:
        raise SystemExit(f"the embeddings differ by {difference:.1e}")
    rates = ", ".join(f"{who} {len(chunks) / min(s):.0f}" for who, s in seconds.items())
    print(f"{ratio(seconds['transformers'], seconds['bevatron'])}; best chunks per second: {rates}")
    print(f"largest difference: {difference:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=256)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    with tempfile.TemporaryDirectory() as work:
        compare(read_chunks(arguments.chunks), arguments.threads, arguments.rounds, Path(work))


if __name__ == "__main__":
    main()
