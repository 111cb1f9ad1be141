"""No block is called lost for being held in an odd place, and no odd place hides a loss."""

import json
import os
import resource
import sys
from pathlib import Path

import pytest

from tests.scanning import EAGER, on_glibc, scan, scans
from tests.support import leaktop
from tracer.blind_spots.scan import HEAP_INCONSISTENT, MAIN_HEAP_LEFT_OUT
from tracer.heap import LiveMemory, scan_heap
from tracer.heap.allocators.glibc import Glibc
from tracer.heap.allocators.glibc_state import find_malloc
from tracer.heap.errors import HeapUnreadable
from tracer.heap.marking import Marking
from tracer.heap.native import NativeScan
from tracer.target.modules import Modules
from tracer.target.process import Process

pytestmark = pytest.mark.usefixtures("root")

LOST = {2008: 30}  # blocks, by usable size


def lost(document):
    return {group["size"]: group["blocks"] for group in document["groups"]}


@pytest.mark.parametrize(
    "way", ["timers", "shared", "code", "coroutine", "signal", "break", "dead-stack", "threads"]
)
def test_finds_the_losses_and_no_more(build, start, way):
    document = scan(start(build("scan_hidden.c", EAGER), way).pid)
    assert (lost(document), document["probable_bytes"], document["blind_spots"]) == (LOST, 0, [])


def test_shared_memory_is_not_faulted_into_the_target(build, start):
    child = start(build("scan_hidden.c", EAGER), "shared")
    scan(child.pid)
    assert "RssShmem:\t       0 kB" in Path(f"/proc/{child.pid}/status").read_text()


def test_what_an_io_uring_may_hold_is_only_probably_lost(build, start):
    document = scan(start(build("scan_hidden.c", EAGER), "io_uring").pid)
    assert lost(document)[2008] == 30 and document["probable_bytes"] == document["lost_bytes"]
    assert document["blind_spot_codes"] == ["io-uring-unread"]


@pytest.mark.parametrize("glibc", ["oldest", "newest"])
def test_the_stacks_of_exited_threads_hold_nothing(build, start, glibc):
    """The newest glibc's have no guard mappings, and merge with their neighbours."""
    child = start(*on_glibc(glibc, build, "scan_hidden.c"), "threads")
    assert lost(scan(child.pid)) == LOST


def test_mem_counts_stacks_that_have_no_guard_mappings(build, start):
    child = start(*on_glibc("newest", build, "scan_large.c"), 1, 120, 7, 3000)
    (process,) = json.loads(leaktop("mem", child.pid, "--format", "json").stdout)["processes"]
    assert process["breakdown"]["stacks_bytes"] == pytest.approx(7 * 3000 * 1024, rel=0.1)


@pytest.mark.parametrize("glibc", ["lab", "newest"])
def test_a_heap_in_several_stretches_is_read_whole(build, start, glibc):
    """With this setting, malloc maps the main heap piece by piece even where there are no huge pages."""
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=2"}
    child = start(*on_glibc(glibc, build, "scan_large.c"), 30, 120, 0, 0, env=environment)
    document = scan(child.pid)
    assert document["blind_spots"] == []
    assert lost(document) == {120: int(child.ask("lost?").split()[0])}


GAINS_A_STRETCH_FOR_EACH_LINE = """
import ctypes, sys
print("ready", flush=True)
for _ in sys.stdin:
    print([ctypes.CDLL(None).malloc(100_000) for _ in range(50)][0], flush=True)
"""


class AlwaysBehind(LiveMemory):
    """Has its child allocate more whenever the mappings have just been read."""

    child = None

    def mappings(self):
        mappings = super().mappings()
        self.child.ask("more")
        return mappings


def test_a_stretch_that_is_gained_during_the_scan_is_no_blind_spot(start, monkeypatch):
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=2"}
    child = start(sys.executable, "-c", GAINS_A_STRETCH_FOR_EACH_LINE, env=environment)
    monkeypatch.setattr(AlwaysBehind, "child", child)
    with Process(child.pid) as process, AlwaysBehind(process, Modules(process).loaded) as memory:
        result = scan_heap(memory)
    assert result.checked and MAIN_HEAP_LEFT_OUT.code not in [spot.code for spot in result.blind_spots]


def search_for_stretches(memory):
    """As after a walk that has met a gap. It is cut off once it has read the heap ten times."""
    malloc = find_malloc(memory)
    main, glibc = malloc.main_run(), Glibc(malloc)
    glibc._has_gap = True
    with NativeScan(memory, lambda read: read < 10 * (main.end - main.start)) as native:
        return glibc.lay_out(native, [])


def test_a_stretch_that_outgrows_its_mapping_during_the_search_is_found(build, start, monkeypatch):
    child = start(build("scan_growing.c"))
    last_block = int(child.line(), 16)
    monkeypatch.setattr(AlwaysBehind, "child", child)
    with Process(child.pid) as process, AlwaysBehind(process, Modules(process).loaded) as memory:
        (area,) = search_for_stretches(memory).areas
    assert area.start < last_block - 20_000_000 and last_block < area.end


def test_the_search_for_stretches_does_not_follow_a_broken_chain_again_from_each_chunk(build, start):
    child = start(build("scan_growing.c"))
    with Process(child.pid) as process, LiveMemory(process, Modules(process).loaded) as memory:
        process.write(int(child.line(), 16) - 8, bytes(8))
        with pytest.raises(HeapUnreadable) as error:
            search_for_stretches(memory)
    assert error.value.spot.code == HEAP_INCONSISTENT.code


@pytest.mark.parametrize("arguments", [[], ["reuse"]], ids=["given back", "written over"])
def test_a_heap_that_shrinks_during_a_scan_is_followed_without_waiting(build, start, monkeypatch, arguments):
    child, run = start(build("scan_shrinking.c", EAGER), *arguments), Marking.run

    def shrink_first(marking, wide_labels):
        assert child.ask("shrink") == "ok"
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        run(marking, wide_labels)
        # Each of its 100 dangling pointers has the allocator asked about a place whose chunks are gone.
        assert resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before < 100

    monkeypatch.setattr(Marking, "run", shrink_first)
    (result,) = scans(child.pid)
    assert result.blind_spots == ()
    assert [(group.size, group.blocks) for group in result.lost] == [(1000, 5)]


def test_a_scan_of_a_restless_program_settles_and_keeps_its_owners(build, start):
    child = start(build("scan_restless.c", EAGER))
    for result in scans(child.pid, 4):
        assert result.blind_spots == ()
        assert {group.size for group in result.lost} <= {1000, 1016} and result.lost[0].blocks >= 5
        owners = {owner.path[0]: owner.blocks for owner in reversed(result.owners)}
        nodes = next(group.blocks for group in result.census if group.size == 56)
        assert owners["stack_top"] + owners["queue"] > 0.8 * nodes
        assert owners["stack_top"] >= 20000 and owners["queue"] <= 20002


def scan_with_a_push(child):
    """The push comes when the sweep is some way into the heap's 64 MB."""
    answers = []

    def push_once(done):
        if done > 0.02 and not answers:
            answers.append(child.ask("push"))
        return True

    (result,) = scans(child.pid, keep_going=push_once)
    assert answers == ["ok"] and [(group.size, group.blocks) for group in result.lost] == [(1000, 1)]
    return result


def root_of_the_list(result):
    (path,) = (each.path for each in result.owners if each.blocks >= 5000)
    return path[0]


@pytest.mark.parametrize(("place", "name"), [("global", "top"), ("member", "holder"), ("stack", "stack")])
def test_a_block_made_in_free_space_ahead_of_the_sweep_holds_its_list(build, start, place, name):
    result = scan_with_a_push(start(build("scan_new_head.c", EAGER), place, "hole"))
    assert result.free_bytes > 64 << 20, "the picture is not torn"
    assert name in root_of_the_list(result)


def test_a_pointer_into_the_middle_of_such_a_block_keeps_its_list_from_being_lost(build, start):
    result = scan_with_a_push(start(build("scan_new_head.c", EAGER), "interior", "hole"))
    assert result.free_bytes > 64 << 20, "the picture is not torn"
    assert sum(each.blocks >= 5000 for each in result.owners) == 1


@pytest.mark.parametrize(("place", "name"), [("global", "top"), ("member", "holder"), ("link", "top")])
def test_a_block_made_in_anothers_place_behind_the_sweep_holds_its_list(build, start, place, name):
    result = scan_with_a_push(start(build("scan_new_head.c", EAGER), place, "reused"))
    assert any(group.size == 4088 for group in result.census), "the picture is not torn"
    assert name in root_of_the_list(result)
