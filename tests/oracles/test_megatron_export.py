"""The megatron-core package computes and continues our exports, under the flags that we print."""

import json
import math

import pytest
import torch
from checkpoint_support import assert_same_tensors, convert, json_lines, read_native, refusal
from downloads import download
from megatron_runs import (
    GPT,
    LLAMA,
    LOCAL,
    ROOT,
    UNPADDED,
    YARN,
    export,
    preprocess,
    rank_states,
    train,
    value_of,
)


@pytest.fixture(scope="module")
def data(bevatron, tmp_path_factory):
    return preprocess(bevatron, tmp_path_factory.mktemp("data"), "--tokenizer-type ByteTokenizer")


@pytest.mark.parametrize("layers", ["", LOCAL])
def test_a_published_model_keeps_its_loss_with_padding(bevatron, megatron, tmp_path, layers):
    source = download(
        "distilbert/distilgpt2", "config.json", "model.safetensors", "tokenizer*.json"
    )
    run = ["--load", source, "--finetune", *preprocess(bevatron, tmp_path, "--load", source)]
    run += ["--seq-length 64 --micro-batch-size 1 --split 100,0,0 --train-iters 1 --lr 1e-4"]
    (batch,) = json_lines(bevatron("batches --json", *run).stdout)
    plain = "--eval-iters 0 --hidden-dropout 0 --attention-dropout 0"
    bevatron("train", *run, plain, "--metrics-file", tmp_path / "metrics.jsonl")
    ours = json.loads((tmp_path / "metrics.jsonl").read_text())["loss"]

    flags = export(bevatron, source, tmp_path / "the export", layers)
    assert rank_states(tmp_path / "the export")[0]["args"].padded_vocab_size == 50304
    assert megatron("evaluate", flags, batch) == pytest.approx(ours, abs=1e-3)


@pytest.mark.parametrize(
    "model",
    [
        GPT,
        f"{GPT} --no-bias-gelu-fusion --position-embedding-type none",
        f"{GPT} --squared-relu --position-embedding-type rope --rotary-percent 0.5",
        LLAMA,
        f"{LLAMA} --add-qkv-bias --rotary-interleaved --use-rope-scaling --kv-channels 16",
        f"{LLAMA} --qk-layernorm",
        f"{GPT} --qk-layernorm",
        f"{GPT} --qk-l2-norm --norm-epsilon 0.01 --position-embedding-type rope",
        f"{LLAMA} --window-size 4,0 --window-attn-skip-freq 2 --no-rope-freq [1,0]",
        f"{LLAMA} --attention-output-gate --add-qkv-bias --softmax-type learnable",
        f"{GPT} --quick-geglu --softmax-type off-by-one --window-size 2,0",
        f"{LLAMA} {YARN} --mscale 3 --mscale-all-dim 0.5 --no-yarn-correction-range-round-to-int",
    ],
    ids=[
        "gpt",
        "erf",
        "relu",
        "llama",
        "scaled",
        "qk-rms",
        "qk-layer",
        "qk-l2",
        "layers",
        "gate",
        "sinks",
        "yarn",
    ],
)
def test_a_run_goes_on_as_it_would_have(bevatron, megatron, tmp_path, data, model):
    saved, batches, ours = train(bevatron, tmp_path / "run", model, *data)
    flags = export(bevatron, saved, tmp_path / "out", LOCAL, UNPADDED)
    torch.testing.assert_close(megatron("train", flags, batches), ours, rtol=2e-5, atol=0)


def test_the_options_of_the_layers_come_back_from_any_layout(bevatron, tmp_path, data):
    options = """--window-size 4,0 --window-attn-skip-freq 2 --no-rope-freq [1,0]
    --attention-output-gate --add-qkv-bias --softmax-type learnable"""
    saved, _, _ = train(bevatron, tmp_path / "run", LLAMA, YARN, options, *data)
    layout = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
    export(bevatron, saved, tmp_path / "out", layout)
    index, tensors = read_native(convert(bevatron, tmp_path / "out", tmp_path / "back", "native"))
    first_index, first = read_native(convert(bevatron, saved, tmp_path / "first", "native"))
    assert index["model"] == first_index["model"]
    assert_same_tensors(tensors, first)


@pytest.mark.parametrize("model", [GPT, LLAMA], ids=["tied", "untied"])
def test_a_padded_run_goes_on_within_the_share_of_its_padding(
    bevatron, megatron, tmp_path, data, model
):
    saved, batches, ours = train(bevatron, tmp_path / "run", model, *data, saved=40)
    theirs = megatron("train", export(bevatron, saved, tmp_path / "out", LOCAL), batches)
    for (loss, _), (padded, _) in zip(ours, theirs, strict=True):
        assert 0 < padded - loss < math.log(384 / 257)


@pytest.mark.parametrize("through_native", [False, True])
def test_the_run_decides_precision_and_layers(bevatron, megatron, tmp_path, data, through_native):
    saved, batches, ours = train(bevatron, tmp_path / "run", LLAMA, *data, "--bf16", LOCAL)
    if through_native:  # Neither keeps the run's command line.
        saved = convert(bevatron, saved, tmp_path / "first", "megatron")
        saved = convert(bevatron, saved, tmp_path / "native", "native")
    flags = export(bevatron, saved, tmp_path / "out", UNPADDED)
    assert "--bf16" in flags and value_of(flags, "--transformer-impl") == "local"
    torch.testing.assert_close(megatron("train", flags, batches), ours, rtol=1e-2, atol=0)
    assert "--bf16" not in export(bevatron, saved, tmp_path / "weights", "--no-save-optim")


def test_tanh_gelu_without_biases_is_kept(bevatron, megatron, tmp_path, data):
    model = f"{GPT} --disable-bias-linear --openai-gelu --init-method-std 1"
    saved, batches, ours = train(bevatron, tmp_path / "run", model, *data)
    flags = export(bevatron, saved, tmp_path / "out", LOCAL, UNPADDED)
    assert megatron("evaluate", flags, batches[0]) == pytest.approx(ours[0][0], rel=1e-6)


def test_only_local_layers_count_steps_for_each_parameter(bevatron, tmp_path, data):
    saved, _, _ = train(bevatron, tmp_path / "run", GPT, *data)
    assert value_of(export(bevatron, saved, tmp_path / "out"), "--transformer-impl") != "local"
    (state,) = rank_states(tmp_path / "out")
    assert list(state["optimizer"]["state"][0]) == ["exp_avg", "exp_avg_sq"]


def test_padding_is_the_mean_row_on_every_rank_and_stage(bevatron, tmp_path, data):
    saved, _, _ = train(bevatron, tmp_path / "run", GPT, *data)
    layout = "--tensor-model-parallel-size 4 --pipeline-model-parallel-size 2 --bf16"
    export(bevatron, saved, tmp_path / "out", layout)
    states = rank_states(tmp_path / "out")
    for stage, name, place in (0, "embedding.word_embeddings", 0), (1, "output_layer", -1):
        ranks = [state["optimizer"] for state in states[stage::2]]
        masters = torch.cat([rank["fp32_from_fp16_params"][0][place] for rank in ranks])
        torch.testing.assert_close(masters[257:], masters[:257].mean(0).expand(255, -1))
        weights = torch.cat([state["model"][name + ".weight"] for state in states[stage::2]])
        assert torch.equal(weights, masters.bfloat16())
        adam = ranks[-1]["optimizer"]
        moments = adam["state"][adam["param_groups"][0]["params"][place]]
        assert not moments["exp_avg"].any() and not moments["exp_avg_sq"].any()


def test_rows_that_the_tokenizer_does_not_explain_come_from_the_args(bevatron, tmp_path, data):
    saved, _, _ = train(bevatron, tmp_path / "run", GPT, *data)
    assert "--use-checkpoint-args" not in export(
        bevatron, saved, tmp_path / "all", "--make-vocab-size-divisible-by 100"
    )
    fewer = "--tokenizer-type NullTokenizer --vocab-size 99"
    assert "--use-checkpoint-args" in export(bevatron, saved, tmp_path / "fewer", fewer)


@pytest.mark.parametrize(
    "scaling",
    ["--use-rope-scaling --rope-scaling-factor 32", "--rotary-seq-len-interpolation-factor 4"],
)
def test_scaling_that_megatron_ignores_is_refused(bevatron, tmp_path, data, scaling):
    saved, _, _ = train(bevatron, tmp_path / "run", LLAMA, *data, scaling)
    message = refusal(bevatron, saved, tmp_path / "out", "megatron", status=2)
    assert " ".join(scaling.split()[-2:]) in message and "--allow-differences" in message
    assert scaling in " ".join(export(bevatron, saved, tmp_path / "out", "--allow-differences"))


def test_bytes_are_stored_as_a_type_that_megatron_has(bevatron, tmp_path, data):
    saved, _, _ = train(bevatron, tmp_path / "run", GPT, *data)
    export(bevatron, saved, tmp_path / "out")
    (file,) = (tmp_path / "out").glob("*/mp_rank_00/*.pt")
    state = torch.load(file, weights_only=False)
    assert (state["args"].tokenizer_type, state["args"].vocab_size) == ("NullTokenizer", 256)
    now = convert(bevatron, tmp_path / "out", tmp_path / "now", "native")

    vars(state["args"]).update(tokenizer_type="ByteTokenizer", byte_tokenizer=None, vocab_size=None)
    torch.save(state, file)
    first_release = convert(bevatron, tmp_path / "out", tmp_path / "first", "native")
    for folder in now, first_release:
        assert read_native(folder)[0]["tokenizer"]["kind"] == "byte"


@pytest.mark.parametrize(
    "kind", ["GPTSentencePieceTokenizer", "SentencePieceTokenizer", "Llama2Tokenizer"]
)
def test_the_flags_name_the_sentencepiece_class_of_the_run(bevatron, tmp_path, kind):
    pieces = ROOT / "tests/fixtures/folders/pieces/tokenizer.model"
    run = ("--mock-data --tokenizer-type", kind, "--tokenizer-model", pieces)
    saved, _, _ = train(bevatron, tmp_path / "run", GPT.split("--tokenizer-type")[0], *run)
    assert value_of(export(bevatron, saved, tmp_path / "out"), "--tokenizer-type") == kind
    assert rank_states(tmp_path / "out")[0]["args"].tokenizer_type == kind
