"""Where the heads of a weight go, for any number of devices."""

import numpy as np
import pytest

from jaxinfer.model.sharding import HeadCounts, spread, tensor_parallel

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("devices", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("heads", [HeadCounts(6, 2), HeadCounts(6, 6), HeadCounts(14, 1)], ids=str)
def test_each_query_head_lies_beside_its_kv_head(heads, devices):
    """Heads are numbered from 1 here, since padding is 0."""

    def by_device(axis, count):
        numbers = np.arange(1, count + 1)
        return spread(numbers, (axis,), heads, tensor_parallel(devices)).reshape(devices, -1)

    queries, kv = by_device("heads", heads.num_heads), by_device("kv_heads", heads.num_kv_heads)
    assert sorted(queries[queries > 0]) == list(range(1, heads.num_heads + 1))
    attended = kv.repeat(queries.shape[1] // kv.shape[1], axis=1)
    expected = (queries - 1) // (heads.num_heads // heads.num_kv_heads) + 1
    assert (attended == expected)[queries > 0].all()
