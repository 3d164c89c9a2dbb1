"""Splits the cases of one test between the quick tier and the integration tier."""

import pytest


def in_tiers(cases, quick=1):
    """Returns the cases for `parametrize`, with all but the first `quick` marked as integration."""
    cases = list(cases)
    later = (case if isinstance(case, tuple) else (case,) for case in cases[quick:])
    return [*cases[:quick], *(pytest.param(*case, marks=pytest.mark.integration) for case in later)]
