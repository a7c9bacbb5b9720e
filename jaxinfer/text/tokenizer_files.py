"""Loading a transformers tokenizer, and mending what transformers would get wrong."""

import tempfile
from pathlib import Path
from typing import Any

from jaxinfer.text_files import has_byte_order_mark, read_json, read_text
from jaxinfer.validation import first_line

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TOKENIZER_FILES)


def load_tokenizer(folder: Path) -> Any:
    if not has_tokenizer(folder):
        raise ValueError(f"{folder} has no tokenizer.json; name a tokenizer with `tokenizer`")
    try:
        tokenizer = _load(folder)
        if _adds_stray_spaces(tokenizer, folder / "tokenizer.model"):
            tokenizer = _load(folder, add_prefix_space=False)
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


def _load(folder: Path, **options: Any) -> Any:
    from transformers import AutoTokenizer

    paths = [path for path in folder.iterdir() if path.suffix in (".json", ".jinja", ".txt")]
    marked = [path for path in paths if has_byte_order_mark(path)]
    if not marked:
        # With mistral-common installed, transformers would pick a class that is not `tokenizers`.
        options = {"trust_remote_code": False, "mistral_format": False} | options
        return AutoTokenizer.from_pretrained(folder, **options)
    # transformers cannot read what a Windows editor saves, so it gets clean copies.
    with tempfile.TemporaryDirectory() as clean:
        for path in folder.iterdir():
            if path in marked:
                Path(clean, path.name).write_text(read_text(path), "utf-8")
            else:
                Path(clean, path.name).symlink_to(path.absolute())
        return _load(Path(clean), **options)


def _adds_stray_spaces(tokenizer: Any, original: Path) -> bool:
    """Converted from a model like Yi's, it would put a space after every special token."""
    if not original.is_file() or not "".join(tokenizer.tokenize("a")).startswith("▁"):
        return False
    from sentencepiece import SentencePieceProcessor

    pieces = SentencePieceProcessor(model_file=str(original)).encode("a", out_type=str)
    return not "".join(pieces).startswith("▁")
