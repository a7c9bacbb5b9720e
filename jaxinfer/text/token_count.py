"""Finding that a text has too many tokens without tokenizing all of it.

The tokenizers library takes about 200 bytes of memory for each byte of text, so a long text is
counted one window at a time, and only until it is known to be too long.
"""

import re

import tokenizers

WINDOW = 32_768  # characters
# The tokens at the end of a window depend on what follows, so the next window reads them again.
OVERLAP = 1024
# A window may begin with tokens that the whole text lacks, such as SentencePiece's prefix space.
TOKENS_ADDED_BY_A_CUT = 8
# Python takes U+001C to U+001F for white space, and the tokenizers library does not.
_LONG_WHITE_SPACE = re.compile(r"[^\S\x1c-\x1f]{256,}")


def require_room(backend: tokenizers.Tokenizer, text: str, max_length: int) -> None:
    """Refuse a long text that cannot fit. One that passes may still be a few tokens too long."""
    if len(text) <= WINDOW:
        return
    text = _without_stripped_space(backend, text)
    start = 0
    min_tokens = 0
    while start < len(text):
        (encoding,) = backend.encode_batch([text[start : start + WINDOW]], add_special_tokens=False)
        cut = _cut_position(encoding)
        min_tokens += sum(0 < end <= cut for _, end in encoding.offsets) - TOKENS_ADDED_BY_A_CUT
        if min_tokens >= max_length:
            raise ValueError(
                f"the prompt has {min_tokens} tokens or more, but max_model_len is {max_length}"
            )
        start += cut


def _cut_position(encoding: tokenizers.Encoding) -> int:
    """Where the next window starts: at a word, or at a token if the word is too long.

    A cut inside a word could regroup all that follows, as when digits are taken in threes.
    """
    position = WINDOW - OVERLAP
    token = encoding.char_to_token(position)
    word = encoding.char_to_word(position)
    if token is None or word is None:
        return position
    spans = filter(None, [encoding.word_to_chars(word), encoding.token_to_chars(token)])
    return next((start for start, _ in spans if start >= WINDOW // 2), position)


def _without_stripped_space(backend: tokenizers.Tokenizer, text: str) -> str:
    """A token with `lstrip` or `rstrip` takes in the white space beside it, however long."""
    added = backend.get_added_tokens_decoder().values()
    strip_left = tuple(token.content for token in added if token.lstrip)
    strip_right = tuple(token.content for token in added if token.rstrip)

    def unless_stripped(space: re.Match[str]) -> str:
        follows_token = text.endswith(strip_right, 0, space.start())
        precedes_token = text.startswith(strip_left, space.end())
        return " " if follows_token or precedes_token else space[0]

    return _LONG_WHITE_SPACE.sub(unless_stripped, text) if strip_left or strip_right else text
