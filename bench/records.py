"""Times the rendering and tokenizing of chat records against transformers, on the same cores.

usage: python bench/records.py [--records N] [--template FILE] [--rounds N] TEXT

Records of two exchanges are cut from TEXT. bevatron reads the file, renders, tokenizes and finds
the answers. transformers does all but the last, through batched apply_chat_template in a process
for each core, and keeps nothing.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXECUTABLE = Path(__file__).resolve().parents[1] / "build" / "bevatron"
BATCH = 1000


def write_records(path: Path, text: Path, count: int) -> None:
    lines = [line for line in text.read_text().splitlines() if line.strip()]
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            start = rng.randrange(len(lines) - 8)
            said = [
                "\n".join(lines[start + a : start + b]) for a, b in ((0, 1), (1, 4), (4, 5), (5, 8))
            ]
            roles = ["user", "assistant"] * 2
            messages = [
                {"role": role, "content": words} for role, words in zip(roles, said, strict=True)
            ]
            file.write(json.dumps({"messages": messages}) + "\n")


def count_share(folder: str, template: str | None, records: Path, share: int, shares: int) -> int:
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    lines = records.read_text().splitlines()[share::shares]
    tokens = 0
    for start in range(0, len(lines), BATCH):
        batch = [json.loads(line)["messages"] for line in lines[start : start + BATCH]]
        ids = tokenizer.apply_chat_template(batch, chat_template=template, return_dict=False)
        tokens += sum(map(len, ids))
    return tokens


def count_with_transformers(folder: str, template: Path | None, records: Path) -> int:
    cores = len(os.sched_getaffinity(0))
    source = template.read_text() if template else None
    with multiprocessing.get_context("fork").Pool(cores) as pool:
        shares = [(folder, source, records, share, cores) for share in range(cores)]
        return sum(pool.starmap(count_share, shares))


def count_with_bevatron(folder: str, template: Path | None, records: Path) -> int:
    command = [
        str(EXECUTABLE),
        "batches",
        "--tokenizer-model",
        folder,
        "--train-data",
        str(records),
    ]
    command += ["--train-iters", "1", "--micro-batch-size", "1", "--seq-length", "4096"]
    command += ["--sft-template", str(template)] if template else []
    notes = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return int(re.findall(r"with ([\d,]+) tokens", notes)[0].replace(",", ""))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--template", type=Path, help="by default the model's own")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    files = ["config.json", "tokenizer.json", "tokenizer_config.json"]
    (folder,) = {str(Path(hf_hub_download(MODEL, name)).parent) for name in files}
    with tempfile.TemporaryDirectory() as scratch:
        records = Path(scratch) / "records.jsonl"
        write_records(records, arguments.text, arguments.records)
        ratios = []
        for _ in range(arguments.rounds):
            seconds, tokens = [], []
            for count in (count_with_bevatron, count_with_transformers):
                start = time.perf_counter()
                tokens.append(count(folder, arguments.template, records))
                seconds.append(time.perf_counter() - start)
            if tokens[0] != tokens[1]:
                raise SystemExit(f"bevatron has {tokens[0]} tokens, and transformers {tokens[1]}")
            ratios.append(seconds[1] / seconds[0])
            ours, theirs = seconds
            print(f"{tokens[0]:,} tokens: bevatron {ours:.1f} s, transformers {theirs:.1f} s")
    print(f"bevatron is {statistics.median(ratios):.1f}x as fast")


if __name__ == "__main__":
    main()
