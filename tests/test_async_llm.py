"""`AsyncLLM`, against transformers and against `LLM`."""

import asyncio
import gc
import threading
import weakref
from contextlib import aclosing, contextmanager
from functools import partial

import pytest

from jaxinfer import AsyncLLM, LoRARequest, SamplingParams, TextPrompt, TokensPrompt
from tests.support import models
from tests.support.adapters import save_adapter
from tests.support.server import HI, wait_until

PROMPT = TokensPrompt(**models.random_prompt(9))
LONG = models.greedy(100)


@pytest.fixture(scope="module")
def shared_llm(tiny_folder):
    llm = AsyncLLM(tiny_folder, **models.ENGINE, tokenizer_mode="auto")
    yield llm
    llm.shutdown()


@pytest.fixture
def llm(shared_llm):
    yield shared_llm
    wait_until(lambda: not shared_llm.stats().pages_in_use)
    assert not shared_llm._open


async def collect(outputs):
    return [output async for output in outputs]


@contextmanager
def held(llm, after_steps=0):
    """The engine takes so many steps, and then only orders, until the block ends."""
    engine = llm._engine._engine
    steps = threading.Semaphore(after_steps)
    released = threading.Event()

    def step(inbox):
        if inbox or steps.acquire(blocking=False) or released.wait(0.01):
            return type(engine).step(engine, inbox)
        return []

    engine.step = step
    try:
        yield steps
    finally:
        released.set()
        del engine.step


def test_each_kind_of_output_adds_up_to_what_transformers_gives(llm, tiny_model):
    params = models.greedy(12, prompt_logprobs=1)

    async def main():
        with held(llm, after_steps=4):
            cumulative = llm.generate(PROMPT, params, "mine")
            first = await anext(cumulative)
            first_tokens = list(first.outputs[0].token_ids)
        rest, deltas, final = await asyncio.gather(
            collect(cumulative),
            collect(llm.generate(PROMPT, params, output_kind="delta")),
            collect(llm.generate(PROMPT, params, output_kind="final_only")),
        )
        return first, first_tokens, rest[-1], deltas, final

    first, first_tokens, last, deltas, (final,) = asyncio.run(main())
    models.assert_matches(tiny_model, last)
    models.assert_matches(tiny_model, final)
    (sample,) = last.outputs
    assert (last.request_id, last.finished, first.finished) == ("mine", True, False)
    assert len(sample.token_ids) == 12 > len(first_tokens) == len(first.outputs[0].logprobs)
    assert first.outputs[0].token_ids == first_tokens == sample.token_ids[: len(first_tokens)]
    pieces = [piece for delta in deltas for piece in delta.outputs]
    assert [token for piece in pieces for token in piece.token_ids] == sample.token_ids
    assert "".join(piece.text for piece in pieces) == sample.text == final.outputs[0].text


def test_chats_and_samples_are_those_of_the_blocking_api(llm, tiny_llm):
    params = SamplingParams(n=2, seed=3, max_tokens=5, ignore_eos=True)

    async def main():
        calls = llm.chat(HI, params), llm.generate(TextPrompt(prompt="hi"), params)
        return [outputs[-1] for outputs in await asyncio.gather(*map(collect, calls))]

    found = asyncio.run(main())
    expected = tiny_llm.chat(HI, params) + tiny_llm.generate("hi", params)
    assert [each.prompt_token_ids for each in found] == [each.prompt_token_ids for each in expected]
    assert models.samples(found) == models.samples(expected)


@pytest.mark.parametrize("has_started", [False, True])
def test_abort_gives_a_last_output_and_frees_the_id(llm, has_started):
    async def main():
        with held(llm, after_steps=4 * has_started):
            outputs = llm.generate(PROMPT, LONG, "a")
            if has_started:
                await anext(outputs)
            rest = asyncio.create_task(collect(outputs))
            await asyncio.sleep(0)
            with pytest.raises(ValueError, match="request_id 'a' is in use"):
                await anext(llm.generate(PROMPT, LONG, "a"))
            await llm.abort(["a", "never used"])
            last = (await rest)[-1]
        return last, (await collect(llm.generate(PROMPT, models.greedy(2), "a")))[-1]

    last, again = asyncio.run(main())
    assert last.finished and last.outputs[0].finish_reason == "abort"
    assert bool(last.outputs[0].token_ids) == has_started
    assert again.outputs[0].finish_reason == "length"


def test_cancelling_or_closing_aborts_while_the_engine_is_held(llm):
    async def main():
        with held(llm, after_steps=6):
            cancelled = asyncio.create_task(collect(llm.generate(PROMPT, LONG)))
            async with aclosing(llm.generate(PROMPT, LONG)) as closed:
                await anext(closed)
                assert llm.stats().pages_in_use
            cancelled.cancel()
            await asyncio.to_thread(wait_until, lambda: not llm.stats().pages_in_use)
        assert cancelled.cancelled()

    before = llm.stats().generated_tokens
    asyncio.run(main())
    assert llm.stats().generated_tokens - before <= 12


def test_the_event_loop_runs_while_a_prompt_is_tokenized(llm, monkeypatch):
    loop_has_run = threading.Event()
    read = llm._engine.read_prompt
    monkeypatch.setattr(llm._engine, "read_prompt", lambda x: loop_has_run.wait(20) and read(x))

    async def main():
        asyncio.get_running_loop().call_soon(loop_has_run.set)
        return await collect(llm.generate("hi", models.greedy(2)))

    assert len(asyncio.run(main())[-1].outputs[0].token_ids) == 2


def test_two_event_loops_share_an_engine(llm, tiny_model):
    def ask(seed):
        outputs = llm.generate(models.random_prompt(5, seed), models.greedy())
        return asyncio.run(asyncio.wait_for(collect(outputs), 60))[-1]

    async def main():
        with held(llm):
            both = asyncio.gather(*(asyncio.to_thread(ask, seed) for seed in range(2)))
            await asyncio.to_thread(wait_until, lambda: len(llm._engine.loop._callers) == 2)
        return await both

    for result in asyncio.run(main()):
        models.assert_matches(tiny_model, result)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1] * 200, {}, "the prompt has 200 tokens"),
        (["one", "two"], {}, "a prompt is text or"),
        ("hi", {"sampling_params": {"n": 1}}, "expected SamplingParams"),
        ("hi", {"output_kind": "deltas"}, "did you mean 'delta'"),
        ("hi", {"request_id": 1}, "request_id should be text"),
        ("hi", {"tokenization_kwargs": {"max_length": 1}}, "is not implemented"),
    ],
)
def test_bad_input_is_named(llm, prompt, options, message):
    with pytest.raises(ValueError, match=message):
        asyncio.run(collect(llm.generate(prompt, **options)))


def test_adapters_and_the_base_run_together_as_in_peft(tiny_folder, tiny_model, tmp_path):
    adapted = save_adapter(tiny_model, tmp_path)

    async def main():
        async with AsyncLLM(tiny_folder, **models.ENGINE, enable_lora=True) as llm:
            ask = partial(llm.generate, PROMPT, models.greedy(), output_kind="final_only")
            with pytest.raises(ValueError, match="adapter 'gone'"):
                await anext(ask(lora_request=LoRARequest("gone", 2, tmp_path / "gone")))
            requests = LoRARequest("mine", 1, tmp_path), None
            return await asyncio.gather(*(anext(ask(lora_request=own)) for own in requests))

    for reference, result in zip((adapted, tiny_model), asyncio.run(main()), strict=True):
        models.assert_matches(reference, result)


def test_shutdown_ends_the_requests_and_frees_the_engine(tiny_folder):
    llm = AsyncLLM(tiny_folder, **models.ENGINE)
    engine = weakref.ref(llm._engine._engine)

    async def main():
        with held(llm):
            async with llm:
                waiting = asyncio.create_task(collect(llm.generate(PROMPT, LONG)))
                await asyncio.to_thread(wait_until, lambda: llm.stats().waiting_sequences)
        with pytest.raises(RuntimeError, match="has shut down"):
            await waiting

    asyncio.run(main())
    with pytest.raises(RuntimeError, match="has shut down"):
        llm.generate(PROMPT)
    gc.collect()
    assert not llm._thread.is_alive() and engine() is None


def test_dropping_it_ends_its_thread(tiny_folder):
    thread = AsyncLLM(tiny_folder, **models.ENGINE)._thread
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()
