"""`hf_overrides` in both spellings of RoPE at once."""

import pytest

from jaxinfer.checkpoint.overrides import apply_overrides

pytestmark = pytest.mark.quick

CONFIG = {"model_type": "llama", "rope_theta": 500.0}
LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    "other", [LINEAR | {"factor": 4.0}, {"rope_type": "default"}, {"factor": 4.0}]
)
def test_spellings_that_disagree_are_refused(other):
    with pytest.raises(ValueError, match=r"rope_scaling and rope_parameters .* disagree"):
        apply_overrides(CONFIG, {"rope_scaling": LINEAR, "rope_parameters": other})


@pytest.mark.parametrize(
    "keys", [("rope_scaling", "rope_parameters"), ("rope_parameters", "rope_scaling")]
)
@pytest.mark.parametrize(
    ("other", "base"),
    [(None, 500.0), ({"type": "linear", "factor": 2}, 500.0), ({"rope_theta": 9.0}, 9.0)],
)
def test_spellings_that_agree_give_one_result(keys, other, base):
    values = apply_overrides(CONFIG, dict(zip(keys, [LINEAR, other], strict=True)))
    assert values["rope_parameters"] == LINEAR | {"rope_theta": base}
