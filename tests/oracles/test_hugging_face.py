"""Hugging Face folders, against models that transformers saves and loads."""

import json
import re
from pathlib import Path

import pytest
import sentencepiece
import torch
from checkpoint_support import assert_same_tensors, convert, read_native, refusal, widened
from downloads import download
from safetensors.torch import load_file, save_file
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).resolve().parents[2]
SIZES = dict(
    vocab_size=400,
    hidden_size=32,
    intermediate_size=40,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=64,
)
GPT2_SIZES = dict(vocab_size=400, n_embd=24, n_layer=2, n_head=3, n_positions=64, eos_token_id=0)
LLAMA3_SCALING = dict(
    rope_type="llama3",
    factor=32.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=16,
)

# Name: transformers' model type and settings, then the settings that we must find.
MODELS = {
    "gpt2": (
        "gpt2",
        GPT2_SIZES | dict(resid_pdrop=0.2, attn_pdrop=0.3, initializer_range=0.03),
        dict(ffn_hidden=96, hidden_dropout=0.2, attention_dropout=0.3, init_std=0.03),
    ),
    "gpt2-untied": (
        "gpt2",
        GPT2_SIZES | dict(n_inner=50, activation_function="gelu", tie_word_embeddings=False),
        dict(ffn_hidden=50, activation="gelu_erf", tied_output=False),
    ),
    "llama2": ("llama", SIZES | dict(num_key_value_heads=4), dict(kv_groups=4, hidden_dropout=0)),
    "llama3": (
        "llama",
        SIZES | dict(rope_parameters=LLAMA3_SCALING | dict(rope_theta=500.0)),
        dict(kv_groups=2, tied_output=False),
    ),
    "llama-tied": (
        "llama",
        SIZES | dict(tie_word_embeddings=True, head_dim=12, attention_bias=True, mlp_bias=True),
        dict(tied_output=True, head_size=12, linear_bias=True, qkv_bias=True),
    ),
    "codellama": (
        "llama",
        SIZES | dict(rope_parameters=dict(rope_type="linear", factor=4.0, rope_theta=1e6)),
        dict(rotary=dict(base=1e6, percent=1, interleaved=False, interpolation=4, llama3=None)),
    ),
    "mistral": ("mistral", SIZES | dict(sliding_window=8), dict(attention_window=8)),
    "mistral-full": ("mistral", SIZES | dict(sliding_window=None), dict(attention_window=0)),
    "qwen2-window": (
        "qwen2",
        SIZES | dict(use_sliding_window=True, sliding_window=8, max_window_layers=0),
        dict(attention_window=8),
    ),
    "qwen2-window-unused": (
        "qwen2",
        SIZES | dict(use_sliding_window=True, sliding_window=8, max_window_layers=2),
        dict(attention_window=0),
    ),
    "qwen2": ("qwen2", SIZES, dict(qkv_bias=True, linear_bias=False, attention_window=0)),
}

OUR_MODULES = {
    "wte": "embedding.words",
    "embed_tokens": "embedding.words",
    "wpe": "embedding.positions",
    "ln_1": "attention_norm",
    "input_layernorm": "attention_norm",
    "self_attn.q_proj": "attention.query",
    "self_attn.k_proj": "attention.key",
    "self_attn.v_proj": "attention.value",
    "self_attn.o_proj": "attention.output",
    "attn.c_proj": "attention.output",
    "ln_2": "mlp_norm",
    "post_attention_layernorm": "mlp_norm",
    "mlp.gate_proj": "mlp.gate",
    "mlp.up_proj": "mlp.up",
    "mlp.c_fc": "mlp.up",
    "mlp.down_proj": "mlp.down",
    "mlp.c_proj": "mlp.down",
    "ln_f": "final_norm",
    "norm": "final_norm",
    "lm_head": "output",
}
TEXT = "The quick brown fox, 42 times: naïve café!\nAnother line follows here."


def make_model(name, dtype=torch.float32):
    model_type, settings, _ = MODELS[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model.to(dtype).eval()


def under_our_names(model):
    tensors = {}
    for name, tensor in model.named_parameters():
        pattern = r"(?:transformer\.|model\.)?(?:(?:h|layers)\.(\d+)\.)?(.+)\.(weight|bias)"
        layer, module, kind = re.fullmatch(pattern, name).groups()
        prefix = f"layers.{layer}." if layer else ""
        tensor = tensor.detach().t() if ".c_" in module else tensor.detach()
        if module == "attn.c_attn":
            for part, third in zip(("query", "key", "value"), tensor.chunk(3), strict=True):
                tensors[f"{prefix}attention.{part}.{kind}"] = third
        else:
            tensors[f"{prefix}{OUR_MODULES[module]}.{kind}"] = tensor
    return tensors


def load_strictly(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def logits(model):
    with torch.no_grad():
        return model(torch.arange(40).mul(37).remainder(400)[None]).logits


def saved(tmp_path, name, **changes):
    """The folder of a model, with changes to its config.json."""
    make_model(name).save_pretrained(tmp_path / "hf")
    config = tmp_path / "hf" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return tmp_path / "hf"


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_imported_and_comes_back_the_same(bevatron, tmp_path, name):
    model = make_model(name)
    native = convert(bevatron, saved(tmp_path, name), tmp_path / "native", "native")
    index, tensors = read_native(native)
    assert_same_tensors(tensors, under_our_names(model))
    assert MODELS[name][2].items() <= index["model"].items()
    assert index["training"] is None

    back = load_strictly(convert(bevatron, native, tmp_path / "back", "hf"))
    assert torch.equal(logits(back), logits(model))


@pytest.mark.parametrize("name", ["gpt2", "qwen2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shards_of_16_bits_keep_their_type(bevatron, tmp_path, name, dtype):
    model = make_model(name, dtype)
    model.save_pretrained(tmp_path / "hf", max_shard_size="10KB")
    out = convert(bevatron, tmp_path / "hf", tmp_path / "out", "hf", "--max-shard-bytes 9000")
    assert len(list(out.glob("model-*.safetensors"))) > 2
    assert_same_tensors(load_strictly(out).state_dict(), model.state_dict())


def test_narrowing_rounds_as_pytorch_does_and_never_overflows(bevatron, tmp_path):
    folder = saved(tmp_path, "gpt2")
    out = convert(bevatron, folder, tmp_path / "out", "hf", "--bf16")
    assert_same_tensors(load_strictly(out).state_dict(), make_model("gpt2").bfloat16().state_dict())

    tensors = load_file(folder / "model.safetensors")
    tensors["transformer.ln_f.weight"][3] = 1e5
    save_file(tensors, folder / "model.safetensors")
    assert "final_norm.weight" in refusal(bevatron, folder, tmp_path / "half", "hf", "--fp16")


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_model_bin(bevatron, tmp_path, zipped):
    """As old versions saved it: with attention masks, and the tied matrix under both names."""
    model = make_model("gpt2", torch.float16)
    model.config.save_pretrained(tmp_path / "hf")
    state = model.state_dict() | {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4).bool()}
    torch.save(state, tmp_path / "hf/pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    _, tensors = read_native(convert(bevatron, tmp_path / "hf", tmp_path / "native", "native"))
    assert_same_tensors(tensors, widened(under_our_names(model)))


def test_sharded_bin_files_of_views(bevatron, tmp_path):
    model = make_model("llama2")
    model.config.save_pretrained(tmp_path / "hf")
    weight_map = {}
    for number, (name, tensor) in enumerate(model.state_dict().items()):
        views = [
            tensor.t().contiguous().t(),
            torch.stack([-tensor, tensor], -1)[..., 1],
            torch.cat([-tensor, tensor], -1)[..., tensor.shape[-1] :],
            torch.nn.Parameter(tensor),
        ]
        weight_map[name] = f"pytorch_model-{number}.bin"
        torch.save({name: views[number % 4]}, tmp_path / "hf" / weight_map[name])
    (tmp_path / "hf/pytorch_model.bin.index.json").write_text(
        json.dumps({"weight_map": weight_map})
    )
    _, tensors = read_native(convert(bevatron, tmp_path / "hf", tmp_path / "native", "native"))
    assert_same_tensors(tensors, under_our_names(model))


@pytest.mark.parametrize("scaling", [LLAMA3_SCALING, dict(type="linear", factor=2.0), None])
def test_the_spellings_of_transformers_4(bevatron, tmp_path, scaling):
    folder = saved(tmp_path, "llama2")
    config = json.loads((folder / "config.json").read_text())
    for key in ("rope_parameters", "head_dim", "num_key_value_heads", "dtype"):
        del config[key]
    old = dict(rope_theta=777, rope_scaling=scaling, torch_dtype="float32")
    (folder / "config.json").write_text(json.dumps(config | old))

    out = convert(bevatron, folder, tmp_path / "out", "hf")
    assert torch.equal(logits(load_strictly(out)), logits(load_strictly(folder)))
    written = json.loads((out / "config.json").read_text())
    assert written["rope_theta"] == 777
    assert written["rope_scaling"] == scaling


@pytest.mark.parametrize(
    "name, change, named",
    [
        ("llama2", dict(model_type="gemma"), "gemma"),
        ("llama2", dict(hidden_act="mish"), "hidden_act"),
        ("llama2", dict(attention_bias=True), "q_proj.bias"),
        ("llama2", dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("llama2", dict(quantization_config=dict(quant_method="gptq")), "quantization_config"),
        ("llama2", dict(num_hidden_layers=10**15), "num_hidden_layers"),
        ("llama2", dict(num_hidden_layers=3), "model.layers.2.input_layernorm.weight"),
        ("llama2", dict(num_hidden_layers=1), "model.layers.1.input_layernorm.weight"),
        ("llama2", dict(intermediate_size=41), "gate_proj.weight has shape [40, 32]"),
        ("llama2", dict(tie_word_embeddings=True), "tie_word_embeddings"),
        ("llama-tied", dict(tie_word_embeddings=False), "lm_head.weight"),
        ("qwen2", dict(rope_scaling=dict(type="axial", factor=4.0)), "axial"),
        ("gpt2", dict(scale_attn_by_inverse_layer_idx=True), "scale_attn_by_inverse_layer_idx"),
        ("gpt2", dict(activation_function="mish"), "activation_function"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(bevatron, tmp_path, name, change, named):
    assert named in refusal(bevatron, saved(tmp_path, name, **change), tmp_path / "out")


@pytest.mark.parametrize(
    "family, sizes, absent",
    [
        ("mistral", dict(num_attention_heads=16, num_key_value_heads=8), "num_key_value_heads"),
        ("qwen2", dict(num_attention_heads=64, num_key_value_heads=32), "num_key_value_heads"),
        ("llama", dict(num_attention_heads=32, num_key_value_heads=32), "num_attention_heads"),
        ("llama", dict(vocab_size=32000), "vocab_size"),
        ("mistral", dict(num_hidden_layers=32), "num_hidden_layers"),
    ],
)
def test_an_absent_key_has_the_default_of_its_family(bevatron, tmp_path, family, sizes, absent):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **(SIZES | dict(head_dim=2) | sizes))
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "hf")
    given = {"model_type": family, "head_dim": 2} | SIZES | sizes
    for key in (absent, "max_position_embeddings"):
        del given[key]
    (tmp_path / "hf/config.json").write_text(json.dumps(given))
    source = load_strictly(tmp_path / "hf")
    back = load_strictly(convert(bevatron, tmp_path / "hf", tmp_path / "out", "hf"))
    assert torch.equal(logits(back), logits(source))
    for key in ("max_position_embeddings", "rms_norm_eps", "rope_parameters", "sliding_window"):
        assert getattr(back.config, key, None) == getattr(source.config, key, None)


@pytest.mark.parametrize(
    "name, change",
    [
        ("mistral", dict(layer_types=["full_attention"] * 2, head_dim=8)),
        ("llama3", dict(rope_scaling={})),
        (
            "llama2",
            dict(
                rope_parameters=dict(
                    rope_type="llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0
                )
            ),
        ),
        ("qwen2", dict(num_key_value_heads=2, use_sliding_window=True, sliding_window=None)),
    ],
)
def test_rare_spellings_mean_what_they_mean_to_transformers(bevatron, tmp_path, name, change):
    folder = saved(tmp_path, name, **change)
    back = load_strictly(convert(bevatron, folder, tmp_path / "out", "hf"))
    assert torch.equal(logits(back), logits(load_strictly(folder)))


def with_shards(tmp_path, shards, missing=()):
    """A model whose weights are the first shard, and `shards(weights)` the others."""
    folder = saved(tmp_path, "llama2")
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    weight_map = dict.fromkeys(missing, "missing.safetensors")
    for number, tensors in enumerate(shards(weights)):
        save_file(tensors, folder / f"model-{number}.safetensors")
        weight_map |= dict.fromkeys(tensors, f"model-{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


@pytest.mark.parametrize(
    "extra",
    ["v_head.summary.weight", "score.weight", "mtp.layers.0.norm.weight", "critic.dense.bias"],
)
def test_leftovers_of_other_trainers_cost_a_warning(bevatron, tmp_path, extra):
    def shards(weights):
        wrapped = {f"module._orig_mod.{name}": tensor for name, tensor in weights.items()}
        again = {"model.norm.weight": weights["model.norm.weight"], extra: torch.ones(1, 32)}
        return [wrapped, again | {"model.layers.0.self_attn.rotary_emb.cos_cached": torch.ones(2)}]

    folder = with_shards(tmp_path, shards, missing=["value_head.bias"])
    warnings = bevatron("convert --to hf --load", folder, "--save", tmp_path / "out").stderr
    assert all(name in warnings for name in (extra, "value_head.bias", "model.norm.weight twice"))
    assert torch.equal(logits(load_strictly(tmp_path / "out")), logits(make_model("llama2")))


@pytest.mark.parametrize(
    "extra",
    [
        "model.norm.weight",
        "lm_head.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight",
        "prompt_encoder.embedding.weight",
    ],
)
def test_tensors_that_could_change_the_logits_are_refused(bevatron, tmp_path, extra):
    folder = with_shards(tmp_path, lambda weights: [weights, {extra: torch.ones(32)}])
    assert extra in refusal(bevatron, folder, tmp_path / "out")


@pytest.mark.parametrize(
    "extra",
    [
        "critic.weight",
        "critic.norm.weight",
        "draft_head.lm_head.weight",
        "value_model.layers.0.weight",
        "reward_model.model.embed_tokens.weight",
    ],
)
def test_a_separate_module_is_left_out_wherever_it_lies(bevatron, tmp_path, extra):
    def shards(weights):
        return [{extra: torch.ones(1, 32)}, weights | {"model.position_ids": torch.arange(4)}]

    missing = ["other.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"]
    folder = with_shards(tmp_path, shards, missing)
    assert extra in bevatron("convert --to hf --load", folder, "--save", tmp_path / "out").stderr
    assert torch.equal(logits(load_strictly(tmp_path / "out")), logits(make_model("llama2")))


def test_an_adapter_beside_the_weights_is_refused(bevatron, tmp_path):
    folder = saved(tmp_path, "llama2")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    message = refusal(bevatron, folder, tmp_path / "out")
    assert "adapter_config.json" in message and "merge_and_unload" in message


def test_a_broken_download_is_named(bevatron, tmp_path):
    weights = saved(tmp_path, "gpt2") / "model.safetensors"
    for contents, words in [
        (weights.read_bytes()[:-1], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ]:
        weights.write_bytes(contents)
        message = refusal(bevatron, weights.parent, tmp_path / "out")
        assert str(weights) in message and words in message


def exported_tokenizer(bevatron, tmp_path, name, *flags):
    """Passes the tokenizer through a native checkpoint, as training does."""
    native = convert(bevatron, saved(tmp_path, name), tmp_path / "native", "native", *flags)
    out = convert(bevatron, native, tmp_path / "out", "hf")
    tokenizer = AutoTokenizer.from_pretrained(out)
    bevatron("convert --to hf --load", out, "--save", tmp_path / "again")  # We can read it too.
    assert AutoConfig.from_pretrained(out).eos_token_id == tokenizer.eos_token_id
    return tokenizer


@pytest.mark.parametrize("name", ["gpt2", "llama2", "mistral"])
def test_the_byte_tokenizer_is_exported(bevatron, tmp_path, name):
    tokenizer = exported_tokenizer(bevatron, tmp_path, name, "--tokenizer-type ByteTokenizer")
    text = TEXT + "".join(map(chr, range(256))) + "漢🙂"
    assert tokenizer.encode(text) == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text
    assert tokenizer.eos_token_id == 256


@pytest.mark.parametrize("name", ["gpt2", "llama2", "mistral"])
def test_a_gpt2_tokenizer_is_exported(bevatron, tmp_path, name):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([TEXT] * 3, 330, special_tokens=["<|endoftext|>"])
    vocab, merges = map(Path, trained.save_model(str(tmp_path), "mine"))
    flags = ("--vocab-file", vocab, "--merge-file", merges)
    tokenizer = exported_tokenizer(bevatron, tmp_path, name, *flags)
    assert tokenizer.encode(TEXT) == trained.encode(TEXT).ids


@pytest.mark.parametrize("name", ["gpt2", "llama2", "mistral"])
@pytest.mark.parametrize(
    "kind, rule", [("bpe", "identity"), ("bpe", "nmt_nfkc"), ("unigram", "identity")]
)
def test_a_sentencepiece_tokenizer_is_exported(bevatron, tmp_path, name, kind, rule):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(Path(__file__).read_text().splitlines()),
        model_prefix=tmp_path / "sp",
        model_type=kind,
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name=rule,
        eos_piece="<end>",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    flags = ("--tokenizer-type GPTSentencePieceTokenizer --tokenizer-model", tmp_path / "sp.model")
    tokenizer = exported_tokenizer(bevatron, tmp_path, name, *flags)
    original = sentencepiece.SentencePieceProcessor(str(tmp_path / "sp.model"))
    text = TEXT + " ﬁ " + " ".join((ROOT / "LICENSE").read_text().split())
    assert tokenizer.encode(text, add_special_tokens=False) == original.encode(text)
    assert tokenizer.eos_token_id == original.eos_id()


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_published_model_survives_a_round_trip(bevatron, tmp_path, name):
    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json"]
    source = download(name, *files)
    original = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    native = convert(bevatron, source, tmp_path / "native", "native")
    assert_same_tensors(read_native(native)[1], under_our_names(original))

    out = convert(bevatron, native, tmp_path / "out", "hf")
    exported, as_stored = load_strictly(out), AutoModelForCausalLM.from_pretrained(source)
    assert exported.dtype == as_stored.dtype
    assert torch.equal(logits(exported), logits(as_stored))
    ours, theirs = AutoTokenizer.from_pretrained(out), AutoTokenizer.from_pretrained(source)
    assert ours.encode(TEXT) == theirs.encode(TEXT)
    assert (ours.eos_token_id, ours.chat_template) == (theirs.eos_token_id, theirs.chat_template)
