"""Greedy generation, alone and in a batch, against transformers, interleaved, loading apart."""

import argparse
import json
import re
import statistics
import subprocess
import time
from functools import partial

import torch
from huggingface_hub import snapshot_download
from runs import BEVATRON, interleave, ratio
from transformers import AutoModelForCausalLM, AutoTokenizer

# No two prompts share their start, so the prefix cache has nothing to give.
SUBJECTS = (
    "Accelerators Bridges Comets Dictionaries Engines Forests Glaciers Harbours Islands Journals "
    "Kitchens Libraries Museums Novels Orchestras Railways"
)
PROMPTS = [f"{subject} have a history that begins with" for subject in SUBJECTS.split()]
TINY_RUN = (
    "train --mock-data --tokenizer-type NullTokenizer --vocab-size 8 --num-layers 1 "
    "--hidden-size 8 --num-attention-heads 1 --seq-length 8 --max-position-embeddings 8 "
    "--micro-batch-size 1 --train-iters 2 --lr 1e-3 --eval-iters 0 --timing-log-level 2"
)


def memory_limit(threads: int) -> float:
    """In bytes per second, as a profile of training measures it."""
    command = [BEVATRON, *TINY_RUN.split(), "--threads", str(threads)]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return float(re.findall(r"GFLOP/s and ([\d.]+) GB/s", log)[0]) * 1e9


def reading_limit() -> float:
    """The same for PyTorch's sum over 512 MiB, which writes nothing."""
    values = torch.ones(1 << 27)
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        values.sum()
        seconds.append(time.perf_counter() - start)
    return values.nbytes / min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    folder = snapshot_download(
        arguments.model, allow_patterns=["*.json", "merges.txt", "model.safetensors"]
    )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    texts: dict[str, set[tuple[int, ...]]] = {prompt: set() for prompt in PROMPTS}

    def tokens_of(prompts: list[str], outputs: list[list[int]]) -> int:
        count = 0
        for prompt, ids in zip(prompts, outputs, strict=True):
            end = ids.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in ids else None
            texts[prompt].add(tuple(ids[:end]))
            count += len(ids[:end])
        return count

    def theirs(prompts: list[str]) -> float:
        batch = tokenizer(prompts, return_tensors="pt", padding=True)
        start = time.perf_counter()
        ids = model.generate(**batch, max_new_tokens=arguments.tokens, do_sample=False)
        seconds = time.perf_counter() - start
        return tokens_of(prompts, ids[:, batch["input_ids"].shape[1] :].tolist()) / seconds

    def ours(prompts: list[str]) -> float:
        flags = f"--temperature 0 --tokens {arguments.tokens} --threads {arguments.threads}"
        flags += " --sft-template none --prompts-file -"
        result = subprocess.run(
            [BEVATRON, "generate", "--load", folder, *flags.split()],
            input="".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts),
            capture_output=True,
            text=True,
            check=True,
        )
        outputs = [json.loads(line)["token_ids"] for line in result.stdout.splitlines()]
        seconds = float(re.findall(r"tokens in ([\d.]+) s", result.stderr)[0])
        return tokens_of(prompts, outputs) / seconds

    theirs(PROMPTS[:1])
    rates = interleave(
        {
            "transformers, one": partial(theirs, PROMPTS[:1]),
            "bevatron, one": partial(ours, PROMPTS[:1]),
            "transformers, 16": partial(theirs, PROMPTS),
            "bevatron, 16": partial(ours, PROMPTS),
            "memory": partial(memory_limit, arguments.threads),
            "reading": reading_limit,
        },
        arguments.rounds,
    )
    if any(len(written) != 1 for written in texts.values()):
        raise SystemExit("a prompt got different texts")
    limits = {"memory limit": rates.pop("memory"), "plain sum": rates.pop("reading")}
    for name, values in rates.items():
        print(f"{name}: {statistics.median(values):.1f} tokens/s")
    one, many = rates["bevatron, one"], rates["bevatron, 16"]
    print(f"16 against one: {ratio(many, one)}")
    print(f"16 against transformers' 16: {ratio(many, rates['transformers, 16'])}")
    print(f"one against transformers' one: {ratio(one, rates['transformers, one'])}")

    # A token reads all weights but those of the tables that are only looked up.
    tables = {m.weight for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    tables.discard(model.get_submodule("lm_head").get_parameter("weight"))
    weight_bytes = sum(weight.nbytes for weight in model.parameters() if weight not in tables)
    read = [rate * weight_bytes for rate in one]
    print(f"one reads weights at {statistics.median(read) / 1e9:.1f} GB/s")
    for name, limit in limits.items():
        print(f"  of the {name}, {statistics.median(limit) / 1e9:.1f} GB/s: {ratio(read, limit)}")


if __name__ == "__main__":
    main()
