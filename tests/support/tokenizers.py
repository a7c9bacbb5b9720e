"""Small tokenizers of the common kinds."""

import io
import json

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

SPECIALS = ["<unk>", "<s>", "</s>", "<|user|>", "<|bot|>", "<|a|>", "<|b|>", "<|end|>"]
BOS, EOS, SPECIAL_A, SPECIAL_B, END_OF_TURN = 1, 2, 5, 6, 7
WORDS = ["ab", "cE", "Dx", "hello", "one", "▁one", "▁two", "▁three"]
SIZE = 300
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<|bot|>' if m.role == 'assistant' else '<|user|>' }}{{ m.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|bot|>{% endif %}"
)


def _numbered(pieces):
    pieces = SPECIALS + pieces
    pieces += [f"unused{n}" for n in range(SIZE - len(pieces))]
    return {piece: index for index, piece in enumerate(pieces)}


def _wrap(backend, template):
    backend.add_special_tokens(SPECIALS)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def byte_level(template=None):
    """Like Llama 3's and Qwen's. It has no merges, so text encodes to a token for each byte."""
    words = [word.replace("▁", "Ġ") for word in WORDS]
    backend = Tokenizer(
        models.BPE(_numbered(sorted(pre_tokenizers.ByteLevel.alphabet()) + words), [])
    )
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return _wrap(backend, template)


def sentencepiece(template=None):
    """Like Llama 2's and Yi's."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + WORDS + list("▁abcNonetw")
    backend = Tokenizer(models.BPE(_numbered(pieces), [], unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return _wrap(backend, template)


def save_sentencepiece_only(folder, family="llama", **options):
    """A folder with tokenizer.model and no tokenizer.json. Returns the reference tokenizer."""
    trained = io.BytesIO()
    options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": SIZE} | options
    SentencePieceTrainer.train(
        sentence_iterator=iter(["one two three", "user says hello", "a      b    c  d"] * 9),
        model_writer=trained, minloglevel=2, hard_vocab_limit=False,
        normalization_rule_name="identity", remove_extra_whitespaces=False, **options,
    )  # fmt: skip
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    return SentencePieceProcessor(model_proto=trained.getvalue())
