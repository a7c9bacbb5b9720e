"""A stored program is loaded without tracing, and never once anything that it read has changed."""

import functools
import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import pallas_kernels
from jaxinfer.model import norms
from jaxinfer.model.mixers.delta_net import GatedDeltaNet
from jaxinfer.model.mlps import gated
from jaxinfer.model.mlps.experts import MixtureOfExperts
from jaxinfer.runner import fingerprint, model_step, program_store
from jaxinfer.runner.devices import make_meshes
from jaxinfer.runner.programs import Compiler, Program, named
from jaxinfer.sparse.plan import SparsePlan
from pallas_kernels.gpu.tuning import current_tuning, tuned
from pallas_kernels.paged_attention import xla
from tests.support.models import assert_matches, greedy, random_prompt

ROW = np.float32([[2.0**17, 1]])


@pytest.fixture
def cache(tmp_path):
    shared_folder = jax.config.jax_compilation_cache_dir
    compilation_cache.set_cache_dir(str(tmp_path / "cache"))
    compilation_cache.reset_cache()
    yield tmp_path / "cache"
    compilation_cache.set_cache_dir(shared_folder)
    compilation_cache.reset_cache()


@pytest.fixture
def traced(monkeypatch):
    """The names of the programs that are traced. It counts without changing any fingerprint."""
    names = []
    prepare = Program.prepare

    def counting(program, *arguments):
        jitted = program._jitted

        class Counting:
            def trace(self, *described):
                names.append(program.name)
                return jitted.trace(*described)

        program._jitted = Counting()
        try:
            return prepare(program, *arguments)
        finally:
            program._jitted = jitted

    monkeypatch.setattr(Program, "prepare", counting)
    return names


def run(function, *arguments):
    compiler = Compiler(make_meshes(jax.devices(), 1, 1)[0])
    return np.asarray(compiler.program(named("own", function))(*arguments)).item()


def test_a_patched_constant_gives_another_program(cache, traced, monkeypatch):
    assert [run(gated.excess_over_float16, ROW) for _ in range(2)] == [4, 4]
    assert len(traced) == 1
    with monkeypatch.context() as patched:
        patched.setattr(gated, "FLOAT16_ROOM", 2.0**14)
        assert run(gated.excess_over_float16, ROW) == 8
    assert run(gated.excess_over_float16, ROW) == 4
    assert len(traced) == 2


def test_a_users_function_is_traced_every_time(cache):
    settings = {"factor": 2}

    def own(x):
        return x * settings["factor"]

    assert run(own, np.float32(3)) == 6
    settings["factor"] = 5
    assert run(own, np.float32(3)) == 15
    assert not (cache / "programs").exists()


def test_programs_that_differ_in_a_large_constant_or_an_unused_argument_stay_apart(cache):
    for value in (1, 2):
        total = functools.partial(jax.numpy.vdot, np.full(5000, value, np.float32))
        assert run(total, np.ones(5000, np.float32)) == 5000 * value
    both = np.float32(1), np.float32(2)
    assert [run(functools.partial(jax.lax.select_n, which), *both) for which in (0, 1)] == [1, 2]
    assert len(list((cache / "programs").iterdir())) == 4


def test_the_fingerprint_follows_functions_methods_and_tunings(monkeypatch):
    mlp = gated.GatedMLP(8)
    first = fingerprint.fingerprint(mlp)
    assert first == fingerprint.fingerprint(gated.GatedMLP(8))
    assert first != fingerprint.fingerprint(gated.GatedMLP(8, "gelu"))
    for target, name in [(gated, "project_down"), (gated.GatedMLP, "gate")]:
        with monkeypatch.context() as patched:
            patched.setattr(target, name, norms.norm)
            assert fingerprint.fingerprint(mlp) not in (first, None)
            patched.setattr(target, name, lambda *_: 0)
            assert fingerprint.fingerprint(mlp) is None
    with monkeypatch.context() as patched:
        patched.setitem(gated.ACTIVATIONS, "silu", jax.nn.relu)
        assert fingerprint.fingerprint(mlp) != first

    untuned = fingerprint.fingerprint(xla.gpu_tiling)
    with tuned(current_tuning()._replace(xla_decode_keys=8)):
        assert fingerprint.fingerprint(xla.gpu_tiling) not in (untuned, None)


@pytest.mark.parametrize(
    "patch",
    [
        lambda real: functools.wraps(real)(lambda *_: 0),
        lambda real: jax.jit(lambda *_: 0),
        lambda real: functools.partial(real, precision="bfloat16"),
        lambda real: jax.numpy.sin,
        lambda real: jax.vmap(real),
        lambda real: mock.Mock(),
    ],
)
def test_the_fingerprint_sees_a_patched_library(patch, monkeypatch):
    first = fingerprint.fingerprint(gated.GatedMLP(8))
    for library, name in [(jax.numpy, "maximum"), (jax.lax, "dot_general"), (jax.numpy, "abs")]:
        with monkeypatch.context() as patched:
            patched.setattr(library, name, patch(getattr(library, name)))
            assert fingerprint.fingerprint(gated.GatedMLP(8)) != first


def test_the_fingerprint_tells_a_librarys_wrappers_apart():
    wrapped = jax.vmap(norms.norm, 0), jax.vmap(norms.norm, 1), jax.grad(norms.norm), norms.norm
    assert len(set(map(fingerprint.fingerprint, wrapped))) == len(wrapped)


def test_a_users_module_with_a_standard_name_is_no_library(tmp_path, monkeypatch):
    (tmp_path / "trace.py").write_text("def score(x): return x\nclass Scorer: pass")
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        sys.modules.pop("trace", None)
        module = importlib.import_module("trace")
        for code in (module, module.score, module.Scorer):
            assert fingerprint.fingerprint(code) is None


def test_a_step_has_a_fingerprint_that_follows_the_gpu_kernels(monkeypatch):
    root = Path(pallas_kernels.__file__).parent
    for path in root.glob("*/mosaic.py"):
        importlib.import_module(f"pallas_kernels.{path.parent.name}.mosaic")
    parts = model_step._step, SparsePlan, GatedDeltaNet, MixtureOfExperts, gated.GatedMLP
    first = fingerprint.fingerprint(parts)
    assert first
    monkeypatch.setattr("pallas_kernels.paged_attention.mosaic.decode", norms.norm)
    assert fingerprint.fingerprint(parts) not in (first, None)


def test_a_setting_of_jax_gives_another_program(cache, traced):
    run(gated.excess_over_float16, ROW)
    with jax.default_matmul_precision("bfloat16"):
        run(gated.excess_over_float16, ROW)
    assert len(traced) == 2


def test_an_executable_that_was_loaded_serves_a_later_version_and_its_next_start(
    cache, traced, monkeypatch
):
    run(gated.excess_over_float16, ROW)
    monkeypatch.setattr(program_store, "source_digest", lambda: "a later version")
    assert [run(gated.excess_over_float16, ROW) for _ in range(2)] == [4, 4]
    assert len(traced) == 2
    assert len(list((cache / "executables").iterdir())) == 1


@pytest.mark.parametrize("folder", ["programs", "executables"])
def test_a_damaged_entry_is_replaced(cache, traced, folder):
    run(gated.excess_over_float16, ROW)
    (entry,) = (cache / folder).iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [run(gated.excess_over_float16, ROW) for _ in range(2)] == [4, 4]
    assert len(traced) == 2


def test_a_second_engine_traces_nothing(make_llm, tiny_model, traced):
    for _ in range(2):
        traced.clear()
        params = [greedy(3, prompt_logprobs=1), greedy(3, temperature=1, n=2, top_p=0.5)]
        result, _ = make_llm().generate([random_prompt(20), random_prompt(2)], params)
        assert_matches(tiny_model, result)
    assert not traced


@pytest.mark.slow
def test_a_second_engine_with_quantized_shards_traces_nothing(make_llm, traced):
    outputs = []
    for _ in range(2):
        traced.clear()
        llm = make_llm(quantization="int8", tensor_parallel_size=2)
        outputs.append(llm.generate(random_prompt(5), greedy(1))[0].outputs[0].logprobs)
    assert not traced
    assert outputs[0] == outputs[1]


START = """
import json, sys
from jaxinfer import LLM, SamplingParams
from jaxinfer.runner import programs

traced = []
lower = programs.suits_pieces
sys.setprofile(lambda frame, event, _: frame.f_code is lower.__code__ and traced.append(event))
llm = LLM(sys.argv[1], max_num_seqs=1, max_num_batched_tokens=16)
exec(sys.argv[2])
(result,) = llm.generate("ab", SamplingParams(temperature=0, max_tokens=1, logprobs=0))
(logprob,) = result.outputs[0].logprobs[0].values()
print(json.dumps([logprob.logprob, bool(traced), "torch" in sys.modules]))
"""


@pytest.mark.slow
def test_a_warm_process_skips_torch_and_tracing_until_the_source_is_edited(tiny_folder, tmp_path):
    for package in (Path(norms.__file__).parents[1], Path(pallas_kernels.__file__).parent):
        shutil.copytree(package, tmp_path / package.name)
    environment = os.environ | {"JAXINFER_CACHE_ROOT": str(tmp_path / "cache")}
    del environment["JAX_COMPILATION_CACHE_DIR"]

    def start(code=""):
        command = [sys.executable, "-c", START, tiny_folder, code]
        output = subprocess.check_output(command, cwd=tmp_path, env=environment, timeout=300)
        return json.loads(output)

    logprob, *cold = start()
    assert cold == [True, True]
    assert start() == [logprob, False, False]
    # This process runs the old code, and must not store it under the new source's name.
    edit = "open('jaxinfer/model/norms.py', 'a').write('norm = lambda spec, weight, x: x')"
    assert start(edit) == [logprob, True, False]
    edited, was_traced, _ = start()
    assert was_traced and abs(edited - logprob) > 0.01
