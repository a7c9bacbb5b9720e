"""A small tokenizer and template for Harmony, and a model that speaks it."""

import torch

from tests.support import models, scripted, tokenizers

SPECIAL = [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "return", "call")]
WORDS = ["assistant", "analysis", "final", "commentary", " to=functions.add", "json"]
THOUGHT, ANSWER, ARGUMENTS = "Hmm.", "Four.", '{"x": 1}'
NEXT = "<|end|><|start|>assistant"
# Like gpt-oss's, it wants descriptions, prints one call a turn, and refuses text beside a thought.
# Like some copies of that, it ends even the last answer with `<|end|>`.
TEMPLATE = (
    "<|start|>system<|message|>{{ reasoning_effort }}"
    "{% for tool in tools or () %}{{ tool.function.name + tool.function.description }}{% endfor %}"
    "<|end|>{% for m in messages %}<|start|>"
    "{% if m.tool_calls %}{% set call = m.tool_calls[0].function %}assistant"
    "{{ raise_exception('text and a thought') if m.content and m.thinking }}"
    "{% if m.content or m.thinking %}<|channel|>analysis<|message|>{{ m.content or m.thinking }}"
    + NEXT
    + "{% endif %} to=functions.{{ call.name }}<|channel|>commentary json<|message|>"
    "{{ call.arguments | tojson }}<|call|>"
    "{% else %}{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}"
    "<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
# With this, the model below takes a token's next choice once it has used the first.
IN_ORDER = {"temperature": 0, "presence_penalty": 2}
_CHOICES = {
    "<|start|>": ["assistant"],
    "assistant": ["<|channel|>"],
    "<|channel|>": ["analysis", "final", "commentary"],
    "analysis": ["<|message|>"],
    "final": ["<|message|>"],
    "commentary": [" to=functions.add"],
    " to=functions.add": ["<|constrain|>"],
    "<|constrain|>": ["json"],
    "json": ["<|message|>"],
    "<|message|>": [THOUGHT, ANSWER, ARGUMENTS],
    THOUGHT: ["<|end|>"],
    "<|end|>": ["<|start|>"],
    ANSWER: ["<|return|>"],
    ARGUMENTS: ["<|call|>"],
}


def tokenizer():
    pieces = [*SPECIAL, *WORDS, THOUGHT, ANSWER, ARGUMENTS]
    return scripted.tokenizer_with(pieces, TEMPLATE, SPECIAL)


def save_model(folder):
    """The model thinks and then answers. It calls `add` instead if those two words are banned."""
    ids = tokenizer().convert_tokens_to_ids
    model = models.scripted_model()
    model.config.max_position_embeddings = 512
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizers.EOS
    with torch.no_grad():
        for token, choices in _CHOICES.items():
            for rank, following in enumerate(choices):
                model.lm_head.weight[ids(following), ids(token)] = 1 - rank / 50
    return models.save(model, folder, tokenizer())
