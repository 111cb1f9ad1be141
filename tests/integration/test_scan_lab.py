"""The scan on the real schedd."""

import statistics
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.scanning import scan

LOST_PER_CLUSTER = 5264
LEAKED_SIZES = {size + spare for size in (24, 520, 648, 4104) for spare in (0, 16)}


def test_a_busy_schedd_has_lost_nothing(lab):
    pid = lab.start()
    lab.load("fill", 3000)
    with ThreadPoolExecutor() as pool:
        load = pool.submit(lab.load, "throughput", 2)
        scans = 0
        while not scans or not load.done():
            before, scans = scan(pid), scans + 1
            assert (before["lost_bytes"], before["blind_spots"]) == (0, [])
        load.result()


def test_finds_the_leak_and_nothing_else(lab):
    shares = []
    for _ in range(3):  # how many blocks old pointers hide differs from heap to heap
        pid = lab.start()
        before = scan(pid)
        lab.load("factory", 200)
        after = scan(pid)
        lab.schedd("stop")
        shares.append((after["lost_bytes"] - before["lost_bytes"]) / (200 * LOST_PER_CLUSTER))
        assert after["lost_blocks"] <= 4 * 200
        assert {group["size"] for group in after["groups"]} <= LEAKED_SIZES
        assert after["indirect_bytes"] > 0.7 * after["lost_bytes"]
    assert statistics.median(shares) > 0.9
    assert 0.75 < min(shares) <= max(shares) < 1.02
