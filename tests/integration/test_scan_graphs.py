"""Random object graphs: the scan against valgrind, and against what the program knows of itself."""

import functools
import os
import re
import subprocess
from typing import NamedTuple

import pytest

from tests.scanning import EAGER, LIBRARIES, for_any_glibc, on_glibc, scans
from tests.support import PATIENCE, require_tool
from tracer.heap import LiveMemory, scan_heap
from tracer.heap.memory import live
from tracer.target.modules import Modules
from tracer.target.process import Process

BLOCKS = 3000
THREADS = 4

pytestmark = pytest.mark.usefixtures("root")


class Known(NamedTuple):
    blocks: int
    asked: int
    usable: int


@pytest.fixture
def graph(build):
    return for_any_glibc(build, "scan_graph.c")


def check(child, start_another=None):
    """The scan finds just what the program lost. Gives the scan, and what is known to be lost.

    A heap at a low address lies where plain numbers point, such as a stack's size. One such heap in 200 is so
    hit in a lost block. Another process has its heap elsewhere.
    """
    lost, held = (Known(*map(int, child.line().split())) for _ in range(2))
    (result,) = scans(child.pid)
    if start_another and sum(group.blocks for group in result.lost) < lost.blocks:
        return check(start_another())
    assert result.blind_spots == ()
    assert lost.blocks > 100 and held.blocks > 100
    assert sum(group.blocks for group in result.lost) == lost.blocks
    # An aligned block that was mmapped counts with the padding before it.
    padding = 8192 * sum(group.blocks for group in result.census if group.size % 4096 == 4080)
    assert 0 <= sum(group.bytes for group in result.lost) - lost.usable <= padding
    # glibc has a tcache and a table of TLS for each thread.
    assert 0 <= sum(group.blocks for group in result.census) - lost.blocks - held.blocks <= 4 * THREADS
    extra = sum(group.bytes for group in result.census) - lost.usable - held.usable
    assert 0 <= extra <= padding + 2000 * THREADS
    assert sum(owner.bytes for owner in result.owners) == result.live_bytes - sum(
        group.bytes for group in result.lost
    )
    return result, lost


@pytest.mark.parametrize("seed", range(3))
def test_agrees_with_valgrind(graph, start, seed):
    require_tool("valgrind")
    result, lost = check(start(graph, seed, BLOCKS))
    high = "--aspace-minaddr=0x200000000"  # or else plain numbers pass for pointers
    command = [
        "valgrind",
        high,
        "--leak-check=full",
        "--undef-value-errors=no",
        graph,
        str(seed),
        str(BLOCKS),
    ]
    log = subprocess.run(command, input="", capture_output=True, text=True, timeout=PATIENCE).stderr
    rows = re.findall(r"(\w+) (?:lost|reachable): (\d+) bytes in (\d+) blocks", log.replace(",", ""))
    size, blocks = ({row[0]: int(row[column]) for row in rows} for column in (1, 2))

    indirect = sum(group.indirect_blocks for group in result.lost)
    # valgrind's verdict on a cycle depends on the order of its addresses.
    assert lost.blocks - indirect == pytest.approx(blocks["definitely"], rel=0.02)
    assert indirect == pytest.approx(blocks["indirectly"], rel=0.02)
    lost_bytes = sum(group.bytes for group in result.lost)
    assert lost_bytes == pytest.approx(size["definitely"] + size["indirectly"], rel=0.02)
    held_bytes = sum(group.bytes for group in result.census) - lost_bytes
    assert held_bytes == pytest.approx(size["still"] + size["possibly"], rel=0.03)


@pytest.mark.parametrize("glibc", LIBRARIES)
@pytest.mark.parametrize(
    "tunables",
    [
        "",
        "hugetlb=2",
        "tcache_count=0",
        "tcache_count=100",
        "tcache_max=100000",
        "arena_max=1",
        "mmap_threshold=4096",
    ],
)
def test_every_glibc(build, start, glibc, tunables):
    environment = os.environ | {"GLIBC_TUNABLES": tunables and f"glibc.malloc.{tunables}"}
    check(start(*on_glibc(glibc, build, "scan_graph.c"), len(glibc + tunables), BLOCKS, env=environment))


@pytest.mark.parametrize("flags", [("-static",), ("-static-pie",), ("-no-pie",)], ids=" ".join)
def test_every_way_of_linking(build, start, flags):
    start_one = functools.partial(start, build("scan_graph.c", EAGER, *flags), 7, BLOCKS)
    check(start_one(), start_another=None if "-static-pie" in flags else start_one)


@pytest.mark.parametrize("size", [120, 100_000])
def test_two_threads_read_the_same_heap(build, start, monkeypatch, size):
    child = start(build("scan_large.c"), 80, size, 0, 0, "shuffled")
    lost = int(child.ask("?").split()[0])
    monkeypatch.setattr(live, "_has_idle_core", lambda: True)
    with (
        Process(child.pid) as process,
        LiveMemory(process, Modules(process).loaded, is_awaited=True) as memory,
    ):
        assert memory.is_read_by_two_threads
        result = scan_heap(memory)
    assert result.blind_spots == ()
    assert sum(group.blocks for group in result.lost) == lost
    assert sum(group.blocks for group in result.census if group.size >= size) >= (80 << 20) // (size + 8)
