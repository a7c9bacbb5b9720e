"""Decides which of an engine's operations run on the Pallas kernels."""

from typing import NamedTuple

import jax

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.engine.cluster.hosts import Hosts
from jaxinfer.runner.attention_backend import choose_backend
from jaxinfer.runner.delta_backend import choose_delta_backend
from jaxinfer.runner.matmul_backend import choose_matmul_backend, forms_for
from pallas_kernels import Backend


class Backends(NamedTuple):
    attention: Backend = "xla"
    matmul: Backend = "xla"  # For experts, quantized weights and deterministic engines.
    delta: Backend = "xla"  # For recurrent layers.


def choose_backends(
    requested: str,
    page_size: int,
    hosts: Hosts | None,
    checkpoint: Checkpoint,
    is_sparse: bool,
    deterministic: bool,
) -> Backends:
    def on_all_hosts(backend: Backend) -> Backend:
        """A kernel runs on every host or on none."""
        return "xla" if hosts and "xla" in hosts.gather(backend) else backend

    spec = checkpoint.spec
    device = jax.local_devices()[0]
    attention = choose_backend(requested, spec, device, page_size, is_sparse, deterministic)
    if hosts and attention == "interpret":
        raise ValueError(
            "attention_backend='pallas' cannot run: the interpreter needs a single host"
        )
    attention = on_all_hosts(attention)
    forms = forms_for(spec, bool(checkpoint.quantization), deterministic)
    matmul = choose_matmul_backend(requested, forms, spec.dtype, device)
    delta = choose_delta_backend(attention, spec, device, deterministic)
    return Backends(attention, on_all_hosts(matmul), on_all_hosts(delta))
