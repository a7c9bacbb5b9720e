"""Loading a transformers tokenizer, and correcting what transformers would get wrong."""

import json
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
from sentencepiece import SentencePieceProcessor

from jaxinfer.text.tokenizer_class import AutoLoader
from jaxinfer.utils.errors import first_line
from jaxinfer.utils.text_files import has_byte_order_mark, read_json, read_text

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TOKENIZER_FILES)


def load_tokenizer(folder: Path) -> Any:
    if not has_tokenizer(folder):
        raise ValueError(f"{folder} has no tokenizer.json; name a tokenizer with `tokenizer`")
    try:
        tokenizer = _load_as_published(folder)
    except Exception as error:  # the tokenizers library raises plain Exception
        for path in sorted({*folder.glob("*token*.json"), *folder.glob("vocab.json")}):
            read_json(path)  # so that a damaged file is named
        raise ValueError(f"cannot load the tokenizer in {folder}: {first_line(error)}") from None
    if not tokenizer.is_fast:
        raise ValueError(f"the tokenizer in {folder} is not supported; it needs a tokenizer.json")
    # tokenizer.json may ask for either, and some code here calls the backend directly.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _load_as_published(folder: Path) -> Any:
    """Load the tokenizer so that it follows the model's files.

    transformers picks a class by name, and that class's rules can be at odds with the files.
    """
    from transformers import LlamaTokenizer, PreTrainedTokenizerFast

    tokenizer = _load(AutoLoader, folder)
    has_json = (folder / "tokenizer.json").is_file()
    if has_json and _loses_text(tokenizer):
        return _load(PreTrainedTokenizerFast, folder)  # This class follows tokenizer.json.
    original = folder / "tokenizer.model"
    if not original.is_file() or (has_json and not _has_prefix_space(tokenizer.tokenize("a"))):
        return tokenizer

    reference = SentencePieceProcessor(model_file=str(original))
    has_space = _has_prefix_space(tokenizer.tokenize("a"))
    needs_space = _has_prefix_space(reference.encode("a", out_type=str))
    if has_space and not needs_space:  # Yi would get a space after every special token.
        tokenizer = _load(AutoLoader, folder, add_prefix_space=False)
    elif needs_space and not has_space:  # transformers 5.17 leaves out Mistral's and Phi-3's.
        tokenizer = _load(LlamaTokenizer, folder)
    if not has_json and tokenizer.is_fast:
        _rank_merges_by_score(tokenizer.backend_tokenizer, reference)
    return tokenizer


def _load(loader: Any, folder: Path, **options: Any) -> Any:
    paths = [path for path in folder.iterdir() if path.suffix in (".json", ".jinja", ".txt")]
    marked = [path for path in paths if has_byte_order_mark(path)]
    if not marked:
        # With mistral-common installed, transformers would pick a class that is not `tokenizers`.
        options = {"trust_remote_code": False, "mistral_format": False} | options
        return loader.from_pretrained(folder, **options)
    # transformers cannot read what a Windows editor saves, so it gets clean copies.
    with tempfile.TemporaryDirectory() as clean:
        for path in folder.iterdir():
            if path in marked:
                Path(clean, path.name).write_text(read_text(path), "utf-8")
            else:
                Path(clean, path.name).symlink_to(path.absolute())
        return _load(loader, Path(clean), **options)


def _loses_text(tokenizer: Any) -> bool:
    """Whether a text changes when it is encoded and decoded.

    This happens when a config names SentencePiece's class for a byte-level vocabulary, as
    DeepSeek-R1-Distill-Llama's does.
    """
    text = "a b\nc"
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    return tokenizer.decode(token_ids, clean_up_tokenization_spaces=False).strip() != text


def _has_prefix_space(pieces: list[str]) -> bool:
    return "".join(pieces).startswith("▁")


def _rank_merges_by_score(backend: tokenizers.Tokenizer, reference: SentencePieceProcessor) -> None:
    """Order a converted model's merges by score, as SentencePiece does, and not by id.

    Mistral's runs of spaces have low ids and the worst score, so indented text would get tokens
    that the model was not trained on.
    """
    settings = json.loads(backend.to_str())
    if settings["model"]["type"] == "BPE":
        settings["model"]["merges"].sort(
            key=lambda pair: -reference.get_score(reference.piece_to_id("".join(pair)))
        )
        backend.model = tokenizers.Tokenizer.from_str(json.dumps(settings)).model
