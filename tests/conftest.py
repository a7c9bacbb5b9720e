import gc
import io
import os
import shutil
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["OMP_WAIT_POLICY"] = (
    "passive"  # torch's idle threads would spin on the other tests' cores
)
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ.setdefault(
    "JAX_COMPILATION_CACHE_DIR", os.path.join(tempfile.gettempdir(), "jaxinfer-test-cache")
)
os.environ["JAXINFER_CACHE_ROOT"] = os.environ["JAX_COMPILATION_CACHE_DIR"]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI a skipped test is a failure: a gate that did not run has shown nothing."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """CI leaves out the exhaustive cases, so no test may have only those."""
    if not os.environ.get("CI"):
        return
    in_ci = {item.function for item in items if not item.get_closest_marker("exhaustive")}
    if never_run := [item.nodeid for item in items if item.function not in in_ci]:
        raise pytest.UsageError(f"CI runs no case of {never_run[0]}")


def pytest_collection_finish():
    gc.freeze()  # or every collection would walk through torch, transformers and JAX


def pytest_configure():
    gc.set_threshold(50_000)  # imports and tracing make many objects and little garbage


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Small models spend most of their time compiling, and half of that in LLVM's optimizer."""
    import jax

    marks = {mark.name for mark in item.iter_markers()}
    optimized = os.environ.get("OPTIMIZED") or marks & {"optimized", "real_model"}
    jax.config.update("jax_disable_most_optimizations", not optimized)


@pytest.fixture(scope="session")
def tiny_model():
    from tests.support import models

    return models.random_model()


@pytest.fixture(scope="session")
def tiny_folder(tiny_model, tmp_path_factory):
    from tests.support import models

    return models.save(tiny_model, tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def make_llm(tiny_folder):
    from jaxinfer import LLM
    from tests.support import models

    return lambda folder=tiny_folder, **settings: LLM(folder, **models.ENGINE | settings)


@pytest.fixture(scope="module")
def tiny_llm(make_llm):
    llm = make_llm()
    yield llm
    assert llm.stats().pages_in_use == 0


@pytest.fixture
def copied_folder(tiny_folder, tmp_path):
    return Path(shutil.copytree(tiny_folder, tmp_path / "model"))


@pytest.fixture
def jaxinfer(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, and returns its exit status, stdout and stderr."""
    from jaxinfer.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxinfer.cli._set_up_logging", lambda: None)

    def run(*arguments, typed=""):
        monkeypatch.setattr("sys.argv", ["jaxinfer", *map(str, arguments)])
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run
