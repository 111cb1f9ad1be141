"""Leaks that hide, hoards, limits and a healthy daemon, as plain runs of a minute see them."""

import pytest

from tests.verdict_cases import CASES, fault_in, run_side_by_side

NAMES = [name for name, case in CASES.items() if case.is_in_ci]


def faults_in(names):
    faults = {name: fault_in(name, document) for name, document in run_side_by_side(names).items()}
    return {name: fault for name, fault in faults.items() if fault}


@pytest.mark.parametrize("names", [NAMES[::2], NAMES[1::2]], ids=["half", "other half"])
def test_each_case_gets_its_right_result(root, names):
    """Nine runs in ten must be right, which scripts/verdicts measures. So here no case may miss twice."""
    missed = faults_in(names)
    assert len(missed) <= 2, missed
    assert faults_in(list(missed)) == {}, missed
