"""Megatron's checkpoints, against files that PyTorch writes and reads."""

import argparse
import io
import json
import os
import random
import signal
import types
import zipfile

import numpy
import pytest
import torch
from checkpoint_support import assert_same_tensors, convert, read_native, refusal, widened
from megatron_files import chunk_state, rank_file, save_by_rank, save_distributed, stage_layers
from megatron_model import GPT, LLAMA, VOCAB, random_weights, reference_logits
from transformers import AutoModelForCausalLM, LlamaConfig

MODELS = {"gpt": GPT, "llama": LLAMA, "qwen": LLAMA | dict(add_qkv_bias=True)}
UNPADDED = "--make-vocab-size-divisible-by 1"
SCHEDULER = dict(
    max_lr=3e-4,
    min_lr=3e-5,
    lr_warmup_steps=16,
    num_steps=88,
    lr_decay_style="cosine",
    lr_decay_steps=800,
    start_wd=0.1,
    end_wd=0.1,
    wd_incr_style="constant",
    wd_incr_steps=800,
)


def imported(bevatron, folder, *flags):
    native = folder.with_name("native")
    return read_native(convert(bevatron, folder, native, "native", UNPADDED, *flags))


def torch_load(path, **options):
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(path, weights_only=True, **options)


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def adam_groups(args, tensors, tp, rank, runs, style, **options):
    """One rank's tensors in Megatron's two parameter groups: those that decay, and the others."""
    chunks = [chunk_state(args, tensors, tp, rank, layers, style, **options) for layers in runs]
    ordered = [tensor for chunk in chunks for tensor in chunk.values()]
    return [[t for t in ordered if t.dim() > 1], [t for t in ordered if t.dim() == 1]]


def with_adam(args, masters, tp, pp, chunks, style, mixed):
    """An `extend` that adds a real AdamW's state dict, and the tensors that it stands for."""
    means, variances = random_weights(args, seed=1), random_weights(args, seed=2)

    def extend(state, rank, stage):
        runs = stage_layers(args, pp, stage, chunks)
        groups = [adam_groups(args, t, tp, rank, runs, style) for t in (masters, means, variances)]
        parameters = [[tensor.clone() for tensor in group] for group in groups[0]]
        adam = torch.optim.AdamW(
            [dict(params=group, wd_mult=1.0 - i, lr_mult=1.0) for i, group in enumerate(parameters)]
        )
        for key, mean, variance in zip(*(a + b for a, b in (parameters, *groups[1:])), strict=True):
            adam.state[key] = dict(step=torch.tensor(11.0), exp_avg=mean, exp_avg_sq=variance)
        scaler = dict(scale=torch.tensor([4096.0]), growth_tracker=5, hysteresis_tracker=1)
        wrapped = dict(optimizer=adam.state_dict(), grad_scaler=scaler)
        wrapped["fp32_from_fp16_params"] = parameters
        state["optimizer"] = wrapped if mixed else adam.state_dict()
        state["opt_param_scheduler"] = SCHEDULER

    return extend, masters | prefixed("adam_mean.", means) | prefixed("adam_variance.", variances)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("style", ["engine", "local", "legacy"])
@pytest.mark.parametrize("tp, pp, chunks", [(1, 1, 1), (2, 2, 1), (4, 2, 2)])
def test_any_layout_gives_the_same_tensors(bevatron, tmp_path, model, style, tp, pp, chunks):
    args = MODELS[model]
    weights = random_weights(args, dtype=torch.bfloat16)
    folder = save_by_rank(tmp_path / "megatron", args, weights, tp, pp, chunks, style)
    index, tensors = imported(bevatron, folder)
    assert_same_tensors(tensors, widened(weights))
    training = index["training"]
    assert training["progress"] == dict(iteration=12, samples=96, tokens=1152, valid_samples=16)
    assert (training["seed"], training["optimizer"]) == (7, None)


@pytest.mark.parametrize(
    "model, stacked, common_file",
    [("gpt", True, True), ("qwen", True, False), ("llama", False, True)],
)
def test_torch_dist(bevatron, tmp_path, model, stacked, common_file):
    weights = random_weights(MODELS[model], dtype=torch.bfloat16)
    folder = save_distributed(tmp_path / "dist", MODELS[model], weights, 2, 2, stacked, common_file)
    index, tensors = imported(bevatron, folder, "--no-load-optim")
    assert_same_tensors(tensors, widened(weights))
    assert index["training"]["progress"]["samples"] == 96

    shard = folder / "iter_0000012" / "__3_0.distcp"
    shard.write_bytes(shard.read_bytes()[:3000])
    assert str(shard) in refusal(bevatron, folder, tmp_path / "out")


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("model, style, chunks", [("gpt", "legacy", 1), ("qwen", "engine", 2)])
def test_adam_and_its_schedule_are_imported(bevatron, tmp_path, mixed, model, style, chunks):
    args = MODELS[model] | dict(adam_beta2=0.95)
    masters = random_weights(args)
    extend, expected = with_adam(args, masters, 2, 2, chunks, style, mixed)
    weights = {name: tensor.half() for name, tensor in masters.items()} if mixed else masters
    folder = save_by_rank(tmp_path / "megatron", args, weights, 2, 2, chunks, style, extend)
    index, tensors = imported(bevatron, folder)
    assert_same_tensors(tensors, expected)

    optimizer = index["training"]["optimizer"]
    assert (optimizer["adam_steps"], optimizer["adam"]["beta2"]) == (11, 0.95)
    assert optimizer["schedule_position"]["samples"] == 88
    schedule = dict(max_lr=3e-4, min_lr=3e-5, warmup_samples=16, decay_samples=800, style="cosine")
    assert schedule.items() <= optimizer["schedule"].items()
    scale = dict(scale=4096, clean_steps=5, hysteresis_left=1)
    assert optimizer["loss_scale"] == (scale if mixed else None)


@pytest.mark.parametrize("fault", ["no state", "order", "sgd", "decoupled_lr"])
def test_uncertain_optimizer_state_is_left_out_only_on_request(bevatron, tmp_path, fault):
    weights = random_weights(GPT)
    add_adam, _ = with_adam(GPT, weights, 2, 1, 1, "engine", mixed=False)

    def extend(state, rank, stage):
        add_adam(state, rank, stage)
        if fault == "no state":
            del state["optimizer"]["state"]
        elif fault == "sgd":
            state["args"].optimizer = "sgd"
        elif fault == "decoupled_lr":
            state["args"].decoupled_lr = 0.1
        elif rank == 1:
            state["optimizer"]["param_groups"][0]["params"].reverse()

    folder = save_by_rank(tmp_path / "megatron", GPT, weights, tp=2, extend=extend)
    message = refusal(bevatron, folder, tmp_path / "out", status=2)
    assert "optimizer state" in message and "--no-load-optim" in message
    index, tensors = imported(bevatron, folder, "--no-load-optim")
    assert index["training"]["optimizer"] is None
    assert_same_tensors(tensors, weights)


def test_pais_converter(bevatron, tmp_path):
    """It saves few args, but copies config.json; norms and the file have other names."""
    args = LLAMA | dict(make_vocab_size_divisible_by=1)
    weights = random_weights(args, dtype=torch.float16)

    def extend(state, rank, stage):
        kept = {key: args[key] for key in ("num_layers", "hidden_size", "num_attention_heads")}
        state["args"] = types.SimpleNamespace(
            **kept, orig_vocab_size=VOCAB - 1, tokenizer_type="GPT2BPETokenizer"
        )
        del state["iteration"]
        body = state["model"]["language_model"]
        body["encoder"] = {k.replace("_norm", "_layernorm"): v for k, v in body["encoder"].items()}
        body["encoder"]["layers.0.self_attention.rotary_emb.inv_freq"] = torch.ones(64)
        state["model"]["lm_head"] = body["output_layer"]
        state["model"]["word_embeddings_for_head"] = body["embedding"]["word_embeddings"]

    folder = save_by_rank(tmp_path / "pai", args, weights, style="legacy", extend=extend)
    file = rank_file(folder, 0, 0, 1)
    file.rename(file.with_name("model_rng.pt"))
    (folder / "iter_0000012").rename(folder / "release")
    (folder / "latest_checkpointed_iteration.txt").write_text("release")
    rope = dict(rope_type="default", rope_theta=1e6)
    LlamaConfig(rope_parameters=rope, max_position_embeddings=99).save_pretrained(folder)

    index, tensors = imported(bevatron, folder)
    assert_same_tensors(tensors, widened(weights))
    model = index["model"]
    assert (model["rotary"]["base"], model["max_positions"], model["kv_groups"]) == (1e6, 99, 4)
    assert model["norm"] == dict(kind="rms", epsilon=1e-6, zero_centered=False)
    assert index["training"] is None


def test_padding_stays_until_a_tokenizer_tells_the_real_size(bevatron, tmp_path):
    args = GPT | dict(tokenizer_type="GPT2BPETokenizer", vocab_size=None, vocab_file="/gone.json")
    weights = random_weights(args)
    folder = save_by_rank(tmp_path / "megatron", args, weights, tp=2)
    described = json.loads(bevatron("inspect --json", folder).stdout)
    assert (described["model"]["vocab_size"], described["vocab_may_be_padded"]) == (48, True)
    _, tensors = imported(
        bevatron, folder, "--tokenizer-type NullTokenizer --vocab-size", VOCAB - 1
    )
    assert_same_tensors(tensors, weights)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("mixed", [False, True])
def test_torch_load_opens_the_export_on_another_layout(bevatron, tmp_path, model, mixed):
    args = MODELS[model]
    masters = random_weights(args)
    extend, expected = with_adam(args, masters, 4, 1, 1, "legacy", mixed)
    source = save_by_rank(tmp_path / "source", args, masters, 4, style="legacy", extend=extend)
    native = convert(bevatron, source, tmp_path / "native", "native", UNPADDED)
    flags = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2" + " --fp16" * mixed
    out = convert(bevatron, native, tmp_path / "out", "megatron", flags)
    assert (out / "latest_checkpointed_iteration.txt").read_text() == "12"

    for rank, stage in [(0, 0), (1, 0), (0, 1), (1, 1)]:
        assert zipfile.ZipFile(rank_file(out, rank, stage, 2)).testzip() is None
        state = torch_load(rank_file(out, rank, stage, 2), mmap=mixed)
        runs = stage_layers(args, 2, stage)
        weights = chunk_state(args, masters, 2, rank, runs[0], padding="mean")
        saved = {name: tensor for name, tensor in state["model"].items() if tensor is not None}
        assert list(saved) == list(weights)
        assert_same_tensors(saved, {n: t.half() if mixed else t for n, t in weights.items()})
        for key in args.keys() - {"num_query_groups", "bias_gelu_fusion", "add_qkv_bias"}:
            if key != "params_dtype":
                assert getattr(state["args"], key, None) == args[key], key
        assert (state["iteration"], state["opt_param_scheduler"]) == (12, SCHEDULER)

        adam = state["optimizer"]["optimizer"] if mixed else state["optimizer"]
        groups = adam_groups(
            args, random_weights(args, seed=2), 2, rank, runs, "engine", padding=0.0
        )
        for group, variances in zip(adam["param_groups"], groups, strict=True):
            assert group["step"] == 11
            for number, variance in zip(group["params"], variances, strict=True):
                assert torch.equal(adam["state"][number]["exp_avg_sq"], variance)

    index, tensors = read_native(convert(bevatron, out, tmp_path / "again", "native"))
    assert_same_tensors(tensors, expected)
    before = read_native(native)[0]
    before["training"]["precision"] = "fp16" if mixed else None
    assert index | dict(checksum=None) == before | dict(checksum=None)


@pytest.mark.parametrize(
    "args",
    [
        GPT,
        GPT | dict(add_bias_linear=False),
        GPT | dict(apply_layernorm_1p=True, squared_relu=True),
        GPT | dict(position_embedding_type="none", untie_embeddings_and_output_weights=True),
        GPT | dict(group_query_attention=True, num_query_groups=2),
        LLAMA,
        LLAMA | dict(rotary_interleaved=True, add_qkv_bias=True),
        LLAMA | dict(apply_layernorm_1p=True, add_bias_linear=True),
    ],
)
def test_transformers_computes_what_megatron_would(bevatron, tmp_path, args):
    weights = random_weights(args)
    folder = save_by_rank(tmp_path / "megatron", args, weights, tp=2, pp=2)
    out = convert(bevatron, folder, tmp_path / "hf", "hf")
    model, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values()), report
    tokens = torch.arange(12) * 5 % VOCAB
    expected = reference_logits(args, weights, tokens).float()
    torch.testing.assert_close(model(tokens[None]).logits[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "args, to, flags, reason",
    [
        (GPT | dict(window_size=(3, 0)), "hf", "", "LayerNorm with a sliding window"),
        (LLAMA | dict(rotary_percent=0.5, rotary_interleaved=True), "hf", "", "part of each head"),
        (LLAMA, "megatron", "--tensor-model-parallel-size 3", "4 key-value heads"),
        (LLAMA, "megatron", "--pipeline-model-parallel-size 3", "4 layers"),
    ],
)
def test_an_impossible_export_says_why(bevatron, tmp_path, args, to, flags, reason):
    folder = save_by_rank(tmp_path / "megatron", args, random_weights(args))
    assert reason in refusal(bevatron, folder, tmp_path / "out", to, flags, status=2)


@pytest.mark.parametrize(
    "change, named",
    [
        (lambda s: s["model"].pop("decoder.layers.1.mlp.linear_fc2.bias"), "1.mlp.linear_fc2.bias"),
        (lambda s: s["model"].update({"embedding.norm.weight": torch.ones(2)}), "embedding.norm"),
        (lambda s: setattr(s["args"], "num_experts", 8), "num_experts"),
        (lambda s: setattr(s["args"], "position_embedding_type", "alibi"), "alibi"),
        (lambda s: setattr(s["args"], "num_layers", 6), "holds 4 layers"),
        (lambda s: setattr(s["args"], "tensor_model_parallel_size", 3), "mp_rank_02_000"),
        (lambda s: s.update(checkpoint_version=1.0), "checkpoint_version"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(bevatron, tmp_path, change, named):
    def extend(state, rank, stage):
        change(state)

    folder = save_by_rank(tmp_path / "megatron", GPT, random_weights(GPT), 2, 2, extend=extend)
    assert named in refusal(bevatron, folder, tmp_path / "out")


def test_a_changed_weight_fails_its_checksum(bevatron, tmp_path):
    weights = random_weights(GPT)
    folder = save_by_rank(tmp_path / "megatron", GPT, weights)
    file = rank_file(folder, 0, 0, 1)
    gain = weights["final_norm.weight"].numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(gain, gain[::-1]))
    assert str(file) in bevatron("inspect", folder, status=1).stderr
    assert "checksum" in refusal(bevatron, folder, tmp_path / "out")


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_pickle_cannot_run_anything(bevatron, tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    weights = random_weights(GPT)
    folder = save_by_rank(tmp_path / "megatron", GPT, weights)
    file = rank_file(folder, 0, 0, 1)
    state = torch.load(file, weights_only=False)
    state["args"].extras = [MakesAFolder(), {1, 2}, frozenset("a"), b"\xff", bytearray(3), state]
    state["rng_state"] = [
        random.getstate(),
        numpy.random.get_state(),
        io.BytesIO(b"x"),
        signal.SIGINT,
    ]
    torch.save(state, file, pickle_protocol=protocol)
    assert_same_tensors(imported(bevatron, folder)[1], weights)
    assert not (tmp_path / "made").exists()
