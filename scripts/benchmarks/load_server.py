"""A seeded, mixed load on a small model. A fifth of the clients hang up, and a tenth are wrong."""

import argparse
import asyncio
import json
import random
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import aiohttp

from scripts.benchmarks.server_process import read_metrics, server_process

SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
OPTIONS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"n": 3, "seed": 1},
    {"best_of": 2},
    {"top_p": 0.9, "top_k": 20, "min_p": 0.01},
    {"repetition_penalty": 1.2, "logit_bias": {"9": 2}, "min_tokens": 1},
    {"stop": ["e", "\n"]},
    {"logprobs": True},
    {"guided_json": SCHEMA},
    {"use_beam_search": True, "n": 2},
]
MISTAKES: list[dict[str, Any]] = [
    {"temperature": -1},
    {"max_tokens": 10**9},
    {"n": 10**6},
    {"nonsense": 1},
    {"guided_regex": "("},
    {"logit_bias": {"99999999": 1}},
]


async def send(session: aiohttp.ClientSession, url: str, number: int) -> str:
    """Returns what came of it, which is in capitals if it should not have."""
    rng = random.Random(number)
    text = "shared start " * rng.randrange(3) + "".join(rng.choices("ab c中", k=rng.randint(1, 12)))
    body = {"max_tokens": rng.randint(1, 16), "stream": rng.random() < 0.5} | rng.choice(OPTIONS)
    if rng.random() < 0.5:
        route, body["messages"] = "chat/completions", [{"role": "user", "content": text}]
    else:
        route, body["prompt"], body["echo"] = "completions", text, rng.random() < 0.3
        body["echo"] &= "use_beam_search" not in body
    if number % 10 == 1:
        async with session.post(f"{url}/v1/{route}", json=body | rng.choice(MISTAKES)) as response:
            refused = response.status == 400 and (await response.json())["error"]["param"]
            return "refused" if refused else f"NOT REFUSED: {response.status}"

    async def ask() -> str:
        async with session.post(f"{url}/v1/{route}", json=body) as response:
            if response.status != 200:
                return f"FAILED: {await response.text()}"
            if number % 10 == 5:
                await response.content.readline()
                response.close()
                return "hung up"
            text = await response.text()
        *parts, end = text.split("data: ")[1:] if body["stream"] else (text, "[DONE]\n\n")
        choices = [choice for part in parts for choice in json.loads(part).get("choices", ())]
        ended = sorted(choice["index"] for choice in choices if choice["finish_reason"])
        is_whole = end == "[DONE]\n\n" and ended == list(range(body.get("n", 1)))
        return "answered" if is_whole else f"INCOMPLETE: {text[-300:]}"

    if number % 5:
        return await ask()
    body |= {"max_tokens": 40, "ignore_eos": True, "stream": body["stream"] or number % 10 == 5}
    if number % 10:
        return await ask()
    body |= {"min_tokens": 40, "n": 3}
    body = {key: body[key] for key in body.keys() - {"guided_json", "use_beam_search", "best_of"}}
    with suppress(TimeoutError):
        return await asyncio.wait_for(ask(), rng.uniform(0.005, 0.2))
    return "hung up"


async def load(url: str, numbers: range, clients: int) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    left = iter(numbers)

    async def client() -> None:
        async with aiohttp.ClientSession() as session:
            for number in left:
                outcome = await send(session, url, number)
                outcomes[outcome] += 1

    await asyncio.gather(*(client() for _ in range(clients)))
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    options = parser.parse_args()
    flags = ["--load-format=dummy", f"--hf-overrides={json.dumps(SMALL)}", "--max-model-len=256"]
    flags += ["--max-num-seqs=16", "--max-num-batched-tokens=64", "--kv-cache-memory-bytes=1M"]
    with server_process("HuggingFaceTB/SmolLM2-135M-Instruct", *flags) as server:
        url, outcomes, memory = server.url, Counter[str](), []
        compiled = read_metrics(url)["compilations_total"]
        for start in range(0, options.requests, 250):
            numbers = range(start, min(start + 250, options.requests))
            outcomes += asyncio.run(load(url, numbers, options.clients))
            memory.append(read_metrics(url)["process_resident_memory_bytes"] / 2**20)
            print(f"{numbers.stop} requests: {memory[-1]:.0f} MiB", flush=True)
        time.sleep(1)  # for the last hang-ups to arrive
        metrics = read_metrics(url)
        faults = {
            "wrong outcomes": sum(n for name, n in outcomes.items() if name[0].isupper()),
            "memory grew 2% in the second half": memory[-1] > 1.02 * memory[len(memory) // 2 - 1],
            "pages held": metrics["pages_in_use"],
            "compilations after warm-up": metrics["compilations_total"] - compiled,
            "tracebacks": server.log.read_text().count("Traceback"),
        }
    print(dict(outcomes), faults, sep="\n")
    raise SystemExit(any(faults.values()))


if __name__ == "__main__":
    main()
