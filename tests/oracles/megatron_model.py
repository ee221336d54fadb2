"""Small models in terms of Megatron's arguments: their weights, and what they compute."""

import torch
import torch.nn.functional as F

VOCAB = 37
GPT = dict(
    num_layers=4,
    hidden_size=16,
    ffn_hidden_size=24,
    num_attention_heads=4,
    group_query_attention=False,
    num_query_groups=1,
    kv_channels=4,
    max_position_embeddings=12,
    seq_length=12,
    position_embedding_type="learned_absolute",
    normalization="LayerNorm",
    norm_epsilon=1e-5,
    apply_layernorm_1p=False,
    swiglu=False,
    squared_relu=False,
    bias_gelu_fusion=True,
    add_bias_linear=True,
    add_qkv_bias=False,
    untie_embeddings_and_output_weights=False,
    rotary_base=10000,
    rotary_percent=1.0,
    rotary_interleaved=False,
    tokenizer_type="NullTokenizer",
    vocab_size=VOCAB - 1,
    make_vocab_size_divisible_by=8,
    consumed_train_samples=96,
    consumed_valid_samples=16,
    seed=7,
    params_dtype=torch.float32,
    num_experts=None,
)
LLAMA = GPT | dict(
    num_attention_heads=8,
    group_query_attention=True,
    num_query_groups=4,
    position_embedding_type="rope",
    rotary_base=500,
    normalization="RMSNorm",
    norm_epsilon=1e-3,
    swiglu=True,
    add_bias_linear=False,
    untie_embeddings_and_output_weights=True,
)


def groups_of(args):
    return args["num_query_groups" if args["group_query_attention"] else "num_attention_heads"]


def random_weights(args, seed=0, dtype=torch.float32):
    """The model's tensors under bevatron's names."""
    generator = torch.Generator().manual_seed(seed)
    weights = {}

    def add(name, *shape, bias=False):
        weights[name + ".weight"] = torch.randn(shape, generator=generator).mul(0.4).to(dtype)
        if bias:
            weights[name + ".bias"] = torch.randn(shape[0], generator=generator).to(dtype)

    hidden, ffn, bias = args["hidden_size"], args["ffn_hidden_size"], args["add_bias_linear"]
    queries = args["num_attention_heads"] * args["kv_channels"]
    keys = groups_of(args) * args["kv_channels"]
    norm_bias = args["normalization"] == "LayerNorm"
    add("embedding.words", VOCAB, hidden)
    if args["position_embedding_type"] == "learned_absolute":
        add("embedding.positions", args["max_position_embeddings"], hidden)
    for layer in (f"layers.{i}." for i in range(args["num_layers"])):
        add(layer + "attention_norm", hidden, bias=norm_bias)
        for part, rows in (("query", queries), ("key", keys), ("value", keys)):
            add(layer + "attention." + part, rows, hidden, bias=bias or args["add_qkv_bias"])
        add(layer + "attention.output", hidden, queries, bias=bias)
        add(layer + "mlp_norm", hidden, bias=norm_bias)
        for part in ("gate", "up") if args["swiglu"] else ("up",):
            add(layer + "mlp." + part, ffn, hidden, bias=bias)
        add(layer + "mlp.down", hidden, ffn, bias=bias)
    add("final_norm", hidden, bias=norm_bias)
    if args["untie_embeddings_and_output_weights"]:
        add("output", VOCAB, hidden)
    return weights


def reference_logits(args, weights, tokens):
    """What Megatron computes from these weights."""
    w = {name: tensor.double() for name, tensor in weights.items()}

    def linear(x, name):
        return F.linear(x, w[name + ".weight"], w.get(name + ".bias"))

    def norm(x, name):
        gain = w[name + ".weight"] + args["apply_layernorm_1p"]
        if args["normalization"] == "RMSNorm":
            return F.rms_norm(x, gain.shape, gain, args["norm_epsilon"])
        return F.layer_norm(x, gain.shape, gain, w[name + ".bias"], args["norm_epsilon"])

    def heads(x, turn):
        x = x.view(len(tokens), -1, args["kv_channels"]).transpose(0, 1)
        if not turn or args["position_embedding_type"] != "rope":
            return x
        rates = args["rotary_base"] ** -(torch.arange(0, x.shape[-1], 2).double() / x.shape[-1])
        angles = torch.arange(len(tokens))[:, None] * rates
        interleaved = args["rotary_interleaved"]
        a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        turned = [a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()]
        return torch.stack(turned, -1 if interleaved else -2).flatten(-2)

    x = w["embedding.words.weight"][tokens]
    if "embedding.positions.weight" in w:
        x = x + w["embedding.positions.weight"][: len(tokens)]
    for layer in (f"layers.{i}." for i in range(args["num_layers"])):
        y = norm(x, layer + "attention_norm")
        parts = ("query", "key", "value")
        qkv = [heads(linear(y, layer + "attention." + p), p != "value") for p in parts]
        y = F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)
        x = x + linear(y.transpose(0, 1).flatten(1), layer + "attention.output")
        y = norm(x, layer + "mlp_norm")
        up = linear(y, layer + "mlp.up")
        if args["swiglu"]:
            y = F.silu(linear(y, layer + "mlp.gate")) * up
        elif args["squared_relu"]:
            y = F.relu(up) ** 2
        else:
            y = F.gelu(up, approximate="tanh" if args["add_bias_linear"] else "none")
        x = x + linear(y, layer + "mlp.down")
    return norm(x, "final_norm") @ w.get("output.weight", w["embedding.words.weight"]).T
