"""Folders of mixtures of experts: how they store them, what lies beside them, and exports."""

import json

import pytest
import torch
import vision_models as vm
from checkpoint_support import assert_same_tensors, convert, refusal
from family_variants import VARIANTS
from safetensors.torch import save_file
from test_families import FRESH, LLAMA, RUN, SGD, TOKENIZER, in_float64, saved_model, write_config
from test_heritage import config_of, tensors_of
from test_transformers import greedy, logits_after
from transformers import LlavaConfig, LlavaForConditionalGeneration

MIXTURES = [
    name for name in VARIANTS if "-" not in name and "num_experts_per_tok" in VARIANTS[name]
]


def as_native(bevatron, source, target):
    (file,) = convert(bevatron, source, target, "native").glob("*/rank_00000.safetensors")
    return file.read_bytes()


@pytest.mark.parametrize("family", MIXTURES)
def test_both_forms_of_storage_load_and_come_back(bevatron, tmp_path, family):
    original, fused, pickled = (tmp_path / name for name in ("original", "fused", "pickled"))
    model = saved_model(family, original, **VARIANTS[family]).float()
    model.save_pretrained(fused, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in tensors_of(fused))
    write_config(family, pickled, **VARIANTS[family])
    torch.save(model.state_dict(), pickled / "pytorch_model.bin")
    expected = as_native(bevatron, original, tmp_path / "original-native")
    for source in fused, pickled:
        assert as_native(bevatron, source, tmp_path / f"{source.name}-native") == expected
    for source in original, fused:
        out = convert(bevatron, tmp_path / f"{source.name}-native", source / "out", "hf")
        assert_same_tensors(tensors_of(out), tensors_of(source))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2_moe", dict(shared_expert_intermediate_size=0)),
        ("qwen3_5_moe_text", dict(shared_expert_intermediate_size=0)),
        ("deepseek_v3", dict(q_lora_rank=1, kv_lora_rank=1, intermediate_size=1)),
    ],
)
def test_the_least_widths_load_and_come_back(bevatron, tmp_path, family, settings):
    source = tmp_path / "source"
    model = saved_model(family, source, **VARIANTS[family] | settings)
    exported = in_float64(convert(bevatron, source, tmp_path / "out", "hf"))
    ours, logits = greedy(bevatron, source, "5 77 301", 2, tmp_path / "logits", TOKENIZER)
    for theirs in model, exported:
        assert (logits - logits_after(theirs, [5, 77, 301], ours["token_ids"])).abs().max() < 1e-4


@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3"])
def test_the_drafting_layer_outlasts_training_and_the_bias_stays_wide(bevatron, tmp_path, family):
    source, run = tmp_path / "source", tmp_path / "run"
    saved_model(family, source, **VARIANTS[family], num_nextn_predict_layers=1)
    tensors = tensors_of(source)
    draft = {
        n.replace("layers.1.", "layers.2."): -t for n, t in tensors.items() if "layers.1." in n
    }
    draft["model.layers.2.eh_proj.weight"] = torch.randn(32, 64)
    save_file(tensors | draft, source / "model.safetensors")
    bevatron("train", RUN, SGD, "--load", source, "--save-interval 1 --save", run)
    out = convert(bevatron, run, tmp_path / "out", "hf", "--dtype bf16")
    written = tensors_of(out)
    kept = draft | {n: t for n, t in tensors.items() if n.endswith("e_score_correction_bias")}
    assert_same_tensors({name: written[name] for name in kept}, kept)
    assert written.keys() == tensors.keys() | draft.keys()
    assert config_of(out)["num_nextn_predict_layers"] == 1

    save_file(tensors | {"model.layers.3.a": torch.ones(1)}, source / "model.safetensors")
    assert "model.layers.3.a" in refusal(bevatron, source, tmp_path / "other")


def test_a_mixture_beside_a_tower_keeps_its_keys_to_itself(bevatron, tmp_path):
    text = vm.TEXT | VARIANTS["glm4_moe"] | dict(model_type="glm4_moe")
    tower = vm.TOWER | dict(model_type="clip_vision_model")
    config = LlavaConfig(text_config=text, vision_config=tower, image_token_index=0)
    model = vm.randomized(LlavaForConditionalGeneration(config))
    model.save_pretrained(tmp_path / "source")
    out = convert(bevatron, tmp_path / "source", tmp_path / "out", "hf")
    assert_same_tensors(type(model).from_pretrained(out).state_dict(), model.state_dict())
    assert config_of(out)["text_config"]["num_nextn_predict_layers"] == 0
    assert "num_nextn_predict_layers" not in config_of(out)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        (
            dict(output_router_logits=True, router_aux_loss_coef=0.02, num_experts_per_tok=3),
            "--moe-aux-loss-coeff 0.03",
        ),
        (dict(router_jitter_noise=0.1), "--moe-input-jitter-eps 0.1"),
    ],
)
def test_training_asks_about_what_it_would_do_otherwise(bevatron, tmp_path, settings, advice):
    source, run = tmp_path / "source", tmp_path / "run"
    saved_model("mixtral", source, **VARIANTS["mixtral"] | settings)
    native = convert(bevatron, source, tmp_path / "native", "native")
    for start in source, native:
        assert advice in bevatron("train", RUN, SGD, "--load", start, status=2).stderr
    bevatron("train", RUN, SGD, advice.split()[0], "0 --load", source)
    bevatron("train", RUN, SGD, advice, "--load", source, "--save-interval 1 --save", run)
    assert advice in bevatron("inspect", run).stdout
    bevatron("train", RUN, SGD, "--load", run)
    assert settings.items() <= config_of(convert(bevatron, run, tmp_path / "out", "hf")).items()


MIXTURE = f"{LLAMA} --num-experts 8 --moe-ffn-hidden-size 12"
SIGMOID = f"{MIXTURE} --moe-router-score-function sigmoid"
SHARED = "--moe-shared-expert-intermediate-size 24"
GROUPS = "--moe-router-num-groups 4 --moe-router-group-topk 2"
GPT_OSS = """--num-experts 4 --normalization RMSNorm --position-embedding-type rope --quick-geglu
--activation-func-clamp-value 0.5 --glu-linear-offset 1"""
LATENT = """--multi-latent-attention --q-lora-rank 12 --kv-lora-rank 10 --qk-head-dim 6
--qk-pos-emb-head-dim 4 --v-head-dim 8 --qk-layernorm"""
DEEPSEEK = f"""{SIGMOID} {LATENT} {SHARED} {GROUPS} --moe-router-topk 4 --norm-epsilon 1e-6
--moe-router-enable-expert-bias --moe-layer-freq [0,1]"""


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("mixtral", f"{MIXTURE} --moe-aux-loss-coeff 0.01 --rotary-interleaved"),
        ("mixtral", f"{MIXTURE} --mtp-num-layers 1"),
        ("qwen2_moe", f"{MIXTURE} --moe-router-pre-softmax --moe-layer-freq 2"),
        ("qwen2_moe", f"{MIXTURE} {SHARED} --moe-shared-expert-gate --add-qkv-bias"),
        ("qwen3_moe", f"{MIXTURE} --qk-layernorm --moe-router-load-balancing-type sinkhorn"),
        ("olmoe", f"{MIXTURE} --qk-norm-across-heads"),
        ("granitemoe", f"{MIXTURE} --residual-multiplier 0.3"),
        ("glm4_moe", f"{SIGMOID} --moe-router-topk-scaling-factor 2"),
        ("gpt_oss", f"{GPT_OSS} --softmax-type learnable --window-size 2,0"),
        ("gpt_oss", f"{GPT_OSS} --softmax-type off-by-one --disable-bias-linear"),
        ("deepseek_v3", f"{DEEPSEEK} --rotary-scaling-factor 40 --mscale 1 --mscale-all-dim 1"),
        ("deepseek_v3", f"{LLAMA} {LATENT} --latent-norm-epsilon 1e-6 --rope-type rope"),
    ],
)
def test_a_mixture_made_from_flags_finds_its_family(bevatron, tmp_path, family, flags):
    bevatron("train", flags, FRESH, tmp_path / "run")
    exported = in_float64(convert(bevatron, tmp_path / "run", tmp_path / "out", "hf"))
    assert exported.config.model_type == family
    written = json.loads((tmp_path / "out/config.json").read_text())
    drafts = 0 if family in ("glm4_moe", "deepseek_v3") else None  # Their default is 1.
    assert written.get("num_nextn_predict_layers") == drafts
    prompt = [5, 77, 301, 8, 9, 120, 44]
    ours, logits = greedy(bevatron, tmp_path / "run", " ".join(map(str, prompt)), 1, tmp_path / "l")
    assert (logits - logits_after(exported, prompt, ours["token_ids"])).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (f"{MIXTURE} {SHARED}", "no --moe-shared-expert-gate"),
        (f"{MIXTURE} --moe-router-topk-scaling-factor 2", "--moe-router-topk-scaling-factor 2"),
        (f"{MIXTURE} {GROUPS}", "--moe-router-num-groups 4"),
        (MIXTURE.replace("--disable-bias-linear", ""), "biases"),
        (f"{MIXTURE} --moe-router-score-function sqrtsoftplus", "sqrtsoftplus"),
        (f"{SIGMOID} {GROUPS}", "ranked by their best 1"),
        (f"{SIGMOID} --moe-layer-freq 2", "a dense layer after"),
        (f"{LLAMA} {LATENT}", "--latent-norm-epsilon"),
        ("--num-experts 4", "LayerNorm"),
    ],
)
def test_a_mixture_that_no_family_computes_is_refused(bevatron, tmp_path, flags, named):
    bevatron("train", flags, FRESH, tmp_path / "run")
    assert named in refusal(bevatron, tmp_path / "run", tmp_path / "out", "hf", status=2)
