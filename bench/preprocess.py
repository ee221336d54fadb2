"""Times `bevatron preprocess` against Hugging Face tokenizers, with GPT-2 BPE on the same cores.

bevatron's time is the whole command: start-up, parsing, tokenizing, writing and syncing. Hugging
Face is charged for its fastest batch call alone, on documents that are already in memory.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "openai-community/gpt2"
ROOT = Path(__file__).resolve().parents[1]
BATCH = 1000


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="UTF-8 text, with a document per paragraph")
    parser.add_argument("--bevatron", type=Path, default=ROOT / "build" / "bevatron")
    parser.add_argument("--megabytes", type=float, default=20, help="repeat the text to this size")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


def write_corpus(path: Path, documents: list[str], copies: int) -> None:
    lines = "".join(json.dumps({"text": text}) + "\n" for text in documents)
    with path.open("w") as file:
        for _ in range(copies):
            file.write(lines)


def peak_megabytes(command: list[str]) -> float:
    """Polls the kernel's high-water mark: getrusage would include this interpreter's own peak."""
    peak_kib = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if line.startswith("VmHWM:"):
                    peak_kib = int(line.split()[1])
            time.sleep(0.002)
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak_kib * 1024 / 1e6


def time_bevatron(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def time_hugging_face(documents: list[str]) -> tuple[float, int]:
    """Seconds and tokens. Like bevatron, it starts with an empty word cache."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.encode_special_tokens = True
    tokens = 0
    start = time.perf_counter()
    for at in range(0, len(documents), BATCH):
        tokens += sum(map(len, tokenizer.encode_batch_fast(documents[at : at + BATCH])))
    return time.perf_counter() - start, tokens


def summary(values: list[float]) -> str:
    return f"{statistics.median(values):6.1f}  ({min(values):.1f} to {max(values):.1f})"


def main() -> None:
    arguments = parse_arguments()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.workers])
    os.environ["RAYON_NUM_THREADS"] = str(arguments.workers)
    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    documents = [text for text in arguments.text.read_text("utf-8").split("\n\n") if text]
    once = sum(len(text.encode()) for text in documents) / 1e6
    copies = max(round(arguments.megabytes / once), 1)
    size = once * copies

    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus.jsonl")
        command = [str(arguments.bevatron), "preprocess", "--input", str(corpus)]
        command += ["--output-prefix", f"{folder}/out", "--workers", str(arguments.workers)]
        command += ["--tokenizer-type", "GPT2BPETokenizer", "--overwrite"]
        command += ["--vocab-file", hf_hub_download(MODEL, "vocab.json")]
        command += ["--merge-file", hf_hub_download(MODEL, "merges.txt")]
        write_corpus(corpus, documents, copies)
        ours, theirs = [], []
        for _ in range(arguments.rounds):
            ours.append(size / time_bevatron(command))
            seconds, tokens = time_hugging_face(documents * copies)
            theirs.append(size / seconds)
            if Path(folder, "out_text_document.bin").stat().st_size != 2 * tokens:
                raise SystemExit("the two made different numbers of tokens")
        small_peak = peak_megabytes(command)
        write_corpus(corpus, documents, 10 * copies)
        large_peak = peak_megabytes(command)

    print(f"{size:.1f} MB of text, {arguments.workers} workers; median (range) of {len(ours)}")
    print(f"bevatron      MB/s {summary(ours)}")
    print(f"Hugging Face  MB/s {summary(theirs)}")
    print(f"ratio              {summary([a / b for a, b in zip(ours, theirs, strict=True)])}")
    print(f"peak memory: {small_peak:.0f} MB, and {large_peak:.0f} MB at ten times the input")


if __name__ == "__main__":
    main()
