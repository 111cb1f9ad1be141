"""The scan on the real schedd."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.scanning import check_owners_add_up, on_jemalloc, scan

LOST_PER_CLUSTER = 5264
LEAKED_SIZES = {size + spare for size in (24, 520, 648, 4104) for spare in (0, 16)}
LEAKED_CLASSES = (16, 512, 640, 4096)  # of jemalloc


def test_finds_the_leak_and_nothing_else(lab):
    pid = lab.start()
    lab.load("fill", 3000)
    with ThreadPoolExecutor() as pool:
        load = pool.submit(lab.load, "throughput", 2)
        scans = 0
        while not scans or not load.done():
            before, scans = scan(pid), scans + 1
            assert (before["lost_bytes"], before["blind_spots"]) == (0, [])
        load.result()

    lab.schedd("stop")
    pid = lab.start()
    before = scan(pid)
    lab.load("factory", 200)
    after = scan(pid)
    assert after["lost_bytes"] - before["lost_bytes"] == pytest.approx(200 * LOST_PER_CLUSTER, rel=0.1)
    assert after["lost_blocks"] <= 4 * 200
    assert {group["size"] for group in after["groups"]} <= LEAKED_SIZES
    assert after["indirect_bytes"] > 0.7 * after["lost_bytes"]


def owner_of(document, type_name):
    """The owner that has the most blocks of the type, and how many."""
    counts = (
        (each["blocks"], index)
        for index, found in enumerate(document["owners"])
        for each in found["types"]
        if each["type"] == type_name
    )
    blocks, index = max(counts)
    return document["owners"][index], blocks


def after_mixed_loads(lab):
    lab.schedd("stop")
    pid = lab.start()
    lab.load("throughput")
    lab.load("factory", 60)
    lab.load("fill", 10000)
    document = scan(pid)
    return document, document["lost_bytes"] / (60 * LOST_PER_CLUSTER)


def test_names_the_owners_after_mixed_loads(lab):
    document, share_found = after_mixed_loads(lab)
    if share_found < 0.8:  # where stale pointers fall is chance, and now and then they hide more than a fifth
        document, share_found = after_mixed_loads(lab)
    check_owners_add_up(document)
    assert 0.8 <= share_found <= 1.1
    assert owner_of(document, "JobQueueJob")[1] >= 9500
    assert "ClassAdCache" in " ".join(owner_of(document, "classad::CacheEntry")[0]["path"])
    assert ["SecMan::m_default_session_cache"] in [each["path"] for each in document["owners"]]


def test_finds_the_leak_under_a_preloaded_jemalloc(lab, monkeypatch):
    shutil.copy(on_jemalloc("5.3.1")["LD_PRELOAD"], lab.directory / "root/tmp/libjemalloc.so.2")
    monkeypatch.setenv("SCHEDD_WRAPPER", "env LD_PRELOAD=/tmp/libjemalloc.so.2")
    pid = lab.start()
    before = scan(pid)
    assert (before["lost_bytes"], before["blind_spots"]) == (0, [])
    lab.load("factory", 200)
    after = scan(pid)
    found = {group["size"]: group["blocks"] for group in after["groups"]}
    assert found.keys() == set(LEAKED_CLASSES) and max(found.values()) <= 200
    assert found[16] >= 185 and found[640] >= 185
    # Stale pointers hit the largest blocks most, and by chance: they hide 12% of the bytes, give or take 4%.
    assert after["lost_bytes"] >= 0.7 * 200 * sum(LEAKED_CLASSES)
