"""Files that a release wrote must keep opening. Never regenerate the folders in tests/data."""

from pathlib import Path

import pytest
import torch

from tests.support import models

pytestmark = pytest.mark.quick

DATA = Path(__file__).parent.parent / "data"


def formula_model():
    """Its weights depend on no random generator."""
    sizes = {"hidden_size": 12, "intermediate_size": 8, "head_dim": 4, "vocab_size": 32}
    model = models.random_model("qwen2", num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    for name, parameter in model.named_parameters():
        steps = torch.arange(parameter.numel()) ** 2 + sum(name.encode())
        parameter.data = (steps % 61 / 64 - 0.5).reshape(parameter.shape)
    return model


def test_converted_checkpoint_of_format_1(make_llm):
    llm = make_llm(DATA / "converted-v1")
    (result,) = llm.generate(list(range(20)), models.greedy(1, prompt_logprobs=3))
    models.assert_matches(formula_model(), result)
