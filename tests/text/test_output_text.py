import cProfile
import pstats
import random

import pytest
from transformers import AutoTokenizer

from jaxinfer import SamplingParams
from jaxinfer.text.output_text import OutputText
from jaxinfer.text.vocabulary import Vocabulary
from tests.support import tokenizers
from tests.support.tokenizers import SPECIAL_A, SPECIAL_B


@pytest.fixture(params=[tokenizers.byte_level, tokenizers.sentencepiece])
def tokenizer(request):
    return request.param()


def stream(vocabulary, tokens, **options):
    """Returns the pieces that a stream would send, and the stop string."""
    text = OutputText(vocabulary, SamplingParams(**options))
    pieces = []
    for token in tokens:
        if stop := text.add(token):
            break
        pieces.append(text.take_settled())
    text.finish()
    return [*pieces, text.take_settled()], stop


def bytewise(tokenizer, text):
    """Without the space that SentencePiece puts first."""
    return tokenizer.encode(text, add_special_tokens=False)[-len(text.encode()) :]


def test_a_character_is_held_only_until_its_last_byte(tokenizer):
    pieces, _ = stream(Vocabulary(tokenizer), bytewise(tokenizer, "龘🦊é\ufffda"))
    assert pieces == ["", "", "龘", "", "", "", "🦊", "", "é", "", "", "\ufffd", "a", ""]


def test_a_character_that_is_cut_off_is_flushed_at_the_end(tokenizer):
    pieces, _ = stream(Vocabulary(tokenizer), bytewise(tokenizer, "a🦊")[:3])
    assert pieces == ["a", "", "", "\ufffd"]


@pytest.mark.parametrize(("skip", "expected"), [(True, " two three"), (False, " two<|a|> three")])
def test_sentencepiece_keeps_its_spaces(skip, expected):
    tokenizer = tokenizers.sentencepiece()
    tokens = tokenizer.convert_tokens_to_ids(["▁two", "<|a|>", "▁three"])
    assert "".join(stream(Vocabulary(tokenizer), tokens, skip_special_tokens=skip)[0]) == expected


@pytest.mark.parametrize(("spaces", "expected"), [(True, " <|a|> <|b|>"), (False, " <|a|><|b|>")])
def test_spaces_that_a_decoder_puts_between_special_tokens_can_be_left_out(spaces, expected):
    from tokenizers import decoders

    tokenizer = tokenizers.sentencepiece()
    tokenizer.backend_tokenizer.decoder = decoders.WordPiece()
    options = {"skip_special_tokens": False, "spaces_between_special_tokens": spaces}
    assert "".join(stream(Vocabulary(tokenizer), [SPECIAL_A, SPECIAL_B], **options)[0]) == expected


def test_an_id_without_a_token_prints_nothing(tokenizer):
    assert stream(Vocabulary(tokenizer), [310])[0] == ["", ""]


@pytest.mark.parametrize("stop", ["b<|a|>c", "bc"])
def test_a_stop_matches_with_or_without_a_hidden_token_inside(tokenizer, stop):
    tokens = tokenizer.convert_tokens_to_ids(["ab", "<|a|>", "cE"])
    pieces, found = stream(Vocabulary(tokenizer), tokens, stop=stop)
    assert ("".join(pieces), found) == ("a", stop)


@pytest.mark.parametrize("stop", ["|", "a|", ">c", "b<"])
def test_a_stop_never_matches_part_of_a_hidden_token(tokenizer, stop):
    tokens = tokenizer.convert_tokens_to_ids(["ab", "<|a|>", "cE"])
    pieces, found = stream(Vocabulary(tokenizer), tokens, stop=stop)
    assert ("".join(pieces), found) == ("abcE", None)
    assert stream(Vocabulary(tokenizer), tokens, stop=stop, skip_special_tokens=False)[1] == stop


def test_the_stop_that_ends_first_wins_however_the_text_is_split():
    rng = random.Random(0)
    tokenizer = tokenizers.byte_level()
    vocabulary = Vocabulary(tokenizer)
    ids = tokenizer.convert_tokens_to_ids(["a", "b", "c", "ab"])
    for _ in range(500):
        tokens = rng.choices(ids, k=12)
        stops = ["".join(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(3)]
        whole = tokenizer.decode(tokens)
        hits = [(whole.find(s) + len(s), whole.find(s), s) for s in stops if s in whole]
        _, cut, stop = min(hits, default=(0, len(whole), None))
        pieces, found = stream(vocabulary, tokens, stop=stops)
        assert ("".join(pieces), found) == (whole[:cut], stop)


def test_stops_that_nearly_match_take_a_few_calls_for_each_token():
    tokenizer = tokenizers.byte_level()
    vocabulary = Vocabulary(tokenizer)
    tokens = tokenizer.convert_tokens_to_ids(["ab"] * 500)

    def count_calls(stops):
        with cProfile.Profile() as profile:
            pieces, found = stream(vocabulary, tokens, stop=stops)
        assert ("".join(pieces), found) == ("ab" * 500, None)
        return pstats.Stats(profile).total_calls

    nearly = ["ab" * (64 + n) + "c" for n in range(64)]
    assert count_calls(nearly) < 6 * count_calls([])


@pytest.mark.real_model
@pytest.mark.parametrize("skip", [True, False])
def test_random_tokens_read_as_the_real_tokenizer_decodes_them(skip):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    rng = random.Random(0)
    vocabulary = Vocabulary(tokenizer)
    for _ in range(300):
        tokens = [rng.randrange(rng.choice([260, len(tokenizer)])) for _ in range(30)]
        text = "".join(stream(vocabulary, tokens, skip_special_tokens=skip)[0])
        assert text == tokenizer.decode(tokens, skip_special_tokens=skip)
