"""The files that Megatron would save a model in, written with PyTorch alone."""

import argparse
import math
import multiprocessing
import os
from collections import OrderedDict

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron_model import groups_of
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

# Each style's modules in the order of its state dict, with what they are called below.
LAYER_NAMES = {
    "engine": {
        "proj": "self_attention.linear_proj.",
        "attention_norm": "self_attention.linear_qkv.layer_norm_",
        "qkv": "self_attention.linear_qkv.",
        "mlp_norm": "mlp.linear_fc1.layer_norm_",
        "fc1": "mlp.linear_fc1.",
        "fc2": "mlp.linear_fc2.",
    },
    "local": {
        "attention_norm": "input_layernorm.",
        "proj": "self_attention.linear_proj.",
        "qkv": "self_attention.linear_qkv.",
        "mlp_norm": "pre_mlp_layernorm.",
        "fc1": "mlp.linear_fc1.",
        "fc2": "mlp.linear_fc2.",
    },
    "legacy": {
        "attention_norm": "input_norm.",
        "qkv": "self_attention.query_key_value.",
        "proj": "self_attention.dense.",
        "mlp_norm": "post_attention_norm.",
        "fc1": "mlp.dense_h_to_4h.",
        "fc2": "mlp.dense_4h_to_h.",
    },
}


def layer_shard(args, weights, layer, tp, rank):
    """One TP rank's tensors of a layer, by (module, "weight" or "bias")."""
    shard = {}
    for kind in ("weight", "bias"):
        get = {
            name.split(".", 2)[2].removesuffix("." + kind): tensor
            for name, tensor in weights.items()
            if name.startswith(f"layers.{layer}.") and name.endswith(kind)
        }.get
        for module in ("attention_norm", "mlp_norm"):
            shard[module, kind] = get(module)
        if get("attention.query") is not None:
            parts = [get("attention." + part) for part in ("query", "key", "value")]
            by_group = torch.cat([part.unflatten(0, (groups_of(args), -1)) for part in parts], 1)
            shard["qkv", kind] = by_group.chunk(tp)[rank].flatten(0, 1)
        if get("mlp.up") is not None:
            parts = [get("mlp.gate"), get("mlp.up")] if args["swiglu"] else [get("mlp.up")]
            shard["fc1", kind] = torch.cat([part.chunk(tp)[rank] for part in parts])
        for module, whole in (("proj", get("attention.output")), ("fc2", get("mlp.down"))):
            shard[module, kind] = whole.chunk(tp, 1)[rank] if kind == "weight" else whole
    return {key: tensor for key, tensor in shard.items() if tensor is not None}


def chunk_state(args, weights, tp, rank, layers, style="engine", padding=9.0):
    """The flat state dict of one TP rank's run of layers."""

    def vocabulary(table):
        multiple = tp * args["make_vocab_size_divisible_by"]
        rows = math.ceil(len(table) / multiple) * multiple - len(table)
        row = table.double().mean(0) if padding == "mean" else torch.full_like(table[0], padding)
        return torch.cat([table, row.to(table.dtype).expand(rows, -1)]).chunk(tp)[rank]

    legacy = style == "legacy"
    body = "encoder" if legacy else "decoder"
    state = OrderedDict()
    if layers[0] == 0:
        state["embedding.word_embeddings.weight"] = vocabulary(weights["embedding.words.weight"])
        if "embedding.positions.weight" in weights:
            state["embedding.position_embeddings.weight"] = weights["embedding.positions.weight"]
    for local, layer in enumerate(layers):
        shard = layer_shard(args, weights, layer, tp, rank)
        for module, name in LAYER_NAMES[style].items():
            for kind in (kind for kind in ("weight", "bias") if (module, kind) in shard):
                state[f"{body}.layers.{local}.{name}{kind}"] = shard[module, kind]
    if layers[-1] == args["num_layers"] - 1:
        final = "encoder.final_norm." if legacy else "decoder.final_layernorm."
        for kind in (kind for kind in ("weight", "bias") if "final_norm." + kind in weights):
            state[final + kind] = weights["final_norm." + kind]
        if "output.weight" in weights:
            state["output_layer.weight"] = vocabulary(weights["output.weight"])
        elif layers[0] != 0:
            copy = "word_embeddings_for_head.weight" if legacy else "output_layer.weight"
            state[copy] = vocabulary(weights["embedding.words.weight"])
    return state


def as_saved(state, style):
    """Adds what else a real state dict has: fp8 blobs and attributes, or the legacy nesting."""
    if style != "legacy":
        saved = OrderedDict(state)
        saved["decoder.layers.0.mlp.linear_fc1._extra_state"] = torch.zeros(3, dtype=torch.uint8)
        saved["output_layer._extra_state"] = None
        for tensor in state.values():
            tensor.tensor_model_parallel = True
        return saved
    model = {"language_model": {}}
    for name, tensor in state.items():
        path = name.split(".", 1) if name.startswith("encoder.") else name.split(".")
        node = model if path[0] == "word_embeddings_for_head" else model["language_model"]
        for step in path[:-1]:
            node = node.setdefault(step, OrderedDict())
        node[path[-1]] = tensor
    return model


def stage_layers(args, pp, stage, chunks=1):
    size = args["num_layers"] // (pp * chunks)
    starts = ((chunk * pp + stage) * size for chunk in range(chunks))
    return [range(start, start + size) for start in starts]


def rank_file(folder, rank, stage, pp, iteration="iter_0000012"):
    name = f"mp_rank_{rank:02}" + (f"_{stage:03}" if pp > 1 else "")
    return folder / iteration / name / "model_optim_rng.pt"


def common_state(args, tp, pp):
    sizes = dict(tensor_model_parallel_size=tp, pipeline_model_parallel_size=pp)
    return {
        "args": argparse.Namespace(**args, **sizes),
        "checkpoint_version": 3.0,
        "iteration": 12,
        "num_floating_point_operations_so_far": 10**25,
    }


def save_by_rank(folder, args, weights, tp=1, pp=1, chunks=1, style="engine", extend=None):
    """--ckpt-format torch. `extend(state, rank, stage)` may change each file's contents."""
    for stage in range(pp):
        for rank in range(tp):
            state = common_state(args, tp, pp) | {"rng_state": [torch.get_rng_state()]}
            for number, layers in enumerate(stage_layers(args, pp, stage, chunks)):
                model = as_saved(chunk_state(args, weights, tp, rank, layers, style), style)
                state["model" if chunks == 1 else f"model{number}"] = model
            if extend:
                extend(state, rank, stage)
            rank_file(folder, rank, stage, pp).parent.mkdir(parents=True)
            torch.save(state, rank_file(folder, rank, stage, pp))
    (folder / "latest_checkpointed_iteration.txt").write_text("12")
    return folder


def global_chunks(args, weights, tp, rank, layers, stacked):
    """One rank's (key, global shape, origin, values), as Megatron Core shards them."""
    for name, tensor in chunk_state(args, weights, tp, rank, layers).items():
        axis = 1 if name.endswith(("proj.weight", "fc2.weight")) else 0
        split = not any(part in name for part in ("norm", "position", "proj.bias", "fc2.bias"))
        tied_copy = name == "output_layer.weight" and "output.weight" not in weights
        if tied_copy or (rank > 0 and not split):
            continue
        parts = tensor.chunk(2) if args["swiglu"] and "fc1" in name and split else [tensor]
        for number, part in enumerate(parts):
            shape, origin = list(tensor.shape), [0] * tensor.dim()
            if split:
                shape[axis] *= tp
                origin[axis] = (number * tp + rank) * part.shape[axis]
            if not name.startswith("decoder.layers."):
                yield name, shape, origin, part
                continue
            local, rest = name.removeprefix("decoder.layers.").split(".", 1)
            layer = layers[int(local)]
            if stacked:
                shape, origin = [args["num_layers"], *shape], [layer, *origin]
                yield f"decoder.layers.{rest}", shape, origin, part[None]
            else:
                yield f"decoder.layers.{layer}.{rest}", shape, origin, part


class ChunkPlanner(dcp.DefaultSavePlanner):
    """Saves ready-made chunks beside the state dict, as Megatron's own planner does."""

    def __init__(self, chunks):
        super().__init__(flatten_state_dict=False)
        self.chunks = {(key, torch.Size(at)): (shape, part) for key, shape, at, part in chunks}

    def create_local_plan(self):
        items = list(super().create_local_plan().items)
        for (key, origin), (shape, part) in self.chunks.items():
            chunk = ChunkStorageMetadata(origin, part.shape)
            data = TensorWriteData(chunk, TensorProperties(part.dtype), torch.Size(shape))
            items.append(
                WriteItem(MetadataIndex(key, origin), WriteItemType.SHARD, tensor_data=data)
            )
        return SavePlan(items)

    def lookup_object(self, index):
        chunk = self.chunks.get((index.fqn, index.offset))
        return chunk[1] if chunk else super().lookup_object(index)


def save_distributed(folder, args, weights, tp, pp, stacked=True, common_file=True):
    """--ckpt-format torch_dist, with one process for each rank."""
    iteration = folder / "iter_0000012"
    iteration.mkdir(parents=True)
    state = {
        "optimizer.state.exp_avg.embedding.word_embeddings.weight": torch.ones(2, 2, 2),
        "decoder.layers.mlp.linear_fc1._extra_state/shard_0_4": [None],
    }
    if common_file:
        torch.save(common_state(args, tp, pp), iteration / "common.pt")
    else:
        state["common_state/shard_0_1"] = [common_state(args, tp, pp)]

    def save(rank):
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = dist.FileStore(str(folder / "store"), tp * pp)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=tp * pp)
        (layers,) = stage_layers(args, pp, rank // tp)
        planner = ChunkPlanner(global_chunks(args, weights, tp, rank % tp, layers, stacked))
        dcp.save(state, checkpoint_id=iteration, planner=planner)
        dist.barrier()

    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=save, args=(rank,), daemon=True) for rank in range(tp * pp)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(300)
        assert process.exitcode == 0
    (folder / "store").unlink(missing_ok=True)
    (folder / "latest_checkpointed_iteration.txt").write_text("12")
    return folder
