"""How long a sequence the reference can take in the host's memory."""

import bisect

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
    a_token = 4 * (2 * spec.vocab_size + 4 * spec.hidden)
    a_pair = 12.0 * (spec.heads if spec.score_cap else 1)
    if subject.is_sparse(length):
        a_pair += spec.heads * (6 + len(spec.layers) / BLOCK)
    return length * a_token + length**2 * a_pair
