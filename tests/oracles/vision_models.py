"""Small image models made by transformers, and the other layouts that their weights come in."""

import json
import re

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file
from transformers import (
    InternVLConfig,
    InternVLForConditionalGeneration,
    LlavaConfig,
    LlavaForConditionalGeneration,
)

TILE = 16
TEXT = dict(
    vocab_size=257,
    num_hidden_layers=2,
    hidden_size=32,
    intermediate_size=48,
    num_attention_heads=8,
    num_key_value_heads=8,
    max_position_embeddings=256,
    bos_token_id=None,
    eos_token_id=256,
)
TOWER = dict(
    num_hidden_layers=3,
    hidden_size=24,
    intermediate_size=40,
    num_attention_heads=3,
    image_size=TILE,
    patch_size=4,
)
INTERNVIT_6B = dict(hidden_size=50, num_attention_heads=25, norm_type="rms_norm", use_qk_norm=True)
# Each model's own settings, its tower's and its language model's.
MODELS = {
    "llava-clip": ({}, dict(model_type="clip_vision_model"), dict(model_type="llama")),
    "llava-siglip": (
        dict(vision_feature_select_strategy="full", vision_feature_layer=-1),
        dict(model_type="siglip_vision_model"),
        dict(model_type="qwen2", tie_word_embeddings=True),
    ),
    "internvl-6b": (dict(tie_word_embeddings=False), INTERNVIT_6B, dict(model_type="qwen2")),
    "internvl-300m": (
        dict(tie_word_embeddings=False, vision_feature_layer=-2),
        dict(attention_bias=True),
        dict(model_type="llama", num_key_value_heads=2),
    ),
}
STATISTICS = {
    "clip_vision_model": (
        (0.48145466, 0.4578275, 0.40821073),
        (0.26862954, 0.26130258, 0.27577711),
    ),
    "siglip_vision_model": ((0.5,) * 3, (0.5,) * 3),
    "internvl_vision": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}


def randomized(model):
    """Gains and biases start as constants, which would hide a mix-up of two of them."""
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
    return model.eval()


def make_model(name, **tower_sizes):
    """Id 0 stands for an image's embeddings."""
    own, tower, text = MODELS[name]
    parts = dict(vision_config=TOWER | tower | tower_sizes, text_config=TEXT | text, **own)
    torch.manual_seed(0)
    if name.startswith("llava"):
        return randomized(LlavaForConditionalGeneration(LlavaConfig(image_token_index=0, **parts)))
    return randomized(InternVLForConditionalGeneration(InternVLConfig(image_token_id=0, **parts)))


def write_image(path, seed, size=(TILE, TILE)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    return path


def pixel_values(model, paths):
    """For images of one tile's size."""
    tower = getattr(model.config, "vision_config", model.config)
    mean, deviation = map(torch.tensor, STATISTICS[tower.model_type])
    images = torch.tensor(np.stack([np.array(Image.open(path)) for path in paths]))
    return ((images / 255 - mean) / deviation).permute(0, 3, 1, 2)


def as_nvlm(model):
    """Gives transformers' InternVL the projector of NVLM."""
    projector, text = model.model.multi_modal_projector, model.config.text_config
    inputs = projector.linear_1.in_features
    projector.linear_1 = torch.nn.Linear(inputs, text.intermediate_size, bias=False)
    projector.linear_2 = torch.nn.Linear(text.intermediate_size, text.hidden_size, bias=False)
    return model


def original_state(model, heads):
    """An InternVL's weights under the names of its original code, with `heads` heads in all."""
    renames = {
        r"^model\.vision_tower": "vision_model",
        r"^model\.language_model": "language_model.model",
        r"^lm_head": "language_model.lm_head",
        r"^model\.multi_modal_projector\.layer_norm": "mlp1.0",
        r"^model\.multi_modal_projector\.linear_1": "mlp1.1",
        r"^model\.multi_modal_projector\.linear_2": "mlp1.3",
        r"patch_embeddings\.projection": "patch_embedding",
        r"cls_token": "class_embedding",
        r"position_embeddings": "position_embedding",
        r"encoder\.layer\.": "encoder.layers.",
        r"layernorm_before": "norm1",
        r"layernorm_after": "norm2",
        r"lambda_": "ls",
        r"attention\.projection_layer": "attn.proj",
        r"\.attention\.": ".attn.",
    }
    tower = model.config.vision_config
    padding = heads * tower.hidden_size // tower.num_attention_heads - tower.hidden_size
    state = {}
    for name, tensor in model.state_dict().items():
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        if re.search(r"\.attn\.[qkv]_", name):
            tensor = torch.cat([tensor, tensor.new_zeros(padding, *tensor.shape[1:])])
        state[name] = F.pad(tensor, (0, padding)) if name.endswith(".attn.proj.weight") else tensor
    for name in [name for name in state if ".attn.q_proj." in name]:
        parts = [state.pop(name.replace("q_proj", part + "_proj")) for part in "qkv"]
        state[name.replace("q_proj", "qkv")] = torch.cat(parts)
    return state


def save_original(model, folder, model_type, heads):
    tower = dict(TOWER, **INTERNVIT_6B, model_type="intern_vit_6b", qk_normalization=True)
    config = dict(model_type=model_type, ps_version="v2", select_layer=-1, vision_config=tower)
    folder.mkdir()
    config["llm_config"] = model.config.text_config.to_dict()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(original_state(model, heads), folder / "model.safetensors")
    return folder


def megatron_vision_state(state, heads, tp, rank):
    """One rank's tower and projector, from an original_state() with `heads` heads."""
    renames = {
        r"embeddings\.patch_embedding": "conv1",
        r"embeddings\.class_embedding": "class_token",
        r"embeddings\.position_embedding": "position_embeddings.weight",
        r"encoder\.layers": "decoder.layers",
        r"norm1": "input_layernorm",
        r"norm2": "pre_mlp_layernorm",
        r"attn\.(qkv|proj)": r"self_attention.linear_\1",
        r"attn\.(q|k)_norm": r"self_attention.\1_layernorm",
        r"mlp\.fc": "mlp.linear_fc",
        r"mlp1\.0\.": "vision_projection.encoder.linear_fc1.layer_norm_",
        r"mlp1\.1": "vision_projection.encoder.linear_fc1",
        r"mlp1\.3": "vision_projection.encoder.linear_fc2",
    }
    shard = {}
    for name, tensor in state.items():
        if name.startswith("language_model"):
            continue
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        if "position_embeddings" in name:
            tensor = tensor[0]
        if "linear_qkv" in name:
            tensor = tensor.unflatten(0, (3, heads, -1)).transpose(0, 1).flatten(0, 2)
        if re.search(r"(linear_qkv|[qk]_layernorm|linear_fc1)\.(weight|bias)", name):
            tensor = tensor.chunk(tp)[rank]
        elif re.search(r"(linear_proj|linear_fc2)\.weight", name):
            tensor = tensor.chunk(tp, 1)[rank]
        shard[name] = tensor.clone()
    return shard
