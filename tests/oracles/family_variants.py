"""The config.json files of tiny models, for test_families.py.

A variant's name begins with its family's. Each family has one under its bare name, which also runs
on the split layout. Sequences have 16 tokens, so windows and original contexts are shorter.
"""

SIZES = dict(
    vocab_size=400,
    hidden_size=32,
    intermediate_size=40,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=64,
    bos_token_id=None,
    eos_token_id=None,
    pad_token_id=None,
)
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
YARN = dict(rope_type="yarn", factor=8.0, original_max_position_embeddings=8)
FACTORS = dict(short_factor=[1.0, 1.1, 1.3, 1.7], long_factor=[1.5, 2.0, 5.0, 9.0])
GEMMA = dict(head_dim=12, query_pre_attn_scalar=7, sliding_window=5)
DELTA_NET = dict(
    head_dim=16,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=10,
    linear_value_head_dim=6,
)
EXPERTS = dict(num_experts=6, num_experts_per_tok=2, moe_intermediate_size=12)
WIDE_EXPERTS = dict(num_local_experts=4, num_experts_per_tok=2, intermediate_size=24)
SHARED = dict(shared_expert_intermediate_size=20)
BIASED = dict(n_routed_experts=12, num_experts_per_tok=3, moe_intermediate_size=12)
GROUPS = dict(n_group=3, topk_group=2)
LATENT = dict(
    num_key_value_heads=4,
    q_lora_rank=14,
    kv_lora_rank=10,
    qk_nope_head_dim=6,
    qk_rope_head_dim=8,
    v_head_dim=12,
)
# Stands for the first token that is trained on.
TRAINED_ID = "trained id"

VARIANTS = {
    "gpt2": {},
    "gpt2-relu": dict(activation_function="relu"),
    "gpt_neox": dict(rotary_pct=0.5, rotary_emb_base=300),
    "gpt_neox-serial": dict(
        use_parallel_residual=False,
        attention_bias=False,
        hidden_act="gelu_fast",
        tie_word_embeddings=True,
        rope_scaling=dict(type="linear", factor=2.0),
    ),
    "gpt_neox-odd-channels": dict(
        hidden_size=48, rope_parameters=dict(rope_theta=50.0, partial_rotary_factor=0.25)
    ),
    "llama": dict(pad_token_id=TRAINED_ID),
    "llama-attention-bias": dict(attention_bias=True, hidden_act="gelu"),
    "llama-mlp-bias": dict(mlp_bias=True, hidden_act="relu2"),
    "llama-dynamic": dict(max_position_embeddings=6, rope_scaling=dict(type="dynamic", factor=4.0)),
    "mistral": dict(sliding_window=5),
    "mistral-layer-types": dict(sliding_window=3, layer_types=[SLIDING, FULL], head_dim=8),
    "qwen2": dict(use_sliding_window=True, sliding_window=4, max_window_layers=1),
    "qwen2-yarn": dict(
        sliding_window=4,
        rope_theta=100.0,
        rope_scaling=dict(type="yarn", factor=4.0, original_max_position_embeddings=16),
    ),
    "qwen3": dict(
        head_dim=12,
        use_sliding_window=True,
        sliding_window=4,
        layer_types=[SLIDING, FULL],
        attention_bias=True,
    ),
    "qwen3-yarn": dict(
        head_dim=16,
        tie_word_embeddings=True,
        rope_parameters=YARN
        | dict(rope_theta=20.0, original_max_position_embeddings=32, truncate=False)
        | dict(beta_fast=3.0, beta_slow=0.5, mscale=2.0, mscale_all_dim=0.5),
    ),
    "qwen3_5_text": DELTA_NET
    | dict(full_attention_interval=2, attn_output_gate=True, output_gate_type="swish")
    | dict(rope_parameters=dict(rope_theta=90.0, mrope_section=[1, 1, 0], mrope_interleaved=True)),
    "qwen3_5_text-defaults": dict(num_hidden_layers=4, pad_token_id=TRAINED_ID),
    "qwen3_5_text-listed": DELTA_NET
    | dict(layer_types=[FULL, LINEAR], linear_num_value_heads=2, linear_conv_kernel_dim=2)
    | dict(attention_bias=True, tie_word_embeddings=True, rms_norm_eps=0.01)
    | dict(rope_parameters=YARN | dict(partial_rotary_factor=0.5)),
    "qwen3_5_text-all-full": dict(layer_types=[FULL, FULL], head_dim=8, hidden_act="gelu"),
    "gemma2": GEMMA | dict(attn_logit_softcapping=1.5, final_logit_softcapping=2.0),
    "gemma2-defaults": dict(head_dim=8, num_hidden_layers=3, pad_token_id=TRAINED_ID),
    "gemma2-no-caps": GEMMA
    | dict(attn_logit_softcapping=None, final_logit_softcapping=None, attention_bias=True)
    | dict(layer_types=[FULL, SLIDING], tie_word_embeddings=False, hidden_act="silu"),
    "gemma3_text": GEMMA
    | dict(sliding_window_pattern=2, rope_theta=900.0, rope_local_base_freq=30.0)
    | dict(rope_scaling=dict(rope_type="linear", factor=8.0)),
    "gemma3_text-defaults": GEMMA | dict(num_hidden_layers=7, num_key_value_heads=1),
    "gemma3_text-nested": GEMMA
    | dict(layer_types=[FULL, SLIDING], final_logit_softcapping=3.0, attn_logit_softcapping=0.5)
    | dict(rope_parameters={FULL: YARN, SLIDING: dict(rope_type="linear", factor=2.0)}),
    "gemma3_text-all-sliding": GEMMA | dict(hidden_activation="gelu"),
    "phi3": dict(
        sliding_window=9,
        original_max_position_embeddings=6,
        rope_scaling=dict(type="longrope", **FACTORS),
    ),
    "phi3-short": dict(
        original_max_position_embeddings=16, rope_scaling=dict(type="su", **FACTORS)
    ),
    "phi3-partial": dict(
        hidden_size=64,
        partial_rotary_factor=0.5,
        tie_word_embeddings=True,
        original_max_position_embeddings=5,
        rope_parameters=dict(rope_type="longrope", attention_factor=1.4, **FACTORS),
    ),
    "phi3-plain": dict(rope_theta=250.0, num_key_value_heads=None),
    "olmo2": dict(rope_theta=500.0),
    "olmo2-biases": dict(attention_bias=True, num_key_value_heads=4, head_dim=6),
    "olmo3": dict(
        num_hidden_layers=4, sliding_window=5, rope_scaling=YARN | dict(attention_factor=1.3)
    ),
    "olmo3-nested": dict(
        sliding_window=3,
        layer_types=[FULL, SLIDING],
        rope_parameters={FULL: dict(rope_theta=70.0), SLIDING: dict(rope_theta=9.0)},
    ),
    "olmo3-all-full": dict(layer_types=[FULL, FULL], rope_theta=100.0),
    "smollm3": dict(no_rope_layer_interval=2, use_sliding_window=True, sliding_window=5),
    "smollm3-listed": dict(no_rope_layers=[0, 1], sliding_window=3, mlp_bias=True),
    "granite": dict(
        embedding_multiplier=3.0,
        residual_multiplier=0.22,
        attention_multiplier=0.6,
        logits_scaling=3.0,
        tie_word_embeddings=True,
    ),
    "granite-biases": dict(attention_bias=True, mlp_bias=True, residual_multiplier=1.7),
    "mixtral": WIDE_EXPERTS | dict(sliding_window=5, head_dim=6),
    "mixtral-alias": dict(num_experts=3, num_experts_per_tok=3, hidden_act="gelu"),
    "qwen2_moe": EXPERTS | SHARED | dict(use_sliding_window=True, sliding_window=4),
    "qwen2_moe-sparse": EXPERTS
    | SHARED
    | dict(num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[3])
    | dict(norm_topk_prob=True, qkv_bias=False, tie_word_embeddings=True),
    "qwen3_moe": EXPERTS | dict(norm_topk_prob=True, head_dim=12),
    "qwen3_moe-sparse": EXPERTS
    | dict(mlp_only_layers=[1], num_experts_per_tok=1, attention_bias=True)
    | dict(use_sliding_window=True, sliding_window=4),
    "qwen3_moe-dense": dict(num_experts=0),
    # DeltaNet normalizes outputs near zero. With the default epsilon that amplifies rounding until
    # PyTorch's own fp32 steps of this model end 4.7e-4 from its float64 ones.
    "qwen3_5_moe_text": DELTA_NET
    | EXPERTS
    | SHARED
    | dict(full_attention_interval=2, rms_norm_eps=1e-3),
    "qwen3_5_moe_text-epsilon": DELTA_NET | EXPERTS | SHARED | dict(full_attention_interval=2),
    "olmoe": dict(num_experts=6, num_experts_per_tok=3, clip_qkv=None),
    "olmoe-normalized": WIDE_EXPERTS | dict(norm_topk_prob=True, attention_bias=True),
    "granitemoe": WIDE_EXPERTS
    | dict(embedding_multiplier=3.0, residual_multiplier=0.22, attention_multiplier=0.6)
    | dict(logits_scaling=3.0, tie_word_embeddings=True, attention_bias=True),
    "glm4_moe": BIASED
    | GROUPS
    | dict(use_qk_norm=True, attention_bias=True, head_dim=12, routed_scaling_factor=2.5),
    "glm4_moe-plain": BIASED
    | dict(first_k_dense_replace=0, n_shared_experts=2, norm_topk_prob=False),
    "glm4_moe-unshared": BIASED | dict(n_shared_experts=0, partial_rotary_factor=1.0),
    "gpt_oss": WIDE_EXPERTS | dict(head_dim=8, sliding_window=5, swiglu_limit=1.5),
    "gpt_oss-plain": WIDE_EXPERTS
    | dict(head_dim=8, layer_types=[FULL, FULL], attention_bias=False, swiglu_alpha=1.0)
    | dict(rope_parameters=dict(rope_type="default"), intermediate_size=32),
    "deepseek_v3": LATENT
    | BIASED
    | GROUPS
    | dict(first_k_dense_replace=1, rope_scaling=YARN | dict(mscale=1.0, mscale_all_dim=1.0)),
    "deepseek_v3-lite": LATENT
    | BIASED
    | dict(q_lora_rank=None, rope_interleave=False, n_group=1, topk_group=1, rms_norm_eps=0.01)
    | dict(first_k_dense_replace=0, rope_scaling=YARN | dict(mscale_all_dim=0.7)),
    "deepseek_v3-narrow": LATENT
    | BIASED
    | GROUPS
    | dict(first_k_dense_replace=1, num_experts_per_tok=12, moe_intermediate_size=1),
    "deepseek_v3-dense": LATENT | dict(attention_bias=True),
}
