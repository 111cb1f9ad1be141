"""Scans give on jemalloc what they give on glibc, however it was built, linked and set up."""

import json
import subprocess
import time

import pytest

from tests.heap_fuzz import jemalloc_records
from tests.scanning import (
    EAGER,
    JEMALLOCS,
    LINKED_JEMALLOC,
    NARROW_COPIES,
    check_owners_add_up,
    on_jemalloc,
    owner,
    scan,
    scans,
)
from tests.support import leaktop, require_tool
from tracer.heap import LiveMemory
from tracer.heap.allocators.jemalloc_state import has_jemalloc, read_globals
from tracer.heap.marking import Marking
from tracer.heap.memory.mappings import anonymous_ranges
from tracer.target.modules import Modules
from tracer.target.process import Process

pytestmark = pytest.mark.usefixtures("root")


def lost(result):
    assert result.blind_spots == ()
    return {(group.type, group.size): group.blocks for group in result.lost}


def check_graph(child, records=0):
    (lost_blocks, _, lost_bytes), (held_blocks, _, held_bytes) = (
        map(int, child.line().split()) for _ in range(2)
    )
    (result,) = scans(child.pid)
    assert result.blind_spots == ()
    # With no headers before them, a block can start just where a pointer to the end of something else leads.
    assert lost_blocks - 3 <= sum(group.blocks for group in result.lost) <= lost_blocks
    assert 0.99 * lost_bytes <= sum(group.bytes for group in result.lost) <= lost_bytes
    # The threads have tables of TLS, and libstdc++ has a reserve for exceptions.
    assert 0 <= result.live_blocks - lost_blocks - held_blocks <= 32 + records
    assert 0 <= result.live_bytes - lost_bytes - held_bytes <= 120_000


@pytest.mark.parametrize("version", JEMALLOCS)
@pytest.mark.parametrize(
    "options",
    ["", "tcache:false", "retain:false,dirty_decay_ms:0", "metadata_thp:always,dss:primary,narenas:1"],
)
def test_every_version(build, start, version, options):
    check_graph(start(build("scan_graph.c", EAGER), len(options), 3000, env=on_jemalloc(version, options)))


def test_with_its_profiler_on(build, start):
    options = "prof:true,lg_prof_sample:12,background_thread:true"
    child = start(build("scan_graph.c", EAGER), 1, 3000, env=on_jemalloc(options=options))
    check_graph(
        child, records=32
    )  # the profiler allocates some for each thread and each stack that it samples


@pytest.mark.parametrize("flags", [("-s",), ("-static", "-s")], ids=" ".join)
def test_linked_in_and_stripped(build, start, flags):
    check_graph(start(build("scan_graph.c", EAGER, *LINKED_JEMALLOC, *flags), 2, 3000, env=NARROW_COPIES))


@pytest.mark.parametrize("version", JEMALLOCS)
def test_agrees_with_its_own_statistics(build, start, version):
    """The blocks in the threads' caches and in one that the program made are neither in use nor lost."""
    child = start(build("scan_jemalloc.c", EAGER), env=on_jemalloc(version))
    (result,) = scans(child.pid)
    assert lost(result) == {(None, 3072): 50}
    assert not any(group.size == 1792 for group in result.census)
    (process,) = json.loads(leaktop("mem", child.pid, "--format", "json").stdout)["processes"]
    allocated, in_pages = map(int, child.ask("statistics").split())
    assert result.live_bytes == process["heap_in_use_bytes"] == pytest.approx(allocated, rel=0.01)
    assert process["heap_free_bytes"] == pytest.approx(in_pages - allocated, rel=0.05)
    assert result.overhead_bytes < 0.02 * allocated
    assert process["breakdown"]["anonymous_bytes"] < 1_000_000


def test_two_copies_beside_glibc(build, start):
    libraries = [on_jemalloc(version)["LD_PRELOAD"] for version in ("5.2", "5.3.1")]
    room_for_their_tls = NARROW_COPIES["GLIBC_TUNABLES"] + ":glibc.rtld.optional_static_tls=65536"
    child = start(build("scan_jemalloc.c", EAGER), *libraries, env={"GLIBC_TUNABLES": room_for_their_tls})
    (result,) = scans(child.pid)
    assert lost(result) == {(None, 3000): 50, (None, 3072): 100}


def test_types_and_files(build, start):
    (result,) = scans(start(build("scan_objects.cpp", EAGER), env=on_jemalloc()).pid)
    assert lost(result) == {
        ("shop::Receipt", 64): 5,
        (None, 1024): 5,
        ("FILE", 512): 5,
        ("shop::Ring<int>", 16): 3,
        ("shop::Ring<long>", 16): 3,
    }


@pytest.mark.parametrize(
    "way", ["timers", "shared", "code", "coroutine", "signal", "break", "dead-stack", "threads"]
)
def test_odd_roots(build, start, way):
    (result,) = scans(start(build("scan_hidden.c", EAGER), way, env=on_jemalloc()).pid)
    assert lost(result) == {(None, 2048): 30}


def test_moving_pointers_are_never_lost(build, start):
    results = list(scans(start(build("scan_mover.c", EAGER), env=on_jemalloc()).pid, 8))
    checked = [result for result in results if result.checked]
    assert len(checked) >= 7
    for result in checked:
        assert {group.size for group in result.lost} == {1280} and 8 <= result.lost[0].blocks <= 10


@pytest.mark.parametrize("version", JEMALLOCS)
@pytest.mark.parametrize("holders", [0, 64])
def test_a_thread_that_has_exited_neither_hides_a_loss_nor_makes_one(build, start, version, holders):
    child = start(build("scan_dead_thread.c", EAGER), holders, env=on_jemalloc(version, "narenas:1"))
    (result,) = scans(child.pid)
    assert lost(result) == {(None, 1280): 10}


def test_a_restless_program_keeps_its_owners(build, start):
    for result in scans(start(build("scan_restless.c", EAGER), env=on_jemalloc()).pid, 4):
        assert set(lost(result)) == {(None, 1024)}
        owners = {each.path[0]: each.blocks for each in reversed(result.owners)}
        nodes = next(group.blocks for group in result.census if group.size == 64)
        assert owners["stack_top"] + owners["queue"] > 0.8 * nodes


@pytest.mark.parametrize("version", JEMALLOCS)
def test_a_block_that_has_left_a_cache_since_the_sweep_holds_its_list(build, start, monkeypatch, version):
    child = start(build("scan_new_head.c", EAGER), "global", "threads", env=on_jemalloc(version))
    run, answers = Marking.run, []

    def crawl(_):
        """As on a busy host. The longer it takes to read the caches, the later they are read again."""
        time.sleep(0 if answers else 0.1)
        return True

    def push_first(marking, wide_labels):
        answers.append(child.ask("push"))
        run(marking, wide_labels)

    monkeypatch.setattr(Marking, "run", push_first)
    (result,) = scans(child.pid, keep_going=crawl)
    assert lost(result) == {(None, 1024): 1}
    assert [each.path for each in result.owners if each.blocks == 5000] == [("top",)]


def test_owners_are_those_on_glibc_and_a_core_has_them_too(build, start, tmp_path):
    require_tool("gcore")
    program = build("scan_holders.cpp", EAGER, "-rdynamic")
    on_glibc, child = scan(start(program).pid), start(program, env=on_jemalloc())
    live = scan(child.pid)
    check_owners_add_up(live)
    for each in on_glibc["owners"]:
        if each["container"]:
            found = owner(live, *each["path"])
            assert found["container"] == each["container"]
            assert found["blocks"] == pytest.approx(each["blocks"], rel=0.01)
    subprocess.run(["gcore", "-o", tmp_path / "core", str(child.pid)], check=True, capture_output=True)
    core = scan(tmp_path / f"core.{child.pid}")
    assert (core["owners"], core["census"], core["blind_spots"]) == (live["owners"], live["census"], [])


@pytest.mark.parametrize("victim", ["classes", "record"])
def test_a_damaged_one_is_a_blind_spot(build, start, victim):
    child = start(build("scan_graph.c", EAGER), 1, 500, env=on_jemalloc())
    with Process(child.pid) as process, LiveMemory(process, Modules(process).loaded) as memory:
        (module,) = (each for each in memory.modules if has_jemalloc(each.elf))
        (table,) = read_globals(memory, module, anonymous_ranges(memory.mappings())).tables
        process.write(table.address if victim == "classes" else jemalloc_records(memory)[-1] + 8, b"A" * 800)
    done = leaktop("scan", child.pid, "--format", "json", "--fail-on-leak")
    document = json.loads(done.stdout)
    assert done.returncode == 1 and document["lost_bytes"] is None
    assert document["blind_spot_codes"] == ["jemalloc-unread" if victim == "classes" else "heap-inconsistent"]
