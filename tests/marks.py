import pytest


def slow_after(count, cases):
    """For a long sweep: `make test` runs its first cases, and `make test-slow` the others."""
    cases = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [
        pytest.param(*case, marks=[pytest.mark.slow] * (index >= count))
        for index, case in enumerate(cases)
    ]
