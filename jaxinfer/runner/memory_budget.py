"""How much of a device's memory is left for the KV pool, beside a runner and its largest step."""

from typing import Any

from jaxinfer.runner import model_step
from jaxinfer.runner.devices import gpu_memory
from jaxinfer.runner.pool_size import PoolSizer, gpu_budget
from jaxinfer.runner.programs import Call
from jaxinfer.runner.runner import Runner

# Arrays of logits that the sampling stages of two overlapping steps can hold at once.
LOGIT_COPIES = 8
# For the allocator's fragmentation and the libraries' workspaces.
GPU_HEADROOM = 512 << 20


def pool_budget(runner: Runner) -> int:
    """The bytes that each device can spare."""
    shapes = runner.shapes
    memory = gpu_memory(runner.mesh)
    if memory is None:
        return PoolSizer(runner.spec, shapes, runner.mesh.shape).cpu_budget()
    row_bytes = 4 * runner.spec.vocab_size
    logit_rows = max(shapes.sampling_buckets[-1], shapes.scored_rows)
    working = _largest_step_bytes(runner) + LOGIT_COPIES * logit_rows * row_bytes + GPU_HEADROOM
    utilization = runner.config.gpu_memory_utilization
    return gpu_budget(memory, utilization, runner.bytes_without_pool, working)


def _largest_step_bytes(runner: Runner) -> int:
    """Compiles the largest steps over a token pool, to read off their temporaries."""
    pages = dict.fromkeys(runner.spec.pools, 2)
    state = model_step.describe_state(runner.spec, runner.mesh, runner.shapes, pages, num_states=2)
    hidden_bytes = state.hidden.size * state.hidden.dtype.itemsize
    return max(map(_temporaries, runner.largest_calls(state))) + hidden_bytes


def _temporaries(call: Call) -> int:
    program, arguments = call
    executables: list[Any] = program.prepare(*arguments)().pieces
    return max(piece.memory_analysis().temp_size_in_bytes for piece in executables)
