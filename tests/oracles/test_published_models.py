"""Published models of the newer families: their sizes, and the logits of one that is small."""

import json

import pytest
import torch
from checkpoint_support import convert
from downloads import download
from test_families import in_float64
from test_transformers import PROMPT, greedy, logits_after
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

QWEN3_8B = dict(
    model_type="qwen3",
    vocab_size=151936,
    hidden_size=4096,
    intermediate_size=12288,
    num_hidden_layers=36,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    max_position_embeddings=40960,
    max_window_layers=36,
    sliding_window=None,
    use_sliding_window=False,
    rope_scaling=None,
    rope_theta=1000000,
    tie_word_embeddings=False,
)
GEMMA3_27B = dict(
    model_type="gemma3_text",
    hidden_size=5376,
    intermediate_size=21504,
    num_hidden_layers=62,
    num_attention_heads=32,
    num_key_value_heads=16,
    head_dim=128,
    query_pre_attn_scalar=168,
    rope_scaling=dict(factor=8.0, rope_type="linear"),
    sliding_window=1024,
)
PHI4 = dict(
    model_type="phi3",
    vocab_size=100352,
    hidden_size=5120,
    intermediate_size=17920,
    num_hidden_layers=40,
    num_attention_heads=40,
    num_key_value_heads=10,
    max_position_embeddings=16384,
    original_max_position_embeddings=16384,
    pad_token_id=100349,
    rope_scaling=None,
    rope_theta=250000,
    sliding_window=None,
    tie_word_embeddings=False,
)
MIXTRAL_8X22B = dict(
    model_type="mixtral",
    vocab_size=32768,
    hidden_size=6144,
    intermediate_size=16384,
    num_hidden_layers=56,
    num_attention_heads=48,
    max_position_embeddings=65536,
    sliding_window=None,
)
QWEN3_235B = QWEN3_8B | dict(
    model_type="qwen3_moe",
    num_hidden_layers=94,
    num_attention_heads=64,
    num_key_value_heads=4,
    num_experts=128,
    moe_intermediate_size=1536,
    norm_topk_prob=True,
    mlp_only_layers=[],
)
# The sizes of these two are their classes' defaults.
DEEPSEEK_V3 = dict(
    model_type="deepseek_v3",
    max_position_embeddings=163840,
    num_nextn_predict_layers=1,
    moe_layer_freq=1,
    scoring_func="sigmoid",
    topk_method="noaux_tc",
    rope_scaling=dict(type="yarn", factor=40, original_max_position_embeddings=4096)
    | dict(beta_fast=32, beta_slow=1, mscale=1.0, mscale_all_dim=1.0),
    quantization_config=dict(quant_method="fp8", fmt="e4m3", weight_block_size=[128, 128]),
)
GPT_OSS_120B = dict(model_type="gpt_oss", quantization_config=dict(quant_method="mxfp4"))


def planned_and_counted(bevatron, folder):
    plan = bevatron("plan --json --seq-length 1024 --micro-batch-size 1 --load", folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    return json.loads(plan.stdout)["parameters"], model.num_parameters()


@pytest.mark.parametrize(
    ("config", "count"),
    [
        (QWEN3_8B, 8_190_735_360),
        (GEMMA3_27B, 27_009_346_304),
        (PHI4, 14_659_507_200),
        (MIXTRAL_8X22B, 140_630_071_296),
        (QWEN3_235B, 235_093_634_560),
        (DEEPSEEK_V3, 671_026_404_352),
        (GPT_OSS_120B, 116_829_156_672),
    ],
    ids="Qwen3-8B Gemma-3-27B Phi-4 Mixtral-8x22B Qwen3-235B DeepSeek-V3 gpt-oss-120b".split(),
)
def test_a_plan_counts_the_parameters_from_the_config(bevatron, tmp_path, config, count):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert planned_and_counted(bevatron, tmp_path) == (count, count)


@pytest.mark.parametrize(
    "family", "mixtral qwen2_moe qwen3_moe qwen3_5_moe_text olmoe granitemoe glm4_moe".split()
)
def test_a_mixture_has_the_sizes_of_its_class_by_default(bevatron, tmp_path, family):
    settings = dict(head_dim=128) if family == "glm4_moe" else {}  # Its heads divide nothing.
    (tmp_path / "config.json").write_text(json.dumps(dict(model_type=family, **settings)))
    ours, theirs = planned_and_counted(bevatron, tmp_path)
    assert ours == theirs


def test_pythia_gives_the_same_text_and_goes_back(bevatron, tmp_path):
    source = download("EleutherAI/pythia-70m", "*.json", "model.safetensors")
    model, tokenizer = in_float64(source), AutoTokenizer.from_pretrained(source)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    new_ids = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0, -24:].tolist()
    ours, logits = greedy(bevatron, source, PROMPT, 24, tmp_path / "logits")
    assert ours == {"text": tokenizer.decode(new_ids), "token_ids": new_ids}
    expected = logits_after(model, prompt.input_ids[0].tolist(), new_ids)
    # Its logits all lie above 1000, so fp32 has only a few digits for their differences.
    assert ((logits - expected).abs() / expected.abs()).max() < 1e-5

    exported = in_float64(convert(bevatron, source, tmp_path / "out", "hf"))
    assert torch.equal(logits_after(exported, prompt.input_ids[0].tolist(), new_ids), expected)
