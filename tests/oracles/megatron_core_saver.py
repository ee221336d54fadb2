"""Has the megatron-core package save its distributed optimizer in every form, on the CPU.

It changes PyTorch for the whole process, so tests call `main` in one of its own. Each weight's
gradient is the weight itself and the rate is 0, so after the one step Adam's mean is 0.1 times the
master weight, and its variance 0.001 times the square.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_layer_local_spec,
)
from megatron.core.optimizer import AdamOptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.transformer import TransformerConfig
from on_cpu import OnCpu

RANKS = 4
BUCKET = 300
SHARDINGS = ["dp_reshardable", "dp_zero_gather_scatter", "fully_reshardable"]
# No size is a multiple of 64, so parameters and buckets are padded.
SIZES = dict(num_layers=3, hidden_size=12, ffn_hidden_size=20, num_attention_heads=2, kv_channels=6)
LAYOUTS = {
    "tp2_dp2": dict(tensor_model_parallel_size=2, bf16=True, params_dtype=torch.bfloat16),
    "pp2_dp2": dict(pipeline_model_parallel_size=2, num_layers_in_first_pipeline_stage=1),
    "pp4_ends": dict(pipeline_model_parallel_size=4, pipeline_model_parallel_layout="E|tt|t|L"),
}
EXPERTS = dict(
    num_moe_experts=4,
    moe_ffn_hidden_size=10,
    moe_router_score_function="sigmoid",
    moe_router_enable_expert_bias=True,
    moe_shared_expert_intermediate_size=14,
    moe_shared_expert_gate=True,
    add_bias_linear=False,
    expert_model_parallel_size=2,
)
LAYOUTS |= {
    "tp2_ep2": EXPERTS | LAYOUTS["tp2_dp2"],
    "tp2_ep4": EXPERTS
    | dict(
        tensor_model_parallel_size=2, expert_model_parallel_size=4, expert_tensor_parallel_size=1
    ),
    "pp2_ep2": EXPERTS | LAYOUTS["pp2_dp2"] | dict(moe_layer_freq=[1, 0, 1]),
}


def stepped_model(config, buckets, distributed=True):
    torch.manual_seed(parallel_state.get_pipeline_model_parallel_rank())
    model = GPTModel(
        config,
        get_gpt_decoder_block_spec(config, False)
        if config.num_moe_experts
        else get_gpt_layer_local_spec(),
        38,
        16,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=True,
    ).to(config.params_dtype)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:  # They start alike, which would hide a swap.
            place = parallel_state.get_tensor_model_parallel_rank() if "qkv" in name else 0
            parameter.data.normal_(generator=torch.Generator().manual_seed(hash(name) + place))
        elif ".experts." in name:  # So do the ranks' experts.
            place = parallel_state.get_expert_tensor_and_model_parallel_rank()
            parameter.data.normal_(generator=torch.Generator().manual_seed(hash(name) + place))
    for name, buffer in model.named_buffers():
        buffer.normal_(generator=torch.Generator().manual_seed(hash(name)))
    buffers = DistributedDataParallelConfig(
        use_distributed_optimizer=distributed,
        grad_reduce_in_fp32=True,
        overlap_grad_reduce=buckets,
        bucket_size=BUCKET,
    )
    wrapped = DistributedDataParallel(config, buffers, model)
    settings = AdamOptimizerConfig(
        lr=0.0, min_lr=0.0, bf16=config.bf16, use_distributed_optimizer=distributed
    )
    optimizer = get_megatron_optimizer(settings, [wrapped])
    for parameter in model.parameters():
        parameter.main_grad.copy_(parameter.detach())
    for inner in optimizer.chained_optimizers:
        inner.prepare_grads()
        inner.optimizer.step()
    return model, optimizer


def common_state(config, optimizer):
    args = argparse.Namespace(
        **SIZES,
        tensor_model_parallel_size=config.tensor_model_parallel_size,
        pipeline_model_parallel_size=config.pipeline_model_parallel_size,
        data_parallel_size=parallel_state.get_data_parallel_world_size(),
        **{
            key: value for key, value in vars(config).items() if key.startswith(("moe_", "expert_"))
        },
        num_experts=config.num_moe_experts,
        use_legacy_models=False,
        use_distributed_optimizer=optimizer.config.use_distributed_optimizer,
        ddp_bucket_size=BUCKET,
        norm_epsilon=config.layernorm_epsilon,
        max_position_embeddings=16,
        untie_embeddings_and_output_weights=False,
        consumed_train_samples=4,
    )
    schedule = OptimizerParamScheduler(optimizer, 0, 1, 0, 0, 8, "linear", 0, 0, 8, "constant")
    schedule.step(4)
    return dict(
        args=args, checkpoint_version=3.0, iteration=1, opt_param_scheduler=schedule.state_dict()
    )


def save_distributed(folder, config, model, optimizer, sharding):
    folder.mkdir(exist_ok=True)
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    metadata = dict(distrib_optim_sharding_type=sharding, dp_cp_group=group)
    state = common_state(config, optimizer) | {"model": model.sharded_state_dict(metadata=metadata)}
    state["optimizer"] = optimizer.sharded_state_dict(state, metadata=metadata)
    dist_checkpointing.save(state, str(folder))


def save_by_rank(folder, config, model, optimizer):
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02}"
    if config.pipeline_model_parallel_size > 1:
        name += f"_{parallel_state.get_pipeline_model_parallel_rank():03}"
    if config.expert_model_parallel_size > 1:
        name += f"_{parallel_state.get_expert_model_parallel_rank():03}"
    (folder / name).mkdir(parents=True, exist_ok=True)
    if optimizer.config.use_distributed_optimizer:
        optimizer.save_parameter_state(folder / name / "distrib_optim.pt")
    if 0 in (
        parallel_state.get_data_parallel_rank(),
        parallel_state.get_expert_data_parallel_rank(),
    ):
        state = dict(model=model.state_dict(), optimizer=optimizer.state_dict())
        torch.save(common_state(config, optimizer) | state, folder / name / "model_optim_rng.pt")


def run_rank(rank, root):
    store = dist.FileStore(str(root / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    for name, layout in LAYOUTS.items():
        config = TransformerConfig(
            **SIZES,
            **layout,
            gated_linear_unit=True,
            activation_func=F.silu,
            init_method_std=0.2,
            pipeline_dtype=torch.float32,
            use_cpu_initialization=True,
        )
        parallel_state.initialize_model_parallel(
            config.tensor_model_parallel_size,
            config.pipeline_model_parallel_size,
            expert_model_parallel_size=config.expert_model_parallel_size,
            expert_tensor_parallel_size=config.expert_tensor_parallel_size,
        )
        with OnCpu():
            stepped = stepped_model(config, buckets=True)
            save_by_rank(root / f"{name}.torch", config, *stepped)
            if config.num_moe_experts:
                save_distributed(root / f"{name}.{SHARDINGS[0]}", config, *stepped, SHARDINGS[0])
                stepped = stepped_model(config, buckets=False, distributed=False)
                save_by_rank(root / f"{name}.plain", config, *stepped)
            forms = SHARDINGS[:1] if name == "pp4_ends" else SHARDINGS
            for sharding in [] if config.num_moe_experts else forms:
                save_distributed(root / f"{name}.{sharding}", config, *stepped, sharding)
            if name == "tp2_dp2":
                stepped = stepped_model(config, buckets=False)
                save_distributed(root / f"{name}.one_bucket", config, *stepped, SHARDINGS[-1])
        parallel_state.destroy_model_parallel()


def main():
    root = Path(sys.argv[1])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = torch.cuda.current_stream = torch.cuda.Stream = mock.Mock()
    tensor_parallel.get_cuda_rng_tracker().fork = contextlib.nullcontext
    forking = multiprocessing.get_context("fork")
    torch.multiprocessing.get_context = lambda *_: forking
    ranks = [forking.Process(target=run_rank, args=(rank, root)) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
