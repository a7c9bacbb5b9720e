"""vLLM's arguments that are no settings here. Each is dropped if it cannot change a result, and
refused as not implemented if it could. Python, config files and flags all read these tables.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxinfer.utils.errors import brief, closest


@dataclass(frozen=True)
class VllmArgument:
    """None is always accepted, since it asks vLLM for its default."""

    accepted: tuple[Any, ...] | None  # None accepts every value.
    is_switch: bool = False  # Its flag takes no value.
    advice: str = ""

    def check(self, name: str, value: Any) -> None:
        if value is None or self.accepted is None:
            return
        # The types are compared first, since an array would compare element by element.
        is_plain = isinstance(value, str | int | float | list | dict)
        if is_plain and value in self.accepted:
            return
        if self.accepted and self.accepted[0] not in ([], {}, ""):
            problem = f"{name}={brief(value)} is not implemented, only {self.accepted[0]!r}"
        else:
            problem = f"{name} is not implemented"
        raise ValueError(f"{problem}; {self.advice}" if self.advice else problem)


Table = Mapping[str, VllmArgument]


def _only(*accepted: Any, advice: str = "") -> VllmArgument:
    return VllmArgument(accepted, any(isinstance(value, bool) for value in accepted), advice)


def _each(names: str, argument: VllmArgument) -> dict[str, VllmArgument]:
    return dict.fromkeys(names.split(), argument)


_HINT = VllmArgument(None)
_SWITCH_HINT = VllmArgument(None, is_switch=True)
_UNSET = _only("", [], {})
_NO_TRUNCATION = _only({}, advice="cut the token ids yourself")
_ONE_DEVICE_GROUP = _only(1, advice="use tensor_parallel_size or data_parallel_size")
_OTHER_HOSTS = "hosts are joined with `distributed`"

_ENGINE: Table = {
    # These tune vLLM's own memory, kernels, processes and logs, or inputs other than text.
    **_each(
        """swap_space max_logprobs max_seq_len_to_capture compilation_config optimization_level
        performance_mode max_cudagraph_capture_size distributed_executor_backend
        max_parallel_loading_workers safetensors_load_strategy prefix_caching_hash_algo
        long_prefill_token_threshold max_num_partial_prefills max_long_partial_prefills
        num_scheduler_steps scheduler_delay_factor preemption_mode stream_interval
        scheduling_policy moe_backend linear_backend all2all_backend guided_decoding_backend
        tokenizer_pool_size lora_extra_vocab_size limit_mm_per_prompt mm_processor_kwargs
        mm_processor_cache_gb mm_encoder_tp_mode allowed_local_media_path code_revision""",
        _HINT,
    ),
    **_each(
        """enable_chunked_prefill async_scheduling disable_async_output_proc use_v2_block_manager
        disable_custom_all_reduce disable_cascade_attn disable_hybrid_kv_cache_manager enable_dbo
        enable_eplb enable_flashinfer_autotune enable_sleep_mode fully_sharded_loras
        specialize_active_lora enable_lora_embedding_modules language_model_only
        skip_mm_profiling use_tqdm_on_load disable_log_requests""",
        _SWITCH_HINT,
    ),
    **_each(
        """mamba_cache_dtype mamba_ssm_cache_dtype lora_dtype worker_cls device""",
        _only("auto"),
    ),
    **_each("tokenizer_mode config_format", _only("auto", "hf")),
    **_each("task runner", _only("auto", "generate", advice="this engine only generates")),
    "convert": _only("auto", "none", advice="this engine only generates"),
    "model_impl": _only("auto", "vllm", advice="add an architecture with `family`"),
    **_each(
        "pipeline_parallel_size prefill_context_parallel_size decode_context_parallel_size",
        _ONE_DEVICE_GROUP,
    ),
    "nnodes": _only(1, advice=_OTHER_HOSTS),
    "node_rank": _only(0, advice=_OTHER_HOSTS),
    **_each(
        """master_addr master_port data_parallel_rank data_parallel_size_local
        data_parallel_address data_parallel_rpc_port data_parallel_start_rank""",
        _only(advice=_OTHER_HOSTS),
    ),
    **_each("cpu_offload_gb offload_group_size", _only(0, advice="try quantization")),
    **_each(
        """enable_prompt_embeds enable_return_routed_experts return_sampling_mask
        enable_trace_replay disable_sliding_window calculate_kv_scales enable_lora_bias
        enable_prompt_adapter kv_sharing_fast_prefill""",
        _only(False),
    ),
    "skip_tokenizer_init": _only(False, advice="pass token ids, and set detokenize=False"),
    "hf_token": _only(True, False, advice="set the variable HF_TOKEN"),
    "logits_processors": _only([], advice="SamplingParams takes functions under that name"),
    "override_generation_config": _only({}, advice="name a folder with generation_config"),
    "num_gpu_blocks_override": _only(advice="set kv_cache_memory_bytes"),
    "served_model_name": _only(advice="only `jaxinfer serve` has it"),
    **_each("rope_scaling rope_theta", _only({}, advice="put it in hf_overrides")),
    **_each("spec_method spec_model spec_tokens", _only(advice="use speculative_config")),
    **_each(
        """hf_config_path model_weights model_loader_extra_config quantization_config
        pooler_config override_pooler_config structured_outputs_config attention_config
        kernel_config profiler_config reasoning_config chat_template_config additional_config
        kv_transfer_config kv_events_config kv_offloading_size weight_transfer_config
        worker_extension_cls scheduler_cls lora_target_modules default_mm_loras
        long_lora_scaling_factors masked_token_ids watermark_config device_ids
        otlp_traces_endpoint reasoning_parser_plugin""",
        _UNSET,
    ),
}

_SAMPLING: Table = {
    **_each("skip_clone stream_interval", _HINT),
    **_each("flat_logprobs watermarking", _only(False)),
    "routed_experts_prompt_start": _only(0),
    "skip_reading_prefix_cache": _only(False, advice="give the prompt a cache_salt of its own"),
    "output_kind": _only(advice="AsyncLLM.generate takes it, such as output_kind='delta'"),
    "truncate_prompt_tokens": _NO_TRUNCATION,
    "guided_decoding": _only(advice="use structured_outputs"),
    "repetition_detection": _only(advice="use stop_on_repetition"),
    "use_beam_search": _only(False, advice="call beam_search"),
    "length_penalty": _only(1.0, advice="BeamSearchParams has it"),
    "early_stopping": _only(False, advice="BeamSearchParams has it"),
    "prompt_logprob_start": _only(advice="use prompt_logprobs_start"),
    **_each(
        "logprob_token_ids prompt_logprob_token_ids",
        _only([], advice="a count of -1 gives the logprobs of the whole vocabulary"),
    ),
    **_each("extra_args trace_decode_token_ids", _UNSET),
}

_BEAM_SEARCH: Table = {
    "skip_special_tokens": _only(True),
    "watermarking": _only(False),
    **_each("structured_outputs allowed_token_ids", _only()),
}

# The keys are the names of the classes of settings, which cannot be imported from here.
SETTINGS: Mapping[str, Table] = {
    "EngineConfig": _ENGINE,
    "SamplingParams": _SAMPLING,
    "BeamSearchParams": _BEAM_SEARCH,
}

FLAGS: Table = {
    **_ENGINE,
    **_each("uvicorn_log_level max_log_len", _HINT),
    **_each(
        """enable_auto_tool_choice enable_reasoning enable_prompt_tokens_details
        disable_frontend_multiprocessing""",
        _SWITCH_HINT,
    ),
    "chat_template_content_format": _only("auto"),
    "response_role": _only("assistant"),
    "api_server_count": _only(1),
    **_each("return_tokens_as_token_ids enable_force_include_usage headless", _only(False)),
    **_each("root_path uds middleware tool_parser_plugin", _UNSET),
}

_ANY_CALL: Table = {
    "mm_processor_kwargs": _HINT,
    "tokenization_kwargs": _only({}, advice="tokenize the text yourself, and pass the ids"),
    "priority": _only(0, [], advice="AsyncLLM and the server have priorities"),
}
_GENERATE: Table = {
    **_ANY_CALL,
    "prompt_token_ids": _only(advice="pass TokensPrompt(prompt_token_ids=...) as the prompt"),
    "guided_options_request": _only(advice="use structured_outputs in SamplingParams"),
    **_each("trace_headers session_id kv_hints data_parallel_rank", _HINT),
    **_each("prompt_adapter_request prompt_text reasoning_ended reasoning_parser_kwargs", _UNSET),
}
_CALLS: Mapping[str, Table] = {
    "generate": _GENERATE,
    "chat": {**_ANY_CALL, "chat_template_content_format": _only("auto")},
    "beam_search": {**_ANY_CALL, "concurrency_limit": _HINT},
}
# A mistyped keyword is compared with these too, which are the methods' own.
_OWN_KEYWORDS = {
    "generate": "sampling_params use_tqdm lora_request",
    "chat": """sampling_params use_tqdm lora_request chat_template add_generation_prompt
        continue_final_message tools chat_template_kwargs""",
    "beam_search": "params use_tqdm lora_request",
}


def check_call_arguments(method: str, arguments: Mapping[str, Any]) -> None:
    """Checks the keywords that `generate`, `chat` or `beam_search` got beside its own.

    One that vLLM lacks too is a TypeError, as it would be for any function.
    """
    table = _CALLS[method]
    for name, value in arguments.items():
        if name not in table:
            match = closest(name, _OWN_KEYWORDS[method].split(), cutoff=0.8)
            hint = f"; did you mean {match!r}?" if match and match != name else ""
            raise TypeError(f"{method}() got an unexpected keyword argument {name!r}{hint}")
        table[name].check(name, value)
