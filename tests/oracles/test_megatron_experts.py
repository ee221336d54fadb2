"""Mixtures of experts, latent attention and multi-token prediction, against megatron-core."""

import pytest
import torch
from checkpoint_support import assert_same_tensors, convert, read_native, refusal
from family_variants import VARIANTS
from megatron_runs import GPT, LLAMA, LOCAL, UNPADDED, export, preprocess, rank_states, train
from test_families import saved_model

MIXTURE = f"{LLAMA} --num-experts 4 --moe-aux-loss-coeff 0.1"
BIASED = f"{GPT} --no-bias-gelu-fusion --num-experts 4"
STEERED = """--num-experts 8 --moe-ffn-hidden-size 12 --moe-router-topk 4 --moe-router-num-groups 4
--moe-router-group-topk 2 --moe-router-topk-scaling-factor 2.5"""
SIGMOID = """--moe-router-score-function sigmoid --moe-router-enable-expert-bias
--moe-router-bias-update-rate 0.03"""
SHARED = "--moe-shared-expert-intermediate-size 20 --moe-shared-expert-gate"
SINKHORN = f"{LLAMA} --num-experts 4 --moe-router-load-balancing-type sinkhorn"
LATENT = f"""{GPT} --swiglu --normalization RMSNorm --disable-bias-linear --multi-latent-attention
--position-embedding-type rope --kv-lora-rank 10 --qk-head-dim 6 --qk-pos-emb-head-dim 4
--v-head-dim 8"""
DEEPSEEK = f"""{LATENT} --q-lora-rank 12 --qk-layernorm --rotary-scaling-factor 40 --mscale 1.3
--mscale-all-dim 0.7 {STEERED} {SIGMOID} --moe-shared-expert-intermediate-size 20
--moe-layer-freq [0,1] --mtp-num-layers 1 --mtp-loss-scaling-factor 0.3"""
MODELS = {
    "plain": MIXTURE,
    "pre-softmax": f"{MIXTURE} --moe-router-pre-softmax --moe-layer-freq 2 {SHARED}",
    "softmax-groups": f"{MIXTURE} {STEERED}",
    "sigmoid-groups": f"{MIXTURE} {STEERED} {SIGMOID} --moe-layer-freq [0,1]",
    "losses": f"""{LLAMA} --num-experts 4 --moe-router-load-balancing-type aux_loss seq_aux_loss
        --moe-aux-loss-coeff 0.1 0.3 --moe-z-loss-coeff 0.05""",
    "biases": BIASED,
    "limits": f"{BIASED} --quick-geglu --activation-func-clamp-value 0.5 --glu-linear-offset 1",
    "sinkhorn": SINKHORN,
    "sinkhorn-alone": f"{SINKHORN} --moe-router-topk 1",
    "dropping": f"{MIXTURE} {SIGMOID} --moe-expert-capacity-factor 0.8",
    "on-input": f"{MIXTURE} {SIGMOID} --moe-router-topk 1 --moe-apply-probs-on-input",
    "latent": f"{LATENT} --rope-type rope --rotary-scaling-factor 8 --mscale-all-dim 1",
    "latent-gpt": f"""{GPT} --multi-latent-attention --q-lora-rank 6 --kv-lora-rank 10
        --qk-head-dim 6 --qk-pos-emb-head-dim 4 --v-head-dim 8 --qk-layernorm --rotary-base 50
        --rotary-scaling-factor 4""",
    "look-ahead": f"{LLAMA} --mtp-num-layers 2",
    "deepseek": DEEPSEEK,
}


@pytest.fixture(scope="module")
def data(bevatron, tmp_path_factory):
    return preprocess(bevatron, tmp_path_factory.mktemp("data"), "--tokenizer-type ByteTokenizer")


def assert_same_run(bevatron, one, other, scratch):
    """The model, its weights and Adam's state are equal."""
    index, tensors = read_native(convert(bevatron, one, scratch / "one", "native"))
    other_index, others = read_native(convert(bevatron, other, scratch / "other", "native"))
    # Latent attention's goes through a logarithm on its way to Megatron's flags.
    scale, other_scale = (i["model"].pop("attention_scale", 1) for i in (index, other_index))
    assert scale == pytest.approx(other_scale, rel=1e-11)
    assert index["model"] == other_index["model"]
    others.pop("expert_shares", None)  # Megatron has no place for the last step's loads.
    assert_same_tensors(tensors, others)


@pytest.mark.parametrize("name", MODELS)
def test_megatron_continues_a_run_and_saves_what_we_read(bevatron, megatron, tmp_path, data, name):
    saved, batches, ours = train(bevatron, tmp_path / "run", MODELS[name], UNPADDED, *data)
    flags = export(bevatron, saved, tmp_path / "out", LOCAL, UNPADDED)
    theirs = megatron("train", flags, batches, tmp_path / "dist")
    torch.testing.assert_close(theirs, ours, rtol=2e-5, atol=0)
    assert_same_run(bevatron, tmp_path / "dist", saved, tmp_path)


@pytest.mark.parametrize(
    "model, layout",
    [
        (f"{MIXTURE} {SIGMOID} {SHARED}", "--moe-grouped-gemm --bf16"),
        (f"{BIASED} --moe-layer-freq 2", "--moe-grouped-gemm"),
        (DEEPSEEK, ""),
        (DEEPSEEK, f"{LOCAL} --expert-tensor-parallel-size 1 --expert-model-parallel-size 4"),
    ],
    ids=["grouped", "biases", "engine", "local"],
)
def test_a_run_comes_back_from_the_files_of_any_layout(bevatron, tmp_path, data, model, layout):
    saved, _, _ = train(bevatron, tmp_path / "run", model, *data)
    sizes = [f"--{axis}-model-parallel-size 2" for axis in ("tensor", "pipeline", "expert")]
    export(bevatron, saved, tmp_path / "out", *sizes, layout)
    assert_same_run(bevatron, tmp_path / "out", saved, tmp_path)


def test_experts_that_are_split_otherwise_have_their_own_optimizer(bevatron, tmp_path, data):
    """As in Megatron 0.20, also without expert parallelism."""
    saved, _, _ = train(bevatron, tmp_path / "run", BIASED, *data)
    export(bevatron, saved, tmp_path / "out", "--tensor-model-parallel-size 2")
    for state in rank_states(tmp_path / "out"):
        dense, experts = state["optimizer"]
        assert len(experts["state"]) == 2 * 4 * 4
        assert {group["is_expert_parallel"] for group in dense["param_groups"]} == {False}
        assert {group["is_expert_parallel"] for group in experts["param_groups"]} == {True}
    assert_same_run(bevatron, tmp_path / "out", saved, tmp_path)


def test_a_shared_experts_gate_needs_no_setting(bevatron, tmp_path, data):
    saved, _, _ = train(bevatron, tmp_path / "run", MIXTURE, SHARED, *data)
    export(bevatron, saved, tmp_path / "out")
    (state,) = rank_states(tmp_path / "out")
    del state["args"].moe_shared_expert_gate
    torch.save(state, next((tmp_path / "out").glob("*/mp_rank_00/*.pt")))
    assert_same_run(bevatron, tmp_path / "out", saved, tmp_path)


def test_one_file_may_hold_very_many_experts(bevatron, tmp_path, data):
    saved, _, _ = train(bevatron, tmp_path / "run", BIASED, *data)
    export(bevatron, saved, tmp_path / "out", "--no-save-optim")
    (state,) = rank_states(tmp_path / "out")
    # As many entries as 60 layers of 512 experts have.
    state["model"] |= {f"{number}._extra_state": None for number in range(60 * 512 * 4)}
    torch.save(state, next((tmp_path / "out").glob("*/mp_rank_00/*.pt")))
    bevatron("inspect", tmp_path / "out")


BATCH = dict(tokens=[list(range(5, 250, 20))], labels=[list(range(25, 270, 20))])


# The published model's router and YaRN, which the variant of that name leaves on purpose.
PUBLISHED = dict(num_experts_per_tok=4, max_position_embeddings=4096 * 40) | dict(
    rope_scaling=dict(rope_type="yarn", factor=40.0, original_max_position_embeddings=4096)
    | dict(mscale=1.0, mscale_all_dim=1.0)
)


@pytest.mark.parametrize(
    "name",
    "mixtral qwen2_moe qwen3_moe qwen3_moe-sparse gpt_oss glm4_moe-unshared deepseek_v3".split(),
)
def test_megatron_computes_a_family_as_transformers_does(bevatron, megatron, tmp_path, name):
    settings = VARIANTS[name] | (PUBLISHED if name == "deepseek_v3" else {})
    model = saved_model(name.split("-")[0], tmp_path / "hf", **settings)
    logits = model(torch.tensor(BATCH["tokens"])).logits[0]
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(BATCH["labels"][0])).item()
    flags = export(bevatron, tmp_path / "hf", tmp_path / "out", LOCAL, UNPADDED)
    assert megatron("evaluate", flags, BATCH) == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(
    "name, reason",
    [
        ("glm4_moe", "ranked by their best 2"),
        ("glm4_moe-plain", "does not normalise"),
        ("gpt_oss-plain", "clamped SwiGLU"),
        ("deepseek_v3-lite", "neighbouring channels"),
        ("deepseek_v3-dense", "biases on the projections"),
    ],
)
def test_a_family_that_megatron_cannot_state_is_refused(bevatron, tmp_path, name, reason):
    source = tmp_path / "hf"
    saved_model(name.split("-")[0], source, **VARIANTS[name])
    message = refusal(
        bevatron, source, tmp_path / "out", "megatron", "--allow-differences", status=2
    )
    assert reason in message


def test_an_export_that_megatron_cannot_load_is_refused(bevatron, tmp_path, data):
    saved, _, _ = train(bevatron, tmp_path / "run", GPT, "--num-experts 4", *data)
    allowed = "--allow-differences --tensor-model-parallel-size 2"
    for flags, reason in [
        ("", "tanh form of GELU"),
        (f"{allowed} --expert-model-parallel-size 3", "4 experts"),
        (f"{allowed} --expert-tensor-parallel-size 2", "experts that have biases"),
        (f"{allowed} --moe-grouped-gemm {LOCAL}", "Transformer Engine"),
    ]:
        assert reason in refusal(bevatron, saved, tmp_path / "out", "megatron", flags, status=2)


def test_settings_are_followed_or_refused_by_name(bevatron, tmp_path, data):
    saved, _, _ = train(bevatron, tmp_path / "run", BIASED, *data)
    export(bevatron, saved, tmp_path / "out", "--no-save-optim")
    (file,) = (tmp_path / "out").glob("*/mp_rank_00/*.pt")
    original = file.read_bytes()
    for key, value in [
        ("num_experts", [4]),
        ("moe_router_load_balancing_type", "quantile_balancing"),
        ("moe_router_force_load_balancing", True),
        ("moe_latent_size", 8),
        ("moe_mlp_glu_interleave_size", 4),
        ("moe_layer_freq", [1, 1, 1]),
        ("use_legacy_models", True),
    ]:
        (state,) = rank_states(tmp_path / "out")
        setattr(state["args"], key, value)
        torch.save(state, file)
        named = "SwitchMLP" if key == "use_legacy_models" else key
        assert named in refusal(bevatron, tmp_path / "out", tmp_path / "back")
        file.write_bytes(original)

    # Older versions have no bias in the router, and newer ones would start one at random.
    (state,) = rank_states(tmp_path / "out")
    state["model"] = {k: v for k, v in state["model"].items() if not k.endswith("router.bias")}
    torch.save(state, file)
    older = convert(bevatron, tmp_path / "out", tmp_path / "older", "native")
    export(bevatron, older, tmp_path / "back")
    (state,) = rank_states(tmp_path / "back")
    assert state["model"]["decoder.layers.1.mlp.router.bias"].tolist() == [0] * 4


@pytest.mark.parametrize(
    "model, mixture",
    [
        (LLAMA, "--moe-upcycling-granularity 2 --moe-router-pre-softmax --moe-router-topk 4"),
        (f"{GPT} --no-bias-gelu-fusion", "--moe-upcycling-granularity 4 --ffn-hidden-size 8"),
        (f"{GPT} --squared-relu", "--moe-ffn-hidden-size 16"),
    ],
    ids=["swiglu", "gelu", "relu"],
)
def test_upcycling_makes_megatrons_experts(bevatron, megatron, tmp_path, data, model, mixture):
    dense, _, _ = train(bevatron, tmp_path / "dense", model, *data)
    run = f"--load {dense} --moe-use-upcycling --num-experts 8 {mixture}"
    start, _, _ = train(bevatron, tmp_path / "run", run, *data, saved=1)  # The first rate is 0.
    exports = [export(bevatron, m, tmp_path / f"{m.name}.out", LOCAL) for m in (dense, start)]
    theirs, ours = megatron("upcycle", *exports)
    for name, tensor in ours.items():
        if tensor is not None and not name.endswith("router.weight"):
            torch.testing.assert_close(tensor, theirs[name], rtol=1e-6, atol=0, msg=name)
