"""`convert --to gguf`, run by llama.cpp and read by its Python package, against transformers."""

import json
import shutil

import gguf
import numpy as np
import pytest
import sentencepiece
import test_family_tokenizers as family_tokenizers
import torch
from conftest import ROOT
from downloads import download
from family_variants import DELTA_NET, EXPERTS, GEMMA, SHARED, VARIANTS, WIDE_EXPERTS
from llama_cpp import llama_cpp
from safetensors.torch import load_file, save_file
from test_auto_tokenizer import model_folder
from test_families import in_float64, saved_model
from test_heritage import WRAPPERS, wrapped_folder
from tokenizer_support import PROSE
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

BYTES = "--tokenizer-type ByteTokenizer"
PROMPT = list(b"Twenty tokens of text")
LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=16, rope_theta=100.0)
HYBRID = DELTA_NET | dict(linear_key_head_dim=8, linear_value_head_dim=8, full_attention_interval=2)
# Name: the architecture, and the settings of a tiny model.
MODELS = {
    "llama": ("llama", dict(attention_bias=True, mlp_bias=True, head_dim=12)),
    "llama-3": ("llama", dict(rope_scaling=LLAMA3 | dict(original_max_position_embeddings=32))),
    "mistral": ("llama", dict(sliding_window=40)),
    "mixtral": ("llama", WIDE_EXPERTS),
    "smollm3": ("smollm3", dict(num_hidden_layers=5)),
    "qwen2": ("qwen2", dict(rope_scaling=dict(rope_type="linear", factor=3.0))),
    "qwen2_moe": ("qwen2moe", EXPERTS | SHARED | dict(tie_word_embeddings=True)),
    "qwen3": ("qwen3", dict(head_dim=16, rope_parameters=YARN | dict(attention_factor=1.3))),
    "qwen3_moe": ("qwen3moe", VARIANTS["qwen3_moe"]),
    "qwen3_5_text": ("qwen35", HYBRID),
    "qwen3_5_moe_text": ("qwen35moe", HYBRID | EXPERTS | SHARED | dict(linear_num_value_heads=6)),
    "gemma2": ("gemma2", VARIANTS["gemma2"]),
    "gemma3_text": (
        "gemma3",
        GEMMA | dict(num_hidden_layers=7, rope_scaling=dict(rope_type="linear", factor=8.0)),
    ),
    "gemma3_text-all-windowed": ("gemma3", GEMMA | dict(sliding_window=40)),
    "gpt2": ("gpt2", {}),
}
TEXTS = [*PROSE[:1], *PROSE[2:3], *PROSE[4:6], "  two  spaces\n\n\nand 1234567 digits", "x"]


def to_gguf(bevatron, source, file, *flags):
    bevatron("convert --to gguf --load", source, "--save", file, *flags)
    return file


def log_probabilities(post, vocabulary):
    answer = post(
        "/completion", prompt=PROMPT, n_predict=1, n_probs=vocabulary, grammar='root ::= "a"'
    )
    listed = answer["completion_probabilities"][0]["top_logprobs"]
    return np.array([entry["logprob"] for entry in sorted(listed, key=lambda entry: entry["id"])])


def expect_same_model(file, model, architecture):
    assert gguf.GGUFReader(file).fields["general.architecture"].contents() == architecture
    with torch.no_grad():
        expected = model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0).numpy()
    with llama_cpp(file) as post:
        # llama.cpp's GELU is a table in fp16.
        bound = 1e-2 if architecture in ("gemma2", "gemma3", "gpt2") else 2e-4
        assert np.abs(log_probabilities(post, len(expected)) - expected).max() < bound


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_computes_the_same(bevatron, tmp_path, name):
    architecture, settings = MODELS[name]
    model = saved_model(name.split("-")[0], tmp_path / "hf", **settings)
    file = to_gguf(bevatron, tmp_path / "hf", tmp_path / "model.gguf", BYTES)
    expect_same_model(file, model, architecture)


@pytest.mark.parametrize(
    ("flags", "architecture"), [("", "llama"), ("--qk-layernorm --apply-layernorm-1p", "qwen3")]
)
def test_a_model_from_flags(bevatron, tmp_path, flags, architecture):
    run = f"""{BYTES} {flags} --mock-data --num-layers 2 --hidden-size 32 --num-attention-heads 4
    --seq-length 32 --micro-batch-size 2 --swiglu --normalization RMSNorm --disable-bias-linear
    --position-embedding-type rope --rotary-interleaved --init-method-std 0.2 --lr 0.05
    --train-iters 3 --save-interval 3 --eval-iters 0"""
    bevatron("train", run, "--save", tmp_path / "run")
    bevatron("convert --to hf --load", tmp_path / "run", "--save", tmp_path / "hf")
    bevatron("convert --to gguf --load", tmp_path / "run", "--save", tmp_path / "out")
    expect_same_model(tmp_path / "out/model.gguf", in_float64(tmp_path / "hf"), architecture)


@pytest.mark.parametrize("kind", WRAPPERS)
def test_the_language_model_of_a_wrapper(bevatron, tmp_path, monkeypatch, kind):
    monkeypatch.setitem(WRAPPERS["gemma3"]["text_config"], "num_hidden_layers", 6)
    folder = wrapped_folder(tmp_path / "hf", kind)
    file = to_gguf(bevatron, folder, tmp_path / "model.gguf", BYTES, "--dtype f32")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    expect_same_model(file, model, kind.replace("3_5", "35").replace("_", ""))


def test_an_adapter_and_megatrons_padded_shards(bevatron, tmp_path):
    saved_model("qwen2", tmp_path / "hf", vocab_size=257)
    tune = f"""train {BYTES} --finetune --lora-rank 2 --mock-data --seq-length 16 --lr 0.1
    --micro-batch-size 1 --train-iters 2 --save-interval 2 --eval-iters 0"""
    bevatron(tune, "--load", tmp_path / "hf", "--save", tmp_path / "run")
    bevatron("convert --to hf --load", tmp_path / "run", "--save", tmp_path / "merged")
    shards = "convert --to megatron --tensor-model-parallel-size 2 --load"
    bevatron(shards, tmp_path / "run", "--save", tmp_path / "shards")
    for source in ("run", "shards"):
        file = to_gguf(bevatron, tmp_path / source, tmp_path / f"{source}.gguf", BYTES)
        assert gguf.GGUFReader(file).fields["qwen2.vocab_size"].contents() == 257
        expect_same_model(file, in_float64(tmp_path / "merged"), "qwen2")


@pytest.mark.parametrize(
    ("family", "kinds", "cause"),
    [
        ("qwen3_5_text", ["full_attention"] * 2, "--linear-attention-freq"),
        ("qwen3_5_text", ["linear_attention"] * 2, "--linear-attention-freq"),
        ("qwen3_5_text", ["linear_attention"], "layers 1"),
        ("gemma2", ["sliding_attention"], "no architecture"),
    ],
)
def test_a_graph_with_two_kinds_of_layer_needs_both(bevatron, tmp_path, family, kinds, cause):
    """llama.cpp would load such a file, and abort at the first token."""
    layers = dict(layer_types=kinds, num_hidden_layers=len(kinds))
    saved_model(family, tmp_path / "hf", **MODELS[family][1], **layers)
    command = ["convert --to gguf", BYTES, "--load", tmp_path / "hf", "--save", tmp_path / "out"]
    assert cause in bevatron(*command, status=2).stderr


def test_a_file_without_a_tokenizer_is_pointed_out(bevatron, tmp_path):
    saved_model("llama", tmp_path / "hf")
    command = "convert --to gguf --tokenizer-type NullTokenizer --vocab-size 399 --load"
    assert "only token ids" in bevatron(command, tmp_path / "hf", "--save", tmp_path).stderr


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("llama-mlp-bias", "activation"),
        ("llama-dynamic", "dynamic"),
        ("gemma3_text", "window"),
        ("qwen3_moe-sparse", "--moe-layer-freq"),
        ("gpt_oss", "--softmax-type"),
        ("deepseek_v3", "--multi-latent-attention"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(bevatron, tmp_path, name, cause):
    saved_model(name.split("-")[0], tmp_path / "hf", **VARIANTS[name])
    file = tmp_path / "model.gguf"
    result = bevatron(
        "convert --to gguf", BYTES, "--load", tmp_path / "hf", "--save", file, status=2
    )
    assert cause in result.stderr and not file.exists()


@pytest.mark.parametrize("dtype", ["f16", "bf16", "q8_0"])
def test_narrow_types_have_ggmls_bits(bevatron, tmp_path, dtype):
    saved_model("llama", tmp_path / "hf", hidden_size=64)
    wide = to_gguf(bevatron, tmp_path / "hf", tmp_path / "wide.gguf", BYTES)
    narrow = to_gguf(bevatron, tmp_path / "hf", tmp_path / "narrow.gguf", BYTES, "--dtype", dtype)
    kinds = gguf.GGMLQuantizationType
    for exact, found in zip(*(gguf.GGUFReader(f).tensors for f in (wide, narrow)), strict=True):
        kind = kinds[dtype.upper()] if exact.data.ndim == 2 else kinds.F32
        if kind == kinds.Q8_0 and "ffn_down" in exact.name:  # Its rows are no whole blocks.
            kind = kinds.F16
        assert found.tensor_type == kind
        assert found.data.tobytes() == gguf.quantize(exact.data, kind).tobytes(), exact.name


def test_a_file_is_replaced_only_on_request_and_whole(bevatron, tmp_path):
    saved_model("llama", tmp_path / "hf")
    file = to_gguf(bevatron, tmp_path / "hf", tmp_path / "out/model.gguf", BYTES)
    before = file.read_bytes()
    command = ["convert --to gguf --dtype f16", BYTES, "--load", tmp_path / "hf", "--save", file]
    assert "--overwrite" in bevatron(*command, status=1).stderr
    weights = load_file(tmp_path / "hf/model.safetensors")
    weights["lm_head.weight"][0, 0] = 1e6
    save_file(weights, tmp_path / "hf/model.safetensors")
    assert "range of fp16" in bevatron(*command, "--overwrite", status=1).stderr
    assert list(file.parent.iterdir()) == [file] and file.read_bytes() == before


def expect_same_ids(bevatron, tmp_path, folder, texts, encode=None, flags=()):
    oracle = AutoTokenizer.from_pretrained(folder) if encode is None else None
    size = len(oracle) if oracle else 440
    model = model_folder(tmp_path / "model", "llama", vocab_size=size + 7)
    file = to_gguf(bevatron, model, tmp_path / "model.gguf", "--tokenizer-model", folder, *flags)
    with llama_cpp(file) as post:
        for text in texts:
            found = post("/tokenize", content=text, add_special=True)["tokens"]
            assert found == (encode or oracle.encode)(text), ascii(text)


@pytest.mark.parametrize("name", ["gemma3", "phi3", "phi4-mini", "qwen3", "qwen3_5", "glm4_moe"])
def test_tokenizers_of_families(bevatron, tmp_path, name):
    model_type, make, settings = family_tokenizers.FOLDERS[name]
    folder = family_tokenizers.make_folder(tmp_path / "source", model_type, settings)
    make().save(str(folder / "tokenizer.json"))
    marks = [] if name == "phi3" else ["<start_of_turn>a\n\n\n<b> <|im_start|> b<think>\n"]
    expect_same_ids(bevatron, tmp_path, folder, TEXTS + marks)


@pytest.mark.parametrize(
    "name", ["EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-4.0-350m"]
)
def test_published_tokenizers(bevatron, tmp_path, name):
    folder = download(name, "config.json", "*token*.json", "vocab.json", "merges.txt")
    expect_same_ids(bevatron, tmp_path, folder, TEXTS)


def test_a_sentencepiece_model(bevatron, tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        input=ROOT / "LICENSE",
        model_prefix=tmp_path / "pieces",
        model_type="bpe",
        vocab_size=440,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    file = tmp_path / "pieces.model"
    oracle = sentencepiece.SentencePieceProcessor(str(file), add_bos=True)
    flags = ["--tokenizer-type Llama2Tokenizer"]
    expect_same_ids(bevatron, tmp_path, file, TEXTS, oracle.encode, flags)


def test_a_tokenizer_with_other_rules_is_refused(bevatron, tmp_path):
    folder = family_tokenizers.make_folder(tmp_path / "source", "llama", family_tokenizers.END)
    family_tokenizers.of_matches(r"\w+|\W").save(str(folder / "tokenizer.json"))
    model = model_folder(tmp_path / "model", "llama", vocab_size=1000)
    command = ["convert --to gguf --load", model, "--tokenizer-model", folder, "--save", tmp_path]
    assert "rules of its own" in bevatron(*command, status=2).stderr


def test_a_built_in_template_goes_along(bevatron, tmp_path):
    saved_model("llama", tmp_path / "hf", max_position_embeddings=256)
    turns = [dict(role="user", content="Hi"), dict(role="assistant", content="Yes")]
    (tmp_path / "data.jsonl").write_text(json.dumps(dict(messages=turns)))
    tune = "--finetune --sft-template instruction --micro-batch-size 1 --lr 1e-3 --epochs 1"
    files = ["--train-data", tmp_path / "data.jsonl", "--save", tmp_path / "run"]
    bevatron("train", BYTES, tune, "--save-interval 1 --load", tmp_path / "hf", *files)
    bevatron("convert --to hf --load", tmp_path / "run", "--save", tmp_path / "out")
    turns.append(dict(role="user", content="More"))
    oracle = AutoTokenizer.from_pretrained(tmp_path / "out")
    expected = oracle.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    with llama_cpp(to_gguf(bevatron, tmp_path / "run", tmp_path / "model.gguf")) as post:
        assert post("/apply-template", messages=turns)["prompt"] == expected


def test_smollm2_gives_the_same_ids_and_answer(bevatron, tmp_path):
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct", "*.json", "model.safetensors")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    turns = [dict(role="user", content="What is the capital of France?")]
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    prompt = inputs["input_ids"][0].tolist()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=8)[0, len(prompt) :]
    for dtype in ("bf16", "q8_0"):
        with llama_cpp(
            to_gguf(bevatron, folder, tmp_path / "out/model.gguf", "--dtype", dtype)
        ) as post:
            text = post("/apply-template", messages=turns)["prompt"]
            assert post("/tokenize", content=text, add_special=True)["tokens"] == prompt
            for text in TEXTS:
                assert post("/tokenize", content=text)["tokens"] == tokenizer.encode(text)
            answer = post("/v1/chat/completions", messages=turns, temperature=0, max_tokens=8)
            content = answer["choices"][0]["message"]["content"]
            assert content == tokenizer.decode(ids, skip_special_tokens=True)
        shutil.rmtree(tmp_path / "out")
