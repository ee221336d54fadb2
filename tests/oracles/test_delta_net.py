"""Gated DeltaNet against transformers, over more tokens than a chunk or a span holds."""

import json
import math

import pytest
import torch
from checkpoint_support import convert, json_lines, read_native, refusal
from family_variants import DELTA_NET, FULL, LINEAR
from test_families import (
    ADAMW,
    SGD,
    SPLIT,
    TOKENIZER,
    in_float64,
    optimizer_for,
    saved_model,
    write_config,
)
from test_transformers import greedy, logits_after
from transformers import AutoConfig, AutoModelForCausalLM

END_OF_DOCUMENT = 256
STEP = """--micro-batch-size 2 --global-batch-size 4 --lr-decay-style constant --clip-grad 0
--eval-iters 0 --tokenizer-type ByteTokenizer --split 1"""
PACKED = "--reset-attention-mask --reset-position-ids"


def long_model(folder, **settings):
    """Its heads' memories range from a fraction of a token to hundreds."""
    layers = dict(layer_types=[LINEAR, FULL, LINEAR, LINEAR], num_hidden_layers=4)
    # Among thousands of tokens, some head's output is nearly zero. With a tiny epsilon its norm
    # magnifies fp32's rounding past any tight bound, in PyTorch as much as here.
    settings |= dict(rms_norm_eps=1e-3, max_position_embeddings=1024)
    settings = DELTA_NET | layers | settings
    model = saved_model("qwen3_5_text", folder, **settings)
    for name, rates in model.named_parameters():
        if name.endswith("A_log"):
            rates.data = torch.linspace(-7, 2, len(rates)).double()
    model.float().save_pretrained(folder)
    return in_float64(folder)


@pytest.fixture(scope="module")
def data(bevatron, tmp_path_factory):
    """Documents that end before, at and after the edges of the convolution, chunks and spans."""
    folder = tmp_path_factory.mktemp("documents")
    draw = torch.Generator().manual_seed(0)
    with open(folder / "text.jsonl", "w") as file:
        for length in [1, 2, 3, 30, 31, 32, 63, 100, 255, 290] * 10:
            letters = torch.randint(ord("!"), ord("~"), [length], generator=draw)
            print(json.dumps(dict(text=bytes(letters.tolist()).decode())), file=file)
    flags = "--tokenizer-type ByteTokenizer --append-eod --output-prefix"
    bevatron("preprocess --input", folder / "text.jsonl", flags, folder / "set")
    return folder / "set_text_document"


def logits_of(model, tokens, apart):
    ends = [at + 1 for at, token in enumerate(tokens[:-1]) if apart and token == END_OF_DOCUMENT]
    assert ends or not apart
    documents = torch.tensor(tokens).tensor_split(ends)
    return torch.cat([model(each[None], use_cache=False).logits[0] for each in documents])


@pytest.mark.parametrize(
    ("length", "optimizer", "packing", "layout"),
    [
        (301, SGD, "", ""),
        (301, SGD, PACKED, "--recompute-activations"),
        (557, SGD, PACKED, SPLIT),
        (97, ADAMW, "", SPLIT),
    ],
    ids=["whole", "packed", "packed-split", "adamw-split"],
)
def test_long_rows_train_the_same(bevatron, tmp_path, data, length, optimizer, packing, layout):
    source, run, metrics = tmp_path / "hf", tmp_path / "run", tmp_path / "metrics"
    model = long_model(source)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    flags = [STEP, optimizer, packing, "--seq-length", length, "--data-path", data]
    saving = ["--save-interval 3 --save", run, "--metrics-file", metrics]
    bevatron("train --finetune", *flags, layout, "--load", source, *saving)
    batches = json_lines(bevatron("batches --json", *flags).stdout)
    update = optimizer_for(model, optimizer)
    for batch, ours in zip(batches, json_lines(metrics.read_text()), strict=True):
        update.zero_grad()
        logits = torch.cat([logits_of(model, row, bool(packing)) for row in batch["tokens"]])
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(batch["labels"]).flatten())
        loss.backward()
        update.step()
        assert ours["loss"] == pytest.approx(loss.item(), rel=1e-5)

    exported = in_float64(convert(bevatron, run, tmp_path / "out", "hf")).state_dict()
    for key, expected in model.state_dict().items():
        change = (before[key] - expected).abs().max()
        rounding = 2**-24 * expected.abs().max()  # Of the weight in which the gradient shows.
        error = (exported[key] - expected).abs().max()
        assert error < (1e-4 * change + rounding if optimizer == SGD else 3e-4), key


@pytest.mark.parametrize("length", [1, 2, 333])
def test_a_prompt_is_continued_a_token_at_a_time(bevatron, tmp_path, length):
    model = long_model(tmp_path / "hf", linear_key_head_dim=64, linear_value_head_dim=80)
    prompt = torch.randint(399, [length]).tolist()
    text = " ".join(map(str, prompt))
    ours, logits = greedy(bevatron, tmp_path / "hf", text, 40, tmp_path / "logits", TOKENIZER)
    expected = logits_after(model, prompt, ours["token_ids"])
    assert ours["token_ids"] == expected.argmax(1).tolist()
    assert (logits - expected).abs().max() < 1e-4


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_16_bits_are_about_as_exact_as_in_transformers(bevatron, tmp_path, dtype):
    model = long_model(tmp_path / "hf")
    prompt = torch.randint(399, [200]).tolist()
    flags = f"{TOKENIZER} --{dtype}"
    text = " ".join(map(str, prompt))
    ours, logits = greedy(bevatron, tmp_path / "hf", text, 30, tmp_path / "logits", flags)
    exact = logits_after(model, prompt, ours["token_ids"])
    narrow = model.to(dict(bf16=torch.bfloat16, fp16=torch.float16)[dtype])
    theirs = logits_after(narrow, prompt, ours["token_ids"])
    assert (logits - exact).norm() < 2 * (theirs - exact).norm()


def test_the_default_sizes_have_the_parameters_of_transformers(bevatron, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_5_text"}')
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    flags = "--json --device h100 --layouts 0 --micro-batch-size 1 --seq-length 512 --load"
    assert json.loads(bevatron("plan", flags, tmp_path).stdout)["parameters"] == (
        model.num_parameters()
    )


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (dict(layer_types=[LINEAR, "sliding_attention"]), "sliding_attention"),
        (dict(layer_types=[LINEAR]), "layer_types"),
        (dict(hidden_act="gelu"), "hidden_act"),
        (dict(attn_output_gate=False), "attn_output_gate"),
        (dict(output_gate_type="sigmoid"), "output_gate_type"),
        (dict(linear_num_value_heads=5), "value-heads 5"),
        (dict(linear_key_head_dim=513), "at most 512"),
    ],
)
def test_a_key_that_cannot_be_followed_is_refused(bevatron, tmp_path, settings, named):
    folder = write_config("qwen3_5_text", tmp_path / "hf", **DELTA_NET | settings)
    assert named in refusal(bevatron, folder, tmp_path / "out")


PRETRAINING = f"""{TOKENIZER} --mock-data --seq-length 40 --micro-batch-size 2 --eval-iters 0
--num-layers 3 --hidden-size 32 --ffn-hidden-size 40 --num-attention-heads 2 --swiglu
--normalization RMSNorm --disable-bias-linear --position-embedding-type rope --rotary-percent 0.5
--apply-layernorm-1p --qk-layernorm --attention-output-gate --save-interval 2 --train-iters 2
--experimental-attention-variant gated_delta_net --linear-attention-freq [1,0,1]
--linear-key-head-dim 8 --linear-value-head-dim 4 --linear-num-key-heads 16"""


def test_a_model_made_from_flags_goes_to_transformers_only(bevatron, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    bevatron("train", PRETRAINING, "--lr 0.1 --linear-conv-kernel-dim 3 --save", run)
    assert "--linear-attention-freq" in refusal(bevatron, run, out, "megatron", status=2)
    exported = in_float64(convert(bevatron, run, out, "hf"))
    assert exported.config.layer_types == [LINEAR, FULL, LINEAR]
    ours, logits = greedy(bevatron, run, "5 77 301", 5, tmp_path / "logits")
    assert (logits - logits_after(exported, [5, 77, 301], ours["token_ids"])).abs().max() < 1e-4


def test_the_weights_start_and_decay_as_in_megatron(bevatron, tmp_path):
    def weights(name, decay):
        """After steps so small that only the decay shows."""
        flags = f"--linear-num-value-heads 1024 --lr 1e-12 --weight-decay {decay} --save"
        bevatron("train", PRETRAINING, "--lr-decay-style constant", flags, tmp_path / name)
        prefix = "layers.2.delta_net."
        tensors = read_native(tmp_path / name)[1]
        return {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}

    def expect_uniform(values, low, high):
        ordered = values.flatten().sort().values
        assert low <= ordered[0] and ordered[-1] <= high
        assert (ordered - torch.linspace(low, high, len(ordered))).abs().max() < 0.06 * (high - low)

    start, decayed = weights("start", 0), weights("decayed", 1e11)
    expect_uniform(start["decay.weight"].exp(), 1, 16)
    expect_uniform(start["value_conv.weight"], -0.5, 0.5)
    assert (start["decay.bias"] == 1).all() and (start["norm.weight"] == 1).all()
    assert start["gate.weight"].std() == pytest.approx(0.02, rel=0.02)
    assert start["output.weight"].std() == pytest.approx(0.02 / math.sqrt(6), rel=0.02)
    for name, values in start.items():
        kept = 1 if name.startswith(("decay.", "norm.")) else 0.9**2
        torch.testing.assert_close(decayed[name], kept * values, msg=name)
