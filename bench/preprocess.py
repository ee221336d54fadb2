"""Times `bevatron preprocess` against Hugging Face tokenizers, with GPT-2 BPE on the same cores.

bevatron's time is the whole command: start-up, parsing, tokenizing, writing and syncing. Hugging
Face is charged for its fastest batch call alone, on documents that are already in memory.

The same documents are also timed as zstd Parquet, and memory is measured in each form of file.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "openai-community/gpt2"
ROOT = Path(__file__).resolve().parents[1]
BATCH = 1000
FORMS = ["jsonl", "parquet", "arrow", "csv"]
STARTS = 40


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="UTF-8 text, with a document per paragraph")
    parser.add_argument("--bevatron", type=Path, default=ROOT / "build" / "bevatron")
    parser.add_argument("--megabytes", type=float, default=20, help="repeat the text to this size")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--before", type=Path, help="an earlier build, to compare start-up with")
    return parser.parse_args()


def write_corpus(folder: str, documents: list[str]) -> None:
    """In every form. The Parquet file is one row group, which is the hardest to stream."""
    with Path(folder, "corpus.jsonl").open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in documents)
    table = pa.table({"text": documents})
    pyarrow.parquet.write_table(
        table, f"{folder}/corpus.parquet", row_group_size=len(documents), compression="zstd"
    )
    pyarrow.csv.write_csv(table, f"{folder}/corpus.csv")
    with pa.ipc.new_stream(f"{folder}/corpus.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=BATCH)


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
    return f"{statistics.median(values):6.2f}  ({min(values):.2f} to {max(values):.2f})"


def ratios(above: list[float], below: list[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]


def report_start_up(programs: list[Path], folder: str) -> None:
    """Of a whole run on one record, with the programs taking turns."""
    Path(folder, "one.jsonl").write_text('{"text": "a"}\n')
    words = ["preprocess", "--input", f"{folder}/one.jsonl", "--output-prefix", f"{folder}/one"]
    words += ["--tokenizer-type", "ByteTokenizer", "--overwrite"]
    rounds = [[1e3 * time_bevatron([str(p), *words]) for p in programs] for _ in range(STARTS)]
    for program, times in zip(programs, zip(*rounds, strict=True), strict=True):
        print(f"one record, ms     {summary(list(times))}  {program}")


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
        command = [str(arguments.bevatron), "preprocess", "--output-prefix", f"{folder}/out"]
        command += ["--workers", str(arguments.workers)]
        command += ["--tokenizer-type", "GPT2BPETokenizer", "--overwrite"]
        command += ["--vocab-file", hf_hub_download(MODEL, "vocab.json")]
        command += ["--merge-file", hf_hub_download(MODEL, "merges.txt")]
        commands = {form: [*command, "--input", f"{folder}/corpus.{form}"] for form in FORMS}
        write_corpus(folder, documents * copies)
        ours: dict[str, list[float]] = {form: [] for form in FORMS}
        theirs = []
        for _ in range(arguments.rounds):
            seconds, tokens = time_hugging_face(documents * copies)
            theirs.append(size / seconds)
            for form in FORMS:
                ours[form].append(size / time_bevatron(commands[form]))
                if Path(folder, "out_text_document.bin").stat().st_size != 2 * tokens:
                    raise SystemExit(f"the two made different numbers of tokens from {form}")

        print(
            f"{size:.1f} MB of text, {arguments.workers} workers; median (range) of {len(theirs)}"
        )
        print(f"bevatron      MB/s {summary(ours['jsonl'])}")
        print(f"Hugging Face  MB/s {summary(theirs)}")
        print(f"ratio              {summary(ratios(ours['jsonl'], theirs))}")
        for form in FORMS[1:]:
            print(f"{form:8}time/jsonl {summary(ratios(ours['jsonl'], ours[form]))}")
        report_start_up([p for p in (arguments.bevatron, arguments.before) if p], folder)

        small_peaks = [peak_megabytes(commands[form]) for form in FORMS]
        write_corpus(folder, documents * 10 * copies)
        for form, small in zip(FORMS, small_peaks, strict=True):
            large = peak_megabytes(commands[form])
            print(f"{form:8}peak memory: {small:.0f} MB, and {large:.0f} MB at ten times the input")


if __name__ == "__main__":
    main()
