"""The BPF programs leave the verifier room to spare, as its work differs much from one kernel to the next."""

import pytest

from tests.verifier import LIMIT, OBJECTS, verified_instructions


@pytest.mark.kernels
@pytest.mark.parametrize("name", OBJECTS)
def test_each_program_takes_at_most_a_quarter_of_the_verifiers_limit(root, name):
    counts = verified_instructions(name)
    assert counts and min(counts.values()) > 0
    assert {program: count for program, count in counts.items() if count > LIMIT / 4} == {}
