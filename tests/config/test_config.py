import pytest

from jaxinfer import SamplingParams

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 1}, "unknown key 'temprature'; did you mean 'temperature'?"),
        ({"temperature": -1}, "temperature: should be greater than or equal to 0, not -1"),
        ({"temperature": float("nan")}, "temperature: should be a finite number, not nan"),
        ({"top_p": 0}, "top_p: should be greater than 0, not 0"),
        ({"logprobs": 21}, "logprobs: should be less than or equal to 20, not 21"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens 5 exceeds max_tokens 4"),
        ({"stop": [""]}, "stop.0: String should have at least 1 character, not ''"),
    ],
)
def test_bad_values_get_one_line_with_the_value_and_the_limit(options, message):
    with pytest.raises(ValueError) as caught:
        SamplingParams(**options)
    assert str(caught.value) == message


def test_assignment_is_checked_too():
    params = SamplingParams()
    params.stop = "end"
    assert params.stop == ["end"]
    with pytest.raises(ValueError, match="n: should be"):
        params.n = 0
    with pytest.raises(ValueError, match="did you mean 'max_tokens'"):
        params.max_token = 3
    params.max_tokens = 3
    with pytest.raises(ValueError, match="exceeds max_tokens"):
        params.min_tokens = 9
    assert params.min_tokens == 0
