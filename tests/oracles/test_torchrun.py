"""A job under the real torchrun trains as one rank does."""

import json
import subprocess
import sys

import pytest

FLAGS = """
    --mock-data --tokenizer-type NullTokenizer --vocab-size 100 --num-layers 2 --hidden-size 32
    --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16 --micro-batch-size 2
    --global-batch-size 4 --lr 0.01 --train-iters 4 --eval-iters 0
"""
TWO_RANKS = (
    "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
)


def losses_in(metrics):
    return [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]


def torchrun(executable, *flags):
    launcher = [sys.executable, "-m", "torch.distributed.run", *TWO_RANKS.split(), "--no-python"]
    command = [*launcher, executable, "train", *FLAGS.split(), *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def test_two_ranks_give_one_ranks_losses(bevatron, executable, tmp_path):
    alone, together = tmp_path / "alone.jsonl", tmp_path / "together.jsonl"
    bevatron("train", FLAGS, "--metrics-file", alone)
    result = torchrun(executable, "--tensor-model-parallel-size", "2", "--metrics-file", together)
    assert result.returncode == 0, result.stderr
    assert len(losses_in(alone)) == 4
    assert losses_in(together) == pytest.approx(losses_in(alone), rel=1e-4)


def test_an_error_is_printed_once(executable, tmp_path):
    result = torchrun(executable, "--metrics-file", tmp_path)
    assert result.returncode != 0
    errors = [line for line in result.stderr.splitlines() if line.startswith("error:")]
    assert len(errors) == 1
    assert str(tmp_path) in errors[0]
