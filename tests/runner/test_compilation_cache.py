import zlib

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jaxinfer.runner.compilation_cache import use_compilation_cache

pytestmark = pytest.mark.quick


@pytest.fixture
def cache_folder(tmp_path):
    shared_folder = jax.config.jax_compilation_cache_dir
    compilation_cache.set_cache_dir(str(tmp_path))
    compilation_cache.reset_cache()
    use_compilation_cache()
    yield tmp_path
    compilation_cache.set_cache_dir(shared_folder)
    compilation_cache.reset_cache()


def compile_and_run():
    """Each call makes a new function, so that only the persistent cache can have its program."""
    return int(jax.jit(lambda number: number * 3)(2))


@pytest.mark.filterwarnings("error:Error reading persistent")
@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda _: b"", lambda _: zlib.compress(b"no program")],
    ids=["truncated", "empty", "corrupt"],
)
def test_a_damaged_entry_is_replaced(cache_folder, damage):
    compile_and_run()
    (entry,) = cache_folder.glob("*lambda*-cache")
    entry.write_bytes(damage(entry.read_bytes()))
    with pytest.warns(UserWarning, match="Error reading persistent"):
        assert compile_and_run() == 6
    assert entry.is_file()
    assert compile_and_run() == 6
