"""Resuming what Megatron's own code saved, and settings that its checkpoints leave in doubt."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import vision_models as vm
from checkpoint_support import assert_same_tensors, convert, read_native, refusal
from megatron_files import ChunkPlanner, common_state, global_chunks, save_by_rank
from megatron_model import GPT, LLAMA, VOCAB, random_weights, reference_logits
from test_megatron import SCHEDULER, UNPADDED, prefixed
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig


def imported_model(bevatron, folder, *flags):
    target = convert(bevatron, folder, folder.with_name("native"), "native", "--overwrite", *flags)
    return read_native(target)[0]["model"]


def saved_with(folder, args, **changes):
    """A checkpoint whose args have the changes, and lack those that are None."""

    def extend(state, rank, stage):
        vars(state["args"]).update(changes)

    return save_by_rank(folder, args, random_weights(args), extend=extend)


def generate(bevatron, folder, *flags, status=0):
    return bevatron("generate --prompt 1 --tokens 1 --load", folder, *flags, status=status)


class TestDistributedOptimizer:
    @pytest.fixture(scope="class")
    def saved(self, tmp_path_factory):
        folder = tmp_path_factory.mktemp("core")
        script = (
            "import torch\n"
            "torch.compile = torch.jit.script = lambda function: function\n"
            "import megatron_core_saver\n"
            "megatron_core_saver.main()"
        )
        command = [sys.executable, "-c", script, folder]
        subprocess.run(command, cwd=Path(__file__).parent, check=True, timeout=600)
        return folder

    @pytest.mark.parametrize(
        "name",
        [
            f"{layout}.{form}"
            for layout in ("tp2_dp2", "pp2_dp2")
            for form in ("torch", "dp_reshardable", "dp_zero_gather_scatter")
        ]
        + ["tp2_dp2.one_bucket", "pp4_ends.torch", "pp4_ends.dp_reshardable"]
        + [
            f"{layout}.{form}"
            for layout in ("tp2_ep2", "tp2_ep4", "pp2_ep2")
            for form in ("torch", "dp_reshardable", "plain")
        ],
    )
    def test_each_weight_gets_its_own_state(self, bevatron, saved, tmp_path, name):
        index, tensors = read_native(convert(bevatron, saved / name, tmp_path / "out", "native"))
        optimizer = index["training"]["optimizer"]
        assert (optimizer["adam_steps"], optimizer["schedule_position"]["samples"]) == (1, 4)
        weights = {k: v for k, v in tensors.items() if not k.startswith("adam_")}
        trained = {k: v for k, v in weights.items() if not k.endswith("expert_bias")}
        assert len(tensors) == len(weights) + 2 * len(trained)
        for key, weight in trained.items():
            assert weight.all(), key
            close = dict(rtol=1e-5, atol=0)
            torch.testing.assert_close(tensors["adam_mean." + key], 0.1 * weight, **close)
            torch.testing.assert_close(tensors["adam_variance." + key], 0.001 * weight**2, **close)

        # The model's own tensors, which owe nothing to the flat buffers.
        plain = shutil.copytree(saved / (name.split(".")[0] + ".torch"), tmp_path / "plain")
        for file in plain.glob("*/distrib_optim.pt"):
            file.unlink()
        alone = convert(bevatron, plain, tmp_path / "alone", "native", "--no-load-optim")
        assert_same_tensors(weights, read_native(alone)[1])

    @pytest.mark.parametrize("layout, ep, etp", [("tp2_ep2", 2, 2), ("tp2_ep4", 4, 1)])
    def test_an_export_has_megatrons_own_files(self, bevatron, saved, tmp_path, layout, ep, etp):
        sizes = f"""--tensor-model-parallel-size 2 --expert-model-parallel-size {ep}
        --expert-tensor-parallel-size {etp} --dtype {"bf16" if etp == 2 else "fp32"}"""
        flags = f"{sizes} --transformer-impl local --make-vocab-size-divisible-by 1"
        out = convert(
            bevatron, saved / f"{layout}.dp_reshardable", tmp_path / "out", "megatron", flags
        )
        files = sorted((saved / f"{layout}.plain").glob("*/model_optim_rng.pt"))
        assert [f.parent.name for f in files] == sorted(f.name for f in out.glob("*/mp_rank_*"))
        for file in files:
            theirs = torch.load(file, weights_only=False)
            ours = torch.load(next(out.glob(f"*/{file.parent.name}/*.pt")), weights_only=False)
            for name, tensor in theirs["model"].items():
                assert tensor is None or torch.equal(ours["model"][name], tensor), name
            for link, wanted in zip(ours["optimizer"], theirs["optimizer"], strict=True):
                adam, wanted = link.get("optimizer", link), wanted.get("optimizer", wanted)
                torch.testing.assert_close(adam["state"], wanted["state"])
                for key in "params", "is_expert_parallel", "wd_mult":
                    assert [g[key] for g in adam["param_groups"]] == [
                        g[key] for g in wanted["param_groups"]
                    ]

    def test_state_that_megatron_saved_out_of_place_is_refused(self, bevatron, saved, tmp_path):
        message = refusal(bevatron, saved / "tp2_dp2.fully_reshardable", tmp_path / "out", status=2)
        assert "fully-reshardable" in message and "--no-load-optim" in message

    def test_the_state_of_another_rank_is_refused(self, bevatron, saved, tmp_path):
        folder = shutil.copytree(saved / "tp2_dp2.torch", tmp_path / "in")
        shutil.copy(folder / "mp_rank_00" / "distrib_optim.pt", folder / "mp_rank_01")
        message = refusal(bevatron, folder, tmp_path / "out", status=2)
        assert "mp_rank_01/distrib_optim.pt" in message


def flattened(chunks):
    """As Megatron before 0.14 shards state: a grid of flat shards, each cut within a row."""
    for key, shape, origin, part in chunks:
        grid = [whole // size for whole, size in zip(shape, part.shape, strict=True)]
        cell = [at // size for at, size in zip(origin, part.shape, strict=True)]
        cut = part.numel() // 2 + 1
        for start, run in (0, part.flatten()[:cut]), (cut, part.flatten()[cut:]):
            values = run.reshape([1] * len(grid) + [-1])
            yield key, [*grid, part.numel()], [*cell, start], values


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("args", [GPT, LLAMA])
def test_the_flattened_shards_of_older_versions(bevatron, tmp_path, args):
    def chunks_of(tensors):
        return [c for rank in (0, 1) for c in global_chunks(args, tensors, 2, rank, range(4), True)]

    masters, means, variances = (random_weights(args, seed) for seed in range(3))
    chunks = chunks_of({name: tensor.bfloat16() for name, tensor in masters.items()})
    for kind, tensors in dict(fp32_param=masters, exp_avg=means, exp_avg_sq=variances).items():
        for key, *rest in flattened(chunks_of(tensors)):
            chunks.append((f"optimizer.state.{kind}.{key}", *rest))
    folder = tmp_path / "in"
    dcp.save({}, checkpoint_id=folder, planner=ChunkPlanner(chunks), no_dist=True)
    optimizer = dict(optimizer=dict(param_groups=[{}, dict(step=11)]))
    state = dict(optimizer=optimizer, opt_param_scheduler=SCHEDULER)
    torch.save(common_state(args, 2, 1) | state, folder / "common.pt")

    index, tensors = read_native(convert(bevatron, folder, tmp_path / "out", "native", UNPADDED))
    expected = masters | prefixed("adam_mean.", means) | prefixed("adam_variance.", variances)
    assert_same_tensors(tensors, expected)
    assert index["training"]["optimizer"]["adam_steps"] == 11


def test_padding_rows_that_megatron_trained_with_stay_in_the_loss(bevatron, tmp_path):
    args = GPT | dict(hidden_dropout=0.0, attention_dropout=0.0)
    weights = random_weights(args)
    rows = torch.randn(3, 16, generator=torch.Generator().manual_seed(1))
    padded = torch.cat([weights["embedding.words.weight"], rows])

    def extend(state, rank, stage):
        state["model"]["embedding.word_embeddings.weight"] = padded

    folder = save_by_rank(tmp_path / "megatron", args, weights, extend=extend)
    run = "--mock-data --micro-batch-size 2 --train-iters 1 --lr 0.001 --eval-iters 0 --finetune"
    batch = json.loads(bevatron("batches --json", run, "--load", folder).stdout.splitlines()[0])
    whole = weights | {"embedding.words.weight": padded}
    logits = [reference_logits(args, whole, torch.tensor(row)) for row in batch["tokens"]]
    expected = F.cross_entropy(torch.cat(logits), torch.tensor(batch["labels"]).flatten()).item()

    metrics, ours = tmp_path / "metrics.jsonl", tmp_path / "ours"
    bevatron(
        "train", run, "--load", folder, "--metrics-file", metrics, "--save-interval 1 --save", ours
    )
    assert json.loads(metrics.read_text())["loss"] == pytest.approx(expected, rel=2e-5)
    exported = convert(bevatron, ours, tmp_path / "hf", "hf")
    assert json.loads((exported / "config.json").read_text())["vocab_size"] == VOCAB

    for to in "native", "megatron":
        kept = convert(bevatron, folder, tmp_path / f"kept-{to}", to)
        metrics = tmp_path / f"{to}.jsonl"
        bevatron("train", run, "--load", kept, "--metrics-file", metrics)
        assert json.loads(metrics.read_text())["loss"] == pytest.approx(expected, rel=2e-5)
        for flags in UNPADDED, "--tokenizer-type NullTokenizer":
            assert imported_model(bevatron, kept, flags)["vocab_size"] == VOCAB


def test_state_that_is_not_to_be_saved_need_not_be_readable(bevatron, tmp_path):
    def extend(state, rank, stage):
        state.update(optimizer=dict(state={}, param_groups=[]), opt_param_scheduler=SCHEDULER)

    args = GPT | dict(optimizer="sgd")
    folder = save_by_rank(tmp_path / "megatron", args, random_weights(args), extend=extend)
    assert "--no-load-optim" in refusal(bevatron, folder, tmp_path / "out", "megatron", status=2)
    convert(bevatron, folder, tmp_path / "out", "megatron", "--no-save-optim")


def test_padding_rows_that_a_converter_added_are_dropped(bevatron, tmp_path):
    folder = saved_with(tmp_path / "megatron", GPT, consumed_train_samples=0)
    assert json.loads(bevatron("inspect --json", folder).stdout)["model"]["vocab_size"] == VOCAB


def test_the_tokenizer_that_megatron_copied_is_found(bevatron, tmp_path):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(["a b"], special_tokens=["<|endoftext|>"], show_progress=False)
    words = torch.zeros(264, 16)

    def extend(state, rank, stage):
        state["model"]["embedding.word_embeddings.weight"] = words

    args = GPT | dict(tokenizer_type="GPT2BPETokenizer", vocab_size=None, vocab_file="/gone.json")
    folder = save_by_rank(tmp_path / "megatron", args, random_weights(args), extend=extend)
    (folder / "iter_0000012" / "tokenizer").mkdir()
    tokenizer.save_model(str(folder / "iter_0000012" / "tokenizer"))
    exported = convert(bevatron, folder, tmp_path / "hf", "hf")
    assert json.loads((exported / "config.json").read_text())["vocab_size"] == 257
    assert (exported / "vocab.json").exists()


def test_a_null_tokenizer_that_counts_its_end_token_is_told_by_its_version(bevatron, tmp_path):
    folder = saved_with(tmp_path / "megatron", GPT, vocab_size=VOCAB, null_tokenizer_pad_id=-1)
    for flags in UNPADDED, f"--tokenizer-type NullTokenizer --vocab-size {VOCAB}":
        assert imported_model(bevatron, folder, flags)["vocab_size"] == VOCAB


def test_a_rope_factor_that_megatron_may_have_ignored_needs_a_decision(bevatron, tmp_path):
    scaled = dict(use_rope_scaling=True, rope_scaling_factor=4.0)
    folder = saved_with(tmp_path / "megatron", LLAMA, **scaled)
    for flags in "", "--use-rope-scaling --rope-scaling-factor 4":
        assert "--keep-rotary-settings" in generate(bevatron, folder, flags, status=2).stderr
    assert "--rope-scaling-factor 8" in refusal(bevatron, folder, tmp_path / "out", status=2)
    for flag, factor in ("--rope-scaling-factor 8", 8), ("--keep-rotary-settings", 4):
        assert "warning" not in generate(bevatron, folder, flag).stderr
        assert imported_model(bevatron, folder, flag)["rotary"]["llama3"]["factor"] == factor

    converted = saved_with(tmp_path / "converted", LLAMA, consumed_train_samples=0, **scaled)
    assert imported_model(bevatron, converted)["rotary"]["llama3"]["factor"] == 4


def test_interpolation_that_megatron_may_have_ignored_needs_a_decision(bevatron, tmp_path):
    flag = "--rotary-seq-len-interpolation-factor"
    args = LLAMA | dict(rotary_seq_len_interpolation_factor=4, ckpt_format="torch")
    folder = saved_with(tmp_path / "megatron", args)
    assert f"{flag} 1" in generate(bevatron, folder, flag, 4, status=2).stderr
    for flags, factor in (f"{flag} 1", 1), ("--keep-rotary-settings", 4):
        assert "warning" not in generate(bevatron, folder, flags).stderr
        assert imported_model(bevatron, folder, flags)["rotary"]["interpolation"] == factor

    for key, value in dict(freeze_all_layers=False, consumed_train_samples=0).items():
        honoured = saved_with(tmp_path / key, args, **{key: value})
        assert imported_model(bevatron, honoured)["rotary"]["interpolation"] == 4


def test_rotary_settings_that_a_legacy_model_ignores_need_a_decision(bevatron, tmp_path):
    args = LLAMA | dict(use_legacy_models=True, use_rope_scaling=True)
    folder = saved_with(tmp_path / "megatron", args)
    message = generate(bevatron, folder, "--rotary-base 500", status=2).stderr
    assert "--rotary-base 10000" in message and "--rope-scaling-factor 1 " in message
    ignored = "--rotary-base 10000 --rope-scaling-factor 1"
    for flags, expected in (ignored, (10000, 1)), ("--keep-rotary-settings", (500, 8)):
        assert "warning" not in generate(bevatron, folder, flags).stderr
        rotary = imported_model(bevatron, folder, flags)["rotary"]
        assert (rotary["base"], rotary["llama3"]["factor"]) == expected
    back = convert(bevatron, folder, tmp_path / "back", "megatron", ignored)
    assert imported_model(bevatron, back)["rotary"]["llama3"] is None

    others = dict(consumed_train_samples=0, patch_tokenizer_type="LLamaTokenizer", deepspeed=False)
    for key, value in others.items():
        honoured = saved_with(tmp_path / key, args, **{key: value})
        assert imported_model(bevatron, honoured)["rotary"]["base"] == 500


@pytest.mark.parametrize("legacy", [False, True, None])
def test_only_legacy_models_have_openai_gelu(bevatron, tmp_path, legacy):
    args = GPT | dict(add_bias_linear=False, openai_gelu=True, ckpt_format="torch")
    folder = saved_with(tmp_path / "megatron", args, use_legacy_models=legacy)
    assert imported_model(bevatron, folder)["activation"] == ("gelu_tanh" if legacy else "gelu_erf")
    result = generate(bevatron, folder, "--openai-gelu", status=0 if legacy else 2)
    assert legacy or "ignores --openai-gelu" in result.stderr


@pytest.mark.parametrize(
    "key, value, where",
    [
        ("norm_epsilon", 0.25, lambda model: model["norm"]["epsilon"]),
        ("rotary_base", 77, lambda model: model["rotary"]["base"]),
        ("max_position_embeddings", 99, lambda model: model["max_positions"]),
    ],
)
def test_a_setting_that_is_not_recorded_is_never_guessed(bevatron, tmp_path, key, value, where):
    folder = saved_with(tmp_path / "megatron", LLAMA, **{key: None})
    flag = "--" + key.replace("_", "-")
    assert flag in generate(bevatron, folder, status=2).stderr
    assert flag in refusal(bevatron, folder, tmp_path / "out", "hf", status=2)
    assert "warning" not in generate(bevatron, folder, flag, value).stderr
    assert where(imported_model(bevatron, folder, flag, value)) == value

    rope = dict(rope_type="default", rope_theta=77)
    config = LlamaConfig(rope_parameters=rope, max_position_embeddings=99, rms_norm_eps=0.25)
    config.save_pretrained(folder)
    assert where(imported_model(bevatron, folder)) == value


def exported_with(bevatron, source, folder, change):
    """Our export as one of Megatron's own files, after `change` of its contents."""
    (file,) = convert(bevatron, source, folder, "megatron").glob("*/mp_rank_00/*.pt")
    state = torch.load(file, weights_only=False)
    del state["args"].true_vocab_size
    change(state)
    torch.save(state, file)
    return folder


@pytest.fixture
def retro(bevatron, tmp_path):
    bevatron(
        "train --mock-data --vocab-size 32 --num-layers 6 --hidden-size 8 --num-attention-heads 2",
        "--seq-length 8 --micro-batch-size 1 --train-iters 1 --lr 0.01 --eval-iters 0",
        "--retro-add-retriever --retro-attention-gate 0 --retro-gpt-chunk-length 4",
        "--save-interval 1 --save",
        tmp_path / "retro",
    )
    return tmp_path / "retro"


def test_a_chunk_length_that_was_left_to_the_project_must_be_given(bevatron, retro, tmp_path):
    def change(state):
        vars(state["args"]).update(
            retro_chunk_length=None, retro_workdir="gone", retro_attention_gate=1
        )

    folder = exported_with(bevatron, retro, tmp_path / "megatron", change)
    message = refusal(bevatron, folder, tmp_path / "out", status=2)
    assert "--retro-gpt-chunk-length" in message and "or the project" not in message
    model = imported_model(bevatron, folder, "--retro-gpt-chunk-length 4")
    assert model["retro"]["chunk_length"] == 4
    generate(bevatron, folder, "--retro-attention-gate 0")


def test_the_retro_of_megatron_core_is_not_taken_for_the_legacy_one(bevatron, retro, tmp_path):
    def change(state):
        state["args"].use_legacy_models = False

    folder = exported_with(bevatron, retro, tmp_path / "megatron", change)
    assert "Core's Retro" in refusal(bevatron, folder, tmp_path / "out", status=2)
    assert "--finetune" in generate(bevatron, folder, status=2).stderr
    model = imported_model(bevatron, folder, "--retro-attention-gate 0")
    assert model["retro"]["attention_gate"] == 0
    generate(bevatron, folder, "--retro-attention-gate 0")


class TestImageModels:
    @pytest.fixture
    def source(self, tmp_path):
        model = vm.make_model("llava-clip", hidden_size=128, num_attention_heads=2)
        model.save_pretrained(tmp_path / "hf")
        return tmp_path / "hf"

    def test_the_heads_of_an_unusual_tower_must_be_confirmed(self, bevatron, source, tmp_path):
        def change(state):
            vars(state["args"]).update(vision_kv_channels=None, vision_num_attention_heads=None)

        folder = exported_with(bevatron, source, tmp_path / "megatron", change)
        for flags in "", "--vision-num-attention-heads 4":
            message = refusal(bevatron, folder, tmp_path / "out", "native", flags, status=2)
            assert "--vision-num-attention-heads 2" in message
        model = imported_model(bevatron, folder, "--vision-num-attention-heads 2")
        assert model["vision"]["tower"]["heads"] == 2

    @pytest.mark.parametrize(
        "key, value",
        [
            ("vision_model_type", "radio"),
            ("language_model_type", "nemotron5-8b"),
            ("image_tag_type", "other"),
            ("use_area_weighted_aspect_ratio", True),
        ],
    )
    def test_other_kinds_are_refused_by_name(self, bevatron, source, tmp_path, key, value):
        def change(state):
            run = dict(language_model_type="mistral_7b", tokenizer_prompt_format="mistral")
            vars(state["args"]).update(run | {key: value})

        folder = exported_with(bevatron, source, tmp_path / "megatron", change)
        (folder / "image_format.json").unlink(missing_ok=True)
        assert key in refusal(bevatron, folder, tmp_path / "out")

    def test_frozen_parts_have_no_state(self, bevatron, source, tmp_path):
        def change(state):
            trained = [t for name, t in state["model"].items() if "vision_projection" in name]
            groups = [[t for t in trained if t is not None and t.dim() == dim] for dim in (2, 1)]
            adam = torch.optim.AdamW([dict(params=g, wd_mult=1 - i) for i, g in enumerate(groups)])
            for tensor in groups[0] + groups[1]:
                adam.state[tensor] = dict(step=11, exp_avg=2 * tensor, exp_avg_sq=tensor**2)
            state.update(iteration=12, optimizer=adam.state_dict(), opt_param_scheduler=SCHEDULER)
            vars(state["args"]).update(freeze_ViT=True, freeze_LM=True)

        folder = exported_with(bevatron, source, tmp_path / "megatron", change)
        run = (folder / "release").rename(folder / "iter_0000012")
        _, tensors = read_native(convert(bevatron, run, tmp_path / "out", "native"))
        assert_same_tensors(
            {name: tensor for name, tensor in tensors.items() if name.startswith("adam_mean.")},
            {f"adam_mean.{k}": 2 * v for k, v in tensors.items() if k.startswith("projector.")},
        )
