"""Runs the megatron-core package's latent attention and multi-token prediction on our weights.

Like megatron_core_trainer, it changes PyTorch for the whole process.
"""

import re

import megatron_core_trainer  # noqa: F401 (it starts the one rank)
import torch
import torch.nn.functional as F
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_layer_local_spec,
    get_gpt_mtp_block_spec,
)
from megatron.core.transformer import MLATransformerConfig, multi_latent_attention
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
from on_cpu import OnCpu

# Without Transformer Engine this is None, which the layer then uses as a class.
multi_latent_attention.TELinear = type("TELinear", (), {})

OUR_NAMES = {
    r"^decoder\.": "",
    r"^mtp\.layers": "look_ahead",
    r"self_attention": "attention",
    r"transformer_layer|mtp_model_layer": "layer",
    r"word_embeddings": "words",
    r"position_embeddings": "positions",
    r"output_layer|linear_proj": "output",
    r"input_layernorm": "attention_norm",
    r"pre_mlp_layernorm": "mlp_norm",
    r"final_layernorm": "final_norm",
    r"linear_q_proj": "query",
    r"linear_q_(down|up)_proj": r"query_\1",
    r"linear_kv_(down|up)_proj": r"key_value_\1",
    r"q_layernorm": "query_norm",
    r"kv_layernorm": "key_value_norm",
    r"linear_fc1": "up",
    r"linear_fc2": "down",
    r"enorm": "embedding_norm",
    r"hnorm": "state_norm",
    r"eh_proj": "projection",
}


class CoreAttention(torch.nn.Module):
    """Stands in for Transformer Engine's, since the local one has a single size of head."""

    def __init__(self, softmax_scale, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query, key, value, *_, **__):
        operands = [each.permute(1, 2, 0, 3) for each in (query, key, value)]
        heads = F.scaled_dot_product_attention(*operands, is_causal=True, scale=self.scale)
        return heads.permute(2, 0, 1, 3).flatten(2)


def our_name(name):
    for pattern, ours in OUR_NAMES.items():
        name = re.sub(pattern, ours, name)
    return name


def make_model(settings, weights):
    config = MLATransformerConfig(
        **settings,
        activation_func=F.gelu,
        hidden_dropout=0,
        attention_dropout=0,
        use_cpu_initialization=True,
        perform_initialization=False,
    )
    layer = get_gpt_layer_local_spec(
        normalization=config.normalization,
        qk_layernorm=config.qk_layernorm,
        multi_latent_attention=True,
    )
    layer.submodules.self_attention.submodules.core_attention = CoreAttention
    positions = weights.get("embedding.positions.weight")
    return GPTModel(
        config,
        layer,
        len(weights["embedding.words.weight"]),
        1024 if positions is None else len(positions),
        share_embeddings_and_output_weights="output.weight" not in weights,
        position_embedding_type="rope" if positions is None else "learned_absolute",
        mtp_block_spec=get_gpt_mtp_block_spec(config, layer, use_transformer_engine=False)
        if config.mtp_num_layers
        else None,
    )


def losses_and_gradients(settings, weights, batch):
    """For one microbatch: the main loss and each depth's, and the gradients under our names."""
    with OnCpu():
        model = make_model(settings, weights)
        parameters = {our_name(name): value for name, value in model.named_parameters()}
        for name, value in parameters.items():
            value.data = weights[name].reshape(value.shape).clone()
        tokens, labels = torch.tensor(batch["tokens"]), torch.tensor(batch["labels"])
        positions = torch.arange(tokens.shape[1]).expand_as(tokens)
        loss = model(tokens, positions, None, labels=labels).mean()
        loss.backward()
        ahead = MTPLossLoggingHelper.tracker.pop("values", torch.zeros(0)).tolist()
        return [loss.item(), *ahead], {name: each.grad.numpy() for name, each in parameters.items()}
