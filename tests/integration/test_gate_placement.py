"""The gate goes where the target has had nothing, and takes no room that the target counts on."""

import pytest

from tests import safety
from tracer.engine.exports import ExportsCache
from tracer.engine.gate.patcher import Patcher
from tracer.target.modules import Modules
from tracer.target.process import Process

pytestmark = pytest.mark.usefixtures("root")
LOADER = "/lib64/ld-linux-x86-64.so.2"
DIRECT_JUMP_BYTES = 2**31
LAYOUTS = {
    "usual": [],
    "not_randomized": ["setarch", "-R"],
    "upwards": ["setarch", "-L"],
    "unlimited_stack": ["prlimit", "--stack=unlimited"],
    "loader_as_program": [LOADER],
}


def patch(target):
    """Points the target's slots at a gate for good, and gives the gate's address."""
    with Process(target.pid) as process:
        patcher = Patcher(process, Modules(process), ExportsCache())
        patcher.patch()
    assert safety.slots_on_gate(target.pid)
    return patcher.gate.start


def assert_survives(target):
    assert (target.ask("claim"), target.ask("allocate")) == ("ok", "ok")
    assert safety.gates(target.pid)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["hole", "lower_part", "given_back", "large_brk"])
def test_room_that_only_looks_free_is_left_alone(build, start, layout, kind):
    target = start(*LAYOUTS[layout], build("layouts.c"), kind)
    patch(target)
    assert_survives(target)


@pytest.mark.kernels
def test_a_target_that_maps_behind_its_loader(build, start):
    target = start(build("layouts.c"), "behind_loader")
    patch(target)
    assert_survives(target)


def test_a_stack_can_grow_to_its_limit(build, start):
    """Without randomization, the kernel leaves the stack no more room than its limit."""
    target = start("prlimit", f"--stack={128 << 20}", "setarch", "-R", build("layouts.c"), "deep_stack", 125)
    patch(target)
    assert_survives(target)


@pytest.mark.parametrize("layout", ["upwards", "unlimited_stack"])
def test_the_gate_is_within_a_direct_jump_of_the_c_library(build, start, layout):
    """These two layouts always have room behind the loader; the usual one lacks it once in 2,000 starts."""
    target = start(*LAYOUTS[layout], build("layouts.c"), "plain")
    library = next(region for region in safety.regions(target.pid) if "libc.so" in region.path)
    assert abs(patch(target) - library.start) < DIRECT_JUMP_BYTES
