"""A grammar holds with every kind of tokenizer, whichever files it came from."""

import json
import random
import re
import string

import numpy as np
import pytest
import tokenizers as tk
from transformers import PreTrainedTokenizerFast

from jaxinfer import StructuredOutputsParams
from jaxinfer.text.grammar import Grammars
from jaxinfer.text.tokenizer import Tokenizer
from tests.support import tokenizers

pytestmark = pytest.mark.quick

LETTERS = [*string.ascii_letters, *string.digits, *string.punctuation, "▁", "▁one", "two"]


def vocab_and_merges(folder):
    tokenizers.byte_level().backend_tokenizer.model.save(str(folder))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))


def unigram(folder, letters=LETTERS, normalizer=None):
    """Like T5's, it has no tokens for bytes."""
    pieces = [("<unk>", 0.0), ("<s>", 0.0), *((letter, -1.0) for letter in letters)]
    backend = tk.Tokenizer(tk.models.Unigram(pieces, unk_id=0))
    backend.normalizer = normalizer
    backend.pre_tokenizer = tk.pre_tokenizers.Metaspace()
    backend.decoder = tk.decoders.Metaspace()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", bos_token="<s>")
    wrapped.save_pretrained(folder)


KINDS = {
    "tokenizer.model of a Llama": tokenizers.save_sentencepiece_only,
    "tokenizer.model of a Mistral": lambda to: tokenizers.save_sentencepiece_only(to, "mistral"),
    "vocab.json and merges.txt": vocab_and_merges,
    "byte-level": lambda to: tokenizers.byte_level().save_pretrained(to),
    "byte fallback": lambda to: tokenizers.sentencepiece().save_pretrained(to),
    "Unigram": unigram,
    "lower-casing": lambda to: unigram(to, normalizer=tk.normalizers.Lowercase()),
}


def random_outputs(folder, form):
    """Texts of tokens sampled from those allowed, as transformers decodes them after a prompt."""
    tokenizer = Tokenizer(folder, 128).hf
    grammars = Grammars(tokenizer, len(tokenizer) + 3)  # Models pad their vocabularies.
    prompt = tokenizer.encode("a", add_special_tokens=False)
    rng = random.Random(0)
    for _ in range(8):
        grammar = grammars.start(StructuredOutputsParams(**form), frozenset()).copy()
        token_ids = []
        while not grammar.is_complete:
            banned = np.unpackbits(np.frombuffer(grammar.banned, np.uint8), count=len(tokenizer))
            token_ids.append(int(rng.choice(np.flatnonzero(banned == 0))))
            grammar.add(token_ids[-1])
        yield tokenizer.decode(prompt + token_ids, skip_special_tokens=True).removeprefix("a")


@pytest.mark.parametrize("kind", KINDS)
def test_any_allowed_tokens_make_a_text_of_the_form(tmp_path, kind):
    KINDS[kind](tmp_path)
    pattern = r"Say[0-9]{2} (one|two)  [a-z ]{3} <s> END"
    assert all(re.fullmatch(pattern, text) for text in random_outputs(tmp_path, {"regex": pattern}))
    schema = {
        "type": "object",
        "properties": {"Done": {"type": "boolean"}},
        "required": ["Done"],
        "additionalProperties": False,
    }
    assert set(random_outputs(tmp_path, {"json": schema})) == {'{"Done": true}', '{"Done": false}'}


@pytest.mark.parametrize("text", ["{", "one{two"])
def test_a_text_that_the_tokenizer_cannot_spell_is_refused(tmp_path, text):
    unigram(tmp_path, [letter for letter in LETTERS if letter != "{"])
    with pytest.raises(ValueError, match="the tokenizer has no token for"):
        list(random_outputs(tmp_path, {"choice": [text]}))
