"""Models that say what they are told to, with a tokenizer that has each piece as one token."""

from itertools import pairwise

import torch
from tokenizers import AddedToken

from tests.support import models, tokenizers

PLAIN = tokenizers.TEMPLATE
# The prompt opens the thought, as QwQ's does, unless thinking is turned off.
OPENS_THOUGHT = (
    PLAIN + "{% if add_generation_prompt %}<think>\n"
    "{% if enable_thinking is false %}</think>\n{% endif %}{% endif %}"
)


def tokenizer_with(pieces, template=PLAIN, special=()):
    tokenizer = tokenizers.byte_level(template)
    new = [piece for piece in dict.fromkeys(pieces) if len(piece) > 1]
    tokenizer.add_tokens([AddedToken(x, special=x in special, normalized=False) for x in new])
    return tokenizer


def save_scripted(folder, says, template=PLAIN, special=(), other_pieces=(), other_scripts=()):
    """Saves a model that answers anything with `says`, whose pieces must all differ, and stops.

    Each token follows from the one before, so after `</think>` it goes on from there, even if a
    budget put that token in early, or the prompt ends with it. A prompt that ends with the first
    piece of another script gets the rest of that.
    """
    pieces = [piece for script in (says, *other_scripts) for piece in script]
    tokenizer = tokenizer_with([*pieces, *other_pieces], template, special)
    ids = {piece: tokenizer.encode(piece, add_special_tokens=False)[0] for piece in pieces}
    assert len(ids) == len(pieces) and len(tokenizer) <= models.VOCAB
    model = models.scripted_model()
    model.config.max_position_embeddings = 2048
    with torch.no_grad():
        model.lm_head.weight[ids[says[0]]] = 0.5
        for script in (says, *other_scripts):
            for token, following in pairwise([*map(ids.get, script), tokenizers.EOS]):
                model.lm_head.weight[following, token] = 1
    return models.save(model, folder, tokenizer)
