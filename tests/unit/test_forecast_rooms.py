"""What is left under the limits of a cgroup of version 2, from files as the kernel writes them."""

import os

import pytest

from tracer.target import limits
from tracer.target.cgroups import Group
from tracer.target.process import Process

MB = 1 << 20


@pytest.mark.parametrize("swap_limit, swap_left", [(0, 0), (30 * MB, 20 * MB), ("max", 1000 * MB)])
def test_cache_and_reclaimable_slab_are_free_and_swap_counts_only_past_memory_high(
    tmp_path, monkeypatch, swap_limit, swap_left
):
    files = {
        "memory.max": 500 * MB,
        "memory.high": 400 * MB,
        "memory.current": 300 * MB,
        "memory.swap.max": swap_limit,
        "memory.swap.current": 10 * MB,
        "memory.stat": f"anon {240 * MB}\nactive_file {10 * MB}\ninactive_file {20 * MB}\n"
        f"slab_reclaimable {25 * MB}\nslab_unreclaimable {5 * MB}",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    host = {"MemTotal": 8000 * MB, "MemAvailable": 4000 * MB, "SwapFree": 1000 * MB}
    monkeypatch.setattr(limits, "groups_of", lambda *_: [Group(tmp_path, 2)])
    monkeypatch.setattr(limits, "host_memory", lambda: host)
    with Process(os.getpid()) as process:
        rooms = dict(limits.growth_rooms(process))
    assert [rooms[name] for name in ("memory.high", "cgroup", "host")] == [
        155 * MB,
        255 * MB + swap_left,
        4000 * MB + swap_left,
    ]
