"""What a user can set: for an engine, and for a request."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from jaxinfer.sparse_config import SparseAttention
from jaxinfer.speculation_config import Speculation
from jaxinfer.structure_config import StructuredOutputsParams
from jaxinfer.validation import Name, Settings, Size

MAX_LOGPROBS = 20
MAX_SAMPLES = 16384

_DTYPE_ALIASES = {
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
}


Positive = Annotated[Size, Field(gt=0)]
TokenId = Annotated[int, Field(ge=0)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
# The first two round at load. The rest are vLLM's names, and only confirm what is stored.
Quantization = Literal[
    "int4", "int8", "gptq", "gptq_marlin", "awq", "awq_marlin", "compressed-tensors", "fp8"
]


class Cluster(Settings):
    """Arguments of `jax.distributed.initialize`. JAX finds missing ones, from Slurm for example."""

    coordinator_address: Annotated[str, Field(pattern=r"^.+:\d+$")] | None = None
    num_processes: Positive | None = None
    process_id: Annotated[int, Field(ge=0)] | None = None
    local_device_ids: list[int] | None = None
    initialization_timeout: Positive = 300
    heartbeat_timeout_seconds: Positive = 30


class EngineConfig(Settings):
    """The arguments of `LLM`. Where the default is None, the model or the device decides."""

    model: Name = Field(description="a hub name or a folder")
    revision: str | None = Field(default=None, description="a branch, tag or commit on the hub")
    tokenizer: Name | None = Field(default=None, description="another hub name or folder")
    chat_template: Name | None = Field(
        default=None, description="Jinja or LMDeploy's JSON, as text or a file"
    )
    special_tokens_in_messages: bool = Field(
        default=False, description="parse special tokens in user, system and tool messages"
    )
    hf_overrides: dict[str, Any] | None = Field(
        default=None, description="values that replace config.json's"
    )
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantization: Quantization | None = Field(
        default=None, description="int4 or int8 rounds the weights as they load"
    )
    max_model_len: Annotated[Size, Field(ge=2)] | None = Field(
        default=None, description="tokens of prompt and output together"
    )
    max_num_seqs: Positive | None = Field(default=None, description="sequences in a step")
    max_num_batched_tokens: Positive | None = Field(default=None, description="tokens in a step")
    block_size: Positive | None = Field(default=None, description="tokens in a KV page")
    gpu_memory_utilization: float = Field(
        default=0.9, gt=0, le=1, description="the share of each card"
    )
    kv_cache_memory_bytes: Positive | None = Field(
        default=None, description="the KV pool's size on each device"
    )
    enable_prefix_caching: bool = Field(
        default=True, description="reuse the pages of earlier requests"
    )
    tensor_parallel_size: Positive = Field(
        default=1, description="devices that share one copy of the model"
    )
    data_parallel_size: Positive = Field(default=1, description="copies of the model")
    distributed: Cluster | Literal[False] | None = Field(
        default=None, description="join several hosts"
    )
    attention_backend: Literal["auto", "pallas", "xla"] = "auto"
    sparse_attention: SparseAttention | None = Field(
        default=None, description="compute part of a long prompt's attention"
    )
    speculative_config: Speculation | None = Field(
        default=None, description="check drafts of several tokens in a step"
    )
    deterministic: bool = Field(default=False, description="the same bits in any batch")
    enforce_eager: bool = Field(default=False, description="no CUDA graphs")
    seed: Seed | None = Field(default=0, description="for requests that have none")
    # Accepted so that vLLM scripts run.
    trust_remote_code: bool = Field(
        default=False, description="no effect: a model's own code never runs"
    )
    disable_log_stats: bool = Field(default=True, description="no effect")

    @field_validator("distributed", mode="wrap")
    @classmethod
    def _true_detects_the_cluster(cls, value: Any, validate: Any) -> Any:
        return validate(
            Cluster(**value) if isinstance(value, dict) else Cluster() if value is True else value
        )

    @field_validator("dtype", mode="before")
    @classmethod
    def _spell_out_dtype(cls, value: Any) -> str:
        name = str(getattr(value, "__name__", value)).removeprefix("torch.")
        return _DTYPE_ALIASES.get(name, name)

    @model_validator(mode="after")
    def _check_room_for_a_segment(self) -> Self:
        if not self.sparse_attention:
            return self
        segment, budget = self.sparse_attention.segment, self.max_num_batched_tokens
        if budget and budget < segment:
            raise ValueError(
                f"max_num_batched_tokens {budget} cannot hold sparse_attention's segment of "
                f"{segment} tokens, which is never split; raise one or lower the other"
            )
        if segment % (self.block_size or 1):
            raise ValueError(
                f"sparse_attention's segment {segment} is not a multiple of block_size "
                f"{self.block_size}"
            )
        return self


class SamplingParams(Settings):
    """How to continue a prompt. The names and meanings are vLLM's."""

    n: Size = Field(default=1, ge=1, le=MAX_SAMPLES)
    best_of: Annotated[Size, Field(ge=1, le=MAX_SAMPLES)] | None = None
    seed: Seed | None = None
    temperature: float = Field(default=1.0, ge=0)
    top_k: int = Field(default=0, ge=-1)
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1.0, gt=0)
    logit_bias: dict[TokenId, float] | None = None
    max_tokens: Positive | None = None
    min_tokens: Size = Field(default=0, ge=0)
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default=[])
    stop_token_ids: list[TokenId] = Field(default=[])
    stop_on_repetition: bool = False
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    logprobs: TopCount | None = None
    prompt_logprobs: TopCount | None = None
    structured_outputs: StructuredOutputsParams | None = None

    @field_validator("stop", "stop_token_ids", mode="before")
    @classmethod
    def _accept_one_or_none(cls, value: Any) -> Any:
        return [] if value is None else [value] if isinstance(value, str | int) else value

    @field_validator("seed")
    @classmethod
    def _minus_one_is_unseeded(cls, value: int | None) -> int | None:
        return None if value == -1 else value

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens {self.min_tokens} exceeds max_tokens {self.max_tokens}")
        if self.best_of is not None and self.best_of < self.n:
            raise ValueError(f"best_of {self.best_of} is less than n {self.n}")
        return self

    def clone(self) -> Self:
        return type(self)(**self.model_dump(exclude_defaults=True, warnings=False))


class BeamSearchParams(Settings):
    """The names are vLLM's, and `early_stopping` is transformers'."""

    beam_width: Positive
    max_tokens: Positive
    ignore_eos: bool = False
    temperature: float = Field(default=0.0, ge=0, le=0)  # a search does not sample
    length_penalty: float = Field(default=1.0, ge=-10, le=10)
    early_stopping: bool | Literal["never"] = False
    include_stop_str_in_output: bool = False

    def __init__(self, *in_order: Any, **values: Any) -> None:
        """As vLLM's, it takes the width and the length without their names."""
        if len(in_order) > 2:
            raise ValueError("name the arguments after beam_width and max_tokens")
        super().__init__(
            **dict(zip(("beam_width", "max_tokens"), in_order, strict=False)), **values
        )


def adjusts_logits(params: SamplingParams) -> bool:
    """Whether sampling needs the sequence's token counts or biases."""
    return bool(
        params.presence_penalty
        or params.frequency_penalty
        or params.repetition_penalty != 1
        or params.logit_bias
    )
