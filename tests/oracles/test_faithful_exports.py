"""Exports that the other program would treat otherwise than we do are mended, or refused."""

import json
from pathlib import Path

import pytest
import sentencepiece
import torch
import vision_models as vm
from checkpoint_support import convert, refusal
from PIL import Image
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    Qwen2Tokenizer,
)

ROOT = Path(__file__).resolve().parents[2]
BYTES = "--tokenizer-type ByteTokenizer"
FULL_CLIP = dict(hidden_size=1024, intermediate_size=4096, num_hidden_layers=2)


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


def make_qwen2(**changes):
    config = AutoConfig.for_model("qwen2", **vm.TEXT | changes)
    return vm.randomized(AutoModelForCausalLM.from_config(config))


def test_a_qwen2_shape_keeps_a_tokenizer_of_another_kind(bevatron, tmp_path):
    model = make_qwen2()
    out = convert(bevatron, saved(model, tmp_path / "hf"), tmp_path / "out", "hf", BYTES)
    text = "cafe\u0301 1234"  # Qwen2's rules would join the accent to its letter.
    ids = AutoTokenizer.from_pretrained(out)(text, return_tensors="pt").input_ids
    assert ids.tolist() == [list(text.encode())]
    again = AutoModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(again(ids).logits, model(ids).logits)


def test_qwen2_stays_qwen2_with_its_own_tokenizer(bevatron, tmp_path):
    source = saved(make_qwen2(), tmp_path / "hf")
    saved(Qwen2Tokenizer({"<|endoftext|>": 0, "a": 1}, []), source)
    out = convert(bevatron, source, tmp_path / "out", "hf")
    assert AutoConfig.from_pretrained(out).model_type == "qwen2"


def test_a_window_leaves_no_way_to_keep_another_tokenizer(bevatron, tmp_path):
    model = make_qwen2(use_sliding_window=True, sliding_window=8, max_window_layers=0)
    source = saved(model, tmp_path / "hf")
    assert "AutoTokenizer" in refusal(bevatron, source, tmp_path / "out", "hf", BYTES, status=2)


def sentencepiece_flags(folder, size):
    sentencepiece.SentencePieceTrainer.train(
        input=ROOT / "LICENSE",
        model_prefix=folder / "pieces",
        model_type="bpe",
        vocab_size=size,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    return ["--tokenizer-type GPTSentencePieceTokenizer --tokenizer-model", folder / "pieces.model"]


@pytest.mark.parametrize(("name", "pieces"), [("llava-siglip", None), ("llava-clip", 200)])
def test_llava_gains_the_image_token_that_its_tokenizer_lacks(bevatron, tmp_path, name, pieces):
    """The byte tokenizer leaves the model no spare row."""
    tokenizer = sentencepiece_flags(tmp_path, pieces) if pieces else [BYTES]
    source, image = (
        saved(vm.make_model(name), tmp_path / "hf"),
        vm.write_image(tmp_path / "i.png", 0),
    )
    out = convert(bevatron, source, tmp_path / "out", "hf", *tokenizer)
    model = AutoModelForImageTextToText.from_pretrained(out)
    assert model.config.image_token_id == (pieces or 257)
    inputs = AutoProcessor.from_pretrained(out)(
        Image.open(image), "the<image>", return_tensors="pt"
    )
    theirs = model(**inputs).logits[0, -1]

    asking = ["--prompt the<image> --image", image, "--logits-file", tmp_path / "logits"]
    for folder, flags in (source, tokenizer), (out, []):
        bevatron("generate --tokens 1 --overwrite --load", folder, *asking, *flags)
        ours = load_file(tmp_path / "logits")["logits"][0]
        torch.testing.assert_close(theirs[: len(ours)], ours, atol=1e-4, rtol=0)
    if not pieces:
        torch.testing.assert_close(theirs[257], theirs[:257].mean())


@pytest.mark.parametrize(
    ("name", "feeding"),
    [
        ("llava-clip", "--use-tiling --max-num-tiles 4"),
        ("internvl-300m", "--use-tiling --max-num-tiles 4"),
        ("internvl-300m", "--use-tiling --max-num-tiles 4 --use-thumbnail --use-tile-tags"),
    ],
)
def test_tiling_that_the_processor_lacks_is_refused(bevatron, tmp_path, name, feeding):
    source, out = saved(vm.make_model(name), tmp_path / "hf"), tmp_path / "out"
    assert "does not tile" in refusal(bevatron, source, out, "hf", feeding, status=2)
    convert(bevatron, source, out, "hf", feeding, "--allow-differences")
    described = json.loads(bevatron("inspect --json", out).stdout)
    assert described["image_format"]["tiling"]["max_tiles"] == 4


def test_a_projector_with_another_epsilon_is_refused(bevatron, tmp_path):
    source = saved(vm.make_model("internvl-300m"), tmp_path / "hf")
    megatron = convert(bevatron, source, tmp_path / "megatron", "megatron")
    (file,) = megatron.glob("*/*/model_optim_rng.pt")
    state = torch.load(file, weights_only=False)
    state["args"].projector_norm_epsilon = 1e-6
    torch.save(state, file)
    assert "epsilon 1e-06" in refusal(bevatron, megatron, tmp_path / "out", "hf", status=2)


def clip_for_megatron(folder, heads):
    """Megatron gives CLIP the language model's epsilon, and 24 layers of 16 heads."""
    model = vm.make_model("llava-clip", **FULL_CLIP, num_attention_heads=heads, layer_norm_eps=1e-6)
    return saved(model.bfloat16(), folder)


def test_megatron_gets_idle_layers_for_those_that_a_tower_does_not_run(bevatron, tmp_path):
    out = convert(bevatron, clip_for_megatron(tmp_path / "hf", 16), tmp_path / "out", "megatron")
    (file,) = out.glob("*/*/model_optim_rng.pt")
    weights = torch.load(file, weights_only=False, mmap=True)["model"]
    for name in "self_attention.linear_proj", "mlp.linear_fc2":
        for kind in "weight", "bias":
            layers = [weights[f"vision_model.decoder.layers.{i}.{name}.{kind}"] for i in range(24)]
            assert [bool(tensor.any()) for tensor in layers] == [True] + [False] * 23


def test_a_tower_that_megatron_would_load_as_another_is_refused(bevatron, tmp_path):
    source = clip_for_megatron(tmp_path / "hf", 8)
    assert "head size is 128" in refusal(bevatron, source, tmp_path / "out", "megatron", status=2)
