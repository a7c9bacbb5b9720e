"""Arguments of `random_model` that switch on everything special to each family."""

YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 32,
}
LLAMA3 = YARN | {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1 + n / 10 for n in range(8)],
    "long_factor": [1.0 + n for n in range(8)],
}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
PHI_LONG = {"model_type": "phi3", "hidden_size": 96, "original_max_position_embeddings": 32}
LENGTH_DEPENDENT = {
    "dynamic": {"rope_parameters": DYNAMIC, "max_position_embeddings": 32},
    "longrope": PHI_LONG | {"rope_parameters": LONGROPE},
}

FAMILIES = {
    "llama 2": {"model_type": "llama", "num_key_value_heads": 6},
    "llama 3": {"model_type": "llama", "rope_parameters": LLAMA3, "tie_word_embeddings": True},
    "llama with biases": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "yi": {
        "model_type": "llama",
        "hidden_size": 56,
        "num_attention_heads": 14,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6},
    },
    "mistral": {"model_type": "mistral", "sliding_window": 7},
    "qwen 2": {"model_type": "qwen2", "rope_parameters": YARN},
    "qwen 3": {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "phi 3": {"model_type": "phi3", "sliding_window": 11},
    "phi 4 mini": {
        "model_type": "phi3",
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.75,
        },
    },
    "gemma 2": {
        "model_type": "gemma2",
        "sliding_window": 9,
        "query_pre_attn_scalar": 10,
        "attn_logit_softcapping": 3.0,
        "final_logit_softcapping": 5.0,
    },
    "gemma 3": {
        "model_type": "gemma3_text",
        "sliding_window": 9,
        "query_pre_attn_scalar": 10,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
        },
    },
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 20},
    "qwen 3 moe": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 20,
        "norm_topk_prob": False,
    },
}

# Published models have these sizes alike, and the tests give each its own to catch a mix-up.
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
}
QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 28,
}
LATENT = {
    "num_key_value_heads": 6,
    "head_dim": ...,
    "q_lora_rank": 20,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "rms_norm_eps": 0.01,
}
GROUPED_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "moe_intermediate_size": 20,
    "routed_scaling_factor": 1.7,
    "first_k_dense_replace": 1,
}
DEEPSEEK_YARN = YARN | {"mscale": 0.9, "mscale_all_dim": 0.7}
GEMMA_4 = {
    "model_type": "gemma4_text",
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 320,
    "final_logit_softcapping": 5.0,
}
FAMILIES |= {
    "olmo 2": {"model_type": "olmo2", "attention_bias": True},
    "olmo 3": {
        "model_type": "olmo3",
        "sliding_window": 9,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": YARN,
        },
    },
    "olmoe": {
        "model_type": "olmoe",
        "head_dim": 8,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "clip_qkv": 1.5,
    },
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2},
    "granite": {
        "model_type": "granite",
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.4,
        "logits_scaling": 0.6,
    },
    "ministral 3": {
        "model_type": "ministral3",
        "rope_parameters": DEEPSEEK_YARN | {"llama_4_scaling_beta": 0.4},
    },
    "glm 4.5": {"model_type": "glm4_moe", "use_qk_norm": True, "attention_bias": True}
    | GROUPED_EXPERTS,
    "gpt-2": {
        "model_type": "gpt2",
        "n_inner": 72,
        "scale_attn_by_inverse_layer_idx": True,
        "head_dim": ...,
        "num_key_value_heads": ...,
    },
    "pythia": {
        "model_type": "gpt_neox",
        "rotary_pct": 0.5,
        "head_dim": ...,
        "num_key_value_heads": ...,
    },
    "qwen 3.5": {"model_type": "qwen3_5_text"} | DELTA_NET,
    "qwen 3.5 moe": {"model_type": "qwen3_5_moe_text"} | DELTA_NET | QWEN_EXPERTS,
    "qwen 3 next": {"model_type": "qwen3_next", "mlp_only_layers": [2], "norm_topk_prob": False}
    | DELTA_NET
    | QWEN_EXPERTS,
    "gpt-oss": {
        "model_type": "gpt_oss",
        "sliding_window": 9,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,
        "rope_parameters": YARN | {"truncate": False},
    },
    "gemma 4 with shared kv": GEMMA_4
    | {
        "num_hidden_layers": 4,
        "layer_types": 2 * GEMMA_4["layer_types"],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
    },
    "gemma 4 with experts": GEMMA_4
    | {
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 20,
    },
    "gemma 4 unified": GEMMA_4 | {"model_type": "gemma4_unified_text", "attention_k_eq_v": True},
    "deepseek v2": LATENT
    | GROUPED_EXPERTS
    | {
        "model_type": "deepseek_v2",
        "q_lora_rank": None,
        "topk_method": "group_limited_greedy",
        "rope_parameters": DEEPSEEK_YARN,
    },
    "deepseek v3": LATENT
    | GROUPED_EXPERTS
    | {"model_type": "deepseek_v3", "attention_bias": True, "rope_parameters": DEEPSEEK_YARN},
    "glm 4.7 flash": LATENT
    | GROUPED_EXPERTS
    | {"model_type": "glm4_moe_lite", "n_group": 1, "topk_group": 1, "rope_interleave": False},
}
