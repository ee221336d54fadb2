"""Times instruction tuning against transformers and PyTorch, on the same batches and cores.

The baseline pads each batch on the right to its longest record. That needs no attention mask, so
it keeps the fused causal kernel; it also has fused AdamW and no key-value cache. Both sides run in
fp32 and leave out their first step, and their losses must agree.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from runs import BEVATRON, interleave, ratio
from transformers import AutoModelForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "the a river stone north lamp red seven over under walks holds and then quietly".split()
LR = 1e-5
IGNORED = -100


@dataclass(frozen=True)
class Batch:
    tokens: torch.Tensor
    labels: torch.Tensor
    real_tokens: int


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=36)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--shortest", type=int, default=30)
    parser.add_argument("--longest", type=int, default=500)
    parser.add_argument("--answer-share", type=float, default=0.5)
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args()


def write_records(path: Path, arguments: argparse.Namespace) -> None:
    """Evenly spaced lengths. Each word is one token, and the plain format adds only the end."""
    draw = random.Random(0)
    spacing = (arguments.longest - arguments.shortest) / (arguments.records - 1)
    with path.open("w") as file:
        for number in range(arguments.records):
            length = round(arguments.shortest + number * spacing)
            words = [" " + word for word in draw.choices(WORDS, k=length - 1)]
            cut = round(len(words) * (1 - arguments.answer_share))
            record = {"prompt": "".join(words[:cut]), "completion": "".join(words[cut:])}
            print(json.dumps(record), file=file)


def bevatron(*words: str) -> str:
    result = subprocess.run([BEVATRON, *words], capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(result.stderr)
    return result.stdout


def padded(line: str) -> Batch:
    rows = json.loads(line)
    tokens, labels, mask = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows[key]], batch_first=True)
        for key in ("tokens", "labels", "loss_mask")
    )
    return Batch(tokens, labels.masked_fill(mask == 0, IGNORED), sum(map(len, rows["tokens"])))


def run_bevatron(flags: list[str], metrics: Path) -> list[tuple[float, float]]:
    """The seconds and the loss of each step."""
    metrics.unlink(missing_ok=True)
    training = f"--lr {LR} --lr-decay-style constant --weight-decay 0"
    training += " --hidden-dropout 0 --attention-dropout 0"
    bevatron("train", *flags, *training.split(), "--metrics-file", str(metrics))
    steps = map(json.loads, metrics.read_text().splitlines())
    return [(step["step_seconds"], step["loss"]) for step in steps]


def run_pytorch(folder: str, batches: list[Batch]) -> list[tuple[float, float]]:
    model: Any = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="sdpa"
    )
    optimizer = torch.optim.AdamW(model.train().parameters(), LR, weight_decay=0, fused=True)
    steps = []
    for batch in batches:
        start = time.perf_counter()
        logits = model(batch.tokens, use_cache=False).logits
        loss: Any = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch.labels.flatten())
        del logits
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        steps.append((time.perf_counter() - start, loss.item()))
    return steps


def main() -> None:
    arguments = parse_arguments()
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    losses: list[list[float]] = []
    with tempfile.TemporaryDirectory() as folder:
        data, metrics = Path(folder, "records.jsonl"), Path(folder, "metrics.jsonl")
        write_records(data, arguments)
        flags = ["--load", model, "--train-data", str(data), "--micro-batch-size"]
        flags += f"{arguments.batch} --finetune --dataset LLama-SFT --sft-template plain".split()
        flags += ["--epochs", "1"]
        batches = [padded(line) for line in bevatron("batches", "--json", *flags).splitlines()]

        def records_per_second(steps: list[tuple[float, float]]) -> float:
            losses.append([loss for _, loss in steps])
            return int(arguments.batch) * len(steps[1:]) / sum(seconds for seconds, _ in steps[1:])

        rates = interleave(
            {
                "bevatron": lambda: records_per_second(run_bevatron(flags, metrics)),
                "PyTorch": lambda: records_per_second(run_pytorch(model, batches)),
            },
            arguments.rounds,
        )

    gap = max(max(step) - min(step) for step in zip(*losses, strict=True))
    if gap > 1e-3:
        sys.exit(f"the losses differ by {gap:.1e}, so the two did not do the same work")
    real = sum(batch.real_tokens for batch in batches[1:])
    places = sum(batch.tokens.numel() for batch in batches[1:])
    print(
        f"{MODEL}, {len(batches) - 1} timed batches of {arguments.batch}, losses within {gap:.0e}"
    )
    print(f"{real} tokens, padded to {places} ({places / real:.2f}x)")
    for name, values in rates.items():
        print(f"{name:9} {statistics.median(values):.3f} records/s")
    print(f"ratio     {ratio(rates['bevatron'], rates['PyTorch'])}")


if __name__ == "__main__":
    main()
