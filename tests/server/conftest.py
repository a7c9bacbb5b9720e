import pytest

from tests.support.server import save_model, serving, wait_until


@pytest.fixture(scope="session")
def served_folder(tiny_model, tmp_path_factory):
    return save_model(tiny_model, tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def shared_server(served_folder):
    with serving(served_folder, max_body_bytes="1M", max_queued_requests=300) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    wait_until(lambda: not shared_server.slots_taken)
    wait_until(lambda: not shared_server.stats.pages_in_use)
    wait_until(lambda: not shared_server.llm.loop._callers)
