"""The hazards of pointing GOT slots at the gate."""

import os
import shutil
import subprocess

import pytest

from tests.engines import ENGINES, Traced, glibc
from tracer.engine import layout
from tracer.engine.gate.mapping import find_gates
from tracer.engine.gate.slots import slots_of
from tracer.engine.image import gate_image
from tracer.errors import EngineUnavailable
from tracer.target.loader import read_link_map

PLUGIN = "libplatform_library.so"


@pytest.fixture
def hazards(root, build, start):
    def start_hazards(*flags, **options):
        return start(build("platform_hazards.cpp", "-fno-builtin", *flags), **options)

    return start_hazards


@pytest.fixture
def library(build):
    return lambda *flags: build("platform_library.c", "-shared", "-fPIC", "-fno-builtin", *flags)


def do(target, *requests):
    for request in requests:
        assert target.ask(request) == "ok", request


def slot_values(traced):
    engine = traced.engine
    slots = slots_of([engine.exports[module] for module in engine.modules.loaded])
    return {slot: traced.process.read_word(slot.address) for slot in slots}


def patched(traced):
    """The modules with a slot that points at the gate."""
    [gate] = find_gates(traced.process)
    values = slot_values(traced).items()
    return {slot.owner.module.name for slot, value in values if gate.start <= (value or 0) < gate.end}


def follows_plugin(traced):
    if PLUGIN not in {module.name for module in traced.engine.modules.loaded}:
        return False
    return traced.engine.name == "uprobe" or PLUGIN in patched(traced)


def code_of(traced, function):
    exports = (traced.engine.exports[module] for module in traced.engine.modules.loaded)
    libc = next(each for each in exports if each.library == "glibc")
    return traced.process.read(*libc.span(function)), libc.module.elf.read(*libc.dynamic[function][:2])


@pytest.mark.parametrize("age", ["host", "newest"])
def test_every_kind_of_slot_is_patched_in_libc_too(hazards, age):
    target = hazards(*glibc(age) if age != "host" else ())
    with Traced(target, "gate") as traced:
        do(target, "leak", "lazy", "initialised", "libc")
        held = traced.held()
        assert held.pop("site_in_libc").bytes > 1000
        assert held == {"site_leak": (1, 100), "site_lazy": (1, 100), "site_initialised": (1, 110)}
        [gate] = find_gates(traced.process)
        in_libc = [value for slot, value in slot_values(traced).items() if slot.owner.library == "glibc"]
        assert len(in_libc) >= 4 and all(gate.start <= value < gate.end for value in in_libc)


@pytest.mark.parametrize("age", ["oldest", "2.31", "host"])
def test_a_file_is_counted_by_its_opener_whatever_its_size(root, build, start, age):
    target = start(build("two_openers.c", *(glibc(age) if age != "host" else ()), compiler="gcc"))
    with Traced(target, "gate", percent=2) as traced:
        for _ in range(3):
            do(target, "leak")
            traced.engine.steer()
        totals = traced.engine.totals()
        [site] = [index for name, index, _ in traced.sites(totals) if name == "site_leaked"]
        assert totals.live_samples[site] >= 1 and totals.live_blocks[site] < 20


def test_the_loaders_slots_are_left_alone(root, build, start):
    # Only before 2.32 does it have any.
    with Traced(start(build("platform_calls.c", "-fno-builtin", *glibc("2.31"), compiler="gcc"))) as traced:
        assert "ld-2.31.so" in {slot.owner.module.name for slot in slot_values(traced)}
        assert patched(traced) == {"platform_calls", "libc-2.31.so"}


def test_relro_and_the_allocators_code_stay_as_they_were(hazards):
    target = hazards("-Wl,-z,now,-z,relro")
    with Traced(target, "uprobe") as before:
        files = [mapping for mapping in before.process.maps() if mapping.inode]
    with Traced(target, "gate") as traced:
        assert "platform_hazards" in patched(traced)
        assert set(files) <= set(traced.process.maps())
        for function in ("malloc", "free"):
            in_memory, in_file = code_of(traced, function)
            assert in_memory == in_file


@pytest.mark.parametrize(("place", "opcode"), [("near", b"\xe9"), ("far", b"\xff")], ids=["near", "far"])
def test_the_gate_jumps_straight_to_an_allocator_that_is_in_reach(hazards, monkeypatch, place, opcode):
    target = hazards()
    if place == "far":
        monkeypatch.setattr("tracer.target.placement._behind_the_loader", lambda *_: range(0))
    with Traced(target, "gate") as traced:
        [gate] = find_gates(traced.process)
        for hop in ("hop_malloc", "hop_free"):
            assert traced.process.read(gate.start + gate_image().offsets[hop], 1) == opcode
        do(target, "leak", "throw")
        assert traced.held() == {"site_leak": (1, 100)}


def test_a_slot_that_holds_the_programs_own_plt_entry_does_not_loop(hazards):
    target = hazards("-no-pie", "-fno-pic")
    with Traced(target, "gate") as traced:
        program = read_link_map(traced.process, traced.engine.modules).modules[0]
        in_libc = [value for slot, value in slot_values(traced).items() if slot.owner.library == "glibc"]
        assert any(program.start <= value < program.end for value in in_libc)
        do(target, "libc", "initialised", "leak")
        assert traced.held().keys() == {"site_in_libc", "site_initialised", "site_leak"}


def test_a_library_is_not_written_to_before_it_is_relocated(hazards, library):
    target = hazards()
    with Traced(target, "gate") as traced:
        assert target.ask(f"load {library('-DSIZE=70', '-DSLOW')}") == "relocating"
        traced.until(lambda: PLUGIN in {module.name for module in traced.engine.modules.loaded})
        assert PLUGIN in {slot.owner.module.name for slot in slot_values(traced)} and PLUGIN not in patched(
            traced
        )
        assert target.ask("") == "ok"
        traced.until(lambda: PLUGIN in patched(traced))
        do(target, "plugin")
        assert traced.held()["site_plugin"] == (1, 70)


@pytest.mark.parametrize("engine", [pytest.param("gate", marks=pytest.mark.kernels), "uprobe"])
def test_libraries_come_and_go(hazards, library, monkeypatch, engine):
    # Emulated traps are so dear that even these few calls could be thinned.
    monkeypatch.setattr("tracer.engine.budget.QUIET_ALLOWANCE", 10.0)
    target = hazards()
    with Traced(target, engine) as traced:
        for size in (70, 900, 70):
            do(target, f"load {library(f'-DSIZE={size}')}")
            traced.until(lambda: follows_plugin(traced))
            do(target, "plugin", "unload")
            traced.until(lambda: PLUGIN not in {module.name for module in traced.engine.modules.loaded})
        assert traced.held()["site_plugin"] == (3, 1040)
        assert traced.says("came and went", PLUGIN) == (engine == "gate")
    do(target, "leak")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("linking", ["separate-code", "noseparate-code"])
def test_a_library_in_a_hole_of_the_program_is_not_taken_for_the_program(hazards, library, engine, linking):
    target = hazards("-no-pie", f"-Wl,-z,max-page-size=0x200000,-z,{linking},-z,norelro")
    do(target, f"load {library('-DSIZE=70', '-Wl,-Ttext-segment=0x500000')}")
    with Traced(target, engine) as traced:
        by_name = {module.name: module for module in traced.engine.modules.loaded}
        assert by_name["platform_hazards"].start < by_name[PLUGIN].start < by_name["platform_hazards"].end
        do(target, "plugin")
        assert traced.held() == {"site_plugin": (1, 70)} and traced.engine.blind_spots() == []
        assert all(stack.complete for _, _, stack in traced.sites(traced.engine.totals()))


def test_a_library_that_is_gone_before_it_can_be_patched_is_a_blind_spot(hazards, library):
    target = hazards()
    with Traced(target, "gate") as traced:
        traced.until(lambda: traced.engine.recorder.spot_check.calls().seen, "leak")
        do(target, f"load {library('-DSIZE=70')}", "plugin", "unload")
        traced.until(lambda: traced.says("a library that has gone again"))


@pytest.mark.parametrize("obstacle", ["budget", "refusal"])
def test_a_library_that_cannot_be_patched_is_a_blind_spot_until_it_is(
    hazards, library, monkeypatch, obstacle
):
    def refuse(*_):
        raise EngineUnavailable("The list is damaged.")

    monkeypatch.setattr("tracer.engine.gate.patcher._EAGER_SECONDS", 0.1)
    monkeypatch.setattr("tracer.engine.gate.patcher._RETRY_SECONDS", 0.1)
    target = hazards()
    with Traced(target, "gate") as traced:
        with monkeypatch.context() as meanwhile:
            if obstacle == "budget":
                meanwhile.setattr(type(traced.engine.budget.patching), "in_credit", False)
            else:
                meanwhile.setattr("tracer.engine.gate.patcher.require_link_map", refuse)
            do(target, f"load {library('-DSIZE=70')}")
            traced.until(
                lambda: traced.says(
                    "calls the allocator unseen", "budget" if obstacle == "budget" else "damaged"
                )
            )
        traced.until(lambda: traced.says("For a time"))
        assert PLUGIN in patched(traced)


def test_a_second_mapping_of_some_code_is_not_taken_for_a_library(hazards):
    target = hazards()
    do(target, "remap")
    with Traced(target, "gate") as traced:
        [copy] = [module for module in traced.engine.modules.loaded if not module.whole]
        assert (copy.name, copy.end - copy.start) == ("platform_hazards", 4096)
        assert traced.engine.blind_spots() == []


def test_dlopen_still_searches_the_callers_runpath(hazards, library):
    plugin = library("-DSIZE=70")
    target = hazards(f"-Wl,--enable-new-dtags,-rpath={plugin.parent}")
    with Traced(target, "gate"):
        do(target, f"load {plugin.name}", "plugin")


def test_a_library_in_a_namespace_of_its_own_is_a_blind_spot(hazards, library):
    target = hazards()
    with Traced(target, "gate") as traced:
        do(target, f"load-apart {library('-DSIZE=70')}")
        traced.until(lambda: traced.says(PLUGIN, "dlmopen"))
        do(target, "plugin", "unload")


def test_a_library_that_binds_to_another_allocator_is_left_with_it(hazards, library):
    target = hazards("-Wl,--no-as-needed", "-ljemalloc")
    with Traced(target, "gate") as traced:
        do(target, f"load-deep {library('-DSIZE=70')}")
        traced.until(lambda: traced.says(PLUGIN, "RTLD_DEEPBIND"))
        assert PLUGIN not in patched(traced)
        do(target, "plugin")


def test_a_malloc_that_the_loader_passes_over_is_not_taken_for_the_real_one(hazards, library):
    preloaded = library("-DALLOCATOR", "-Wl,--default-symver,-soname=libother.so")
    target = hazards(env=os.environ | {"LD_PRELOAD": str(preloaded)})
    with pytest.raises(EngineUnavailable, match="two mallocs"):
        Traced(target, "gate")
    with Traced(target) as traced:
        do(target, "leak")
        assert traced.held() == {"site_leak": (1, 100)}


@pytest.mark.parametrize(("request_", "site"), [("reuse", "site_reused"), ("merge", "site_merged")])
def test_frees_through_a_saved_pointer_are_not_a_leak(hazards, request_, site):
    target = hazards()
    do(target, "save")
    with Traced(target, "gate") as traced:
        do(target, *[request_, "leak"] * 10)
        traced.until(lambda: traced.held()[site].blocks <= 2)
        totals = traced.engine.totals()
        doubted = {name for name, index, _ in traced.sites(totals) if totals.frees_missed[index]}
        assert doubted == {site} and traced.says("freed unseen")
        assert traced.held()["site_leak"] == (10, 1000)


@pytest.mark.kernels
def test_calls_that_bypass_the_gate_are_a_blind_spot(hazards):
    target = hazards()
    do(target, "save")
    with Traced(target, "gate") as traced:
        traced.until(lambda: traced.says("bypassed the gate", "platform_hazards+0x"), "saved-malloc")


def test_the_audit_stops_in_a_storm_and_is_paid_for(hazards):
    target, calls = hazards(), 50_000_000
    do(target, "save")
    with Traced(target, "gate") as traced:
        check = traced.engine.recorder.spot_check
        traced.until(lambda: check.calls().seen, "leak")
        do(target, f"storm {calls}")
        hits = check.calls().seen
        do(target, f"storm {calls // 10}")
        assert 200 < hits == check.calls().seen < calls / 100
        traced.engine.steer()
        assert traced.engine.budget.spot_checks.spent >= 190 * traced.engine._probe_prices.trap_seconds


def test_the_gate_stops_being_watchful_in_a_busy_target_that_never_calls_malloc(hazards):
    with Traced(hazards(), "gate") as traced:
        [gate] = find_gates(traced.process)

        def mode():
            return traced.process.read_word(gate.start + layout.GATE_STATE_OFFSET) % 2**32

        traced.until(lambda: mode() == layout.GATE_WATCHFUL)
        traced.until(lambda: mode() == layout.GATE_ON, "callocs 100000")
        assert traced.engine.recorder.spot_check.calls().seen == 0


@pytest.mark.kernels
def test_timers_find_the_target_in_the_gate_and_count_no_other_process(hazards):
    target, bystander = hazards(), hazards()
    do(target, "save")
    with Traced(target, "gate", percent=100) as traced:  # at less, the gate would leave
        counts = traced.engine.recorder.counts
        traced.until(lambda: counts().ticks > 30, "storm 500000")  # which passes the gate by
        assert counts().ticks_in_gate <= 1
        traced.until(lambda: counts().ticks_in_gate > 10, "callocs 500000")
        ticks = counts().ticks
        do(bystander, "callocs 3000000")
        assert counts().ticks <= ticks + 1  # the target may not have been asleep yet


@pytest.mark.kernels
def test_a_pointer_copied_during_the_attach_outlives_it(hazards):
    target = hazards()
    with Traced(target, "gate") as traced:
        do(target, "save")
        gates = find_gates(traced.process)
    do(target, "saved-malloc", "reuse")
    with Traced(target, "gate") as traced:
        do(target, "saved-malloc", "reuse")
        assert find_gates(traced.process) == gates
        assert traced.held() == {"site_saved_malloc": (1, 130)}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "flags", [(), ("-static-libstdc++",), ("-ljemalloc",), ("-l:libtcmalloc_minimal.so.4",)], ids=str
)
def test_operator_new_can_still_throw(hazards, flags, engine):
    target = hazards(*flags, stderr=subprocess.DEVNULL)
    with Traced(target, engine):
        do(target, "throw", "throw")


def test_calls_that_fail_neither_thin_a_block_nor_count_as_blocks(hazards):
    target = hazards()
    with Traced(target, "gate", percent=100) as traced:
        for blocks in (1, 2, 3):
            do(target, "retry 1000")
            traced.engine.steer()
            traced.engine.steer()
            assert traced.held() == {"site_retried": (blocks, blocks << 26)}
        totals = traced.engine.totals()
        assert all(totals.exact[index] for _, index, _ in traced.sites(totals))


def test_an_unknown_allocator_is_traced_and_named(hazards, library):
    target = hazards(env=os.environ | {"LD_PRELOAD": str(library("-DALLOCATOR"))})
    with Traced(target, "gate") as traced:
        do(target, "leak", "initialised")
        assert traced.held() == {"site_leak": (1, 100), "site_initialised": (1, 110)}
        assert traced.says(PLUGIN, "does not know")


def test_the_resolver_of_an_ifunc_is_not_taken_for_malloc(hazards, library):
    environment = os.environ | {"LD_PRELOAD": str(library("-DALLOCATOR", "-DINDIRECT"))}
    target = hazards(env=environment, stderr=subprocess.DEVNULL)
    with pytest.raises(EngineUnavailable, match="picks its malloc by an ifunc"):
        Traced(target, "gate")
    with Traced(target) as traced:
        do(target, "leak", "throw")
        assert traced.says(PLUGIN, "ifunc")


def test_an_entry_point_that_is_not_hooked_is_a_blind_spot(hazards):
    target = hazards("-Wl,--no-as-needed,-u,mi_heap_malloc,-u,mi_malloc_size", "-lmimalloc")
    with Traced(target, "gate") as traced:
        assert traced.says("uses mi_heap_malloc, which")


def test_a_hidden_allocator_in_a_stripped_program_is_a_blind_spot(hazards):
    flags = ("-Wl,-u,mallocx,--exclude-libs=ALL", "-l:libjemalloc_pic.a", "-s")
    with Traced(hazards(*flags), "gate") as traced:
        assert traced.says("jemalloc linked in")


def test_a_stripped_static_program_is_refused_with_a_remedy(root, build, start, tmp_path):
    program = shutil.copy(build("platform_calls.c", "-fno-builtin", "-static", compiler="g++"), tmp_path)
    subprocess.run(["strip", program], check=True)
    with pytest.raises(EngineUnavailable, match="No malloc was found") as refusal:
        Traced(start(program))
    assert "symbol table" in refusal.value.remedy
