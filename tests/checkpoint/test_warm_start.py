"""What a warm start remembers of transformers' answers equals what transformers would say."""

import pytest
import transformers

from jaxinfer.checkpoint import remembered_config
from jaxinfer.checkpoint.hf_config import parse_config
from jaxinfer.checkpoint.model_config import make_spec
from jaxinfer.text.tokenizer_files import load_tokenizer
from tests.support import models
from tests.support.families import FAMILIES

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXINFER_CACHE_ROOT", str(tmp_path / "cache"))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_remembered_config_gives_the_same_spec(family, monkeypatch):
    values = {key: own for key, own in (models.SHAPE | FAMILIES[family]).items() if own is not ...}
    parsed = []
    monkeypatch.setattr(
        remembered_config, "parse_config", lambda own: parsed.append(own) or parse_config(own)
    )
    cold = make_spec(values, "auto", None)
    assert make_spec(values, "auto", None) == cold
    # Gemma 4's layers have config objects of their own, which are not plain data.
    assert len(parsed) == (2 if values["model_type"].startswith("gemma4") else 1)
    assert make_spec(values | {"vocab_size": 512}, "auto", None).vocab_size == 512


def test_the_tokenizers_class_is_chosen_again_when_its_files_change(copied_folder, monkeypatch):
    cold = load_tokenizer(copied_folder)
    with monkeypatch.context() as patched:
        patched.setattr(transformers.AutoTokenizer, "from_pretrained", None)
        warm = load_tokenizer(copied_folder)
    assert (type(warm), warm.chat_template) == (type(cold), cold.chat_template)
    assert warm.backend_tokenizer.to_str() == cold.backend_tokenizer.to_str()

    models.edit_json(copied_folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    chosen = type(transformers.AutoTokenizer.from_pretrained(copied_folder))
    assert type(load_tokenizer(copied_folder)) is chosen is not type(cold)
