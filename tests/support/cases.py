import pytest


def mostly_slow(cases, quick=1):
    """For cases that are dear only together: the first few stay among the quick tests."""
    rest = (case if isinstance(case, tuple) else (case,) for case in cases[quick:])
    return [*cases[:quick], *(pytest.param(*case, marks=pytest.mark.slow) for case in rest)]
