import json
import os
import subprocess
import sys

import pytest

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.config import EngineConfig

SCRIPT = """
import json, jax
from jaxinfer.runner.compilation_cache import use_compilation_cache
from jaxinfer.runner.devices import allocator_fraction, configure_jax
{before}
configure_jax(0.6)
use_compilation_cache()
print(json.dumps([allocator_fraction(), jax.config.jax_compilation_cache_dir]))
"""


@pytest.mark.parametrize(
    ("before", "environment", "fraction"),
    [("", {}, 0.6), ("jax.devices()", {}, 0.75), ("", {"XLA_CLIENT_MEM_FRACTION": ".8"}, 0.8)],
)
def test_jax_is_configured_only_while_that_is_possible(tmp_path, before, environment, fraction):
    inherited = {k: v for k, v in os.environ.items() if "CACHE" not in k and "FRACTION" not in k}
    environment = inherited | environment | {"XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, "-c", SCRIPT.format(before=before)]
    found = json.loads(subprocess.check_output(command, env=environment, timeout=120))
    assert found == [fraction, str(tmp_path / "jaxinfer/xla")]


def test_a_card_without_bfloat16_gets_float16_unless_told_otherwise():
    for dtype, expected in (("auto", "float16"), ("bfloat16", "bfloat16")):
        config = EngineConfig(model="yi-34b", dtype=dtype)
        assert Checkpoint(config, has_bfloat16=False).spec.dtype == expected


def test_running_out_of_memory_at_the_start_names_the_cure(make_llm, monkeypatch):
    import jax

    def allocate(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr("jaxinfer.runner.runner.Runner.allocate", allocate)
    with pytest.raises(ValueError, match=r"do not fit .* raise tensor_parallel_size"):
        make_llm()
