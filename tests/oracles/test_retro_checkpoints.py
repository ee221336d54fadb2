"""Megatron's own Retro weights, through import and export."""

import argparse

import torch
from checkpoint_support import assert_same_tensors, convert
from downloads import shared
from safetensors.torch import load_file

ARGS = dict(
    num_layers=9,
    hidden_size=16,
    num_attention_heads=2,
    max_position_embeddings=16,
    make_vocab_size_divisible_by=8,
    position_embedding_type="rope",
    retro_add_retriever=True,
    retro_num_neighbors=3,
    retro_attention_gate=0.5,
)


def test_a_legacy_model_comes_back_under_its_own_names(bevatron, tmp_path):
    prefix = "weight.language_model."
    saved = load_file(shared("reference/retro/tiny.safetensors"))
    weights = {k.removeprefix(prefix): v for k, v in saved.items() if k.startswith(prefix)}
    layers = {k.removeprefix("encoder."): v for k, v in weights.items() if k.startswith("encoder.")}
    model = {
        "embedding": {"word_embeddings": {"weight": weights["embedding.word_embeddings.weight"]}},
        "encoder": layers,
        "output_layer": {"weight": weights["output_layer.weight"]},
    }
    rank = tmp_path / "theirs" / "mp_rank_00"
    rank.mkdir(parents=True)
    state = dict(args=argparse.Namespace(**ARGS), model={"language_model": model})
    torch.save(state | dict(checkpoint_version=3.0), rank / "model_optim_rng.pt")

    split = convert(
        bevatron, rank.parent, tmp_path / "split", "megatron", "--tensor-model-parallel-size 2"
    )
    (file,) = convert(bevatron, split, tmp_path / "back", "megatron").glob("*/mp_rank_00/*.pt")
    with torch.serialization.safe_globals([argparse.Namespace]):
        back = torch.load(file, weights_only=True)

    assert vars(back["args"]).items() >= (ARGS | dict(use_legacy_models=True)).items()
    exported = back["model"]["language_model"]
    assert_same_tensors(exported["encoder"], layers)
    assert_same_tensors(exported["output_layer"], model["output_layer"])
    assert_same_tensors(
        exported["embedding"]["word_embeddings"], model["embedding"]["word_embeddings"]
    )
