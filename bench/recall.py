"""The recall of approximate indices against exact search, on the chunks of a text."""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

from runs import BEVATRON

SEARCHES = {
    "Flat": [""],
    "IVF64,Flat": ["--retro-query-nprobe 4", "--retro-query-nprobe 16"],
    "HNSW16": ["--retro-query-ef-search 16", "--retro-query-ef-search 256"],
    "OPQ16_64,IVF64_HNSW8,PQ16x4": ["--retro-query-nprobe 16"],
}


def bevatron(flags: str, *words: object) -> str:
    command = [BEVATRON, *flags.split(), *map(str, words)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def measure(text: Path, embedder: str, threads: int, work: Path) -> None:
    tokenizer = "--tokenizer-type ByteTokenizer"
    bevatron(f"preprocess --append-eod {tokenizer} --input", text, "--output-prefix", work / "d")
    project = ["--threads", threads, "--retro-project-dir", work / "project"]
    data = ["--data-path", work / "d_text_document", "--retro-embedder", embedder]
    run = "--seq-length 256 --micro-batch-size 64 --train-iters 1 --eval-iters 0"
    rows = []
    for index, efforts in SEARCHES.items():
        log = bevatron(
            f"retro build --split 1 {tokenizer} --retro-index-str {index}", *project, *data
        )
        chunks, size = re.findall(r"index: (\S+) chunks in .*, (.*)", log)[0]
        for effort in efforts:
            log = bevatron(f"retro query --overwrite {run} {effort}", *project)
            recall = re.findall(r"([\d.]+) at 1, ([\d.]+) at 20", log) or [("exact", "exact")]
            rows.append(f"| `{index}` | {size} | {effort} | {' | '.join(recall[0])} |")
    print(f"{chunks} chunks\n| Index | Size | Search | Recall at 1 | At 20 |", *rows, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--embedder", default="lexical", help="or a Hugging Face folder")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        measure(arguments.text, arguments.embedder, arguments.threads, Path(work))


if __name__ == "__main__":
    main()
