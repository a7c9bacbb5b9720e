"""What is refused, and how little is built on the way. The times are in a benchmark."""

import gc
import json
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxinfer.server import json_size, protocol
from scripts.benchmarks.large_bodies import LARGE_BODIES, as_json
from tests.support.server import HI, serving, wait_until

JSON = st.recursive(
    st.none() | st.integers() | st.text('"\\,[]{} é'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('"\\,[]'), inner),
)
# Its prompts fit the benchmark's context, but not this model's.
NAMES = [name for name in LARGE_BODIES if not name.endswith("that fit")]


@pytest.fixture(scope="module")
def shared_server(served_folder):
    with serving(served_folder) as server:
        yield server


def post(server, route, data):
    return server.client.post(route, content=data, headers={"content-type": "application/json"})


@settings(derandomize=True, database=None, deadline=None)
@given(JSON, st.sampled_from([None, 1]), st.integers(1, 9))
def test_json_is_measured_exactly_wherever_a_block_ends(value, indent, block_bytes):
    def walk(node):
        children = (
            node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        )
        return [node, *(found for child in children for found in walk(child))]

    values = walk(value)
    containers = [node for node in values if isinstance(node, list | dict)]
    keys = sum(len(node) for node in containers if isinstance(node, dict))
    strings = keys + sum(isinstance(node, str) for node in values)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_size, "_BLOCK_BYTES", block_bytes)
        size = json_size.measure(json.dumps(value, indent=indent).encode())
    assert size == (len(values), len(containers), strings)


@pytest.mark.parametrize("name", NAMES)
def test_a_large_body_is_refused_with_its_cause(server, name):
    route, make, cause = LARGE_BODIES[name]
    response = post(server, route, as_json(make()))
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
    assert len(response.text) < 500


def test_millions_of_lists_are_refused_without_being_built(server):
    data = b'{"prompt":[' + b"[]," * 1_000_000 + b"[]]}"
    tracemalloc.start()
    try:
        assert post(server, "/v1/completions", data).status_code == 400
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 * len(data)  # The lists would take 21 times as much.


@pytest.mark.parametrize("fields", [{"prompt": ["a"] * 99 + ["a" * 200]}, {"max_tokens": 999}])
def test_a_batch_is_refused_after_one_prompt_is_tokenized(server, monkeypatch, fields):
    encode = server.llm.encode
    texts = []
    monkeypatch.setattr(server.llm, "encode", lambda *args: texts.append(args) or encode(*args))
    assert server.post({"prompt": ["a"] * 100} | fields).status_code == 400
    assert len(texts) == 1


def test_the_prompts_of_a_request_are_bounded_together(server, monkeypatch):
    monkeypatch.setattr(server.service.preparer.prompts, "_max_prompt_tokens", 6)
    assert server.answer({"prompt": ["a"] * 3, "max_tokens": 1})
    assert "together they exceed 6 tokens" in server.post({"prompt": ["a"] * 4}).text


def test_health_answers_while_a_large_body_is_validated(server, monkeypatch):
    has_begun = threading.Event()
    release = threading.Event()

    def hold(values):
        has_begun.set()
        release.wait()
        return values

    monkeypatch.setattr(protocol, "_without_nulls_and_hints", hold)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.post, {"prompt": "a", "max_tokens": 1, "user": "a" * 9999})
        try:
            assert has_begun.wait(60)
            assert server.client.get("/health", timeout=30).status_code == 200
        finally:
            release.set()
        assert answer.result().status_code == 200


def test_a_large_body_holds_up_the_next_only_until_its_prompts_are_ready(server):
    body = {"prompt": "a", "user": "a" * 300_000}
    with server.stepping(), server.send_only(body), server.send_only(body):
        wait_until(lambda: server.live_samples == 2)


@pytest.mark.parametrize("length", [9, 9999])
def test_a_body_is_freed_without_the_garbage_collector(server, monkeypatch, length):
    read = server.service.preparer.prompts.encode_completion
    bodies = weakref.WeakValueDictionary()

    def watch(body):
        bodies[0] = body
        return read(body)

    monkeypatch.setattr(server.service.preparer.prompts, "encode_completion", watch)
    gc.disable()
    try:
        server.post({"prompt": [9] * length, "max_tokens": 1})
        wait_until(lambda: not bodies)
    finally:
        gc.enable()


def test_long_honest_requests_pass_the_limits(server):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x":[1,2]}'}}
    turn = [
        {"role": "assistant", "content": None, "tool_calls": [call, call]},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "[{,"}]},
    ]
    for body in ({"messages": turn * 5000}, {"prompt": [9] * 1_000_000}):
        assert server.post(body).json()["error"]["code"] == "context_length_exceeded"
    assert server.answer({"prompt": "a", "max_tokens": 1, "user": '\\"[{,' * 1_000_000})
    schema = {"properties": {"mail": {"pattern": r"^[\w.+-]{1,64}@.{1,255}$"}}}
    tool = {"type": "function", "function": {"name": "f", "strict": True, "parameters": schema}}
    assert server.answer({"messages": HI, "tools": [tool], "max_tokens": 1})
