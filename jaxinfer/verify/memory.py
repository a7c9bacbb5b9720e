"""Estimates how long a sequence the reference can run within the host's memory."""

import bisect

from jaxinfer.model.mixers.attention import score_caps
from jaxinfer.model.mlps.experts import experts_in
from jaxinfer.model.sharding import on_cpu
from jaxinfer.model.spec import MLP, ModelSpec
from jaxinfer.model.weights import describe_weights
from jaxinfer.runner.host_memory import GIB, count_weights, host_memory
from jaxinfer.verify.subject import Subject
from pallas_kernels import BLOCK

MIN_LENGTH = 128
USABLE_FRACTION = 0.9


def needs_eager_attention(spec: ModelSpec) -> bool:
    """Whether transformers must hold all scores, since its sdpa has no soft cap and no sinks."""
    return any(score_caps(spec)) or any(cache.has_sinks for cache in spec.paged_caches)


def longest_affordable(subject: Subject) -> int:
    """Returns the most tokens that the reference can run, and raises if they are too few."""
    layout = subject.layout
    memory = host_memory()
    weight_bytes = 4 * count_weights(describe_weights(layout.spec))
    if on_cpu(layout.meshes[0]):  # The engine's weights are in the same memory.
        weight_bytes += layout.weight_bytes * sum(mesh.size for mesh in layout.meshes)

    def bytes_needed(length: int) -> int:
        return round((weight_bytes + _working_bytes(subject, length)) / USABLE_FRACTION)

    least = bytes_needed(min(MIN_LENGTH, subject.longest))
    if least > memory:
        raise ValueError(
            f"the numbers cannot be checked: with the reference in float32 they need "
            f"{least / GIB:.1f} GiB of the host's memory, and it allows {memory / GIB:.1f} GiB; "
            "verify a smaller model of the family, with the same settings"
        )
    return bisect.bisect(range(1, subject.longest + 1), memory, key=bytes_needed)


def _working_bytes(subject: Subject, length: int) -> float:
    """Estimates the bytes of two passes' logits, a layer's activations and attention's scores."""
    spec = subject.layout.spec
    mlps = (layer.mlp for layer in spec.layers)
    intermediate_size = max(map(_activations_per_token, mlps))
    num_heads = max(cache.num_heads for cache in spec.paged_caches)
    bytes_per_token = 4 * (2 * spec.vocab_size + 4 * intermediate_size)
    bytes_per_query_key_pair = 12.0 * (num_heads if needs_eager_attention(spec) else 1)
    if subject.is_sparse(length):
        bytes_per_query_key_pair += num_heads * (6 + len(spec.layers) / BLOCK)
    return length * bytes_per_token + length**2 * bytes_per_query_key_pair


def _activations_per_token(mlp: MLP) -> int:
    if experts := experts_in(mlp):
        return experts.top_k * experts.expert.intermediate_size
    return getattr(mlp, "intermediate_size", 0)
