"""Weights in block fp8 and MXFP4 are widened to what transformers' own code makes of them."""

import json
from itertools import product

import pytest
import torch
from checkpoint_support import assert_same_tensors, convert, read_native, refusal, widened
from family_variants import VARIANTS
from safetensors.torch import save_file
from test_families import RUN, SGD, saved_model
from test_heritage import config_of, tensors_of, wrapped_folder
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

SPLIT = "--nproc 2 --tensor-model-parallel-size 2 --sequence-parallel"


def store(folder, tensors, **quantization):
    """In two shards, with every scale apart from its weight."""
    (folder / "model.safetensors").unlink(missing_ok=True)
    files = {name: f"model-{int('scale' in name)}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({n: t for n, t in tensors.items() if files[n] == file}, folder / file)
    index = dict(metadata={}, weight_map=files)
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = config_of(folder) | dict(quantization_config=quantization)
    (folder / "config.json").write_text(json.dumps(config))


def in_fp8(tensors, block):
    """Every projection gets random codes and scales."""
    stored = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if "_proj" in name and tensor.dim() > 1:
            *stack, rows, cols = tensor.shape
            grid = (-(-rows // block[0]), -(-cols // block[1]))
            stored[name] = (torch.randn_like(tensor) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = (torch.rand(*stack, *grid) + 0.5) / 500
    return stored


def dequantized(stored, block, dtype):
    """transformers' function takes only whole blocks, so the last ones are filled up for it."""
    tensors = {name: t for name, t in stored.items() if not name.endswith("_scale_inv")}
    for name, codes in tensors.items():
        if codes.dtype == torch.float8_e4m3fn:
            rows, cols = codes.shape[-2:]
            whole = torch.nn.functional.pad(
                codes.float(), (0, -cols % block[1], 0, -rows % block[0])
            )
            values = Fp8Dequantize(None)._dequantize_one(whole, stored[f"{name}_scale_inv"], dtype)
            tensors[name] = values[..., :rows, :cols]
    return tensors


def expect_export_as_loaded(bevatron, source, quantization):
    """Also after a step that changes nothing, in which each rank has read only its pieces."""
    load = AutoModelForCausalLM.from_pretrained
    expected = load(source, dtype=torch.float32, quantization_config=quantization).state_dict()
    run = source / "run"
    flags = SGD.replace("--lr 1", "--lr 0")
    bevatron("train", RUN, flags, SPLIT, "--load", source, "--save-interval 1 --save", run)
    exact = convert(bevatron, run, source / "exact", "hf", "--dtype fp32")
    assert_same_tensors(load(exact).state_dict(), expected)
    for start, out in (source, source / "direct"), (run, source / "out"):
        assert "quantization_config" not in config_of(convert(bevatron, start, out, "hf"))
        assert_same_tensors(
            tensors_of(out), {n: t.bfloat16() for n, t in tensors_of(exact).items()}
        )


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_fp8_is_what_transformers_loads(bevatron, tmp_path, family):
    saved_model(family, tmp_path, **VARIANTS[family])
    stored = in_fp8(tensors_of(tmp_path), (4, 2))
    store(tmp_path, stored, quant_method="fp8", weight_block_size=[4, 2])
    expect_export_as_loaded(bevatron, tmp_path, FineGrainedFP8Config(dequantize=True))


def test_fp8_scales_may_be_powers_of_two(bevatron, tmp_path):
    saved_model("qwen3_moe", tmp_path, **VARIANTS["qwen3_moe"])
    stored = in_fp8(tensors_of(tmp_path), (4, 2))
    stored |= {n: t.to(torch.float8_e8m0fnu) for n, t in stored.items() if "scale_inv" in n}
    store(tmp_path, stored, quant_method="fp8", weight_block_size=[4, 2], scale_fmt="ue8m0")
    expect_export_as_loaded(bevatron, tmp_path, FineGrainedFP8Config(dequantize=True))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("block", [(5, 7), None], ids=["cut-short", "one-scale"])
def test_fp8_blocks_need_not_divide_the_matrix(bevatron, tmp_path, block, fused):
    source = tmp_path / "source"
    model = saved_model("deepseek_v3", source, **VARIANTS["deepseek_v3"])
    model.float().save_pretrained(source, save_original_format=not fused)
    tensors = tensors_of(source) | {"model.layers.2.mlp.up_proj.weight": torch.ones(12, 32)}
    stored = in_fp8(tensors, block or (99, 99))
    store(source, stored, quant_method="fp8", weight_block_size=block)
    expected = dequantized(stored, block or (99, 99), torch.bfloat16)
    expected |= widened({n: t for n, t in expected.items() if n.endswith("correction_bias")})
    native = convert(bevatron, source, tmp_path / "native", "native")
    for start, out in (source, tmp_path / "direct"), (native, tmp_path / "out"):
        assert_same_tensors(tensors_of(convert(bevatron, start, out, "hf")), expected)


@pytest.mark.parametrize("block", [(5, 7), (128, 128), None], ids=["cut-short", "large", "none"])
def test_fused_experts_may_keep_the_scales_of_their_halves(bevatron, tmp_path, block):
    source = tmp_path / "source"
    saved_model("qwen3_moe", source, **VARIANTS["qwen3_moe"])
    stored = in_fp8(tensors_of(source), block or (99, 99))
    store(source, stored, quant_method="fp8", weight_block_size=block)
    expected = read_native(convert(bevatron, source, tmp_path / "apart", "native"))[1]
    for layer, (ours, theirs) in product(
        range(2), [("weight", ""), ("weight_scale_inv", "_scale_inv")]
    ):
        stem = f"model.layers.{layer}.mlp.experts"
        gate, up, down = (
            torch.stack([stored.pop(f"{stem}.{e}.{part}_proj.{ours}") for e in range(6)])
            for part in ("gate", "up", "down")
        )
        stored[f"{stem}.gate_up_proj{theirs}"] = torch.cat([gate, up], 1)
        stored[f"{stem}.down_proj{theirs}"] = down
    store(source, stored, quant_method="fp8", weight_block_size=block)
    fused = convert(bevatron, source, tmp_path / "fused", "native")
    assert_same_tensors(read_native(fused)[1], expected)


def test_fp8_inside_a_wrapper(bevatron, tmp_path):
    source = wrapped_folder(tmp_path / "source", "qwen3_5_moe")
    tensors = tensors_of(source) | {"mtp.layers.0.mlp.up_proj.weight": torch.ones(8, 32)}
    stored = in_fp8(widened(tensors), (128, 128))
    config = config_of(source)
    store(source, stored, quant_method="fp8")
    out = convert(bevatron, source, tmp_path / "out", "hf")
    assert_same_tensors(tensors_of(out), dequantized(stored, (128, 128), torch.bfloat16))
    assert config_of(out) == config


def in_mxfp4(tensors):
    stored = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = (experts, outputs, inputs // 32)
        stored[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.randint(119, 125, blocks, dtype=torch.uint8)
    return stored


def test_mxfp4_is_what_transformers_loads(bevatron, tmp_path):
    sizes = dict(hidden_size=64, intermediate_size=96)
    saved_model("gpt_oss", tmp_path, **VARIANTS["gpt_oss"] | sizes)
    store(tmp_path, in_mxfp4(tensors_of(tmp_path)), quant_method="mxfp4")
    expect_export_as_loaded(bevatron, tmp_path, Mxfp4Config(dequantize=True))


def test_a_quantization_that_does_not_add_up_is_refused(bevatron, tmp_path):
    source, name = tmp_path / "source", "model.layers.0.mlp.up_proj.weight"
    saved_model("qwen3", source, head_dim=8)
    stored = in_fp8(tensors_of(source), (8, 8))
    unscaled = {key: tensor for key, tensor in stored.items() if key != f"{name}_scale_inv"}
    fp8 = dict(quant_method="fp8", weight_block_size=[8, 8])
    for tensors, settings, named in [
        (stored, fp8 | dict(weight_block_size=[16, 8]), "weight_block_size"),
        (stored, fp8 | dict(weight_block_size=[0, 8]), "weight_block_size"),
        (stored, fp8 | dict(expert_dtype="fp4"), "expert_dtype"),
        (stored, dict(quant_method="awq"), "awq"),
        (stored, dict(quant_method="mxfp4"), "e4m3"),
        (unscaled, fp8, f"lacks its scales, {name}_scale_inv"),
        (stored | {name: stored[name].bfloat16()}, fp8, f"no quantized {name}"),
    ]:
        store(source, tensors, **settings)
        assert named in refusal(bevatron, source, tmp_path / "out")
