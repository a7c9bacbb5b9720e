"""A text far too long is refused from its first part, and one that fits is never refused."""

import json
import random
import re

import pytest
import tokenizers as tk
from transformers import PreTrainedTokenizerFast

from jaxinfer.text.tokenizer import Tokenizer
from tests.support import tokenizers

pytestmark = pytest.mark.quick

CONTEXT = 131_072


def digits_in_threes():
    """Like Llama 3's. "123123" takes two tokens, and "231231" takes six."""
    pieces = [*sorted(tk.pre_tokenizers.ByteLevel.alphabet()), "12", "123", "=" * 128]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tk.Tokenizer(tk.models.BPE(vocabulary, [("1", "2"), ("12", "3")]))
    backend.pre_tokenizer = tk.pre_tokenizers.Sequence(
        [
            tk.pre_tokenizers.Split(tk.Regex(r"\p{N}{1,3}"), "isolated"),
            tk.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.add_special_tokens([tk.AddedToken("<|end|>", lstrip=True, rstrip=True)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=tokenizers.TEMPLATE)


def drops_characters():
    tokenizer = tokenizers.sentencepiece()
    tokenizer.backend_tokenizer.normalizer = tk.normalizers.Replace("x", "")
    return tokenizer


@pytest.mark.parametrize("unit", ["1", " ", "🦊", "<|end|>", "\x1c"])
@pytest.mark.parametrize("as_chat", [False, True])
def test_a_huge_prompt_is_refused_after_its_first_part(tmp_path, unit, as_chat):
    digits_in_threes().save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path, CONTEXT)
    text = "a" + unit * (8_000_000 // len(unit.encode())) + "a"
    with pytest.raises(ValueError, match=f"tokens or more, but max_model_len is {CONTEXT}") as no:
        if as_chat:
            tokenizer.encode_chat([{"role": "user", "content": text}])
        else:
            tokenizer.encode(text)
    tokens_counted = int(re.search(r"\d+", str(no.value))[0])
    assert tokens_counted < 2 * CONTEXT


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (digits_in_threes, "123" * 40_000),
        (digits_in_threes, "<|end|>" + " " * 1_100_000 + "a" + "\n" * 70_000 + "<|end|>"),
        (drops_characters, "x" * 1_100_000 + "one"),
        (tokenizers.sentencepiece, "".join(random.Random(0).choices("ab 龘\n", k=100_000))),
        (tokenizers.byte_level, "<|user|>" * 20_000),
    ],
    ids=["digits", "stripped space", "dropped characters", "prefix space", "special tokens"],
)
def test_a_long_prompt_that_just_fits_keeps_its_ids(tmp_path, make, text):
    reference = make()
    reference.save_pretrained(tmp_path)
    expected = reference.encode(text)
    assert Tokenizer(tmp_path, len(expected) + 1).encode(text) == expected


def test_truncation_in_the_tokenizers_file_hides_no_tokens(tmp_path):
    tokenizers.byte_level().save_pretrained(tmp_path)
    path = tmp_path / "tokenizer.json"
    truncation = {"max_length": 4, "strategy": "LongestFirst", "direction": "Right", "stride": 0}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"truncation": truncation}))
    with pytest.raises(ValueError, match="tokens or more"):
        Tokenizer(tmp_path, 1000).encode("a" * 100_000)
