"""The gated delta rule: its XLA forms, and its kernel in the interpreter."""

from functools import partial

import jax
import numpy as np
import pytest

from pallas_kernels import (
    NO_STATE,
    DeltaInputs,
    delta_decode,
    delta_prefill,
    delta_sequences,
    why_no_delta_kernel,
)
from scripts.gpu.compiler.gpus import described
from tests.support.delta import (
    REAL_SIZE,
    Heads,
    assert_close,
    check_decode,
    check_invariance,
    check_prefill,
    make_inputs,
    make_pool,
    reference,
    take,
)
from tests.support.gpus import checked_as, needs_compiler, needs_kernels
from tests.support.tiers import ci_runs

SMALL = Heads()
ONE_HEAD = Heads(1, 1)
LENGTHS = [(1, 70, 0, 3, 20, 1, 64), (17, 1, 0, 200, 1, 65, 0), (1, 1, 0, 1, 1, 1, 1), (0,) * 7]


@pytest.fixture(params=["cpu", "gpu"])
def xla_form(request, monkeypatch):
    """The XLA version takes rows and chunks one by one on a CPU, and in groups on a GPU."""
    for module in ("stepwise", "chunked"):
        name = f"pallas_kernels.gated_delta.{module}.for_cpu"
        monkeypatch.setattr(name, lambda: request.param == "cpu")
    # These make several groups of a few rows and chunks, of which the last is not full.
    monkeypatch.setattr("pallas_kernels.gated_delta.stepwise.GPU_GROUP_ROWS", 3)
    monkeypatch.setattr("pallas_kernels.gated_delta.chunked.GPU_GROUP_CHUNKS", 3)


@pytest.mark.parametrize("tokens", ci_runs([3], [1, 3]))
def test_decode(xla_form, tokens):
    check_decode(SMALL, "xla", tokens)


@pytest.mark.parametrize("lengths", ci_runs(LENGTHS[:1], LENGTHS))
def test_prefill(xla_form, lengths):
    check_prefill(SMALL, "xla", lengths)


@pytest.mark.optimized
@pytest.mark.parametrize("heads", ci_runs([REAL_SIZE], [REAL_SIZE, SMALL, Heads(1, 1, 12, 20)]))
def test_batch_invariant_steps_have_the_same_bits(xla_form, heads):
    check_invariance(heads, "xla")


@pytest.mark.parametrize("case", ["repeated keys", "strong decay", "a head of zeros"])
def test_the_chunked_form_is_stable(xla_form, case):
    inputs = make_inputs(SMALL, 2, 100)
    if case == "repeated keys":
        inputs.keys[:] = inputs.keys[:, :1]
        inputs.beta[:] = 1
        inputs.log_decay[:] = 0
    elif case == "strong decay":
        inputs.log_decay[:, np.arange(100) % 32 < 20] = -100
    else:
        for x in inputs:
            x[:, :, : x.shape[2] // 2] = 0
    # JAX would reuse the other form's trace of `delta_sequences` itself.
    output = np.asarray(jax.jit(partial(delta_sequences))(inputs))
    assert_close(output, [reference(take(inputs, row))[0] for row in range(2)], atol=4e-6)


def test_outputs_and_gradients_match_transformers():
    import torch
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

    inputs = make_inputs(SMALL, 2, 40)
    inputs.log_decay[0, 5:9] = -100
    inputs.keys[1] = inputs.keys[1, 0]
    weights = np.random.default_rng(2).standard_normal(inputs.values.shape, np.float32)
    leaves = [torch.tensor(x, requires_grad=True) for x in inputs]
    queries, keys = (x.repeat_interleave(2, dim=2) for x in leaves[:2])
    # It scales the queries itself.
    expected, _ = torch_recurrent_gated_delta_rule(
        queries * SMALL.key_size**0.5, keys, *leaves[2:], None, False
    )
    expected.backward(torch.tensor(weights))

    @jax.jit
    def run(inputs):
        output, backward = jax.vjp(delta_sequences, inputs)
        return output, *backward(weights)

    output, gradients = run(inputs)
    assert_close(output, expected.detach())
    for gradient, leaf in zip(gradients, leaves, strict=True):
        assert_close(gradient, leaf.grad, atol=1e-4)


def temporary_states(step, device, backend):
    """Compiles a full step on a donated pool, and returns its temporaries in units of a state."""
    placed = jax.NamedSharding(jax.sharding.Mesh([device], ("device",)), jax.P())

    def shaped(*shape, dtype="float32"):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=placed)

    integers = partial(shaped, dtype="int32")
    if step == "decode":
        operation, tokens, rows = delta_decode, (256, 1), (integers(256), integers(256, 1))
    else:
        operation, tokens = delta_prefill, (2048,)
        rows = integers(257), integers(256), integers(256)
    shapes = (16, 128), (16, 128), (32, 128), (32,), (32,)
    inputs = DeltaInputs(*(shaped(*tokens, *shape) for shape in shapes))
    jitted = jax.jit(partial(operation, backend=backend), donate_argnums=1)
    memory = jitted.lower(inputs, shaped(500, 32, 128, 128), *rows).compile().memory_analysis()
    state_bytes = 32 * 128 * 128 * 4
    assert memory.alias_size_in_bytes == 500 * state_bytes
    return memory.temp_size_in_bytes / state_bytes


@pytest.mark.optimized
@pytest.mark.parametrize("step", ci_runs(["prefill"], ["prefill", "decode"]))
def test_a_cpu_updates_the_pool_in_place(step):
    assert temporary_states(step, jax.devices()[0], "xla") < 10


@needs_compiler
@pytest.mark.optimized
@pytest.mark.parametrize("backend", ci_runs(["mosaic"], ["mosaic", "xla"]))
@pytest.mark.parametrize("step", ci_runs(["prefill"], ["prefill", "decode"]))
def test_an_h100_updates_the_pool_in_place(step, backend):
    with described() as (device,):
        assert temporary_states(step, device, backend) < 100


INTERPRETED = {
    "decode": partial(check_decode, Heads(2, 4, 8, 64)),
    "decode, real size": partial(check_decode, REAL_SIZE, tokens=1),
    "prefill": partial(check_prefill, Heads(1, 1, 16, 128)),
    "invariant prefill": partial(
        check_prefill, ONE_HEAD, lengths=(1, 20, 0, 3, 2, 1, 4), batch_invariant=True
    ),
}


@needs_kernels
@pytest.mark.parametrize("case", ci_runs(["decode"], INTERPRETED))
def test_the_kernel_with_grouped_heads_and_shared_states(case):
    with checked_as("hopper") as backend:
        INTERPRETED[case](backend)


@needs_kernels
@pytest.mark.parametrize("backend", ci_runs(["xla"], ["xla", "interpret"]))
def test_devices_share_out_the_heads(backend):
    by_head = jax.P(None, "heads")
    slots = np.int32([1, 2])
    inputs, pool = make_inputs(SMALL, 21), make_pool(SMALL)

    @jax.jit
    @jax.shard_map(
        mesh=jax.sharding.Mesh(jax.devices()[:2], ("heads",)),
        in_specs=by_head,
        out_specs=by_head,
        check_vma=False,
    )
    def prefill(inputs, pool):
        starts = jax.numpy.array([0, 20, 21])
        return delta_prefill(inputs, pool, starts, *jax.device_put((slots, slots)), backend)

    output, found_pool = map(np.asarray, prefill(inputs, pool))
    for tokens, slot in [(np.s_[:20], 1), (np.s_[20:], 2)]:
        expected, states = reference(take(inputs, tokens), pool, slot)
        assert_close(output[tokens], expected)
        assert_close(found_pool[slot], states[-1])


@pytest.mark.parametrize("sizes", [(12, 64), (256, 64), (16, 32)])
def test_sizes_that_the_kernel_does_not_take_run_on_xla(sizes):
    assert why_no_delta_kernel(*sizes)
    heads = Heads(1, 1, *sizes)
    arguments = make_inputs(heads, 1, 1), make_pool(heads), np.int32([NO_STATE]), np.int32([[1]])
    mosaic, xla = (
        str(jax.make_jaxpr(partial(delta_decode, backend=backend))(*arguments))
        for backend in ("mosaic", "xla")
    )
    assert mosaic == xla
