"""The official client and lm-eval's, against a server process with a real model."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalCompletionsAPI

from jaxinfer.experiments.harness import HarnessModel
from scripts.benchmarks.server_process import read_metrics, server_process
from tests.support.models import SMOL
from tests.support.tiers import ci_runs

pytestmark = [pytest.mark.real_model, pytest.mark.slow]
ENGINE = {"dtype": "float32", "max_num_seqs": 2, "max_num_batched_tokens": 128}
EXTRA = {
    "best_of": 1, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.1, "min_tokens": 2,
    "ignore_eos": False, "stop_token_ids": [2], "use_beam_search": False, "length_penalty": 1.0,
    "early_stopping": False, "skip_special_tokens": True, "spaces_between_special_tokens": True,
    "include_stop_str_in_output": False, "add_generation_prompt": True, "chat_template_kwargs": {},
}  # fmt: skip


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    country: Literal["France", "Japan"]


def user(text):
    return {"role": "user", "content": text}


def check_a_chinese_chat(chat):
    messages = []
    for question in ("你好。请用中文介绍你自己。", "北京是哪个国家的首都"):
        messages.append(user(question))
        fields = {"model": SMOL, "messages": messages, "max_tokens": 24, "extra_body": EXTRA}
        fields |= {"temperature": 0.7, "seed": 1, "stop": ["<|im_end|>", "<|im_start|>"]}
        whole = chat.create(**fields).choices[0].message
        _, *pieces = (x.choices[0].delta.content for x in chat.create(**fields, stream=True))
        assert all(pieces[:-1]) and "".join(filter(None, pieces)) == whole.content != ""
        assert "\ufffd" not in whole.content.rstrip("\ufffd")  # max_tokens may cut a character
        messages.append(whole)


def check_a_long_system_prompt(chat, repeats):
    filler = "The grass is green. The sky is blue. The sun is yellow. Here we go. " * repeats
    system = {
        "role": "system",
        "content": f"{filler}The pass key is 48213. Remember it. 48213 is the pass key. {filler}",
    }
    begun = {"role": "assistant", "content": "Remember it. The pass key is"}
    answer = chat.create(
        model=SMOL, messages=[system, user("What number is the pass key?"), begun], temperature=0,
        max_tokens=8, extra_body={"continue_final_message": True},
    )  # fmt: skip
    assert (
        answer.usage.prompt_tokens > 38 * repeats and "48213" in answer.choices[0].message.content
    )


def check_seeded_samples(chat):
    fields = {"model": SMOL, "messages": [user("Tell a story.")], "n": 3, "max_tokens": 12}
    first, again, other = (
        [choice.message.content for choice in chat.create(**fields, seed=seed).choices]
        for seed in (7, 7, 8)
    )
    assert first == again != other and len(set(first)) == 3


def check_a_schema_and_a_tool(chat):
    fields = {"model": SMOL, "messages": [user("Name the capital of France.")], "temperature": 0}
    assert chat.parse(**fields, response_format=City).choices[0].message.parsed.country == "France"
    tools = [openai.pydantic_function_tool(City)]
    forced = {"function": {"name": "City"}}
    answer = chat.create(**fields, tools=tools, tool_choice=forced | {"type": "function"})
    (call,) = answer.choices[0].message.tool_calls
    assert call.function.name == "City" and City(**json.loads(call.function.arguments))


def check_lm_eval(url):
    def ask(model, kind, arguments):
        return getattr(model, kind)([Instance(kind, {}, args, 0) for args in arguments])

    remote = LocalCompletionsAPI(base_url=f"{url}/v1/completions", model=SMOL, batch_size=2)
    local = HarnessModel(SMOL, **ENGINE, deterministic=False)  # as the server is
    pairs = [("1, 2, 3,", " 4"), ("Paris is the capital of", " Peru"), ("中国的首都是", "北京")]
    found, expected = (ask(model, "loglikelihood", pairs) for model in (remote, local))
    assert [x[0] for x in found] == pytest.approx([x[0] for x in expected], abs=1e-3)
    assert [x[1] for x in found] == [x[1] for x in expected] == [True, False, expected[2][1]]
    texts = [("It was the best of times, it was the worst of times.",)]
    found, expected = (ask(model, "loglikelihood_rolling", texts) for model in (remote, local))
    assert found == pytest.approx(expected, abs=1e-3)
    prompts = [(text, {"until": ["."], "max_gen_toks": 12}) for text, _ in pairs]
    assert ask(remote, "generate_until", prompts) == ask(local, "generate_until", prompts)


@pytest.mark.parametrize("repeats", ci_runs([10], [10, 185]))
def test_existing_clients_work_unchanged(repeats):
    """One test, so that the server warms up once."""
    with server_process(SMOL, *(f"--{k}={v}" for k, v in ENGINE.items())) as server:
        chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="k").chat.completions
        check_a_chinese_chat(chat)
        check_a_long_system_prompt(chat, repeats)
        check_seeded_samples(chat)
        check_a_schema_and_a_tool(chat)
        check_lm_eval(server.url)
        assert read_metrics(server.url)["pages_in_use"] == 0
