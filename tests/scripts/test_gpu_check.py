"""scripts/gpu_check.py: its bookkeeping with stand-in parts, and the real ones at toy size."""

import itertools
import json
import os
import pkgutil
import signal
import subprocess
import sys
import sysconfig
import venv
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.gpu.tuning import Tuning, current_tuning
from scripts import gpu_check
from scripts.gpu.check import (
    batches,
    expert_speed,
    matmul_speed,
    matmuls,
    matrices,
    profiles,
    tiles,
    timing,
)
from scripts.gpu.check.expert_layer import TOY_EXPERTS
from scripts.gpu.check.parts import PARTS, Part
from scripts.gpu.check.results import Machine, Result, Results
from scripts.gpu.check.running import LIMIT_OVER_ESTIMATE
from scripts.gpu.check.table import markdown_table
from scripts.gpu.compiler.gpus import described
from tests.support.gpus import needs_compiler, needs_kernels
from tests.support.tiers import ci_runs

H100 = Machine("H100", "0.11.2")
STAND_INS = """
import os, pathlib, signal, time

def passes(toy):
    yield {"name": "fine", "ok": True}

def is_wrong(toy):
    yield {"name": "wrong", "ok": False}

def crashes(toy):
    yield {"name": "before the crash"}
    os._exit(3)

def hangs(toy):
    yield {"name": "before the hang"}
    time.sleep(60)

def interrupts(toy):
    pathlib.Path("pid").write_text(str(os.getpid()))
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(60)
    pathlib.Path("survived").touch()
    yield {}
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the script on the given stand-ins, and returns its exit message and its results."""
    (tmp_path / "stand_ins.py").write_text(STAND_INS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gpu_check, "describe_machine", lambda toy: H100)
    # A process that was started in the background ignores SIGINT.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)

    def run(estimates, *arguments, output="gpu-check.json"):
        parts = {name: Part(f"stand_ins:{name}", seconds) for name, seconds in estimates.items()}
        monkeypatch.setattr(gpu_check, "PARTS", parts)
        monkeypatch.setattr("sys.argv", ["gpu_check.py", "--output", output, *arguments])
        try:
            message = gpu_check.main()
        except SystemExit as ended:
            message = ended.code
        path = tmp_path / output
        results = json.loads(path.read_text())["results"] if path.exists() else []
        return message, {result["part"]: result for result in results}

    yield run
    signal.signal(signal.SIGINT, previous)


def result(part, machine=H100, status="passed", ended_at="2026-01-01", rows=()):
    return Result(part, *machine, ended_at, status, 1, None, list(rows))


def test_failures_are_recorded_with_their_rows_and_the_rest_still_run(check):
    message, found = check({"crashes": 30, "is_wrong": 30, "hangs": 1, "passes": 30})
    assert message == "failed: crashes, is_wrong, hangs"
    assert found["crashes"]["error"].startswith("exit status 3")
    assert found["crashes"]["rows"] == [{"name": "before the crash"}]
    assert found["hangs"]["error"].startswith("stopped after 2 s")
    assert [found["passes"][key] for key in ("status", "card", "jax")] == ["passed", *H100]


def test_a_run_does_what_fits_and_a_later_one_does_the_rest(check, capsys):
    estimates = {"is_wrong": 100, "passes": 30}
    message, first = check(estimates, "--seconds", "60")
    assert (message, list(first)) == (None, ["passes"])
    assert "with more --seconds: is_wrong (100 s)" in capsys.readouterr().out
    message, second = check(estimates, "--merge", "gpu-check.json", output="fresh/results.json")
    assert message == "failed: is_wrong"
    assert second["passes"] == first["passes"]


def test_a_part_that_the_runs_end_cuts_short_has_not_failed(check):
    message, found = check({"hangs": 0}, "--seconds", "0.5", "--part-seconds", "30")
    assert (message, found["hangs"]["status"]) == (None, "unfinished")


def test_an_interrupt_ends_the_running_part_and_keeps_those_that_ended(check, tmp_path):
    message, found = check({"passes": 30, "interrupts": 200, "is_wrong": 30})
    assert (message.startswith("interrupted"), list(found)) == (True, ["passes"])
    assert not (tmp_path / "survived").exists()
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_every_parts_limit_fits_into_a_default_run():
    longest = max(part.seconds for part in PARTS.values())
    assert LIMIT_OVER_ESTIMATE * longest < gpu_check.RUN_SECONDS < 600


def test_the_latest_finished_result_stands_and_failed_parts_run_last(tmp_path):
    results = Results(tmp_path / "results.json", toy=False)
    results.add([result("a", status="failed", ended_at="2"), result("a", ended_at="1")])
    results.add([result("b", ended_at="1"), result("b", status="unfinished", ended_at="2")])
    results.add([result("c", status="unfinished"), result("d", H100._replace(jax="0.12.1"))])
    assert Results(results.path, toy=False).still_to_run("abcd", H100) == ["c", "d", "a"]


@pytest.mark.parametrize("content", ['{"format_version": 1, "parts": {}}', "[]", "{"])
def test_toy_results_and_other_files_are_refused(check, tmp_path, content):
    Results(tmp_path / "toy.json", toy=True)
    assert "never mix" in check({}, "--merge", "toy.json")[0]
    (tmp_path / "other.json").write_text(content)
    assert "does not hold results" in check({}, "--merge", "other.json")[0]


def test_the_table_has_a_column_for_each_machine_and_no_figure_from_a_failed_part(tmp_path):
    rows = [{"goal": "decode", "of_copy_bandwidth": share} for share in (0.8, 0.912)]
    results = Results(tmp_path / "results.json", toy=False)
    results.add([result("attention-speed", rows=rows), result("llama", status="failed")])
    results.add([result("attention-speed", Machine("L4", "0.12.1"), "failed", rows=rows)])
    heading, _, decode, _, sparse, *_, checks = markdown_table(results).splitlines()
    assert heading.endswith("| H100, JAX 0.11.2 | L4, JAX 0.12.1 |")
    assert decode.endswith("| 80% / 91% | failed |")
    assert sparse.endswith("| not yet | not yet |")
    assert "failed: `llama`" in checks


def test_the_manual_has_every_part_and_every_line_of_the_table(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "performance.md").read_text()
    assert [name for name in PARTS if f"`{name}`" not in manual] == []
    for line in markdown_table(Results(tmp_path / "results.json", toy=False)).splitlines()[2:]:
        assert line.removesuffix(" not yet |") in manual


def test_repeated_calls_take_turns_on_distinct_buffers_and_none_is_merged(monkeypatch):
    matrix = jnp.ones((64, 64))
    monkeypatch.setattr(timing, "CALLS_ON_CPU", 6)
    monkeypatch.setattr(timing, "DISTINCT_BYTES", 3 * matrix.nbytes)
    run = timing.repeated(lambda x: x @ x, matrix)
    assert len({x.unsafe_buffer_pointer() for (x,) in run.argument_sets}) == 3
    assert run.compiled.as_text().count(" dot(") == len(run()) == 6


def test_a_profile_sums_launches_by_their_innermost_scope():
    def launch(kernel, microseconds, stat, text):
        stats = f'stats {{ metadata_id: {stat} str_value: "{text}" }}'
        return f"events {{ metadata_id: {kernel} duration_ps: {microseconds}000000 {stats} }}"

    def names(kind, *texts):
        return " ".join(
            f'{kind} {{ key: {number} value {{ id: {number} name: "{text}" }} }}'
            for number, text in enumerate(texts, 1)
        )

    launches = [
        launch(1, 5, 1, "jit(_layer)/mlp/dot_general"),
        launch(1, 7, 1, "jit(_layer)/mlp/dot_general"),
        launch(2, 3, 1, "jit(_layer)/attention/sparse_selection/vmap(vmap())/abs"),
        launch(2, 2, 2, "jit_sample"),
    ]
    trace = jax.profiler.ProfileData.from_text_proto(
        f'planes {{ name: "/device:GPU:0" lines {{ name: "Stream #1" {" ".join(launches)} }} '
        f"{names('event_metadata', 'gemm', 'fusion')} "
        f"{names('stat_metadata', 'name', 'hlo_module')} }}"
    )
    found = profiles.summarize(trace)
    assert found["scopes"] == {"mlp": 12, "sparse_selection": 3, "jit_sample": 2}
    busiest = {"scope": "mlp", "kernel": "gemm", "launches": 2, "microseconds": 12}
    assert found["kernels"][0] == busiest


def test_without_a_gpu_only_toy_sizes_run(tmp_path):
    command = [sys.executable, gpu_check.__file__]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (ended.returncode, "JAX sees no GPU" in ended.stderr) == (1, True)


@needs_kernels
@pytest.mark.slow
@pytest.mark.parametrize(
    "parts",
    [["invariance", "attention-speed"], pytest.param(list(PARTS), marks=pytest.mark.exhaustive)],
    ids=["a check and a timing", "every part"],
)
def test_parts_pass_at_toy_size_with_neither_jaxinfer_nor_llguidance_installed(tmp_path, parts):
    venv.create(tmp_path / "bare", symlinks=True)
    packages = next(tmp_path.glob("bare/lib/*/site-packages"))
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "jaxinfer" not in path.name and "llguidance" not in path.name:
            (packages / path.name).symlink_to(path)
    limits = ["--seconds", "4000", "--part-seconds", "600"]
    ended = subprocess.run(
        [tmp_path / "bare/bin/python", gpu_check.__file__, "--toy", *limits, *parts],
        cwd=tmp_path,
        env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
    )
    assert ended.returncode == 0
    results = Results(tmp_path / "gpu-check-toy.json", toy=True)
    (machine,) = results.machines
    assert all(results.get(machine, name).rows for name in parts)
    assert results.still_to_run(PARTS, machine) == [name for name in PARTS if name not in parts]
    cells = [line.split("|")[-2] for line in markdown_table(results).splitlines()[2:]]
    is_filled = [any(character.isdigit() for character in cell) for cell in cells]
    assert all(is_filled) if parts == list(PARTS) else any(is_filled)


def test_kernels_stands_for_every_attention_kernel(monkeypatch):
    monkeypatch.setattr("sys.argv", ["gpu_check.py", "kernels", "llama"])
    kernels = ["decode-kernel", "prefill-kernel", "sparse-kernel", "line-mass-kernel"]
    assert gpu_check.parse_arguments().parts == [
        *kernels,
        "kv-cache-kernel",
        "invariant-kernel",
        "llama",
    ]


def test_a_baseline_that_fails_is_reported_and_fails_no_part(monkeypatch, tmp_path):
    def refuse(toy, block_rows):
        raise ImportError("no such kernel")

    prefill = expert_speed.Prefill("down", TOY_EXPERTS.down, None, None, None, None)
    monkeypatch.setattr(expert_speed, "_prefills", lambda toy: [prefill])
    monkeypatch.setattr(expert_speed, "_ragged_dot", refuse)
    (row,) = expert_speed.against_ragged_dot(toy=True)
    assert "ok" not in row
    assert "no such kernel" in row["error with 128 rows"]
    results = Results(tmp_path / "results.json", toy=False)
    results.add([result("ragged-dot", rows=[row])])
    assert "| no baseline: it failed |" in markdown_table(results)


@pytest.mark.parametrize("fault", [None, "reads stale rows", "reads another expert"])
def test_the_grouped_check_finds_planted_faults(monkeypatch, fault):
    correct = matmuls.grouped_matmul

    def faulty(rows, stack, tiles, backend, **options):
        if fault == "reads stale rows":
            rows += 0 * rows.sum(axis=0)
        if fault == "reads another expert":
            tiles = tiles._replace(matrix=(tiles.matrix + 1) % stack.shape[0])
        return correct(rows, stack, tiles, "xla", **options)

    monkeypatch.setattr(matmuls, "grouped_matmul", faulty)
    assert [row["ok"] for row in matmuls.grouped(toy=True)] == [fault is None] * 3


def test_the_invariance_check_names_the_batch_whose_bits_differ():
    def depends_on_batch(x):
        return x + (len(x) == 2)

    row = matmuls._same_bits([1, 2, 4], depends_on_batch, [np.arange(4.0)])
    assert (row["differs_at_rows"], row["ok"]) == ([2], False)


class CompileOnly:
    """Stands in for a jitted function. It is compiled and not run, and its results are all ones."""

    def __init__(self, function):
        self.jitted = jax.jit(function)
        self.programs = {}

    def __call__(self, *arguments):
        leaves = jax.tree.leaves(arguments)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return self.jitted(*arguments)
        shapes = tuple(leaf.shape for leaf in leaves)
        if shapes not in self.programs:
            self.programs[shapes] = self.compile(arguments)
        return self.programs[shapes]()

    def lower(self, *arguments):
        return SimpleNamespace(compile=partial(self.compile, arguments))

    def compile(self, arguments, options=None):
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
        compiled = self.jitted.lower(*shapes).compile(options)
        memory = compiled.memory_analysis()
        # Two calls may be in flight, beside the inputs of every contender.
        assert memory.output_size_in_bytes + memory.temp_size_in_bytes < 20 << 30
        ones = jax.tree.map(
            lambda x: np.broadcast_to(np.ones((), x.dtype), x.shape), compiled.out_info
        )
        return lambda *arguments: ones


@pytest.fixture
def compile_only(monkeypatch):
    """Lets the matmuls' parts go through their full sizes, compiling for an H100."""
    changes = {"jit": CompileOnly, "device_put": lambda x: x, "default_backend": lambda: "gpu"}
    for module in (batches, expert_speed, matmuls, matrices, timing):
        monkeypatch.setattr(module, "jax", SimpleNamespace(**vars(jax) | changes))
    monkeypatch.setattr(timing, "jnp", SimpleNamespace(copy=lambda x: x))
    monkeypatch.setattr(expert_speed, "profile", lambda run: {})
    for module in (expert_speed, matmul_speed):
        monkeypatch.setattr(module, "measure_ceilings", lambda: (3e12, 8e14))
    with described():
        yield


MATMUL_PARTS = [
    "products",
    "grouped-matmul",
    "invariant-matmul",
    "product-speed",
    "expert-speed",
    "ragged-dot",
]


@needs_kernels
@needs_compiler
@pytest.mark.optimized
@pytest.mark.slow
@pytest.mark.parametrize("name", ci_runs(["ragged-dot"], MATMUL_PARTS))
def test_the_matmuls_parts_compile_at_full_size(compile_only, name):
    rows = list(pkgutil.resolve_name(PARTS[name].function)(False))
    assert rows and json.dumps(rows)
    assert [row for row in rows if not row.get("ok", True)] == []
    assert [row for row in rows if any(key.startswith("error with") for key in row)] == []


@needs_kernels
@needs_compiler
@pytest.mark.optimized
@pytest.mark.slow
@pytest.mark.parametrize("extent", ci_runs(["one of each"], ["one of each", "all"]))
def test_every_matmul_tuning_is_searched_and_its_variants_compile_at_full_size(
    compile_only, extent
):
    tuning = current_tuning()
    unsearched = {field for field in Tuning._fields if field.startswith("matmul_")}
    searches = tiles._searches(tuning, toy=False)
    while unsearched:
        _, workloads, variants = next(searches)
        if fields := unsearched.intersection(field for changes in variants for field in changes):
            cases = list(itertools.product([{}, *variants], workloads))
            for changes, workload in cases if extent == "all" else cases[-1:]:
                tiles._compile(workload, tuning._replace(**changes))
            unsearched -= fields
