"""The GPUs that kernels are interpreted as, and marks for what needs the kernels or a compiler."""

import contextlib
import importlib.util

import pytest

from pallas_kernels import why_no_kernel
from pallas_kernels.gpu.architecture import H100, Gpu, interpreting

_no_kernels = why_no_kernel("bfloat16", 64, 64)
needs_kernels = pytest.mark.skipif(_no_kernels is not None, reason=str(_no_kernels))
needs_compiler = pytest.mark.skipif(
    importlib.util.find_spec("jax_cuda13_plugin") is None,
    reason="needs the kernel-test dependency group",
)


GPUS = {"hopper": H100, "late wgmma": H100, "ampere": Gpu(8, 108), "blackwell": Gpu(10, 148)}
OTHER_FORMS = [pytest.param(name, marks=needs_kernels) for name in list(GPUS)[1:]]
FORMS = [
    pytest.param("hopper", marks=needs_kernels),
    *(pytest.param(name, marks=[needs_kernels, pytest.mark.exhaustive]) for name in list(GPUS)[1:]),
]


@contextlib.contextmanager
def checked_as(version):
    """Yields the back end of that name, or interprets a form of the kernels with race detection."""
    if version in ("xla", "mosaic"):
        yield version
        return
    from pallas_kernels.interpreter import race_detection

    with interpreting(GPUS[version]), race_detection(delay_wgmma=version == "late wgmma"):
        yield "interpret"
