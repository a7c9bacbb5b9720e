"""Which of a test's cases CI runs."""

import pytest


def ci_runs(chosen, cases):
    """The other cases take the same paths with other settings, and are marked `exhaustive`."""
    assert all(case in cases for case in chosen)
    return [
        pytest.param(case, marks=() if case in chosen else pytest.mark.exhaustive) for case in cases
    ]
