"""One API key must neither learn about another's prompts nor keep it waiting."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from jaxinfer.text import grammar
from tests.support.models import random_prompt
from tests.support.server import HI, fail_steps_that_ignore_eos, serving, wait_until, with_key

ALICE = with_key("alice")
BOB = with_key("bob")
LONG = {"prompt": "a", "max_tokens": 100, "ignore_eos": True}
SHORT = {"prompt": "b", "max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def shared_server(served_folder):
    keys = {"api_key": ["alice", "bob"], "metrics_key": "operator"}
    with serving(served_folder, max_queued_requests=252, **keys) as server:
        yield server


def cached_tokens(server, body, key):
    usage = server.answer(body | {"max_tokens": 1}, **key)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("fields", [{}, {"use_beam_search": True, "n": 2}])
def test_a_key_hits_only_its_own_prefixes(server, fields):
    body = {"prompt": random_prompt(21, seed=len(fields))["prompt_token_ids"]}
    assert cached_tokens(server, body | fields, ALICE) == 0
    assert cached_tokens(server, body, BOB) == 0
    assert cached_tokens(server, body, ALICE) == 20


@pytest.mark.parametrize("body", [{"prompt": "my PIN is 42"}, {"messages": HI}])
def test_a_salt_divides_the_cache_of_one_key(server, body):
    assert cached_tokens(server, body | {"cache_salt": "x"}, ALICE) == 0
    assert cached_tokens(server, body | {"cache_salt": "y"}, ALICE) == 0
    assert cached_tokens(server, body, ALICE) == 0
    assert cached_tokens(server, body | {"cache_salt": "x"}, BOB) == 0
    assert cached_tokens(server, body | {"cache_salt": "x"}, ALICE) > 0


def test_a_key_does_not_get_anothers_compiled_grammar(server, monkeypatch):
    compiled = []
    monkeypatch.setattr(grammar, "require_tractable", compiled.append)
    body = {"prompt": "a", "max_tokens": 1, "structured_outputs": {"choice": ["PIN 42", "b"]}}
    for key, count in [(ALICE, 1), (ALICE, 1), (BOB, 2)]:
        server.answer(body, **key)
        assert len(compiled) == count


def finishing_order(server, monkeypatch, *requests):
    """Sends them in order to an engine that is held, and stops once the last one has finished."""
    engine = server.llm._engine
    add = engine.add
    added = []
    monkeypatch.setattr(engine, "add", lambda new, inbox: add(new, inbox) or added.extend(new))
    sockets = []
    with server.stepping() as steps:
        for body, key in requests:
            sockets.append(server.send_only(body, key))
            wait_until(lambda: len(added) == len(sockets))
            steps.release(4)
            wait_until(lambda: not steps._value)
        while added[-1].num_unfinished:
            steps.release()
            wait_until(lambda: not steps._value)
        finished = [len(request.completions) - request.num_unfinished for request in added]
        for client in sockets:
            client.close()
        wait_until(lambda: not server.live_samples)
    return finished


@pytest.mark.parametrize("key", ["alice", "bob"])
def test_a_short_request_does_not_wait_for_128_samples(server, monkeypatch, key):
    requests = (LONG | {"n": 128}, "alice"), (SHORT, key)
    assert finishing_order(server, monkeypatch, *requests) == [0, 1]


def test_priority_orders_the_requests_of_one_key(server, monkeypatch):
    first = (LONG | {"n": 4, "max_tokens": 30}, "alice")
    urgent = (LONG | {"n": 8, "max_tokens": 30, "priority": -1}, "alice")
    assert finishing_order(server, monkeypatch, first, urgent) == [0, 8]


def test_priority_wins_nothing_from_another_key(server, monkeypatch):
    requests = (LONG | {"n": 8, "priority": -9}, "alice"), (SHORT | {"priority": 9}, "bob")
    assert finishing_order(server, monkeypatch, *requests) == [0, 1]


def test_a_key_fills_only_its_own_queue(server):
    half = LONG | {"n": 128}
    with server.stepping(), server.send_only(half, "alice"), server.send_only(half, "alice"):
        wait_until(lambda: server.live_samples == 256)
        assert server.post(SHORT, **ALICE).status_code == 429
        body = SHORT | {"stream": True}
        with server.client.stream("POST", "/v1/completions", json=body, **BOB) as response:
            assert response.status_code == 200


def test_slow_schemas_hold_up_only_their_own_key(server, monkeypatch):
    make_requests = server.llm.make_requests
    held = []
    release = threading.Event()

    def hold_slow_ones(prompts, *args, **kwargs):
        if prompts[0].text == "slow":
            held.append(prompts)
            release.wait()
        return make_requests(prompts, *args, **kwargs)

    monkeypatch.setattr(server.llm, "make_requests", hold_slow_ones)
    body = {"prompt": "slow", "guided_choice": ["a"]}
    with ThreadPoolExecutor() as pool:
        for _ in range(2):
            pool.submit(server.post, body, **ALICE)
        try:
            wait_until(lambda: len(held) == 2)
            assert server.answer(body | {"prompt": "quick"}, **BOB)["choices"][0]["text"] == "a"
        finally:
            release.set()


def test_only_the_metrics_key_sees_what_others_have_sent(server):
    def read(key):
        families = text_string_to_metric_families(server.client.get("/metrics", **key).text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    server.answer(SHORT, **ALICE)  # Compilations are counted for all to see.
    wait_until(lambda: not server.stats.running_sequences)
    operator = with_key("operator")
    seen_by_bob = read(BOB)
    prefilled = read(operator)["jaxinfer_prefilled_tokens_total"]
    server.answer(SHORT | {"prompt": "c"}, **ALICE)
    assert read(BOB) == seen_by_bob
    assert seen_by_bob["jaxinfer_waiting_sequences"] == 0
    assert read(operator)["jaxinfer_prefilled_tokens_total"] == prefilled + 2
    assert server.post(SHORT, **operator).status_code == 401


def test_the_cause_of_a_failed_step_goes_to_the_log(server, monkeypatch, caplog):
    fail_steps_that_ignore_eos(server, monkeypatch, "another key's secret")
    response = server.post(LONG, **BOB)
    assert response.status_code == 500
    assert "secret" not in response.text
    request_id = response.json()["error"]["message"].split()[-1]
    assert any(request_id in line and "secret" in line for line in caplog.messages)
