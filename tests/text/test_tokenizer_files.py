"""A tokenizer gives the ids of the model's own files, whichever class transformers picks."""

import json

import pytest
import tokenizers as tk
from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

from jaxinfer.text.tokenizer import Tokenizer
from tests.support import tokenizers

pytestmark = pytest.mark.quick

TEXT = "one two\n      three  d é"


# The first is DeepSeek-R1-Distill-Llama's, which later versions of transformers mend themselves.
@pytest.mark.parametrize("named_class", ["LlamaTokenizerFast", "GemmaTokenizer"])
def test_a_byte_level_tokenizer_that_names_another_class_keeps_its_spaces(tmp_path, named_class):
    tokenizers.byte_level(tokenizers.TEMPLATE).save_pretrained(tmp_path)
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": named_class}))
    expected = tk.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(TEXT).ids
    tokenizer = Tokenizer(tmp_path, 128)
    assert tokenizer.encode(TEXT) == expected
    assert b"".join(map(tokenizer.vocabulary.bytes_of, expected)).decode() == f"<s>{TEXT}"
    assert tokenizer.hf.chat_template == tokenizers.TEMPLATE


@pytest.mark.parametrize("family", ["llama", "mistral", "phi3"])
def test_a_tokenizer_model_alone_gives_the_ids_of_sentencepiece(tmp_path, family):
    """As in Mistral's, the runs of spaces have low ids and the worst score."""
    tokenizers.save_sentencepiece_only(tmp_path, family, allow_whitespace_only_pieces=True)
    path = tmp_path / "tokenizer.model"
    model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    for piece in model.pieces:
        if set(piece.piece) == {"▁"}:
            piece.score = -1e9
    path.write_bytes(model.SerializeToString())
    expected = SentencePieceProcessor(model_file=str(path)).encode(TEXT)
    assert Tokenizer(tmp_path, 128).encode(TEXT, add_special_tokens=False) == expected
