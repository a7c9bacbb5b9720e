"""Measures what one client can cost the others: large bodies, stop strings, samples and stalls.

python -m scripts.benchmarks.refusals

It needs Linux, where /proc has the server's peak memory. It fails if a target is missed.
"""

import argparse
import json
import re
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import httpx

from scripts.benchmarks.large_bodies import LARGE_BODIES, as_json
from scripts.benchmarks.load_server import SMALL_MODEL
from scripts.benchmarks.server_process import read_metrics, server_process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 131_072
MAX_MEGABYTES = 200
MAX_HEALTH_SECONDS = 0.5
REQUEST_HEAD = "POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"


def timed(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def megabytes(process: Path, field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", (process / "status").read_text())[0]) * 1024 / 1e6


def complete(client: httpx.Client, **fields: Any) -> None:
    body = {"prompt": "Once", "ignore_eos": True} | fields
    client.post("/v1/completions", json=body).raise_for_status()


def refusals(client: httpx.Client, process: Path, copies: int) -> bool:
    """Sends each large body, and returns whether all were refused within the targets."""
    print(f"{'body':30} status  seconds  MB more  slowest /health")
    headers = {"content-type": "application/json"}
    all_met = True
    for name, (route, make, _) in LARGE_BODIES.items():
        data = as_json(make())
        (process / "clear_refs").write_text("5")  # This resets the peak.
        before = megabytes(process, "VmRSS")
        with ThreadPoolExecutor(copies) as pool:
            posts = [
                pool.submit(client.post, route, content=data, headers=headers)
                for _ in range(copies)
            ]
            health = timed(lambda: client.get("/health"))
            while wait(posts, timeout=0.01).not_done:
                health = max(health, timed(lambda: client.get("/health")))
        grown = megabytes(process, "VmHWM") - before
        status = min(post.result().status_code for post in posts)
        seconds = max(post.result().elapsed.total_seconds() for post in posts)
        is_met = status == 400 and grown < MAX_MEGABYTES and health < MAX_HEALTH_SECONDS
        all_met &= is_met
        row = f"{name:30} {status:6} {seconds:8.2f} {grown:8.0f} {health:16.2f}"
        print(row if is_met else f"{row}  MISSED", flush=True)
    return all_met


def stop_strings(client: httpx.Client, url: str) -> None:
    """Prints the cost of stop strings that almost match at every token."""
    (token,) = client.post("/tokenize", json={"prompt": "a"}).json()["tokens"]

    def cpu_seconds(stops: list[str]) -> float:
        before = read_metrics(url)["process_cpu_seconds_total"]
        complete(client, n=4, max_tokens=500, logit_bias={token: 100}, stop=stops)
        return read_metrics(url)["process_cpu_seconds_total"] - before

    nearly = ["a" * (192 + number) + "b" for number in range(64)]
    rounds = [(cpu_seconds([]), cpu_seconds(nearly)) for _ in range(3)]
    without, with_stops = map(min, zip(*rounds, strict=True))
    print(f"CPU time: {without:.2f} s without stops, {with_stops:.2f} s with 64 that nearly match")


def many_samples(client: httpx.Client, url: str) -> None:
    """Prints how much a request for many samples delays a short one."""
    alone = timed(lambda: complete(client, max_tokens=8))
    with ThreadPoolExecutor() as pool:
        large = pool.submit(timed, lambda: complete(client, n=128, max_tokens=128))
        while not (read_metrics(url)["waiting_sequences"] or large.done()):
            time.sleep(0.01)
        beside = timed(lambda: complete(client, max_tokens=8))
    print(
        f"8 tokens: {alone:.2f} s alone, {beside:.2f} s beside n=128, which took "
        f"{large.result():.1f} s"
    )


def stalls(url: str) -> None:
    """Prints how long the server bears a client that stops sending, and one that never reads."""
    address = httpx.URL(url).host, httpx.URL(url).port
    body = json.dumps(
        {
            "prompt": "a",
            "n": 128,
            "ignore_eos": True,
            "logprobs": 0,
            "max_tokens": 9999,
            "stream": True,
        }
    )
    request = f"{REQUEST_HEAD}Content-Length: {len(body)}\r\n\r\n{body}".encode()
    with (
        socket.create_connection(address, 120) as sender,
        socket.create_connection(address) as reader,
    ):
        start = time.perf_counter()
        sender.sendall(request[:-1])
        reader.sendall(request)
        sender.recv(1)
        print(f"a half-sent body was dropped after {time.perf_counter() - start:.0f} s")
        while read_metrics(url)["running_sequences"] and time.perf_counter() < start + 120:
            time.sleep(0.2)
        print(f"an unread stream ran for {time.perf_counter() - start:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=1, help="of each body, sent at once")
    options = parser.parse_args()
    overrides = json.dumps(SMALL_MODEL | {"max_position_embeddings": CONTEXT})
    flags = ["--load-format=dummy", f"--hf-overrides={overrides}", f"--max-model-len={CONTEXT}"]
    flags += ["--max-num-seqs=8", "--max-num-batched-tokens=32", "--kv-cache-memory-bytes=64M"]
    with (
        server_process(MODEL, *flags) as server,
        httpx.Client(base_url=server.url, timeout=600) as client,
    ):
        all_met = refusals(client, Path(f"/proc/{server.process.pid}"), options.copies)
        stop_strings(client, server.url)
        many_samples(client, server.url)
        stalls(server.url)
    raise SystemExit(not all_met)


if __name__ == "__main__":
    main()
