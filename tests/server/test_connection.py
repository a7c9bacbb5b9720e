"""Clients that stall. The timeout is short, and no test depends on how soon it acts."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from jaxinfer.server.settings import ServerSettings
from tests.support.server import serving, wait_until

STALL_SECONDS = 0.5
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
HEALTH = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"
CHUNKED = HEAD + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n"


@pytest.fixture(scope="module")
def shared_server(served_folder):
    with serving(served_folder, stall_timeout=STALL_SECONDS) as server:
        yield server


def connect(server):
    return socket.create_connection(server.address, timeout=60)


def read_until_closed(client):
    received = b""
    with suppress(ConnectionResetError):
        while piece := client.recv(1 << 16):
            received += piece
    return received


def test_the_timeout_is_on_by_default():
    assert ServerSettings().stall_timeout == 30


@pytest.mark.parametrize(
    ("sent", "statuses"),
    [
        (b"", []),
        (HEAD, [408]),
        (HEAD + b"Content-Length: 9\r\n\r\n{", [408]),
        (CHUNKED, [408]),
        (HEALTH + HEAD, [200, 408]),
        (HEAD + b"Content-Length: 99999999\r\n\r\n{", [413]),
    ],
    ids=["nothing", "headers", "body", "chunks", "second request", "refused body"],
)
def test_a_half_sent_request_is_dropped(server, sent, statuses):
    with connect(server) as client:
        client.sendall(sent)
        responses = read_until_closed(client).split(b"HTTP/1.1 ")[1:]
    assert [int(response[:3]) for response in responses] == statuses


@pytest.mark.parametrize("start", [HEAD + b"Note: ", HEAD + b"Content-Length: 9999\r\n\r\n"])
def test_a_trickle_does_not_keep_a_connection(server, start):
    with connect(server) as client, pytest.raises(ConnectionError):
        client.sendall(start)
        for _ in range(1000):
            client.sendall(b"a")
            time.sleep(STALL_SECONDS / 10)


@pytest.mark.parametrize("start", [b"GET /", HEAD + b"Note: ", CHUNKED + b"0\r\nNote: "])
def test_headers_cannot_go_on_for_ever(server, start):
    with connect(server) as client:
        with suppress(ConnectionError):
            client.sendall(start + b"a" * (1 << 20))
        assert read_until_closed(client).startswith(b"HTTP/1.1 431")


def test_requests_sent_ahead_are_bounded(server):
    with connect(server) as client:
        client.sendall(HEALTH * 1000)
        assert read_until_closed(client).count(b"200 OK") < 1000


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="needs Linux")
def test_a_reader_that_stalls_is_dropped_and_its_samples_are_aborted(server):
    body = {"prompt": "a", "n": 4, "max_tokens": 100, "ignore_eos": True, "logprobs": 20}
    with server.stepping() as steps, server.send_only(body | {"stream": True}):
        wait_until(lambda: server.live_samples)
        steps.release(20)
        wait_until(lambda: not server.live_samples)  # It takes 100 steps to finish.


def test_a_finished_answer_that_fits_the_buffers_can_be_read_late(server):
    with server.send_only(
        {"prompt": "a", "max_tokens": 9, "ignore_eos": True, "logprobs": 20}
    ) as client:
        received = client.recv(1)
        time.sleep(4 * STALL_SECONDS)
        while b'"usage"' not in received:
            piece = client.recv(1 << 16)
            assert piece
            received += piece


def test_a_connection_can_be_closed_after_its_answer(server, caplog):
    assert server.client.get("/health", headers={"connection": "close"}).status_code == 200
    assert server.client.get("/health").status_code == 200
    assert not [record for record in caplog.records if record.exc_info]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_waits_for_the_engine_is_kept(server, stream):
    with ThreadPoolExecutor() as pool:
        with server.stepping():
            answer = pool.submit(server.post, {"prompt": "a", "max_tokens": 1, "stream": stream})
            wait_until(lambda: server.live_samples)
            time.sleep(2 * STALL_SECONDS)
        assert "finish_reason" in answer.result().text
