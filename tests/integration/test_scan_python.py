"""The scan on each version of CPython: its census, its losses, and the names of its owners."""

import json
import os
import subprocess
from collections import Counter

import pytest
from pytest import approx

from tests.conftest import Lab
from tests.scanning import scans
from tests.support import ROOT, leaktop, require
from tracer.analysis.scans import Scans
from tracer.target import cpython
from tracer.views.document import rising_counts_document
from tracer.views.names import owner_name
from tracer.views.references import rising_counts

pytestmark = pytest.mark.usefixtures("root")
each_version = pytest.mark.parametrize("minor", cpython.VERSIONS)
HOLDERS, LOSSES = (ROOT / "tests" / "programs" / f"python_{name}.py" for name in ("holders", "losses"))
WAITING, STRAY = "cycles that wait for Python's collector", "stray Python objects"
USES_AN_EXTENSION = """import gc, importlib.machinery, sys
faulty = importlib.machinery.ExtensionFileLoader("faulty", sys.argv[1]).load_module()
class Subscriber:
    pass
class Stuck:
    def __init__(self):
        self.timer = faulty.Timer(self)
class Garbage:
    def __init__(self):
        self.itself, self.timer = self, faulty.Timer([faulty.Timer([])])
gc.disable()
index = faulty.Index()
for number in range(1001):
    Stuck(), Garbage()
    index.add(number), faulty.subscribe(Subscriber())
    faulty.describe(number), faulty.locate(number), faulty.encode(number)
print("ready", flush=True)
sys.stdin.read()
"""


def prefix(minor):
    folder = ROOT / "build" / "python" / ("oldest" if minor == 9 else f"3.{minor}")
    require((folder / "bin" / "python").exists(), f"Python 3.{minor}: run scripts/setup --tests")
    return folder


def python(minor):
    return prefix(minor) / "bin" / "python"


def scan_of(child, **options):
    (scan,) = scans(child.pid, **options)
    return scan


def by_type(groups):
    counts = Counter()
    for group in groups:
        counts[group.type] += group.blocks
    return counts


def held_by(scan, name):
    return by_type(share for owner in scan.owners if owner_name(owner.path) == name for share in owner.types)


@each_version
def test_offsets_are_those_of_the_headers(build, minor):
    headers = prefix(minor) / "include" / f"python3.{minor}"
    program = build("object_offsets.c", "-isystem", headers, "-isystem", headers / "internal")
    said = dict(map(str.split, subprocess.check_output(program, text=True).splitlines()))
    ours = cpython.object_offsets_of(minor).items()
    assert said == {name: str(offset) for name, offset in ours if offset != cpython.NO_OFFSET}


@each_version
def test_owners_have_the_names_that_the_code_uses(start, minor):
    scan = scan_of(start(python(minor), HOLDERS))
    expected = {
        "__main__.Tracker.registry": ("list", 1001),
        "__main__.tracker.seen": ("dict", 1002),
        "__main__.tracker.recent": ("collections.deque", 1003),
        "__main__.slotted.kept": ("set", 1004),
        "__main__.counter.history": ("list", 1005),
        "__main__.lookup": ("dict", 1006),
        "__main__.produce().backlog": ("list", 1007),
        "__main__.consume().pending": ("list", 1008),
        "__main__.errors": ("list", 1009),
        "__main__.tenants[].kept": ("list", 1010),
        "__main__.opened.log": ("list", 1011),
        "__main__.main().sessions": ("list", 1012),
        "__main__.disguised": ("list", 1013),
        "__main__.remember.__defaults__[]": ("dict", 1014),
        "__main__.guests[].number.logs[]": ("list", 1015),
        "__main__.serve().server.clients": ("list", 1016),
        "__main__.Server().clients": ("list", 1017),
    }
    found = {owner_name(owner.path): (owner.container, owner.elements) for owner in scan.owners}
    assert {name: found.get(name) for name in expected} == expected
    for name, (_, elements) in expected.items():
        kind = "ValueError" if name.endswith("errors") else "Item"
        assert held_by(scan, name)[kind] == approx(elements, rel=0.1), name
    assert not [name for name in found if "secret" in name]
    assert (scan.lost, scan.blind_spots) == ((), ())
    assert sum(owner.bytes for owner in scan.owners) == scan.live_bytes


@each_version
def test_the_census_agrees_with_the_interpreter(start, minor):
    child = start(python(minor), LOSSES)
    told = json.loads(child.ask("generated 3"))
    scan = scan_of(child, name_owners=False)
    counted = by_type(scan.census)
    assert {name: count for name, count in counted.items() if name and name.startswith("Made")} == told[
        "made"
    ]
    assert counted["function"] == told["functions"]
    # The interpreter also counts what is on its free lists, and not what it has from malloc directly.
    assert scan.live_blocks == approx(told["blocks"], rel=0.1)


@each_version
def test_forgotten_objects_are_lost_and_garbage_is_not(start, minor):
    child = start(python(minor), LOSSES)
    for kind in ("garbage", "leaves", "trees", "watched", "cycles", "buffers"):
        child.ask(f"{kind} 1000")
    child.ask("large 12")
    scan = scan_of(child, list_lost=True)
    lost = by_type(scan.lost)
    for name in ("Session", "bytearray", "Watched", "Tangle"):
        assert lost[name] == approx(1000, rel=0.05), name
    assert by_type(group for group in scan.lost if group.size == 128)["bytes"] == approx(1000, rel=0.05)
    assert by_type(group for group in scan.lost if group.size == 400)[None] == approx(1000, rel=0.05)
    # A block so large is easily hit by a stale pointer.
    assert by_type(group for group in scan.lost if group.size > 1 << 20)["bytes"] >= 8
    assert all(
        group.indirect_blocks > 0.95 * group.blocks for group in scan.lost if group.type == "bytearray"
    )
    assert lost["bytes"] < 1020  # those of code objects are alike, and held
    assert lost["Knot"] < 10  # a stale pointer in a lost block may lead to one
    assert held_by(scan, WAITING)["Knot"] == approx(1000, rel=0.1)  # stale pointers hold the rest
    fates = scan.lost_blocks
    assert {fates.type_names[index] for index in fates.python_types} >= {"bytes", "Session"}


def test_the_newest_container_has_its_name_in_debians_python(start):
    require((Lab.directory / "done" / "bindings").exists(), "the lab: run tests/condor/setup")
    script = "import os; kept = [os.urandom(2_000_000)]; os.write(1, b'ready\\n'); os.read(0, 1)"
    child = start("chroot", Lab.directory / "root", "python3", "-c", script)
    largest = max(scan_of(child).owners, key=lambda owner: owner.bytes)
    assert owner_name(largest.path) == "__main__.kept"


@pytest.mark.parametrize("minor", [9, 10, 13])  # each has it in another place
def test_the_filling_of_the_cache_of_attribute_names_is_no_growth(start, minor):
    child = start(python(minor), LOSSES)
    before = scan_of(child)
    child.ask("names 20000")
    child.ask("clear 1")
    after = scan_of(child)
    filled = [sum(owner.bytes - owner.spare_bytes for owner in scan.owners) for scan in (before, after)]
    assert filled[1] - filled[0] < (after.live_bytes - before.live_bytes) / 5
    bounded = [sum(owner.bounded_blocks for owner in scan.owners) for scan in (before, after)]
    assert bounded[1] - bounded[0] > (after.live_blocks - before.live_blocks) * 4 / 5


@each_version
def test_a_suspended_frame_holds_only_what_is_on_its_stack_now(start, minor):
    child = start(python(minor), LOSSES)
    child.ask("suspended 1000")
    scan = scan_of(child)
    (owner,) = (owner for owner in scan.owners if owner.path == ("__main__", ".kept"))
    assert "Knot" not in by_type(owner.types) and held_by(scan, WAITING)["Knot"] == approx(1000, rel=0.1)
    assert owner.blocks >= 4 * 1000 and not scan.lost  # a generator, an iterator, a sequence and its item


def test_paths_cross_between_python_and_an_extension_and_its_losses_are_found(start, build):
    headers = prefix(12) / "include" / "python3.12"
    extension = build("faulty_extension.cpp", "-shared", "-fPIC", "-isystem", headers)
    scan = scan_of(start(python(12), "-c", USES_AN_EXTENSION, extension))
    owners = {owner.path: owner for owner in scan.owners}
    assert owners["__main__", ".index"].blocks == approx(2 * 1001, rel=0.02)  # a node and a string for each
    assert held_by(scan, "subscribers")["Subscriber"] == 1001
    lost = by_type(scan.lost)
    assert (lost["str"], lost["tuple"]) == (approx(1001, rel=0.1), approx(1001, rel=0.1))
    assert (lost["Stuck"], lost["faulty.Timer"]) == (approx(1001, rel=0.1), approx(1001, rel=0.1))
    assert lost["Garbage"] < 50 and held_by(scan, WAITING)["faulty.Timer"] == approx(2002, rel=0.1)
    assert by_type(group for group in scan.lost if group.size == 304)[None] == approx(1001, rel=0.05)


def test_one_offs_do_not_fail_a_check_and_a_leak_does(start):
    child = start(python(12), LOSSES)
    child.ask("trees 50")
    child.ask("garbage 1000")
    assert held_by(scan_of(child), STRAY)["Session"] >= 40
    assert leaktop("scan", child.pid, "--fail-on-leak").returncode == 0
    child.ask("trees 500")
    child.ask("generated 1")
    done = leaktop("scan", child.pid, "--fail-on-leak", "--format", "json")
    assert done.returncode == 3
    assert ["__main__", "kept"] in [owner["path"] for owner in json.loads(done.stdout)["owners"]]
    assert ("Session", "python") in {
        (each["type"], each["language"]) for each in json.loads(done.stdout)["groups"]
    }


def test_objects_in_mallocs_heap_are_known_too(start):
    child = start(python(11), LOSSES, env=os.environ | {"PYTHONMALLOC": "malloc"})
    child.ask("trees 1000")
    scan = scan_of(child)
    assert by_type(scan.lost)["Session"] == approx(1000, rel=0.05)
    assert (scan.small_object_bytes, scan.blind_spots) == (0, ())


@pytest.mark.parametrize(
    ("minor", "allocator", "code"),
    [
        (8, "pymalloc", "python-objects-unread"),
        ("14t", "mimalloc", "python-objects-unread"),
        (12, "debug", "python-objects-elsewhere"),
        (13, "mimalloc", "python-objects-elsewhere"),
    ],
)
def test_objects_that_cannot_be_read_are_a_blind_spot(start, minor, allocator, code):
    child = start(python(minor), LOSSES, env=os.environ | {"PYTHONMALLOC": allocator})
    child.ask("garbage 1000")
    scan = scan_of(child)
    # mimalloc's memory lies outside every heap that is walked, which is a blind spot of its own.
    spots = [spot for spot in scan.blind_spots if (allocator, spot.code) != ("mimalloc", "mostly-unjudged")]
    assert [(spot.code, spot.could_hide_leak) for spot in spots] == [(code, True)]
    assert sum(group.blocks for group in scan.lost) < 10


def test_a_count_that_keeps_rising_is_reported(start):
    child, compared = start(python(13), LOSSES), Scans()
    for second in range(0, 60, 5):
        child.ask("references 300")
        child.ask("watched 30")  # the count of their class rises too, and so do the pointers to it
        heap = compared.add(scan_of(child).as_heap(second))
    (found,) = rising_counts_document(heap)
    assert found == {
        "object": "the Settings __main__.settings",
        "references": approx(3600, abs=10),
        "per_second": approx(60),
    }
    assert rising_counts(heap)[1][0].endswith("references more than pointers, +216,000 an hour")
