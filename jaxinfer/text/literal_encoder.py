"""Tokenizing a text in which only chosen occurrences of control tokens count as those tokens."""

import re
import secrets

import tokenizers


class LiteralEncoder:
    """A copy of a tokenizer that knows each control token only by a secret alias.

    A control token's own spelling is therefore plain text. The prompt is still tokenized in one
    piece, so prefix spaces, `lstrip`, `rstrip` and merges across its parts work as they always do.
    """

    def __init__(
        self, original: tokenizers.Tokenizer, controls: set[str], forbidden_ids: frozenset[int]
    ) -> None:
        self.backend = tokenizers.Tokenizer(original.model)  # This shares the vocabulary's memory.
        self.backend.normalizer = original.normalizer
        self.backend.pre_tokenizer = original.pre_tokenizer
        self.backend.post_processor = original.post_processor
        self._forbidden_ids = forbidden_ids
        self._aliases: dict[str, str] = {}
        secret = secrets.token_hex(8)
        added = original.get_added_tokens_decoder()
        for token_id, token in list(added.items()):
            if token.content in controls:
                # No other token can overlap the noncharacter U+FDD0.
                alias = f"\ufdd0{secret}{token_id}\ufdd0"
                self._aliases[token.content] = alias
                added[token_id] = tokenizers.AddedToken(
                    alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
        self.backend.add_tokens(list(added.values()))
        self._original_ids = {
            self.backend.token_to_id(token.content): token_id for token_id, token in added.items()
        }

    def alias(self, control_token: re.Match[str]) -> str:
        """Return the alias of a matched control token, for use with `re.sub`."""
        return self._aliases[control_token[0]]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Tokenize a text that has aliases where control tokens are meant."""
        (encoding,) = self.backend.encode_batch([text], add_special_tokens=add_special_tokens)
        token_ids = []
        for token_id, is_from_post_processor in zip(
            encoding.ids, encoding.special_tokens_mask, strict=True
        ):
            if is_from_post_processor:
                token_ids.append(token_id)
            elif token_id in self._original_ids:
                token_ids.append(self._original_ids[token_id])
            elif token_id in self._forbidden_ids:
                token_ids += self._spelled_out(token_id)
            else:
                token_ids.append(token_id)
        return token_ids

    def _spelled_out(self, token_id: int) -> list[int]:
        """Tokenize a control token's text one character at a time.

        A vocabulary converted from SentencePiece can reach a control token through its merges.
        """
        model = self.backend.model
        return [token.id for char in model.id_to_token(token_id) for token in model.tokenize(char)]
