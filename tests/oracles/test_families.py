"""Every registered family against transformers in float64. A new one needs a line in VARIANTS."""

import json
import re

import pytest
import torch
from checkpoint_support import convert, json_lines, refusal
from conftest import ROOT
from family_variants import FULL, SIZES, SLIDING, TRAINED_ID, VARIANTS, YARN
from test_hugging_face import load_strictly
from test_transformers import greedy, logits_after
from transformers import AutoConfig, AutoModelForCausalLM

FAMILIES = sorted(file.stem for file in (ROOT / "src/formats/hugging_face/families").glob("*.cpp"))
TOKENIZER = "--tokenizer-type NullTokenizer --vocab-size 399"
RUN = f"""{TOKENIZER} --mock-data --seq-length 16 --micro-batch-size 2 --global-batch-size 4
--lr-decay-style constant --clip-grad 0 --hidden-dropout 0 --attention-dropout 0 --eval-iters 0
--finetune"""
# One step of SGD at a rate of 1 shows every gradient in the weights.
SGD = "--train-iters 1 --optimizer sgd --lr 1 --weight-decay 0"
# Adam multiplies the rounding in a gradient near zero by its rate over its epsilon. At 1,000 times,
# PyTorch's own fp32 run misses the bound.
ADAMW = "--train-iters 3 --lr 0.01 --weight-decay 0.1 --adam-eps 1e-4"
SPLIT = """--nproc 4 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2
--sequence-parallel --recompute-granularity full --recompute-method uniform
--recompute-num-layers 1"""


def write_config(family, folder, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(dict(model_type=family) | SIZES | settings))
    return folder


def saved_model(family, folder, **settings):
    """Leaves config.json as `settings` spell it. Returns the model in float64."""
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(write_config(family, folder, **settings))
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.add_(torch.randn_like(buffer), alpha=0.2)
    model.save_pretrained(folder)
    return in_float64(write_config(family, folder, **settings))


def in_float64(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float64,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return model


def saved_variant(name, folder, batches):
    first = batches[0]["tokens"][0][0]
    settings = {k: first if v == TRAINED_ID else v for k, v in VARIANTS[name].items()}
    return saved_model(name.split("-")[0], folder, **settings)


@pytest.fixture(scope="module")
def batches(bevatron):
    """What RUN trains on, for each of the two optimizers."""
    return {
        flags: json_lines(bevatron("batches --json", RUN.replace("--finetune", ""), flags).stdout)
        for flags in (SGD, ADAMW)
    }


def optimizer_for(model, flags):
    if flags == SGD:
        return torch.optim.SGD(model.parameters(), 1)
    matrices, vectors = [], []
    for name, weight in model.named_parameters():
        (vectors if weight.dim() == 1 or name.endswith("bias") else matrices).append(weight)
    groups = [dict(params=matrices, weight_decay=0.1), dict(params=vectors, weight_decay=0)]
    return torch.optim.AdamW(groups, 0.01, eps=1e-4)


def expect_same_training(bevatron, tmp_path, batches, name, flags, layout):
    source, run, metrics = tmp_path / "hf", tmp_path / "run", tmp_path / "metrics"
    model = saved_variant(name, source, batches[flags])
    before = {key: value.clone() for key, value in model.state_dict().items()}
    saving = ["--save-interval 3 --save", run, "--metrics-file", metrics]
    bevatron("train", RUN, flags, layout, "--load", source, *saving)
    optimizer = optimizer_for(model, flags)
    for batch, ours in zip(batches[flags], json_lines(metrics.read_text()), strict=True):
        tokens, labels = torch.tensor(batch["tokens"]), torch.tensor(batch["labels"])
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(tokens).logits.transpose(1, 2), labels)
        loss.backward()
        optimizer.step()
        assert ours["loss"] == pytest.approx(loss.item(), rel=1e-5)

    exported = in_float64(convert(bevatron, run, tmp_path / "out", "hf"))
    assert type(exported) is type(model)
    for key, expected in model.state_dict().items():
        if expected.numel() == 0:
            continue
        error = (exported.state_dict()[key] - expected).abs().max()
        gradient = (before[key] - expected).abs().max()
        # 2e-7 is for the rounding of the weight in which the gradient shows.
        assert error < (1e-4 * gradient + 2e-7 if flags == SGD else 3e-4), key
    exported.load_state_dict(model.state_dict())
    torch.testing.assert_close(exported(tokens).logits, model(tokens).logits, atol=1e-9, rtol=0)


def test_each_file_is_registered_and_documented(bevatron, tmp_path):
    message = refusal(bevatron, write_config("unheard_of", tmp_path / "hf"), tmp_path / "out")
    assert sorted(re.search("only (.*) are supported", message)[1].split(", ")) == FAMILIES
    page = (ROOT / "docs/reference/models.md").read_text().split("\n## ")[1]
    assert sorted(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)) == FAMILIES


@pytest.mark.parametrize("name", VARIANTS)
def test_the_greedy_text_is_the_same(bevatron, tmp_path, batches, name):
    model = saved_variant(name, tmp_path / "hf", batches[SGD])
    ours, logits = greedy(bevatron, tmp_path / "hf", "5 77 301", 12, tmp_path / "logits", TOKENIZER)
    theirs = model.generate(
        torch.tensor([[5, 77, 301]]),
        attention_mask=torch.ones(1, 3, dtype=torch.long),
        max_new_tokens=12,
        eos_token_id=399,  # NullTokenizer's.
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert ours["token_ids"] == theirs.sequences[0, 3:].tolist()
    assert (logits - torch.cat(theirs.logits)).abs().max() < 1e-4


@pytest.mark.parametrize("name", VARIANTS)
def test_the_gradients_and_the_export_are_the_same(bevatron, tmp_path, batches, name):
    expect_same_training(bevatron, tmp_path, batches, name, SGD, "")


@pytest.mark.parametrize("flags", [SGD, ADAMW], ids=["sgd", "adamw"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_split_layout_trains_the_same(bevatron, tmp_path, batches, family, flags):
    expect_same_training(bevatron, tmp_path, batches, family, flags, SPLIT)


@pytest.mark.parametrize("flags", [SGD, ADAMW], ids=["sgd", "adamw"])
@pytest.mark.parametrize("family", [f for f in FAMILIES if "num_experts_per_tok" in VARIANTS[f]])
def test_split_experts_train_the_same(bevatron, tmp_path, batches, family, flags):
    layout = "--nproc 4 --expert-model-parallel-size 2 --pipeline-model-parallel-size 2"
    expect_same_training(bevatron, tmp_path, batches, family, flags, layout)


@pytest.mark.parametrize(
    ("family", "settings", "key"),
    [
        ("mixtral", dict(num_experts=4, num_local_experts=6), "num_experts"),
        ("mixtral", dict(num_experts_per_tok=9), "num_experts_per_tok"),
        ("qwen3_moe", dict(num_experts=10**6), "num_experts"),
        ("olmoe", dict(clip_qkv=8.0), "clip_qkv"),
        ("gpt_oss", dict(swiglu_alpha=1.5), "swiglu_alpha"),
        ("glm4_moe", dict(n_group=2, topk_group=3), "topk_group"),
        ("glm4_moe", dict(scoring_func="softmax"), "scoring_func"),
        ("deepseek_v3", {}, "num_key_value_heads"),
        ("gemma2", dict(use_bidirectional_attention=True), "use_bidirectional_attention"),
        ("gemma2", dict(hidden_activation="mish"), "hidden_activation"),
        ("gemma2", dict(final_logit_softcapping=0), "final_logit_softcapping"),
        ("gemma3_text", dict(rope_parameters=dict(rope_theta=5.0)), "rope_theta"),
        ("gemma3_text", dict(rope_scaling=dict(type="linear", factor=2.0)), "rope_type"),
        ("gemma3_text", dict(layer_types=[FULL]), "layer_types"),
        ("gemma3_text", dict(layer_types=[FULL, "chunked_attention"]), "chunked_attention"),
        ("olmo3", dict(rope_scaling=YARN | dict(truncate=False)), "truncate"),
        ("olmo2", dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("qwen3", dict(layer_types=[FULL, SLIDING]), "sliding_window"),
        ("qwen3", dict(rope_parameters=dict(rope_type="proportional")), "proportional"),
        ("qwen3", dict(rope_parameters={FULL: YARN}), FULL),
        ("phi3", dict(rope_scaling=dict(type="su", short_factor=[1], long_factor=[1])), "factor"),
        ("smollm3", dict(no_rope_layers=[1]), "no_rope_layers"),
        ("granite", dict(is_causal=False), "is_causal"),
        ("granite", dict(per_layer_config={"1": dict(intermediate_size=8)}), "per_layer_config"),
        ("gpt_neox", dict(rotary_pct=1.5), "rotary_pct"),
        ("gpt_neox", dict(head_dim=4), "head_dim"),
    ],
)
def test_a_key_that_cannot_be_followed_is_refused(bevatron, tmp_path, family, settings, key):
    folder = write_config(family, tmp_path / "hf", **settings)
    assert key in refusal(bevatron, folder, tmp_path / "out")


def test_an_export_keeps_its_family_and_its_dropout(bevatron, tmp_path):
    for family, settings in dict(
        mistral=dict(sliding_window=None), gpt2=dict(embd_pdrop=0)
    ).items():
        saved_model(family, tmp_path / family, **settings)
        run = tmp_path / f"{family}-run"
        flags = f"{RUN} {SGD}".replace("--hidden-dropout 0", "")
        bevatron("train", flags, "--load", tmp_path / family, "--save-interval 1 --save", run)
        out = convert(bevatron, run, tmp_path / f"{family}-out", "hf")
        written = json.loads((out / "config.json").read_text())
        assert written | settings | dict(model_type=family) == written


FRESH = f"""{TOKENIZER} --mock-data --seq-length 16 --micro-batch-size 2 --train-iters 2 --lr 0.1
--eval-iters 0 --num-layers 2 --hidden-size 32 --ffn-hidden-size 40 --num-attention-heads 4
--save-interval 2 --save"""


def test_an_option_that_a_format_lacks_is_refused(bevatron, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    bevatron("train --qk-layernorm --embedding-dropout 0.25", FRESH, run)
    assert "--embedding-dropout 0.25" in bevatron("inspect", run).stdout
    assert "--qk-layernorm" in refusal(bevatron, run, out, "hf", status=2)
    assert "--embedding-dropout 0.25" in refusal(bevatron, run, out, "megatron", status=2)
    convert(bevatron, run, out, "megatron", "--no-save-optim")

    bevatron("train --embedding-dropout 0.1", FRESH, tmp_path / "usual")
    convert(bevatron, tmp_path / "usual", tmp_path / "usual-out", "megatron")


def test_the_gains_of_heads_follow_interleaved_rotary_channels(bevatron, tmp_path):
    model = "--swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope"
    model += " --rotary-interleaved --qk-layernorm --embedding-dropout 0.25"
    bevatron("train", model, FRESH, tmp_path / "run")
    exported = load_strictly(convert(bevatron, tmp_path / "run", tmp_path / "out", "hf"))
    ours, logits = greedy(bevatron, tmp_path / "run", "5 77 301", 5, tmp_path / "logits")
    assert (logits - logits_after(exported, [5, 77, 301], ours["token_ids"])).abs().max() < 1e-4


LLAMA = "--swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope"
GEMMA = f"""{LLAMA.replace("--swiglu", "--geglu --openai-gelu")} --norm-placement both
--apply-layernorm-1p --embedding-multiplier 5.656854 --window-size 2,0 --window-attn-skip-freq 2"""
OLMO = f"{LLAMA} --norm-placement after --qk-norm-across-heads"
SHORT = "--original-max-position-embeddings 4"


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("gemma2", f"{GEMMA} --attn-logit-softcapping 2 --final-logit-softcapping 3"),
        ("gemma3_text", f"{GEMMA} --qk-layernorm --window-rotary-base 9 --softmax-scale 0.25"),
        ("olmo2", f"{OLMO} --rotary-interleaved --attention-output-bias yes"),
        ("olmo3", f"{OLMO} --window-size 2,0 --window-attn-skip-freq [0,1]"),
        ("smollm3", f"{LLAMA} --no-rope-freq 2"),
        ("granite", f"{LLAMA} --residual-multiplier 0.3 --logit-multiplier 0.4"),
        ("phi3", f"{LLAMA} --rotary-percent 0.5 --longrope-long-factors 2 3 {SHORT}"),
        ("llama", f"{LLAMA} --longrope-long-factors 2 3 4 5 {SHORT}"),
        ("llama", f"{LLAMA} --dynamic-rope-factor 3 {SHORT}"),
        ("llama", f"{LLAMA} --position-embedding-type yarn --rotary-scaling-factor 4 {SHORT}"),
        ("gpt_neox", "--position-embedding-type rope --rotary-percent 0.5 --parallel-residual"),
    ],
)
def test_a_model_made_from_flags_finds_its_family(bevatron, tmp_path, family, flags):
    bevatron("train", flags, FRESH, tmp_path / "run")
    exported = in_float64(convert(bevatron, tmp_path / "run", tmp_path / "out", "hf"))
    assert exported.config.model_type == family
    prompt = [5, 77, 301, 8, 9, 120, 44]
    ours, logits = greedy(bevatron, tmp_path / "run", " ".join(map(str, prompt)), 1, tmp_path / "l")
    assert (logits - logits_after(exported, prompt, ours["token_ids"])).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("flags", "to", "named"),
    [
        (f"{LLAMA} --softmax-type learnable", "hf", "--softmax-type learnable"),
        (f"{LLAMA} --attention-output-gate", "hf", "--attention-output-gate"),
        (f"{LLAMA} --parallel-residual", "hf", "--parallel-residual"),
        (f"{LLAMA} --norm-placement after", "hf", "no --qk-norm-across-heads"),
        (f"{GEMMA} --softmax-scale 0.3", "hf", "--softmax-scale 0.3"),
        (GEMMA, "megatron", "--norm-placement both"),
        (GEMMA, "megatron", "geglu_tanh"),
        (f"{LLAMA} --longrope-long-factors 2 3 4 5", "megatron", "--longrope-long-factors"),
    ],
)
def test_no_export_loses_an_option(bevatron, tmp_path, flags, to, named):
    bevatron("train", flags, FRESH, tmp_path / "run")
    message = refusal(
        bevatron, tmp_path / "run", tmp_path / "out", to, "--allow-differences", status=2
    )
    assert named in message


@pytest.mark.parametrize(
    ("family", "settings", "flags"),
    [
        ("phi3", dict(pad_token_id=None), ""),
        ("qwen3", dict(head_dim=8, attention_bias=True), "--apply-layernorm-1p"),
        ("gemma3_text", dict(head_dim=8), ""),
    ],
)
def test_only_queries_and_keys_follow_interleaved_channels(
    bevatron, tmp_path, family, settings, flags
):
    source, run = tmp_path / "source", tmp_path / "run"
    saved_model(family, source, **settings)
    flags += " --rotary-interleaved --save-interval 3 --save"
    bevatron("train", RUN, ADAMW, flags, run, "--load", source)
    exported = in_float64(convert(bevatron, run, tmp_path / "out", "hf"))
    assert exported.config.model_type == family
    ours, logits = greedy(bevatron, run, "5 77 301 8", 1, tmp_path / "logits")
    assert (logits - logits_after(exported, [5, 77, 301, 8], ours["token_ids"])).abs().max() < 1e-4


@pytest.mark.parametrize(
    "flags",
    [
        f"{LLAMA} --rotary-percent 0.5",
        f"{LLAMA} --attention-output-gate --qk-layernorm --apply-layernorm-1p",
        "--position-embedding-type rope --parallel-residual",
    ],
)
def test_interleaved_channels_that_cannot_be_moved_are_refused(bevatron, tmp_path, flags):
    bevatron("train --rotary-interleaved", flags, FRESH, tmp_path / "run")
    message = refusal(bevatron, tmp_path / "run", tmp_path / "out", "hf", status=2)
    assert "--rotary-interleaved" in message


def test_biases_of_attention_return_from_megatron(bevatron, tmp_path):
    source = saved_model("qwen3", tmp_path / "source", head_dim=8, attention_bias=True)
    there = convert(bevatron, tmp_path / "source", tmp_path / "there", "megatron")
    back = in_float64(convert(bevatron, there, tmp_path / "back", "hf"))
    torch.testing.assert_close(back.state_dict(), source.state_dict(), atol=0, rtol=0)

    bevatron("train", RUN, SGD, "--load", there, "--save-interval 1 --save", tmp_path / "run")
    message = refusal(bevatron, tmp_path / "run", tmp_path / "out", "hf", status=2)
    assert "biases that qwen3 lacks" in message
