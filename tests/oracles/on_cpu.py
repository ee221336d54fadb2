"""Lets the megatron-core package run without a GPU."""

from unittest import mock

import torch
from megatron.core.tensor_parallel import layers
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.moe import moe_utils


class OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        if function is torch.Tensor.cuda:
            return args[0]
        result = function(*args, **kwargs)
        if function is torch.Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")  # The optimizer checks for this name.
        return result


def do_without_transformer_engine():
    """Mends what keeps the local layers from running experts and latent attention."""
    moe_utils.te_general_gemm = None
    multi_latent_attention.TELinear = type("Absent", (), {})

    # Attention computes heads of any sizes, but does not take them as arguments.
    build = DotProductAttention.__init__

    def without_sizes(*args, k_channels=None, v_channels=None, **kwargs):
        build(*args, **kwargs)

    mock.patch.object(DotProductAttention, "__init__", without_sizes).start()

    # An expert adds its bias in place, which autograd refuses on a view.
    reduce = layers.reduce_from_tensor_model_parallel_region
    layers.reduce_from_tensor_model_parallel_region = lambda *a, **k: reduce(*a, **k).clone()
