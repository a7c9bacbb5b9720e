"""Whole steps of real model shapes, compiled for H100s. Nothing here runs on a GPU."""

import functools
import math
import re

import jax
import pytest
from jax.sharding import Mesh

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.config import EngineConfig
from jaxinfer.model.sharding import MODEL_AXIS, sharding
from jaxinfer.runner.host_memory import GIB
from jaxinfer.runner.programs import Compiler
from jaxinfer.runner.step_inputs import Variant
from jaxinfer.speculation.mlp import SpeculatorSpec
from jaxinfer.speculation.mlp_checkpoint import build_speculator
from jaxinfer.speculation.mlp_proposer import make_draft_function
from scripts.gpu.compiler import steps
from scripts.gpu.compiler.gpus import CARDS, described
from scripts.gpu.compiler.matmul_counts import count_loops
from tests.support.gpus import needs_compiler
from tests.support.tiers import ci_runs

pytestmark = [needs_compiler, pytest.mark.optimized]
MEMORY_BYTES = CARDS["h100"].memory_gib * GIB
LARGEST_PUBLISHED = {"vertical": 22032, "slash": 24528}


def compile_step(model, gpus, decode, pool_bytes, backend="mosaic", drafts=0, **settings):
    config = EngineConfig(model=model, tensor_parallel_size=gpus, **settings)
    return steps.compile_step(
        config, decode, pool_bytes, backend=backend, rows=32 if drafts else None, drafts=drafts
    )


def assert_pool_stays_in_place(step, kernels=1):
    memory, code, pool = step.compiled.memory_analysis(), step.compiled.as_text(), step.pool
    assert memory.alias_size_in_bytes >= sum(2 * math.prod(layer) for layer in pool)
    shape = re.escape(f"bf16[{','.join(map(str, pool[0]))}]")
    assert re.search(shape, code)
    assert not re.search(rf"= {shape}\S* (copy|transpose)\(", code)
    calls = re.findall(r'custom_call_target="mosaic_gpu.*?op_name="([^"]*)', code)
    assert sum("attention_merge" not in call for call in calls) == kernels * len(pool)
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < 0.9 * MEMORY_BYTES


@pytest.mark.parametrize(
    ("decode", "rows"),
    [
        (True, 1),
        pytest.param(True, 256, marks=pytest.mark.exhaustive),
        pytest.param(False, 8192, marks=pytest.mark.exhaustive),
    ],
    ids=["one sequence", "decode", "prefill"],
)
def test_llama_8b_steps_move_no_weight_or_pool_and_decode_in_few_launches(decode, rows):
    found = steps.measure_llama_8b(CARDS["h100"], decode, rows)
    assert_pool_stays_in_place(found.step)
    assert found.step.moved_arrays() == []
    assert found.temporary_bytes < 2 * math.prod(found.step.pool[0])
    if decode:
        assert 8 <= found.launches_per_layer <= (12 if rows == 256 else 14)
        if jax.__version_info__ >= (0, 12):
            assert (found.step.graphs(), found.step.outside_graphs()) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("decode", ci_runs([True], [True, False]), ids=["decode", "prefill"])
@pytest.mark.parametrize(
    "case",
    ci_runs(["all extras"], ["all extras", "adapters, whole", "deterministic", "four gpus"]),
)
def test_a_step_with_adapters_is_one_graph_and_gathers_no_matrix(case, decode):
    config = EngineConfig(
        model="llama-3.1-8b",
        hf_overrides={} if "whole" in case else {"num_hidden_layers": 2},
        max_model_len=8192,
        max_loras=4,
        deterministic=case == "deterministic",
        tensor_parallel_size=4 if case == "four gpus" else 1,
    )
    variant = Variant(has_adapters=True, is_inspected="whole" not in case)
    step = steps.compile_step(config, decode, 2 * GIB, variant=variant)
    code = step.compiled.as_text()
    assert "lora" in code
    assert step.moved_arrays() == step.copied_pools() == []
    # A gather of A or B for each token would be sixteen times as large as any activation.
    tokens = 256 if decode else 8192
    gathered = re.findall(r"= \w+\[([\d,]+)\]\S* gather\(", code)
    assert max(math.prod(map(int, own.split(","))) for own in gathered) <= tokens * 2 * 14336
    temporaries = step.compiled.memory_analysis().temp_size_in_bytes
    print(temporaries / GIB, step.launches_per_layer() if "whole" in case else "")
    assert temporaries < (GIB // 8 if decode else 3 * GIB)
    if decode and case != "four gpus" and jax.__version_info__ >= (0, 12):
        assert (step.graphs(), step.outside_graphs()) == (1, 0)


def test_a_copied_pool_is_noticed(monkeypatch):
    def undonated(compiler, function, donate, **options):
        return program(compiler, function, **options)

    program = Compiler.program
    monkeypatch.setattr(Compiler, "program", undonated)
    config = EngineConfig(model="llama-3.1-8b", hf_overrides={"num_hidden_layers": 1})
    assert steps.compile_step(config, True, GIB).moved_arrays()


@pytest.mark.parametrize("decode", ci_runs([True], [True, False]), ids=["decode", "prefill"])
@pytest.mark.parametrize("layers", ci_runs([4], [4, 80]))
@pytest.mark.slow
def test_llama_70b_fits_eight_gpus_with_two_all_reduces_a_layer(decode, layers):
    overrides = {"num_hidden_layers": layers}
    step = compile_step("llama-3.1-70b", 8, decode, 50 * GIB * layers // 80, hf_overrides=overrides)
    assert_pool_stays_in_place(step)
    embedding_lookup = 1
    assert step.collectives() == ["AllReduce"] * (2 * layers + embedding_lookup)


@pytest.mark.parametrize("decode", ci_runs([True], [True, False]), ids=["decode", "prefill"])
@pytest.mark.slow
def test_padded_heads_and_the_xla_fallback_compile_without_cuda_graphs(decode, monkeypatch):
    monkeypatch.setattr("jaxinfer.runner.programs._spans_all_hosts", lambda mesh: False)
    options = {"backend": "xla", "enforce_eager": True, "hf_overrides": {"num_hidden_layers": 2}}
    step = compile_step("qwen2.5-7b", 8, decode, 3 * GIB, **options)
    assert_pool_stays_in_place(step, kernels=0)
    assert step.graphs() == 0 < step.outside_graphs()


# Qwen3-235B-A22B-FP8, where its config differs from Qwen3-30B-A3B's.
QWEN_235B_FP8 = {
    "hidden_size": 4096,
    "moe_intermediate_size": 1536,
    "num_attention_heads": 64,
    "num_hidden_layers": 94,
    "quantization_config": {
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["lm_head"],
    },
}
EXPERTS = {
    "30B": (1, 10, {}, False),
    "235B, three layers": (8, 1, QWEN_235B_FP8 | {"num_hidden_layers": 3}, True),
    "235B": (8, 36, QWEN_235B_FP8, False),
    "235B, expert parallel": (8, 36, QWEN_235B_FP8, True),
}


@pytest.mark.slow
@pytest.mark.parametrize("decode", ci_runs([True], [True, False]), ids=["decode", "prefill"])
@pytest.mark.parametrize("name", ci_runs(["235B, three layers"], EXPERTS))
def test_mixtures_of_experts_fit_and_copy_no_weight(name, decode):
    gpus, pool_gib, overrides, expert_parallel = EXPERTS[name]
    settings = {"hf_overrides": overrides, "enable_expert_parallel": expert_parallel}
    step = compile_step("qwen3-30b-a3b", gpus, decode, pool_gib * GIB, **settings)
    assert_pool_stays_in_place(step, kernels=5 if overrides else 3)
    memory = step.compiled.memory_analysis()
    print(f"{memory.argument_size_in_bytes / GIB:.2f} + {memory.temp_size_in_bytes / GIB:.3f} GiB")
    assert memory.temp_size_in_bytes < (GIB // 4 if decode else 2 * GIB)
    assert step.moved_arrays() == step.packed_weight_readers() == []
    assert count_loops(step) == 0
    if gpus > 1:
        assert step.collectives() == ["AllReduce"] * (2 * len(step.pool) + 1)


@pytest.mark.slow
@pytest.mark.parametrize("activation", ci_runs(["gelu"], ["gelu", "gelu_pytorch_tanh"]))
def test_experts_compile_with_other_activations(activation):
    overrides = {"num_hidden_layers": 1, "hidden_act": activation}
    config = EngineConfig(model="qwen3-30b-a3b", hf_overrides=overrides)
    assert_pool_stays_in_place(steps.compile_step(config, True, GIB, rows=8), kernels=3)


@pytest.mark.slow
def test_on_xla_the_loops_and_the_dequantized_weights_are_noticed():
    overrides = QWEN_235B_FP8 | {"num_hidden_layers": 1, "num_experts": 8}
    step = compile_step("qwen3-30b-a3b", 1, True, GIB, "xla", hf_overrides=overrides)
    assert step.packed_weight_readers()
    assert count_loops(step)


@pytest.mark.slow
def test_a_deterministic_step_leaves_no_sum_of_floats_to_a_library():
    settings = {"hf_overrides": {"num_hidden_layers": 1}, "deterministic": True}
    step = compile_step("qwen3-30b-a3b", 4, True, 2 * GIB, **settings)
    hlo = step.compiled.as_text()
    assert not re.search(r" dot\(|__cublas", hlo)
    assert not re.search(r"= f32\S* reduce\(.*reduce_sum", hlo)
    # The embedding's sum has only one term that is not zero.
    assert step.collectives() == ["AllReduce"] + ["AllToAll", "AllGather"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "layers"),
    [
        (LARGEST_PUBLISHED, 1),
        pytest.param(LARGEST_PUBLISHED, 28, marks=pytest.mark.exhaustive),
        pytest.param({"pattern": "xattention"}, 2, marks=pytest.mark.exhaustive),
    ],
    ids=["one layer", "vertical-slash", "xattention"],
)
def test_qwen_7b_sparse_step_fits_four_gpus_at_a_million_tokens(pattern, layers):
    overrides = {"max_position_embeddings": 1 << 20, "num_hidden_layers": layers}
    step = compile_step(
        "qwen2.5-7b",
        4,
        False,
        50 * GIB * layers // 28,
        hf_overrides=overrides,
        sparse_attention=pattern,
    )
    assert_pool_stays_in_place(step, kernels=1 if "pattern" in pattern else 3)
    # A float32 score for each of a device's 7 heads, 8,192 queries and every key would be 224 GiB.
    assert step.compiled.memory_analysis().temp_size_in_bytes < 4 * GIB


@pytest.mark.slow
@pytest.mark.parametrize("layers", ci_runs([1], [1, 28]))
def test_qwen_7b_with_an_fp8_cache_fits_one_gpu_at_a_million_tokens(layers):
    overrides = {"max_position_embeddings": 1 << 20, "num_hidden_layers": layers}
    settings = {"sparse_attention": LARGEST_PUBLISHED, "kv_cache_dtype": "fp8"}
    step = compile_step("qwen2.5-7b", 1, False, layers * GIB, hf_overrides=overrides, **settings)
    memory = step.compiled.memory_analysis()
    print(f"{memory.argument_size_in_bytes / GIB:.2f} + {memory.temp_size_in_bytes / GIB:.2f} GiB")
    assert memory.alias_size_in_bytes >= step.pool_bytes == layers * GIB
    assert step.copied_pools() == []
    assert not re.search(r"= bf16\[16384,4,1,64,128\]\S* fusion", step.compiled.as_text())
    # A layer has 0.44 GiB of weights, and 1 GiB of cache.
    all_layers = memory.argument_size_in_bytes + (28 - layers) * 1.44 * GIB
    assert all_layers + memory.temp_size_in_bytes < 0.9 * MEMORY_BYTES


@pytest.mark.slow
@pytest.mark.parametrize("decode", ci_runs([True], [True, False]), ids=["decode", "prefill"])
def test_a_step_with_every_cache_method_copies_no_pool(decode):
    settings = {
        "hf_overrides": {"num_hidden_layers": 2},
        "kv_cache_dtype": "fp8",
        "kv_compression": {"budget": 4096},
        "sparse_decode": {"budget": 2048},
    }
    step = compile_step("llama-3.1-8b", 1, decode, 4 * GIB, **settings)
    memory = step.compiled.memory_analysis()
    print(memory.temp_size_in_bytes / GIB, step.graphs(), step.outside_graphs())
    assert memory.alias_size_in_bytes >= step.pool_bytes
    assert step.copied_pools() == []
    assert memory.temp_size_in_bytes < (GIB // 4 if decode else 1.5 * GIB)


ACT_ORDER = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": True}
AWQ = {"quant_method": "awq"}


@pytest.mark.parametrize(
    "decode", [True, pytest.param(False, marks=pytest.mark.exhaustive)], ids=["decode", "prefill"]
)
@pytest.mark.parametrize(
    ("model", "gpus", "quantization", "pool_gib", "changes"),
    [
        pytest.param("llama-3.1-70b", 8, ACT_ORDER, 1, {"num_hidden_layers": 2}, id="two layers"),
        pytest.param("llama-3.1-70b", 1, ACT_ORDER, 30, {}, marks=pytest.mark.exhaustive, id="70b"),
        pytest.param(
            "llama-3.1-70b", 8, ACT_ORDER, 60, {}, marks=pytest.mark.exhaustive, id="70b on 8"
        ),
        pytest.param("yi-34b", 1, AWQ, 48, {}, marks=pytest.mark.exhaustive, id="34b"),
    ],
)
def test_4_bit_models_fit_and_stay_packed(model, gpus, quantization, pool_gib, changes, decode):
    overrides = changes | {"quantization_config": quantization}
    length = 4096 if model == "yi-34b" else 65536
    step = compile_step(
        model, gpus, decode, pool_gib * GIB, hf_overrides=overrides, max_model_len=length
    )
    assert_pool_stays_in_place(step, kernels=5)
    memory, code = step.compiled.memory_analysis(), step.compiled.as_text()
    print(f"{memory.argument_size_in_bytes / GIB:.2f} + {memory.temp_size_in_bytes / GIB:.3f} GiB")
    spec = Checkpoint(EngineConfig(model=model)).spec
    if decode:
        # Beside the pool and the embedding, no 16-bit array is as large as a weight.
        shapes = set(re.findall(r"bf16\[([\d,]+)\]", code))
        shapes -= {
            ",".join(map(str, step.pool[0])),
            f"{spec.vocab_size // gpus},{spec.hidden_size}",
        }
        smallest_weight = spec.hidden_size**2 // gpus
        assert max(math.prod(map(int, s.split(","))) for s in shapes) < smallest_weight
        assert memory.temp_size_in_bytes < 2 * spec.hidden_size**2
    else:
        assert memory.temp_size_in_bytes < 4 * GIB // gpus + GIB
    if gpus > 1:  # only the attention's output is gathered, for act-order
        assert step.collectives().count("AllGather") == len(step.pool)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sparse", ci_runs([None], [None, {"pattern": "vertical_slash"}]), ids=["dense", "sparse"]
)
def test_on_xla_a_prefill_holds_no_attention_output_for_each_layer(sparse):
    def temporaries(layers):
        settings = {"hf_overrides": {"num_hidden_layers": layers}, "sparse_attention": sparse}
        step = compile_step("llama-3.1-8b", 1, False, GIB, "xla", max_model_len=16384, **settings)
        return step.compiled.memory_analysis().temp_size_in_bytes

    one_output = 8192 * 4096 * 2
    assert temporaries(10) - temporaries(2) < 3 * one_output


@pytest.mark.slow
@pytest.mark.parametrize("layers", ci_runs([2], [2, 80]))
def test_4_bit_llama_70b_checks_drafts_on_eight_gpus_with_a_speculator_on_one(layers):
    overrides = {"quantization_config": ACT_ORDER, "num_hidden_layers": layers}
    pool_bytes = 55 * GIB * layers // 80
    step = compile_step("llama-3.1-70b", 8, True, pool_bytes, hf_overrides=overrides, drafts=4)
    assert_pool_stays_in_place(step, kernels=5)

    spec = SpeculatorSpec(128256, 8192, 3584, stages=4, tied=True, scales_input=True)
    with described(count=8) as devices:
        mesh = Mesh(devices[:1], (MODEL_AXIS,))
        like = functools.partial(jax.ShapeDtypeStruct, sharding=sharding(mesh))
        weights = build_speculator(spec, lambda _, tensor: like(tensor.shape, "bfloat16"))
        program = Compiler(mesh).program(make_draft_function(spec, 4))
        draft = program.lower(weights, like((32, 8192), "float32"), like((32,), "int32")).compile()
    memories = [compiled.memory_analysis() for compiled in (step.compiled, draft)]
    sizes = [memory.argument_size_in_bytes + memory.temp_size_in_bytes for memory in memories]
    assert sizes[1] < 2 * GIB
    assert sum(sizes) < 0.9 * MEMORY_BYTES


# Each shape's cards, its pool in GiB, and the first layers that hold every kind that it has.
NEWER_SHAPES = {
    "qwen3.5-9b": (1, 44, 4),
    "qwen3.5-35b-a3b-fp8": (1, 28, 4),
    "gpt-oss-20b": (1, 48, 2),
    "gpt-oss-120b": (1, 5, 2),
    "gemma-4-26b-a4b": (1, 18, 6),
    "deepseek-v3": (16, 20, 4),
}


@pytest.mark.slow
@pytest.mark.parametrize("decode", ci_runs([True], [True, False]), ids=["decode", "prefill"])
@pytest.mark.parametrize("whole", ci_runs([False], [False, True]), ids=["first layers", "whole"])
@pytest.mark.parametrize(
    "name",
    ci_runs(["qwen3.5-9b", "gpt-oss-20b"], NEWER_SHAPES),
)
def test_newer_families_fit_and_copy_no_weight_pool_or_state(name, whole, decode):
    gpus, pool_gib, num_layers = NEWER_SHAPES[name]
    settings = {
        "max_model_len": 65536,
        "hf_overrides": {} if whole else {"num_hidden_layers": num_layers},
    }
    step = compile_step(name, gpus, decode, (pool_gib if whole else 4) * GIB, **settings)
    memory = step.compiled.memory_analysis()
    print(name, memory.argument_size_in_bytes / GIB, memory.temp_size_in_bytes / GIB)
    assert memory.alias_size_in_bytes > 0.99 * step.pool_bytes
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < 0.9 * MEMORY_BYTES
    assert step.moved_arrays() == []
    assert step.packed_weight_readers() == []
    assert step.copied_pools() == []
    if decode and gpus == 1 and jax.__version_info__ >= (0, 12):
        assert (step.graphs(), step.outside_graphs()) == (1, 0)
