import asyncio
import logging
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from jaxinfer.config import EngineConfig
from jaxinfer.engine.background_engine import BackgroundEngine
from jaxinfer.server import metrics
from scripts.benchmarks.load_server import load
from tests.support import models
from tests.support.models import random_prompt
from tests.support.server import Server, fail_steps_that_ignore_eos, serving, wait_until

LONG = {"prompt": "a", "max_tokens": 100, "ignore_eos": True}
SHORT = {"prompt": "b", "max_tokens": 2, "temperature": 0}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "prefilling", "decoding", "searching"])
def test_a_disconnect_aborts_every_sample_and_frees_its_pages(server, phase, stream):
    prompt = random_prompt(80, seed=10 * len(phase) + stream)["prompt_token_ids"]
    body = {"prompt": prompt, "n": 3, "max_tokens": 40, "ignore_eos": True, "stream": stream}
    engine, before = server.llm._engine, server.stats.generated_tokens
    with server.stepping() as steps:
        with server.send_only(body | {"use_beam_search": phase == "searching"}):
            wait_until(lambda: engine.replicas[0].completions)
            for _ in range({"queued": 0, "prefilling": 2}.get(phase, 10)):
                steps.release()
            wait_until(lambda: not steps._value and server.live_samples)
            wait_until(lambda: phase in ("queued", "searching") or server.stats.pages_in_use)
            assert (server.stats.generated_tokens > before) == (phase in ("decoding", "searching"))
        wait_until(lambda: not server.live_samples)  # without a further step
        assert engine.stats().pages_in_use == 0


def test_a_disconnect_behind_a_full_batch_leaves_the_batch_alone(server):
    with server.stepping() as steps, server.send_only(LONG | {"n": 4}):
        wait_until(lambda: server.live_samples == 4)
        steps.release(4)
        with server.send_only(LONG | {"n": 3}):
            wait_until(lambda: server.live_samples == 7)
            steps.release(2)
            wait_until(lambda: server.stats.waiting_sequences == 3)
        wait_until(lambda: server.live_samples == 4)


def test_what_outlasts_a_drain_gets_an_error_in_the_protocols_form(served_folder):
    usage = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    with (
        serving(served_folder, shutdown_timeout=0.1) as server,
        server.stepping(),
        ThreadPoolExecutor() as pool,
    ):
        whole = pool.submit(server.post, LONG)
        streamed = pool.submit(server.chunks, LONG | usage)
        wait_until(lambda: server.live_samples == 2)
        server.http.drain()
        assert whole.result().status_code == 503
        assert streamed.result() == [whole.result().json()]


def test_a_client_that_does_not_read_stalls_nobody_and_holds_no_place(server):
    body = LONG | {"n": 24, "stream": True, "logprobs": 20, "prompt": "a" * 20, "echo": True}
    before = server.stats.generated_tokens
    with server.send_only(body) as client:
        wait_until(lambda: server.http._server.server_state.connections)
        for connection in list(server.http._server.server_state.connections):
            sock = connection.transport.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
        wait_until(lambda: server.stats.generated_tokens == before + 2400)
        assert server.answer(SHORT)["choices"]
        assert server.llm.loop._callers  # It is still being written to.
        wait_until(lambda: not server.slots_taken)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        assert client.recv(15) == b"HTTP/1.1 200 OK"


def test_a_full_queue_gets_a_429_and_recovers(server):
    half = LONG | {"prompt": ["a"] * 2, "n": 75}
    with server.stepping(), server.send_only(half), server.send_only(half):
        wait_until(lambda: server.live_samples == 300)
        response = server.post(SHORT | {"n": 5})
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert "300 samples" in response.json()["error"]["message"]
    wait_until(lambda: not server.live_samples)
    assert server.answer(SHORT | {"n": 5})["choices"]


def test_one_request_cannot_fill_the_queue(server):
    with server.stepping(), server.send_only(LONG | {"prompt": ["a"] * 4, "n": 76}):
        wait_until(lambda: server.live_samples == 304)
        body = SHORT | {"stream": True}
        with server.client.stream("POST", "/v1/completions", json=body) as response:
            assert response.status_code == 200


def test_a_failed_step_costs_only_its_requests(server, monkeypatch):
    expected = server.answer(SHORT)["choices"]
    fail_steps_that_ignore_eos(server, monkeypatch, "out of luck")
    response = server.post(LONG)
    assert response.status_code == 500 and "out of luck" in response.json()["error"]["message"]
    assert "out of luck" in server.chunks(LONG)[-1]["error"]["message"]
    assert server.answer(SHORT)["choices"] == expected
    assert server.client.get("/health").status_code == 200


def test_health_follows_the_engine_and_alone_needs_no_key(served_folder):
    llm = BackgroundEngine(EngineConfig(model=served_folder, **models.ENGINE))
    server = Server(llm, api_key=["k1", "k2"])
    key = {"authorization": "Bearer k2"}
    for path in ("/v1/models", "/metrics", "/docs", "/openapi.json", "/tokenize", "/health/"):
        for wrong in ("", "Bearer k", "k2", "Bearer é".encode()):
            assert server.client.get(path, headers={"authorization": wrong}).status_code == 401
    assert server.client.get("/metrics", headers=key).status_code == 200
    assert server.client.get("/health").status_code == 503
    assert server.post(SHORT, headers=key).status_code == 503
    server.service.is_warm = True
    assert server.client.get("/health").status_code == 200

    llm._engine.runners[0].launch = lambda batch: 1 / 0
    with ThreadPoolExecutor() as pool:
        died = pool.submit(llm.run)
        assert server.post(SHORT, headers=key).status_code == 503
        assert isinstance(died.exception(), ZeroDivisionError)
    health = server.client.get("/health")
    assert health.status_code == 503 and "division by zero" in health.text
    server.http.drain()


def test_the_log_has_throughput_and_no_prompt(served_folder, caplog, monkeypatch):
    monkeypatch.setattr(metrics, "LOG_SECONDS", 0.05)
    caplog.set_level(logging.INFO)
    with serving(served_folder) as server:
        server.answer(SHORT | {"prompt": "a secret"})
        wait_until(lambda: "tokens/s" in caplog.text)
    assert "running" in caplog.text and "KV cache" in caplog.text and "secret" not in caplog.text


def test_a_mixed_load_is_answered_and_compiles_nothing(server):
    server.llm.warm_up()
    compiled = server.stats.compilations
    outcomes = asyncio.run(load(server.url, range(120), clients=16))
    assert outcomes.keys() == {"answered", "refused", "hung up"}
    assert outcomes["answered"] >= 84 and server.stats.compilations == compiled


@pytest.mark.parametrize("examples", [15, pytest.param(300, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    "path", ["/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize"]
)
def test_schemathesis_gets_no_server_error(server, path, examples):
    operation = schemathesis.openapi.from_url(f"{server.url}/openapi.json")[path]["POST"]
    statuses = set()

    @settings(
        max_examples=examples, derandomize=True, database=None, deadline=None,
        suppress_health_check=list(HealthCheck), phases=[Phase.generate],
    )  # fmt: skip
    @given(st.one_of([operation.as_strategy(mode) for mode in schemathesis.GenerationMode]))
    def send(case):
        bodies = [case.body]
        if isinstance(case.body, dict):  # so that one field at a time gets past all the others
            valid = {"messages": [{"role": "user", "content": "a"}]} if "chat" in path else {}
            valid = valid or ({"tokens": [9]} if "detok" in path else {"prompt": "a"})
            valid |= {"max_tokens": 2} if "v1" in path else {}
            bodies += [valid | {key: value} for key, value in case.body.items()]
        for body in bodies:
            case.body = body
            response = case.call(timeout=120)
            assert response.status_code < 500 and "server_error" not in response.text
            statuses.add(response.status_code)

    send()
    assert {200, 400} <= statuses
