"""Models that think: the split of their output, and what waits for the answer."""

import json
import random
import re
from collections import defaultdict

import pytest

from jaxinfer import LLM, BeamSearchParams, SamplingParams
from tests.support import models, scripted, tokenizers
from tests.support.tokenizers import END_OF_TURN

pytestmark = pytest.mark.quick

HI = [{"role": "user", "content": "hi"}]
SAYS = ["<think>", "Maybe 3.", "\n\n", "No, more.", "</think>", " \n", '{"ok": true}', "\n\nQ:"]
THOUGHT = "Maybe 3.\n\nNo, more."
ANSWER = '{"ok": true}\n\nQ:'
OK = {"json": {"properties": {"ok": {"const": True}}, "required": ["ok"], "maxProperties": 1}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return scripted.save_scripted(tmp_path_factory.mktemp("thinks"), SAYS)


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, **models.ENGINE)


def ask(llm, messages=HI, template=None, variables=None, **params):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 40} | params)
    (result,) = llm.chat(
        messages, params, chat_template=template, chat_template_kwargs=variables, use_tqdm=False
    )
    return result.outputs[0]


def test_the_text_stays_whole_beside_its_two_parts(llm):
    sample = ask(llm)
    assert (sample.text, sample.reasoning, sample.answer) == ("".join(SAYS), THOUGHT, ANSWER)
    assert (sample.num_reasoning_tokens, sample.reasoning_is_open) == (5, False)
    assert llm.config.reasoning_parser == "think"


def test_a_thought_that_never_ends_has_no_answer(llm):
    sample = ask(llm, max_tokens=4)
    assert (sample.reasoning, sample.answer, sample.reasoning_is_open) == (THOUGHT, "", True)


def test_a_message_that_mentions_the_marker_opens_no_thought(llm):
    no_thought = {"logit_bias": {llm.tokenize("<think>").token_ids[-1]: -99, 40: 99}}
    sample = ask(llm, [{"role": "user", "content": "What is <think>"}], max_tokens=2, **no_thought)
    assert (sample.reasoning, sample.answer) == (None, sample.text) and sample.text


def test_a_plain_prompt_that_mentions_the_marker_opens_no_thought(llm):
    params = SamplingParams(temperature=0, max_tokens=1, logit_bias={40: 99})
    (result,) = llm.generate("Is there a <think> tag? ", params, use_tqdm=False)
    assert result.outputs[0].reasoning is None


def test_a_model_that_never_thinks_still_gives_its_structured_answer(tmp_path):
    folder = scripted.save_scripted(tmp_path, ["Fine."], other_pieces=["<think>", "</think>"])
    params = SamplingParams(n=16, seed=0, structured_outputs={"choice": ["y", "n"]}, max_tokens=9)
    (result,) = LLM(folder, **models.ENGINE).chat(HI, params, use_tqdm=False)
    assert {sample.answer for sample in result.outputs} == {"y", "n"}
    assert {sample.reasoning for sample in result.outputs} == {None, ""}


def test_the_prompt_may_open_the_thought_or_close_it(llm):
    template = scripted.OPENS_THOUGHT.replace("<think>\n", "<think>").replace("k>\n", "k>")
    opened = ask(llm, template=template)
    assert (opened.text, opened.reasoning) == ("".join(SAYS[1:]), THOUGHT)
    closed = ask(llm, template=template, variables={"enable_thinking": False})
    assert (closed.reasoning, closed.answer) == (None, " \n" + ANSWER)


def test_stops_can_be_kept_for_the_answer(llm):
    assert ask(llm, stop="\n\n").text == "<think>Maybe 3."
    sample = ask(llm, stop="\n\n", stop_in_reasoning=False)
    assert (sample.reasoning, sample.answer) == (THOUGHT, '{"ok": true}')
    sample = ask(llm, stop=["\n\n", "</think>"], stop_in_reasoning=False)
    assert (sample.reasoning, sample.answer, sample.stop_reason) == (THOUGHT, "", "</think>")


def test_the_answer_has_a_limit_of_its_own(llm):
    sample = ask(llm, max_answer_tokens=1)
    assert (sample.answer, sample.finish_reason) == ('{"ok": true}', "length")


def test_a_schema_binds_after_the_thought(llm):
    sample = ask(llm, structured_outputs=OK)
    assert (sample.reasoning, json.loads(sample.answer)) == (THOUGHT, {"ok": True})
    assert "</think> \n{" in sample.text and sample.finish_reason == "stop"


def test_white_space_that_a_regex_asks_for_stays_in_the_answer(llm):
    assert ask(llm, structured_outputs={"regex": r"\s\sab"}).answer == " \nab"


@pytest.mark.parametrize(("budget", "thought"), [(0, ""), (1, "Maybe 3."), (3, THOUGHT)])
def test_a_budget_closes_the_thought_and_the_model_answers(llm, budget, thought):
    sample = ask(llm, thinking_token_budget=budget)
    assert (sample.reasoning, sample.answer) == (thought, ANSWER)
    assert "\n</think>" in sample.text


def test_a_thought_in_the_prompt_counts_against_the_budget(llm):
    params = SamplingParams(temperature=0, thinking_token_budget=2)
    (result,) = llm.generate("<|bot|><think>Maybe 3.", params, use_tqdm=False)
    assert result.outputs[0].text.startswith("\n\n</think>")


def test_a_marker_of_several_tokens_is_forced_in_its_longest_pieces(tmp_path):
    folder = scripted.save_scripted(tmp_path, ["t", "h"], other_pieces=["</", "think"])
    llm = LLM(folder, reasoning_parser="think", **models.ENGINE)
    params = SamplingParams(temperature=0, thinking_token_budget=0, max_tokens=4)
    (result,) = llm.generate("<think>", params, use_tqdm=False)
    tokens = llm.get_tokenizer().convert_ids_to_tokens(result.outputs[0].token_ids)
    assert tokens == ["Ċ", "</", "think", ">"]


def test_beams_are_split_too(llm):
    (result,) = llm.beam_search(llm.tokenize(HI), BeamSearchParams(1, 12), use_tqdm=False)
    (beam,) = result.sequences
    assert (beam.output_text, beam.reasoning, beam.answer) == ("".join(SAYS), THOUGHT, ANSWER)


def test_the_parser_can_be_turned_off_and_a_wrong_name_is_refused(folder):
    llm = LLM(folder, reasoning_parser="none", **models.ENGINE)
    assert (ask(llm).reasoning, ask(llm).answer) == (None, "".join(SAYS))
    with pytest.raises(ValueError, match="thinking_token_budget: no markers"):
        ask(llm, thinking_token_budget=1)
    with pytest.raises(ValueError, match="did you mean 'qwen3'"):
        LLM(folder, reasoning_parser="qwen")


MARKERS = {
    "one token": ("<think>", "</think>", ["<think>", "</think>"], ()),
    "special": ("[THINK]", "[/THINK]", ["[THINK]", "[/THINK]"], ["[THINK]", "[/THINK]"]),
    "several tokens": ("<think>", "</think>", [], ()),
}


def expected_split(text, start, end, prompt):
    """The plain way to do it, on the whole text with its special tokens."""
    is_open = start in prompt
    if not is_open and not text.lstrip().startswith(start):
        return None, text
    thought, _, answer = (text if is_open else text.partition(start)[2]).partition(end)
    return thought.rstrip() if "so" in prompt else thought.strip(), answer.lstrip()


@pytest.mark.parametrize("kind", MARKERS)
def test_streams_add_up_under_speculation_and_preemption(kind, tiny_model, tmp_path):
    """A random model is biased toward the markers, and toward pieces that look like them."""
    start, end, added, special = MARKERS[kind]
    rng = random.Random(kind)
    tokenizer = scripted.tokenizer_with(added, tokenizers.TEMPLATE + f"{{# {end} #}}", special)
    llm = LLM(
        models.save(tiny_model, tmp_path, tokenizer),
        **models.ENGINE,
        kv_cache_memory_bytes=96 * 512,
        speculative_config={"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1},
    )
    likely = tokenizer.encode(f"{start}{end} \n<x藍", add_special_tokens=False)

    def draw():
        opening = rng.choice(["", start, start + "\nso"])
        return f"<|user|>{rng.randrange(99)}<|bot|>{opening}", SamplingParams(
            n=rng.choice([1, 2]),
            seed=rng.randrange(999),
            max_tokens=rng.randint(1, 40),
            logit_bias={token: rng.choice([5, 9]) for token in likely},
            thinking_token_budget=rng.choice([None, 0, 5, 12]),
            structured_outputs=rng.choice([None, None, {"regex": "[<x]{3}y"}]),
            stop=rng.choice([[], [], ["x\n"]]),
            stop_in_reasoning=False,
        )

    prompts, params = zip(*(draw() for _ in range(60)), strict=True)
    pieces = defaultdict(list)
    for delta in llm.stream(prompts, params):
        for piece in delta.outputs:
            pieces[int(delta.request_id), piece.index].append(piece)
    stats = llm.stats()
    assert stats.preemptions and stats.accepted_tokens

    seen = set()
    for number, result in enumerate(llm.generate(prompts, params, use_tqdm=False)):
        own = params[number]
        for sample in result.outputs:
            for name in ("text", "reasoning", "answer"):
                streamed = "".join(getattr(x, name) or "" for x in pieces[number, sample.index])
                assert streamed == (getattr(sample, name) or "")
            seen.add(check_sample(tokenizer, prompts[number], own, sample, start, end))
    assert seen >= {"no thought", "open", "budget", "structured"}


def check_sample(tokenizer, prompt, params, sample, start, end):
    """Compares the split with the plain one, and returns what kind of sample it was."""
    tokens = [token for token in sample.token_ids if token not in (tokenizers.EOS, END_OF_TURN)]
    thought, answer = expected_split(tokenizer.decode(tokens), start, end, prompt)
    answer = answer.partition(*params.stop)[0] if params.stop else answer
    # A further special token would be in these, but hidden in the sample.
    if not re.search(r"THINK|<\||<s>|<unk>", f"{thought}{answer}"):
        assert (sample.reasoning, sample.answer) == (thought, answer)
    if params.structured_outputs and sample.finish_reason == "stop":
        assert re.fullmatch("[<x]{3}y", sample.answer)
        return "structured" if thought else "other"
    if thought is None:
        return "no thought"
    if params.thinking_token_budget is None:
        return "open" if sample.reasoning_is_open else "other"
    size = {x: len(tokenizer.encode(x, add_special_tokens=False)) for x in (start, end, "\nso")}
    room = max(0, params.thinking_token_budget - size["\nso"] * ("so" in prompt))
    most = room + (end == "</think>") + size[end] + (start not in prompt) * (size[start] + 16)
    assert sample.num_reasoning_tokens <= most
    return "budget" if sample.num_reasoning_tokens == most else "other"


def test_the_chat_command_shows_the_thought_and_then_the_answer(jaxinfer, folder):
    small = [f"engine.{key}={value}" for key, value in models.ENGINE.items()]
    _, printed, _ = jaxinfer("chat", folder, "--temperature=0", *small, typed="hi\n")
    assert printed == f"<think>\n{THOUGHT}\n</think>\n{ANSWER}\n"
