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
