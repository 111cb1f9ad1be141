"""A slot leads to the gate only where that changes neither what it calls nor how it compares."""

import os

import pytest

from tests import safety
from tests.engines import Traced, glibc
from tracer.engine.exports import ExportsCache
from tracer.engine.gate.binding import Binder
from tracer.engine.gate.slots import JUMP_SLOT, slots_of
from tracer.target.loader import read_link_map
from tracer.target.modules import Modules
from tracer.target.process import Process

LIBRARY = ("-shared", "-fPIC", "-fno-builtin")
VERSIONED = ("-Wl,--default-symver",)


@pytest.fixture
def vendor_program(build):
    def build_program(*vendor_flags, flags=()):
        vendor = build("vendor_allocator.c", *LIBRARY, "-DVENDOR", *vendor_flags)
        middle = build("vendor_allocator.c", *LIBRARY, "-DMIDDLE", vendor)
        return build("vendor_allocator.c", "-fno-builtin", middle, *flags)

    return build_program


def foreseen_and_bound(start, program, environment):
    """For each lazy slot, what leaktop foresees, and what the loader does when told to bind at once."""
    answers = []
    for variables in ({}, {"LD_BIND_NOW": "1"}):
        target = start("setarch", "-R", program, env=os.environ | environment | variables)
        with Process(target.pid) as process:
            link_map, exports = read_link_map(process, Modules(process)), ExportsCache()
            linked = [exports[module] for module in link_map.modules]
            binder = Binder(linked, exports[link_map.loader], [])
            answers.append(
                {
                    (slot.owner.module.path, slot.function): process.read_word(slot.address)
                    if variables
                    else binder.foresee(slot.owner, slot.reference)
                    for slot in slots_of(linked)
                    if slot.kind == JUMP_SLOT and slot.owner.module is not link_map.loader
                }
            )
    return answers


@pytest.mark.parametrize("vendor_flags", [(), VERSIONED], ids=["unversioned", "versioned"])
@pytest.mark.parametrize("preload", ["", "libjemalloc.so.2"])
@pytest.mark.parametrize("weak", ["", "1"], ids=["usual", "LD_DYNAMIC_WEAK"])
def test_what_is_foreseen_is_what_the_loader_does(root, start, vendor_program, vendor_flags, preload, weak):
    environment = {"LD_PRELOAD": preload} | ({"LD_DYNAMIC_WEAK": weak} if weak else {})
    foreseen, bound = foreseen_and_bound(start, vendor_program(*vendor_flags), environment)
    certain = {slot: address for slot, address in foreseen.items() if address}
    assert certain == {slot: bound[slot] for slot in certain}
    assert {"malloc", "free", "calloc"} <= {function for _, function in certain}


@pytest.mark.parametrize("age", ["host", "oldest"])
def test_a_lazy_slot_of_another_version_keeps_its_own_allocator(root, start, vendor_program, age):
    program = vendor_program(*VERSIONED, flags=glibc(age) if age != "host" else ())
    target = start(program)
    with Traced(target, "gate") as traced:
        assert [target.ask("close"), target.ask("leak")] == ["ok", "ok"]
        assert traced.held() == {"site_lazy": (1, 100)}
        assert traced.says("libvendor_allocator.so", "bypass the gate")


def test_under_an_auditing_library_a_slot_is_left_until_it_is_bound(
    root, build, start, vendor_program, tmp_path
):
    (source := tmp_path / "auditor.c").write_text(
        "unsigned la_version(unsigned version) { return version; }\n"
    )
    target = start(vendor_program(), env=os.environ | {"LD_AUDIT": str(build(source, *LIBRARY))})
    with Traced(target, "gate") as traced:
        assert target.ask("leak") == "ok" and not traced.held()
        traced.until(lambda: traced.says("first calls", "vendor_allocator"))
        assert target.ask("leak") == "ok" and traced.held() == {"site_lazy": (1, 100)}


@pytest.mark.parametrize(
    ("flags", "held"),
    [
        ((), {"site_freed"}),
        (("-DCALLS",), {"site_leak"}),
        (("-DCALLS", "-O0"), {"site_leak"}),
        (("-DCALLS", "-fcf-protection", "-Wl,-z,ibtplt,-z,now,-z,noseparate-code"), {"site_leak"}),
        (("-DCALLS", "-no-pie", "-fno-pic"), {"site_leak"}),
        (("-DCALLS", "-fno-plt"), {"site_leak"}),
        (("-DTABLE",), {"site_leak"}),
        (("-DCALLBACK",), set()),
    ],
    ids=str,
)
def test_a_pointer_still_equals_free_and_no_free_is_lost(root, build, start, flags, held):
    target = start(build("compares.c", "-fno-builtin", *flags), env=safety.BOUND)
    before = safety.slots(target.pid)
    with Traced(target, "gate") as traced:
        assert target.ask("work") == "equal"
        assert traced.held().keys() == held and traced.engine.blind_spots() == []
    assert target.ask("work") == "equal"
    assert safety.slots(target.pid) == before and not safety.changed_code(target.pid)


def test_a_compared_slot_that_is_called_by_a_register_is_taken_only_for_frees(root, build, start):
    target = start(build("compares.c", "-fno-builtin", "-DCALLS", "-DBY_REGISTER"))
    with Traced(target, "gate") as traced:
        target.ask("work")
        assert not traced.held() and traced.says("compares", "malloc")
    assert target.ask("work") == "equal"
