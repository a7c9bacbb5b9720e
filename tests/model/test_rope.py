import numpy as np
import pytest

from jaxinfer.checkpoint.rope import RopeSettings
from jaxinfer.model.rope import rotate, rotation_at

pytestmark = pytest.mark.quick


def test_far_positions_are_rotated_in_float32_whatever_the_dtype():
    import jax.numpy as jnp

    rope = RopeSettings({"rope_type": "default", "rope_theta": 5e5}, 128, 131072).resolve(131072)
    positions = np.array([257, 4095, 100001])
    x = jnp.ones((3, 1, 128), jnp.bfloat16)
    rotated = np.asarray(rotate(x, rotation_at(rope, jnp.asarray(positions))))[:, 0]
    expected = (1 + 1j) * np.exp(1j * positions[:, None] * 5e5 ** -(np.arange(64) / 64))
    errors = np.abs(rotated[:, :64] + 1j * rotated[:, 64:] - expected).max(axis=1)
    assert (errors < 3e-7 * positions).all()  # bf16 would be off by 4e-3 * position
