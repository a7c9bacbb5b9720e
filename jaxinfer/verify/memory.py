"""How long a sequence the reference can take in the host's memory."""

import bisect

from jaxinfer.model.mixers.attention import attention_layers
from jaxinfer.model.mlps.experts import MixtureOfExperts
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import MLP
from jaxinfer.model.weights import describe_weights
from jaxinfer.runner.devices import on_cpu
from jaxinfer.runner.host_memory import GIB, count_weights, host_memory
from jaxinfer.verify.subject import Subject
from pallas_kernels import BLOCK

LEAST_LENGTH = 128
USABLE = 0.9


def longest_affordable(subject: Subject) -> int:
    layout, memory = subject.layout, host_memory()
    held = 4 * count_weights(describe_weights(layout.spec))
    if on_cpu(layout.meshes[0]):
        held += layout.weight_bytes * sum(mesh.size for mesh in layout.meshes)

    def needed(length: int) -> int:
        return round((held + _working_bytes(subject, length)) / USABLE)

    if (least := needed(min(LEAST_LENGTH, subject.longest))) > memory:
        raise ValueError(
            f"the numbers cannot be checked: with the reference in float32 they need "
            f"{least / GIB:.1f} GiB of the host's memory, and it allows {memory / GIB:.1f} GiB; "
            "verify a smaller model of the family, with the same settings"
        )
    return bisect.bisect(range(1, subject.longest + 1), memory, key=needed)


def _working_bytes(subject: Subject, length: int) -> float:
    """An estimate: two passes' logits, one layer's activations, and attention's scores."""
    spec = subject.layout.spec
    mlps = (layer.mlp for layer in spec.layers)
    intermediate_size = max(map(_activations_per_token, mlps))
    num_heads = max(layer.num_heads for layer in attention_layers(spec))
    has_cap = any(layer.score_cap for layer in attention_layers(spec))
    token_bytes = 4 * (2 * spec.vocab_size + 4 * intermediate_size)
    pair_bytes = 12.0 * (num_heads if has_cap else 1)
    if subject.is_sparse(length):
        pair_bytes += num_heads * (6 + len(spec.layers) / BLOCK)
    return length * token_bytes + length**2 * pair_bytes


def _activations_per_token(mlp: MLP) -> int:
    if isinstance(mlp, MixtureOfExperts):
        return mlp.top_k * mlp.expert.intermediate_size
    return mlp.intermediate_size if isinstance(mlp, GatedMLP) else 0
