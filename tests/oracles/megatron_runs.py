"""Small runs, their exports, and the process in which the megatron-core package takes them on."""

import contextlib
import importlib
import multiprocessing
import shlex
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from checkpoint_support import json_lines

ROOT = Path(__file__).resolve().parents[2]
GPT = """--num-layers 2 --hidden-size 16 --num-attention-heads 4 --ffn-hidden-size 32
--init-method-std 0.2 --hidden-dropout 0 --attention-dropout 0 --tokenizer-type ByteTokenizer"""
LLAMA = f"""{GPT} --swiglu --normalization RMSNorm --norm-epsilon 0.01 --disable-bias-linear
--position-embedding-type rope --rotary-base 500 --group-query-attention --num-query-groups 2
--untie-embeddings-and-output-weights"""
RUN = """--seq-length 16 --micro-batch-size 4 --split 100,0,0 --eval-iters 0 --lr 0.01
--min-lr 0.001 --lr-decay-style cosine --lr-warmup-iters 1 --adam-beta2 0.95 --weight-decay 0.1"""
YARN = """--position-embedding-type yarn --rotary-scaling-factor 4 --kv-channels 16
--yarn-original-max-position-embeddings 64 --yarn-beta-fast 4"""
LOCAL = "--transformer-impl local"
UNPADDED = "--make-vocab-size-divisible-by 1"


def call_trainer(name, *arguments):
    torch.compile = torch.jit.script = lambda function: function  # The import applies these.
    return getattr(importlib.import_module("megatron_core_trainer"), name)(*arguments)


@contextlib.contextmanager
def megatron_process():
    """Gives a function that calls those of megatron_core_trainer by name."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda *call: process.submit(call_trainer, *call).result()


def preprocess(bevatron, folder, *tokenizer):
    files = ["--input", ROOT / "LICENSE", "--output-prefix", folder / "text"]
    bevatron("preprocess", *files, *tokenizer)
    return ["--data-path", folder / "text_text_document"]


def train(bevatron, folder, *flags, saved=3):
    """Leaves the checkpoint of step `saved`. Returns the three batches and steps that follow."""
    run = [*flags, RUN, "--train-iters", saved + 3]
    metrics = folder.with_suffix(".jsonl")
    bevatron("train", *run, "--save", folder, "--save-interval", saved, "--metrics-file", metrics)
    fields = ["loss", "grad_norm", "load_balancing_loss", "seq_load_balancing_loss", "z_loss"]
    lines = json_lines(metrics.read_text())
    steps = [tuple(line[field] for field in fields if field in line) for line in lines]
    batches = json_lines(bevatron("batches --json", *run).stdout)
    return folder / f"iter_{saved:07}", batches[saved:], steps[saved:]


def export(bevatron, source, target, *flags):
    """The flags that the conversion says to give Megatron."""
    result = bevatron("convert --to megatron --load", source, "--save", target, *flags)
    return shlex.split(result.stdout.splitlines()[-1])


def value_of(flags, name):
    return flags[flags.index(name) + 1]


def rank_states(folder):
    files = sorted(folder.glob("*/mp_rank_*/model_optim_rng.pt"))
    return [torch.load(file, weights_only=False) for file in files]
