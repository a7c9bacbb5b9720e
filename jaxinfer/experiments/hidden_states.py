"""A run's hidden states, in one safetensors file for each sample."""

import safetensors.numpy

from jaxinfer.experiments.hashes import hash_of
from jaxinfer.outputs import CompletionOutput, RequestOutput

# The field of a prediction that names its file, and the folder that holds those files.
HIDDEN_STATES = "hidden_states"


def file_name(row_id: int | str, index: int) -> str:
    """An id can be any text, so it is hashed. Subfolders keep a million files manageable."""
    digest = hash_of(str(row_id))
    return f"{HIDDEN_STATES}/{digest[:2]}/{digest[2:24]}-{int(index)}.safetensors"


def file_content(request: RequestOutput, sample: CompletionOutput) -> bytes | None:
    """Returns None if there are no states, as when they were not asked for."""
    parts = {"prompt": request.prompt_hidden_states, "output": sample.hidden_states}
    tensors = {
        f"{part}.{layer}": array.copy(order="C")  # safetensors would ignore a view's strides.
        for part, states in parts.items()
        for layer, array in (states or {}).items()
    }
    return safetensors.numpy.save(tensors) if tensors else None
