"""One sample's text, grown a token at a time and cut at a stop string."""

import codecs

from jaxinfer.config import SamplingParams
from jaxinfer.text.vocabulary import Vocabulary


class OutputText:
    """Stops are sought in the text as shown, and in the text with its hidden special tokens."""

    def __init__(self, vocabulary: Vocabulary | None, params: SamplingParams) -> None:
        self.text = ""
        self._vocabulary = vocabulary
        self._params = params
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._after_added_token = False
        self._reach = max(map(len, params.stop), default=1) - 1
        self._shown, self._raw = _Tail(self._reach), _Tail(self._reach)

    def add(self, token: int, may_stop: bool = True) -> str | None:
        """Returns the stop string that this token completes, if any."""
        if self._vocabulary is None:
            return None
        data, added = self._vocabulary.bytes_of(token), self._vocabulary.added.get(token)
        if added and self._after_added_token and not self._params.spaces_between_special_tokens:
            data = added.encode()
        self._after_added_token = added is not None

        hidden = self._params.skip_special_tokens and token in self._vocabulary.special
        piece = data.decode(errors="replace") if hidden else self._utf8.decode(data)
        size, shown = len(self.text), "" if hidden else piece
        self.text += shown
        if not self._params.stop:
            return None
        self._shown.extend(shown, size, hidden=False)
        self._raw.extend(piece, size, hidden)
        return self._cut_at_stop() if may_stop else None

    def finish(self) -> None:
        """An unfinished character becomes U+FFFD, as the tokenizer would decode it."""
        self.text += self._utf8.decode(b"", final=True)

    def settled_size(self) -> int:
        """How much of the text no later stop string can take back."""
        starts = [tail.possible_start(self._params.stop) for tail in (self._shown, self._raw)]
        return min((start for start in starts if start is not None), default=len(self.text))

    def _cut_at_stop(self) -> str | None:
        matches = [
            (*match, stop)
            for tail in (self._shown, self._raw)
            for stop in self._params.stop
            if (match := tail.find(stop))
        ]
        if not matches:
            return None
        _, start, stop = min(matches)
        self.text = self.text[:start] + (stop if self._params.include_stop_str_in_output else "")
        self._utf8.reset()
        return stop


class _Tail:
    """The newest piece of a text and the `reach` characters before it."""

    def __init__(self, reach: int) -> None:
        self._reach = reach
        self._text = ""
        self._offsets: list[int] = []  # of each character in the shown text
        self._old = 0

    def extend(self, piece: str, offset: int, hidden: bool) -> None:
        dropped = max(0, len(self._text) - self._reach)
        self._old = len(self._text) - dropped
        self._text = self._text[dropped:] + piece
        del self._offsets[:dropped]
        self._offsets += [offset] * len(piece) if hidden else range(offset, offset + len(piece))

    def find(self, stop: str) -> tuple[int, int] | None:
        """For a match that ends in the newest piece: its end in the piece, and its shown start."""
        at = self._text.find(stop, max(0, self._old - len(stop) + 1))
        return None if at < 0 else (at + len(stop) - self._old, self._offsets[at])

    def possible_start(self, stops: list[str]) -> int | None:
        for at, offset in enumerate(self._offsets):
            rest = self._text[at:]
            if any(len(stop) > len(rest) and stop.startswith(rest) for stop in stops):
                return offset
        return None
