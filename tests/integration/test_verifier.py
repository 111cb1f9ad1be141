"""The BPF programs stay well clear of what kernels refuse, as that differs much from one to the next."""

import pytest

from tests.support import require_tool
from tests.verifier import LIMIT, OBJECTS, STACK_LIMIT, atomic_operations, backward_jumps, deepest_stack, load

# A jump of up to 128 bytes has a short form. Before Linux 6.12, the JIT can flip between the two forms for
# ever in a loop of about that size, and then refuses the program. Kernels differ by some bytes in what they
# emit.
NEAR_THE_LONGEST_SHORT_JUMP = range(128 - 16, 128 + 16)


@pytest.mark.kernels
@pytest.mark.parametrize("name", OBJECTS)
def test_each_program_takes_at_most_a_quarter_of_the_verifiers_limit(root, name):
    counts = {program: loaded.verified_instructions for program, loaded in load(name).items()}
    assert counts and min(counts.values()) > 0
    assert {program: count for program, count in counts.items() if count > LIMIT / 4} == {}


@pytest.mark.parametrize("name", OBJECTS)
def test_each_chain_of_calls_fits_the_stack_as_older_kernels_count_it(root, name):
    chains = {program: deepest_stack(loaded.instructions) for program, loaded in load(name).items()}
    assert {program: chain for program, chain in chains.items() if sum(chain) > STACK_LIMIT} == {}


def test_the_only_atomic_operation_is_the_addition_that_older_kernels_have(root):
    programs = [loaded for name in OBJECTS for loaded in load(name).values()]
    assert set().union(*(atomic_operations(loaded.instructions) for loaded in programs)) == {0}


@pytest.mark.kernels
def test_no_loop_has_a_size_at_which_older_jits_fail(root):
    require_tool("objdump")
    programs = {program: loaded for name in OBJECTS for program, loaded in load(name).items()}
    jumps = [
        (name, size) for name, loaded in programs.items() for size in backward_jumps(loaded.machine_code)
    ]
    assert jumps, "the kernel does not show its machine code"
    assert [jump for jump in jumps if jump[1] in NEAR_THE_LONGEST_SHORT_JUMP] == [], (
        "move the body of that loop into a SEPARATE function"
    )
