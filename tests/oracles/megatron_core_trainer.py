"""Loads an export into the megatron-core package and trains it, on one CPU rank.

Importing this changes PyTorch for the whole process, so tests call it in a process of its own.
The package has no parser, so `parse` stands in for that of pretrain_gpt.py, with its defaults.
"""

import argparse
import contextlib
import multiprocessing
import os
from ast import literal_eval
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.activations import squared_relu
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.distributed.finalize_model_grads import (
    _update_router_expert_bias,
    reset_model_temporary_tensors,
)
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_layer_local_spec,
    get_gpt_mtp_block_spec,
)
from megatron.core.optimizer import AdamOptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils, upcycling_utils
from on_cpu import OnCpu, do_without_transformer_engine

DEFAULTS = dict(
    load="",
    transformer_impl="transformer_engine",
    num_layers=0,
    num_experts=0,
    hidden_size=0,
    ffn_hidden_size=0,
    num_attention_heads=0,
    kv_channels=0,
    num_query_groups=1,
    max_position_embeddings=0,
    position_embedding_type="learned_absolute",
    rotary_base=10000,
    rotary_percent=1.0,
    normalization="LayerNorm",
    norm_epsilon=1e-5,
    hidden_dropout=0.1,
    attention_dropout=0.1,
    rotary_scaling_factor=1.0,
    yarn_original_max_position_embeddings=4096,
    yarn_beta_fast=32.0,
    yarn_beta_slow=1.0,
    mscale=1.0,
    mscale_all_dim=0.0,
    softmax_type="vanilla",
    window_size="None",
    window_attn_skip_freq="None",
    no_rope_freq="None",
)
# These go to the configuration under their own names, if they are given.
SETTINGS = dict(
    activation_func_clamp_value=float,
    glu_linear_offset=float,
    moe_token_dispatcher_type=str,
    moe_router_dtype=str,
    moe_layer_freq=literal_eval,
    moe_ffn_hidden_size=int,
    moe_router_topk=int,
    moe_router_score_function=str,
    moe_router_topk_scaling_factor=float,
    moe_router_num_groups=int,
    moe_router_group_topk=int,
    moe_router_bias_update_rate=float,
    moe_shared_expert_intermediate_size=int,
    moe_z_loss_coeff=float,
    moe_expert_capacity_factor=float,
    mtp_num_layers=int,
    mtp_loss_scaling_factor=float,
    q_lora_rank=int,
    kv_lora_rank=int,
    qk_head_dim=int,
    qk_pos_emb_head_dim=int,
    v_head_dim=int,
    rope_type=str,
)
LISTS = dict(moe_router_load_balancing_type=str, moe_aux_loss_coeff=float)
SWITCHES = """multi_latent_attention moe_router_pre_softmax moe_router_enable_expert_bias
moe_apply_probs_on_input moe_shared_expert_gate""".split()
TOGGLES = """bf16 qk-layernorm qk-l2-norm attention-output-gate quick-geglu
no-yarn-correction-range-round-to-int
group-query-attention rotary-interleaved use-rope-scaling swiglu squared-relu
no-bias-gelu-fusion disable-bias-linear add-qkv-bias untie-embeddings-and-output-weights"""


def start():
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = torch.cuda.current_stream = torch.cuda.Stream = mock.Mock()
    torch.cuda.stream = contextlib.nullcontext
    forking = multiprocessing.get_context("fork")
    torch.multiprocessing.get_context = lambda *_: forking
    do_without_transformer_engine()
    tensor_parallel.get_cuda_rng_tracker().fork = contextlib.nullcontext
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()


def parse(flags):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name, default in DEFAULTS.items():
        parser.add_argument("--" + name.replace("_", "-"), type=type(default), default=default)
    for name in TOGGLES.split():
        parser.add_argument("--" + name, action="store_true")
    for name, kind in (SETTINGS | LISTS).items():
        count = "+" if name in LISTS else None
        parser.add_argument("--" + name.replace("_", "-"), type=kind, nargs=count)
    for name in SWITCHES:
        parser.add_argument("--" + name.replace("_", "-"), action="store_true")
    args = parser.parse_known_args(flags)[0]
    for name in LISTS:
        if len(values := getattr(args, name) or []) == 1:
            setattr(args, name, values[0])
    return args


def further_settings(args):
    given = {name: getattr(args, name) for name in [*SETTINGS, *LISTS, *SWITCHES]}
    settings = {name: value for name, value in given.items() if value is not None}
    if args.multi_latent_attention:
        names = "q_lora_rank rotary_base rotary_percent rotary_scaling_factor mscale mscale_all_dim"
        settings |= {name: getattr(args, name) for name in names.split()}
    return settings | dict(num_moe_experts=args.num_experts or None)


def make_model(args, rows):
    activation = F.silu if args.swiglu else squared_relu if args.squared_relu else F.gelu
    activation = quick_gelu if args.quick_geglu else activation
    gated = args.swiglu or args.quick_geglu
    fused = not (gated or args.no_bias_gelu_fusion or args.disable_bias_linear)
    config = (MLATransformerConfig if args.multi_latent_attention else TransformerConfig)(
        **further_settings(args),
        num_layers=args.num_layers,
        hidden_size=args.hidden_size,
        ffn_hidden_size=args.ffn_hidden_size,
        num_attention_heads=args.num_attention_heads,
        kv_channels=args.kv_channels,
        num_query_groups=args.num_query_groups if args.group_query_attention else None,
        normalization=args.normalization,
        layernorm_epsilon=args.norm_epsilon,
        rotary_interleaved=args.rotary_interleaved,
        activation_func=activation,
        gated_linear_unit=gated,
        bias_activation_fusion=fused,
        add_bias_linear=not args.disable_bias_linear,
        qk_layernorm=args.qk_layernorm,
        qk_l2_norm=args.qk_l2_norm,
        softmax_type=args.softmax_type,
        attention_output_gate=args.attention_output_gate,
        window_size=literal_eval(args.window_size),
        window_attn_skip_freq=literal_eval(args.window_attn_skip_freq),
        no_rope_freq=literal_eval(args.no_rope_freq),
        add_qkv_bias=args.add_qkv_bias,
        hidden_dropout=args.hidden_dropout,
        attention_dropout=args.attention_dropout,
        bf16=args.bf16,
        params_dtype=torch.bfloat16 if args.bf16 else torch.float32,
        use_cpu_initialization=True,
        perform_initialization=False,
    )
    if args.position_embedding_type == "yarn":
        for name in "rotary_scaling_factor mscale mscale_all_dim".split():
            setattr(config, "yarn_" + name, getattr(args, name))
        for name in "original_max_position_embeddings beta_fast beta_slow".split():
            setattr(config, "yarn_" + name, getattr(args, "yarn_" + name))
        config.yarn_correction_range_round_to_int = not args.no_yarn_correction_range_round_to_int
    if args.num_experts:
        layers = get_gpt_decoder_block_spec(config, False, normalization=args.normalization)
    else:
        layers = get_gpt_layer_local_spec(
            normalization=args.normalization,
            qk_layernorm=args.qk_layernorm,
            qk_l2_norm=args.qk_l2_norm,
            multi_latent_attention=args.multi_latent_attention,
        )
    return GPTModel(
        config,
        layers,
        rows,
        args.max_position_embeddings,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_percent=args.rotary_percent,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
        mtp_block_spec=args.mtp_num_layers and get_gpt_mtp_block_spec(config, layers, False),
    )


def under_local_names(weights):
    """Transformer Engine needs a GPU, but the local layers know its names for their norms."""
    for local, engine in get_gpt_layer_local_spec().submodules.sharded_state_dict_keys_map.items():
        assert any(engine in name for name in weights)
        weights = {name.replace(engine, local): tensor for name, tensor in weights.items()}
    return weights


def load(flags):
    args = parse(flags)
    (file,) = Path(args.load).glob("*/mp_rank_00/model_optim_rng.pt")
    state = torch.load(file, weights_only=True)
    model = make_model(args, state["args"].padded_vocab_size)
    local = args.transformer_impl == "local"
    weights = {key: value for key, value in state["model"].items() if "mtp_model_layer" not in key}
    model.load_state_dict(weights if local else under_local_names(weights))
    return model, state


def loss_of(model, batch):
    tokens, labels = torch.tensor(batch["tokens"]), torch.tensor(batch["labels"])
    length = tokens.shape[1]
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    return model(tokens, torch.arange(length).expand_as(tokens), future, labels=labels).mean()


def evaluate(flags, batch):
    with OnCpu(), torch.no_grad():
        return loss_of(load(flags)[0].eval(), batch).item()


def balancing_losses():
    """Those of the step so far, as Megatron logs them."""
    tracker = moe_utils.get_moe_layer_wise_logging_tracker()
    means = {name: log["values"][log["values"] != 0].mean().item() for name, log in tracker.items()}
    tracker.clear()
    return [means[name] for name in sorted(means)]


def save_distributed(folder, model, optimizer, state):
    """As pretrain_gpt.py would, but under the export's `args`."""
    folder.mkdir()
    metadata = dict(dp_cp_group=parallel_state.get_data_parallel_group(with_context_parallel=True))
    saved = {key: state[key] for key in ("args", "checkpoint_version", "iteration")}
    saved["model"] = model.sharded_state_dict(metadata=metadata)
    saved["optimizer"] = optimizer.sharded_state_dict(saved, metadata=metadata)
    dist_checkpointing.save(saved | {"opt_param_scheduler": state["opt_param_scheduler"]}, folder)


def upcycle(dense_flags, flags):
    """The weights that Megatron makes of one export, and those of another that has its shape."""
    with OnCpu():
        dense, (mixture, _) = load(dense_flags)[0], load(flags)
        theirs = upcycling_utils.upcycle_state_dict([mixture], [dense])["model"]
        return theirs, mixture.state_dict()


def train(flags, batches, save_to=None):
    """The loss, gradient norm and any balancing losses of each step, with Adam and the schedule
    from the export. `save_to` gets the state before the steps, in the format torch_dist."""
    with OnCpu():
        model, state = load(flags)
        config, saved = model.config, state["opt_param_scheduler"]
        model = Float16Module(config, model) if config.bf16 else model
        buffers = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
        model = DistributedDataParallel(config, buffers, model)
        settings = AdamOptimizerConfig(lr=1.0, min_lr=0.0, bf16=config.bf16)
        optimizer = get_megatron_optimizer(settings, [model])
        schedule = OptimizerParamScheduler(optimizer, 0, 1, 0, 0, 1, "linear", 0, 0, 1, "constant")
        optimizer.load_state_dict(state["optimizer"])
        schedule.load_state_dict(saved)
        schedule.step(0)  # Loading sets the groups' weight decay before it has read that.
        if save_to:
            save_distributed(save_to, model.module, optimizer, state)
        steps = []
        for batch in batches:
            model.zero_grad_buffer()
            optimizer.zero_grad()
            loss = loss_of(model, batch)
            loss.backward()
            model.finish_grad_sync()
            if config.moe_router_enable_expert_bias:
                _update_router_expert_bias([model], config)
            reset_model_temporary_tensors(config, [model])
            steps.append((loss.item(), float(optimizer.step()[1]), *balancing_losses()))
            schedule.step(len(batch["tokens"]))
        return steps


start()
