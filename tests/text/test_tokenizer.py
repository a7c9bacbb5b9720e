import io
import json

import pytest
import sentencepiece

from jaxinfer import SamplingParams
from jaxinfer.text.tokenizer import Tokenizer
from tests.support import models, tokenizers
from tests.support.tokenizers import BOS, END_OF_TURN

pytestmark = pytest.mark.quick

CHAT = [
    {"role": "user", "content": "{{ 1 }}"},
    {"role": "assistant", "content": "b"},
    {"role": "user", "content": [{"type": "text", "text": "c"}]},
]
LMDEPLOY = {
    "model_name": "mine",
    "system": "<|a|>",
    "meta_instruction": 'Say "{{ 龘🦊 }}\\".',
    "eosys": "<|b|>\n",
    "user": "<|user|>",
    "eoh": " ",
    "assistant": "<|bot|>",
    "eoa": "<|end|>",
    "separator": "\n",
    "capability": "chat",
    "stop_words": ["END"],
}


@pytest.fixture
def folder(tmp_path):
    tokenizers.byte_level().save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            tokenizers.TEMPLATE,
            "<s><|user|>{{ 1 }}<|end|>\n<|bot|>b<|end|>\n<|user|>c<|end|>\n<|bot|>",
        ),
        (
            json.dumps(LMDEPLOY, indent=1),
            '<s><|a|>Say "{{ 龘🦊 }}\\".<|b|>\n<|user|>{{ 1 }} <|bot|>b<|end|>\n<|user|>c <|bot|>',
        ),
    ],
    ids=["jinja", "lmdeploy"],
)
def test_templates_as_text_or_files_give_one_bos(folder, template, expected, encoding):
    if encoding:
        (folder / "mine").write_text(template, encoding, newline="\r\n")
        template = str(folder / "mine")
    tokenizer = Tokenizer(folder, 128, template)
    for prompt in (tokenizer.encode_chat(CHAT), Tokenizer(folder, 128).encode_chat(CHAT, template)):
        assert tokenizer.hf.decode(prompt.token_ids) == expected
        assert prompt.token_ids.count(BOS) == 1
        assert prompt.stop_ids == {END_OF_TURN}


def test_a_template_that_writes_bos_twice_gives_one(folder):
    prompt = Tokenizer(folder, 128, "{{ bos_token }}" + tokenizers.TEMPLATE).encode_chat(CHAT)
    assert prompt.token_ids.count(BOS) == 1


def test_lmdeploy_form_with_its_own_bos_and_system_message(folder):
    tokenizer = Tokenizer(folder, 128, json.dumps(LMDEPLOY | {"system": "<s>"}))
    prompt = tokenizer.encode_chat([{"role": "system", "content": "s"}, CHAT[0]])
    assert tokenizer.hf.decode(prompt.token_ids) == "<s>s<|b|>\n<|user|>{{ 1 }} <|bot|>"


def test_lmdeploy_stop_words_end_an_answer(make_llm, tmp_path):
    script = tokenizers.byte_level().convert_tokens_to_ids(["<|bot|>", "ab", "cE", "N", "Dx", "ab"])
    folder = models.save(models.scripted_model(script), tmp_path)
    llm = make_llm(folder, chat_template=json.dumps(LMDEPLOY))
    assert llm.chat(CHAT, SamplingParams(temperature=0))[0].outputs[0].text == "abc"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("missing.jinja", "there is no file 'missing.jinja'"),
        ("{% for %}", "the chat template failed"),
        ('{"usr": "a"}', "did you mean 'user'"),
        ('{"user": ', "chat_template: Expecting value"),
        ("{plain}", "neither Jinja nor"),
    ],
)
def test_bad_templates_name_the_cause(folder, template, message):
    with pytest.raises(ValueError, match=message):
        Tokenizer(folder, 128, template).encode_chat(CHAT)


def test_no_space_is_added_after_a_special_token(tmp_path):
    tokenizers.sentencepiece(tokenizers.TEMPLATE).save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path, 128)
    ids = tokenizer.encode_chat([{"role": "user", "content": "a"}]).token_ids
    pieces = ["<s>", "<|user|>", "a", "<|end|>", "<0x0A>", "<|bot|>"]
    assert tokenizer.hf.convert_ids_to_tokens(ids) == pieces


def test_a_tokenizer_like_yis_gives_the_ids_of_sentencepiece(tmp_path):
    """It has no tokenizer.json, no space before the first word, and `legacy` set."""
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["one two three", "user says hello", "the assistant answers"] * 9),
        model_writer=trained, vocab_size=300, model_type="bpe", byte_fallback=True, minloglevel=2,
        add_dummy_prefix=False, user_defined_symbols=["<|im_start|>", "<|im_end|>"],
        normalization_rule_name="identity", remove_extra_whitespaces=False,
    )  # fmt: skip
    (tmp_path / "tokenizer.model").write_bytes(trained.getvalue())
    added = {"3": "<|im_start|>", "4": "<|im_end|>"}
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "legacy": True,
        "add_bos_token": False,
        "added_tokens_decoder": {k: {"content": v, "special": True} for k, v in added.items()},
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    text = "<|im_start|>user\none two<|im_end|>\n<|im_start|>assistant\n"
    reference = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    assert Tokenizer(tmp_path, 128).encode(text) == reference.encode(text)
