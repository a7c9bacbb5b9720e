"""Generation ends when it should, on models scripted to say chosen tokens."""

import pytest

from jaxinfer import BeamSearchParams, Prompt, SamplingParams
from tests.support import models, tokenizers
from tests.support.tokenizers import BOS, END_OF_TURN, EOS, SPECIAL_A

pytestmark = pytest.mark.quick

AB, CE, N, DX, HELLO, X, Y, Z, BOT = tokenizers.byte_level().convert_tokens_to_ids(
    ["ab", "cE", "N", "Dx", "hello", "x", "y", "z", "<|bot|>"]
)
SCRIPTS = [
    [BOT, HELLO, END_OF_TURN, X, Y, X],  # talks on after its turn
    [Z, AB, CE, N, DX, SPECIAL_A, EOS, 0, 0],  # and ends in a token that prints nothing
]


@pytest.fixture(scope="module")
def model():
    return models.scripted_model(*SCRIPTS)


@pytest.fixture(scope="module")
def llm(model, make_llm, tmp_path_factory):
    return make_llm(models.save(model, tmp_path_factory.mktemp("scripted")))


def answer(llm, start, **options):
    params = SamplingParams(temperature=0, **options)
    (sample,) = llm.generate([start], params)[0].outputs
    deltas = [delta.outputs[0] for delta in llm.stream([start], params)]
    assert "".join(delta.text for delta in deltas) == sample.text
    assert [token for delta in deltas for token in delta.token_ids] == sample.token_ids
    assert [delta.finish_reason for delta in deltas if delta.finished()] == [sample.finish_reason]
    return sample


def ending(sample):
    return sample.text, sample.finish_reason, sample.stop_reason


@pytest.mark.parametrize("source", ["config", "generation config", "tokenizer", "template", None])
def test_every_source_of_stop_ids_counts(model, make_llm, tmp_path, source):
    tokenizer = tokenizers.byte_level(tokenizers.TEMPLATE if source == "template" else None)
    if source == "tokenizer":
        tokenizer.eos_token = "<|end|>"
    models.save(model, tmp_path, tokenizer)
    if source in ("config", "generation config"):
        path = tmp_path / f"{source.replace(' ', '_')}.json"
        models.edit_json(path, eos_token_id=[EOS, END_OF_TURN])
    sample = answer(make_llm(tmp_path), BOT, max_tokens=4)
    assert ending(sample) == (("hello", "stop", None) if source else ("helloxy", "length", None))


def test_chat_has_one_bos_and_stops_at_the_end_of_the_turn(llm):
    (result,) = llm.chat([{"role": "user", "content": "a"}], SamplingParams(temperature=0))
    assert result.prompt == "<s><|user|>a<|end|>\n<|bot|>"
    assert result.prompt_token_ids.count(BOS) == 1
    assert result.outputs[0].token_ids == [HELLO, END_OF_TURN]
    for text in ("a", result.prompt):
        assert llm.generate(text, models.greedy(1))[0].prompt_token_ids.count(BOS) == 1


def test_ignore_eos_keeps_the_users_stop_ids(llm):
    assert len(answer(llm, BOT, ignore_eos=True, max_tokens=9).token_ids) == 9
    sample = answer(llm, BOT, ignore_eos=True, max_tokens=9, stop_token_ids=[Y])
    assert ending(sample) == ("hellox", "stop", Y)
    assert sample.token_ids[-1] == Y


@pytest.mark.parametrize("skip", [True, False])
def test_a_special_token_works_as_a_stop_string(llm, skip):
    sample = answer(llm, Z, stop="<|a|>", skip_special_tokens=skip)
    assert ending(sample) == ("abcENDx", "stop", "<|a|>")


def test_a_stop_string_spans_tokens_and_is_never_streamed(llm):
    assert ending(answer(llm, Z, stop="END")) == ("abc", "stop", "END")
    assert ending(answer(llm, Z, stop="END", max_tokens=3)) == ("abcEN", "length", None)
    assert ending(answer(llm, Z, stop="END", max_tokens=4)) == ("abc", "stop", "END")
    assert answer(llm, Z, stop="END", include_stop_str_in_output=True).text == "abcEND"


def test_a_stop_token_takes_no_text_with_it(llm):
    assert ending(answer(llm, Z, stop_token_ids=[SPECIAL_A])) == ("abcENDx", "stop", SPECIAL_A)
    shown = {"include_stop_str_in_output": True, "skip_special_tokens": False}
    assert answer(llm, Z, **shown).text == "abcENDx<|a|></s>"


def test_min_tokens_holds_off_every_stop(llm):
    assert answer(llm, BOT, min_tokens=1).token_ids == [HELLO, END_OF_TURN]
    sample = answer(llm, BOT, min_tokens=2, max_tokens=3)
    assert END_OF_TURN not in sample.token_ids
    assert answer(llm, X, stop="y", min_tokens=3).text == "yxyx"
    assert Y not in answer(llm, X, stop_token_ids=[Y], min_tokens=2, max_tokens=2).token_ids


@pytest.mark.parametrize(("start", "text"), [(0, ""), (Y, "xy" * 24)])
def test_a_loop_is_flagged_and_can_end_the_output(llm, start, text):
    unbounded = answer(llm, start)
    assert (len(unbounded.token_ids), unbounded.finish_reason) == (127, "length")
    assert unbounded.looping
    stopped = answer(llm, start, stop_on_repetition=True)
    assert (stopped.text, stopped.finish_reason, stopped.looping) == (text, "repetition", True)
    assert len(stopped.token_ids) == 48
    assert not answer(llm, start, max_tokens=47).looping


def test_a_templates_stop_word_ends_a_beam(llm):
    prompt = Prompt([Z], stop_words=("END",))
    (result,) = llm.beam_search(prompt, BeamSearchParams(beam_width=2, max_tokens=6))
    best = result.sequences[0]
    assert (best.tokens, best.output_text, best.finish_reason) == (
        [Z, AB, CE, N, DX],
        "abc",
        "stop",
    )
