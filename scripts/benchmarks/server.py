"""Compares the throughput over HTTP with that of `LLM.generate`.

python -m scripts.benchmarks.server

The two take turns. The clients share the CPU with the server.
"""

import argparse
import asyncio
import json
import random
import statistics
import time

import aiohttp

from jaxinfer import LLM, SamplingParams
from scripts.benchmarks.server_process import server_process


async def through_http(url: str, prompts: list[str], fields: dict, stream: bool) -> int:
    """Sends each prompt from a separate client, and returns the number of tokens generated."""

    async def ask(session: aiohttp.ClientSession, prompt: str) -> int:
        body = fields | {"prompt": prompt, "stream": stream}
        body["stream_options"] = {"include_usage": True}
        async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as reply:
            lines = [line.removeprefix(b"data: ") async for line in reply.content if b"{" in line]
        return [json.loads(line) for line in lines][-1]["usage"]["completion_tokens"]

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return sum(await asyncio.gather(*(ask(session, prompt) for prompt in prompts)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    settings = {"max_model_len": 512, "max_num_seqs": options.clients}
    settings["max_num_batched_tokens"] = max(128, options.clients)
    fields = {"temperature": 0, "max_tokens": options.tokens, "ignore_eos": True}
    rng = random.Random(0)
    words = ["the", "sea", "and", "a", "keeper", "wrote", "of", "storms"]

    with server_process(options.model, *(f"--{k}={v}" for k, v in settings.items())) as server:
        url = server.url
        llm = LLM(options.model, **settings)
        llm.warmup()

        def in_process(prompts: list[str]) -> int:
            results = llm.generate(prompts, SamplingParams(**fields), use_tqdm=False)
            return sum(len(result.outputs[0].token_ids) for result in results)

        methods = {
            "LLM.generate": in_process,
            "HTTP": lambda prompts: asyncio.run(through_http(url, prompts, fields, False)),
            "HTTP, streamed": lambda prompts: asyncio.run(through_http(url, prompts, fields, True)),
        }
        speeds: dict[str, list[float]] = {name: [] for name in methods}
        for _ in range(options.rounds):
            for name, method in methods.items():
                prompts = [" ".join(rng.choices(words, k=32)) for _ in range(options.clients)]
                start = time.perf_counter()
                speeds[name].append(method(prompts) / (time.perf_counter() - start))
    for name, round_speeds in speeds.items():
        ratios = [a / b for a, b in zip(round_speeds, speeds["LLM.generate"], strict=True)]
        print(
            f"{name}: {statistics.median(round_speeds):.1f} tokens a second, "
            f"{statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
