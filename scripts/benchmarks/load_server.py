"""Puts a seeded, mixed load on a small model's server, and looks for leaks and wrong answers.

python -m scripts.benchmarks.load_server

Of every ten requests, two hang up and one is invalid. Most name one of more adapters than fit in a
batch, and some go on with a thought that has a budget.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
from safetensors.numpy import save_file

from scripts.benchmarks.server_process import read_metrics, server_process

SMALL_MODEL = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
ADAPTERS = ("first", "second", "third")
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


async def send(
    session: aiohttp.ClientSession, url: str, number: int, adapters: Sequence[str], thinks: bool
) -> str:
    """Sends the request with this number, and returns its outcome. A wrong one is in capitals."""
    rng = random.Random(number)
    route, body = random_request(rng)
    if adapter := rng.choice([None, *adapters]):
        body["model"] = adapter
    if thinks and rng.random() < 0.3 and "use_beam_search" not in body:
        body = in_a_thought(body) | {"thinking_token_budget": rng.randrange(8)}
    url = f"{url}/v1/{route}"
    match number % 10:
        case 1:
            return await expect_refusal(session, url, body | rng.choice(MISTAKES))
        case 5:
            body |= {"max_tokens": 40, "ignore_eos": True, "stream": True}
            return await ask(session, url, body, hang_up_after_first_line=True)
        case 0:  # This one hangs up at a random time.
            body |= {"max_tokens": 40, "ignore_eos": True, "min_tokens": 40, "n": 3}
            for key in ("guided_json", "use_beam_search", "best_of"):
                body.pop(key, None)
            with suppress(TimeoutError):
                return await asyncio.wait_for(ask(session, url, body), rng.uniform(0.005, 0.2))
            return "hung up"
        case _:
            return await ask(session, url, body)


def random_request(rng: random.Random) -> tuple[str, dict[str, Any]]:
    """Returns a route and a valid body. Some prompts share a prefix."""
    text = "shared start " * rng.randrange(3) + "".join(rng.choices("ab c中", k=rng.randint(1, 12)))
    body = {"max_tokens": rng.randint(1, 16), "stream": rng.random() < 0.5} | rng.choice(OPTIONS)
    if rng.random() < 0.5:
        return "chat/completions", body | {"messages": [{"role": "user", "content": text}]}
    echo = rng.random() < 0.3 and "use_beam_search" not in body
    return "completions", body | {"prompt": text, "echo": echo}


def in_a_thought(body: dict[str, Any]) -> dict[str, Any]:
    if "prompt" in body:
        return body | {"prompt": f"{body['prompt']}\n<think>"}
    messages = [*body["messages"], {"role": "assistant", "reasoning": "Well,"}]
    return body | {
        "messages": messages,
        "continue_final_message": True,
        "add_generation_prompt": False,
    }


async def expect_refusal(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> str:
    async with session.post(url, json=body) as response:
        refused = response.status == 400 and (await response.json())["error"]["param"]
        return "refused" if refused else f"NOT REFUSED: {response.status}"


async def ask(
    session: aiohttp.ClientSession,
    url: str,
    body: dict[str, Any],
    hang_up_after_first_line: bool = False,
) -> str:
    async with session.post(url, json=body) as response:
        if response.status != 200:
            return f"FAILED: {await response.text()}"
        if hang_up_after_first_line:
            await response.content.readline()
            response.close()
            return "hung up"
        text = await response.text()
    return "answered" if is_complete(body, text) else f"INCOMPLETE: {text[-300:]}"


def is_complete(body: dict[str, Any], response_text: str) -> bool:
    """Whether each choice finished exactly once, and a stream ended as it should."""
    parts = [response_text]
    if body["stream"]:
        *parts, end = response_text.split("data: ")[1:]
        if end != "[DONE]\n\n":
            return False
    choices = [choice for part in parts for choice in json.loads(part).get("choices", ())]
    finished = sorted(choice["index"] for choice in choices if choice["finish_reason"])
    return finished == list(range(body.get("n", 1)))


async def load(
    url: str, numbers: range, clients: int, adapters: Sequence[str] = (), thinks: bool = False
) -> Counter[str]:
    """Sends the numbered requests from so many concurrent clients, and counts the outcomes."""
    outcomes: Counter[str] = Counter()
    left = iter(numbers)

    async def client() -> None:
        async with aiohttp.ClientSession() as session:
            for number in left:
                outcome = await send(session, url, number, adapters, thinks)
                outcomes[outcome] += 1

    await asyncio.gather(*(client() for _ in range(clients)))
    return outcomes


def write_adapter(folder: Path, seed: int) -> Path:
    """Writes a random adapter of the small model's MLPs, as PEFT would."""
    rng = np.random.default_rng(seed)
    rank = 4
    shapes = {
        "A": (rank, SMALL_MODEL["hidden_size"]),
        "B": (SMALL_MODEL["intermediate_size"], rank),
    }
    tensors = {
        f"base_model.model.model.layers.{layer}.mlp.up_proj.lora_{part}.weight": (
            rng.normal(0, 0.1, shape).astype(np.float32)
        )
        for layer in range(SMALL_MODEL["num_hidden_layers"])
        for part, shape in shapes.items()
    }
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["up_proj"]}
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        modules = [
            f"{name}={write_adapter(Path(folder, name), seed)}"
            for seed, name in enumerate(ADAPTERS)
        ]
        run_load(options.requests, options.clients, modules)


def run_load(num_requests: int, clients: int, lora_modules: list[str]) -> None:
    flags = [
        "--load-format=dummy",
        f"--hf-overrides={json.dumps(SMALL_MODEL)}",
        "--max-model-len=256",
    ]
    flags += ["--max-num-seqs=16", "--max-num-batched-tokens=64", "--kv-cache-memory-bytes=1M"]
    flags += ["--reasoning-parser=think", "--max-loras=2", "--lora-modules", *lora_modules]
    with server_process("HuggingFaceTB/SmolLM2-135M-Instruct", *flags) as server:
        url = server.url
        outcomes: Counter[str] = Counter()
        memory = []
        compiled = read_metrics(url)["compilations_total"]
        for start in range(0, num_requests, 250):
            numbers = range(start, min(start + 250, num_requests))
            outcomes += asyncio.run(load(url, numbers, clients, ADAPTERS, thinks=True))
            memory.append(read_metrics(url)["process_resident_memory_bytes"] / 2**20)
            print(f"{numbers.stop} requests: {memory[-1]:.0f} MiB", flush=True)
        time.sleep(1)  # This lets the last hang-ups arrive.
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
