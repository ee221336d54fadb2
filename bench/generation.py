"""Greedy generation with GPT-2 124M against transformers, interleaved, loading apart."""

import argparse
import json
import re
import subprocess
import time

import torch
from huggingface_hub import snapshot_download
from runs import BEVATRON, interleave, ratio
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = "The history of the particle accelerator begins with"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    folder = snapshot_download(
        "openai-community/gpt2", allow_patterns=["*.json", "merges.txt", "model.safetensors"]
    )
    model = AutoModelForCausalLM.from_pretrained(folder)
    prompt = AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt")
    outputs = set()

    def theirs() -> float:
        start = time.perf_counter()
        ids = model.generate(**prompt, max_new_tokens=arguments.tokens, do_sample=False)
        outputs.add(tuple(ids[0, -arguments.tokens :].tolist()))
        return time.perf_counter() - start

    def ours() -> float:
        flags = f"--temperature 0 --json --tokens {arguments.tokens} --threads {arguments.threads}"
        command = [BEVATRON, "generate", "--load", folder, "--prompt", PROMPT, *flags.split()]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        outputs.add(tuple(json.loads(result.stdout)["token_ids"]))
        return float(re.findall(r"tokens in ([\d.]+) s", result.stderr)[0])

    theirs()
    seconds = interleave({"transformers": theirs, "bevatron": ours}, arguments.rounds)
    if len(outputs) != 1:
        raise SystemExit("the two programs wrote different texts")
    rates = ", ".join(f"{who} {arguments.tokens / min(s):.1f}" for who, s in seconds.items())
    print(f"{ratio(seconds['transformers'], seconds['bevatron'])}; best tokens per second: {rates}")


if __name__ == "__main__":
    main()
