"""`eval --task` against lm-eval's transformers backend, interleaved. Only the scoring is timed."""

import argparse
import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ["HF_DATASETS_OFFLINE"] = "1"

import harness
import torch
from huggingface_hub import snapshot_download
from lm_eval.models.huggingface import HFLM
from runs import BEVATRON, interleave, ratio


def compare(arguments: argparse.Namespace, folder: str, model: Any, file: Path) -> None:
    flags = f"--json --task-limit {arguments.records} --threads {arguments.threads}"
    command = [BEVATRON, "eval", "--load", folder, "--task", str(file), *flags.split()]
    scores = {}

    def ours() -> float:
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        scores["bevatron"] = json.loads(result.stdout)
        return float(re.findall(r"tasks in ([\d.]+) s", result.stderr)[0])

    def theirs() -> float:
        layout, score = scores["bevatron"]["layout"], type(model)._loglikelihood_tokens
        spent = []

        def timed(*given: Any, **named: Any) -> Any:
            start = time.perf_counter()
            result = score(model, *given, **named)
            spent.append(time.perf_counter() - start)
            return result

        model._loglikelihood_tokens = timed
        with tempfile.TemporaryDirectory() as scratch:
            result = harness.evaluate(model, {layout: file}, Path(scratch), arguments.records)
        scores["lm-eval"] = result["results"][layout]
        return sum(spent)

    seconds = interleave({"bevatron": ours, "lm-eval": theirs}, arguments.rounds)
    print(f"{file.name}: {ratio(seconds['lm-eval'], seconds['bevatron'])}", end="")
    print("".join(f"; {who} {min(times):.2f} s" for who, times in seconds.items()))
    for metric in "acc", "acc_norm", "perplexity":
        if (expected := scores["lm-eval"].get(f"{metric},none")) is not None:
            print(f"  {metric}: {scores['bevatron'][metric]:.4f}, and lm-eval's {expected:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files", nargs="+", type=Path, help="JSON lines as the hub's sets have them"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--records", type=int, default=24)
    parser.add_argument("--batch-size", type=int, default=8, help="lm-eval's")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    folder = arguments.model
    if not Path(folder).exists():
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    model = HFLM(folder, device="cpu", dtype="float32", batch_size=arguments.batch_size)
    for file in arguments.files:
        compare(arguments, folder, model, file.resolve())


if __name__ == "__main__":
    main()
