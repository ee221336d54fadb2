"""TensorBoard's own reader opens a run's event files and finds the metrics file's numbers."""

import json
import math

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

RUN = """train --num-layers 1 --hidden-size 16 --num-attention-heads 2 --seq-length 8
    --micro-batch-size 2 --train-iters 6 --lr 1e-2 --mock-data --tokenizer-type ByteTokenizer
    --split 8,2,0 --eval-interval 2 --eval-iters 1"""
FP32 = 2.0**-23


@pytest.fixture
def train(bevatron, tmp_path):
    """Trains, and returns the scalars as {tag: [(step, value)]} and the metrics file's lines."""

    def run(*flags):
        folder, metrics = tmp_path / "events", tmp_path / "metrics.jsonl"
        bevatron(RUN, "--tensorboard-dir", folder, "--metrics-file", metrics, *flags)
        events = EventAccumulator(str(folder)).Reload()
        scalars = {
            tag: [(event.step, event.value) for event in events.Scalars(tag)]
            for tag in events.Tags()["scalars"]
        }
        return scalars, [json.loads(line) for line in metrics.read_text().splitlines()]

    return run


def series(lines, x, y):
    return [(line[x], pytest.approx(line[y], rel=FP32)) for line in lines if y in line]


def test_scalars_equal_the_metrics(train):
    scalars, lines = train("--log-validation-ppl-to-tensorboard --log-timers-to-tensorboard")
    assert len(scalars["lm loss"]) == 6
    assert scalars["lm loss"] == series(lines, "iteration", "loss")
    assert scalars["lm loss vs samples"] == series(lines, "consumed_samples", "loss")
    assert scalars["grad-norm"] == series(lines, "iteration", "grad_norm")
    assert scalars["iteration-time"] == series(lines, "iteration", "step_seconds")
    assert scalars["lm loss validation"] == series(lines, "iteration", "valid_loss")
    assert [value for _, value in scalars["lm loss validation ppl"]] == pytest.approx(
        [math.exp(line["valid_loss"]) for line in lines if "valid_loss" in line], rel=FP32
    )
    # As in Megatron, the plotted rate is the one that the next step uses.
    assert [value for _, value in scalars["learning-rate"][:-1]] == pytest.approx(
        [line["lr"] for line in lines if "lr" in line][1:], rel=FP32
    )


def test_a_mixture_adds_its_losses_and_loads(train):
    scalars, lines = train(
        "--num-experts 4 --moe-aux-loss-coeff 0.01 --moe-z-loss-coeff 0.001",
        "--moe-expert-capacity-factor 1",
    )
    for tag in ("load_balancing_loss", "z_loss", "dropped-tokens", "max-expert-load"):
        assert len(scalars[tag]) == 6
        assert scalars[tag] == series(lines, "iteration", tag.replace("-", "_"))


def test_a_curriculum_adds_lengths_and_token_axes(train, tmp_path):
    curriculum = {
        "enabled": True,
        "min_difficulty": 4,
        "max_difficulty": 8,
        "schedule_type": "fixed_discrete",
        "schedule_config": {"difficulty": [4, 8], "max_step": [2]},
    }
    config = tmp_path / "ds.json"
    config.write_text(json.dumps({"curriculum_learning": curriculum}))
    scalars, lines = train("--deepspeed --deepspeed_config", config)
    assert [value for _, value in scalars["curriculum_seqlen"]] == [4, 4, 8, 8, 8, 8]
    assert scalars["lm loss vs tokens"] == series(lines, "consumed_tokens", "loss")


def test_a_resumed_run_continues_the_same_curves(train, tmp_path):
    saving = ["--save", tmp_path / "run", "--load", tmp_path / "run", "--save-interval 100"]
    train(*saving, "--exit-interval 3")
    scalars, _ = train(*saving)
    assert [step for step, _ in scalars["lm loss"]] == [1, 2, 3, 4, 5, 6]
