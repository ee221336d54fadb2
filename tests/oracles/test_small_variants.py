"""Flags of Megatron that change one detail of the decoder or of its update."""

import math

import pytest
import torch
from checkpoint_support import convert, json_lines, read_native, refusal
from megatron_runs import GPT, LLAMA

RUN = "--mock-data --seq-length 8 --micro-batch-size 2 --eval-iters 0 --save-interval 1"
STEP = "--train-iters 1 --lr 0.1 --lr-decay-style constant --weight-decay 0.5"
DECAY = "--apply-wd-to-qk-layernorm"


def weights_after(bevatron, folder, *flags):
    bevatron("train", RUN, *flags, "--save", folder)
    weights = convert(bevatron, folder, folder.with_suffix(".out"), "native", "--no-save-optim")
    return read_native(weights)[1]


@pytest.mark.parametrize(
    "model, flag",
    [
        (f"{LLAMA} --qk-layernorm", DECAY),
        (f"{GPT} --qk-layernorm", "--no-weight-decay-cond-type apply_wd_to_qk_layernorm"),
        (f"{LLAMA} --qk-norm-across-heads", DECAY),
    ],
    ids=["rms", "layer", "wide"],
)
def test_decay_reaches_the_norms_of_queries_and_keys_alone(bevatron, tmp_path, model, flag):
    plain = weights_after(bevatron, tmp_path / "plain", model, STEP)
    decayed = weights_after(bevatron, tmp_path / "decayed", model, STEP, flag)
    gains = [name for name in plain if name.endswith(("query_norm.weight", "key_norm.weight"))]
    assert len(gains) == 4
    for name, weight in plain.items():
        # AdamW takes lr x decay of the old value, which is 1 for a gain and 0 for a bias.
        expected = weight - 0.1 * 0.5 if name in gains else weight
        torch.testing.assert_close(decayed[name], expected, rtol=0, atol=1e-6)


def test_that_decay_belongs_to_its_run(bevatron, tmp_path):
    model = f"{LLAMA} --qk-layernorm"
    first = tmp_path / "first"
    weights_after(bevatron, first, model, STEP, DECAY)
    assert DECAY in refusal(bevatron, first, tmp_path / "out", "megatron", status=2)
    for name, start, kept in [("resumed", "", True), ("tuned", "--finetune", False)]:
        more = "--train-iters 2 --override-opt_param-scheduler"
        bevatron("train", RUN, STEP, more, "--load", first, start, "--save", tmp_path / name)
        assert (DECAY in bevatron("inspect", tmp_path / name).stdout) == kept


def test_embeddings_start_with_their_own_deviation(bevatron, tmp_path):
    model = f"{GPT} --untie-embeddings-and-output-weights --train-iters 1 --lr 0"
    plain = weights_after(bevatron, tmp_path / "plain", model)
    wide = weights_after(bevatron, tmp_path / "wide", model, "--embedding-init-method-std 1")
    assert wide["embedding.words.weight"].std().item() == pytest.approx(1, abs=0.05)
    for name, weight in plain.items():
        torch.testing.assert_close(wide[name], weight * (5 if name.startswith("embedding.") else 1))


def test_the_final_decay_may_follow_a_square_root(bevatron, tmp_path):
    schedule = """--train-iters 6 --lr 1 --min-lr 0.2 --lr-decay-style WSD --lr-wsd-decay-iters 4
    --lr-wsd-decay-style minus_sqrt"""
    metrics = tmp_path / "metrics.jsonl"
    bevatron("train", GPT, RUN, schedule, "--save", tmp_path / "run", "--metrics-file", metrics)
    rates = [line["lr"] for line in json_lines(metrics.read_text())]
    assert rates == pytest.approx([1 - 0.8 * math.sqrt(max(done - 2, 0) / 4) for done in range(6)])


def test_transformer_engines_gelu_is_the_tanh_form(bevatron, tmp_path):
    def first_matrix(name, *flags):
        weights = weights_after(bevatron, tmp_path / name, GPT, STEP, "--optimizer sgd", *flags)
        return weights["layers.0.mlp.up.weight"]

    tanh = first_matrix("tanh")
    assert not torch.equal(first_matrix("exact", "--no-bias-gelu-fusion"), tanh)
    assert torch.equal(first_matrix("te", "--no-bias-gelu-fusion --use-te-activation-func"), tanh)
