"""SmolLM3's real tokenizer and template, with a scripted model in place of its weights."""

from itertools import pairwise

import pytest
import torch

from tests.support import models
from tests.support.server import HI, serving

pytestmark = [pytest.mark.real_model, pytest.mark.slow]

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
THINK, END_THINK, END_OF_TURN = 128002, 128003, 128012
HMM, BLANK_LINE, FOUR = 81122, 271, 28070


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    script = [THINK, HMM, END_THINK, BLANK_LINE, FOUR, END_OF_TURN]
    model = models.random_model(vocab_size=128256, hidden_size=8, num_attention_heads=2)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(parameter.ndim == 1)
        embedding = model.model.embed_tokens.weight
        embedding[:, 0] = model.lm_head.weight[THINK, 0] = 1
        for column, (token, following) in enumerate(pairwise(script), start=1):
            embedding[token] = torch.eye(8)[column]
            model.lm_head.weight[following, column] = 1
    model.config.max_position_embeddings = 1024
    folder = models.save(model, tmp_path_factory.mktemp("smollm3"))
    with serving(folder, {"tokenizer": SMOLLM3}) as server:
        yield server


def test_with_thinking_on_the_model_opens_the_thought(server):
    """The system prompt mentions both markers, which must not count."""
    body = {"messages": HI, "temperature": 0, "tools": TOOLS}
    assert "<think> Thought section </think>" in server.answer(
        {"messages": HI}, "/tokenize"
    )["prompt"]  # fmt: skip
    message = server.answer(body)["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("Hmm", "Four")
    assert server.llm.tokenizer.tool_support.written_format.marker == "<tool_call>"


@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "none"},
        {"messages": [{"role": "system", "content": "/no_think"}, *HI]},
    ],
    ids=str,
)
def test_with_thinking_off_a_grammar_binds_at_once(server, fields):
    """This model would think if it were allowed to."""
    body = {"messages": HI, "temperature": 0, "guided_choice": ["Four"]} | fields
    answer = server.answer(body)
    assert answer["choices"][0]["message"] == {"role": "assistant", "content": "Four"}
    assert answer["usage"]["completion_tokens_details"]["reasoning_tokens"] == 0
