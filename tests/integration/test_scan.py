"""`leaktop scan`, and `--scan`, on programs whose losses are known."""

import ctypes
import json
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.scanning import EAGER, scan, scans
from tests.support import LEAKTOP, ROOT, Tracer, leaktop, sites_through, wait_until

pytestmark = pytest.mark.usefixtures("root")

MOVING_SCANS = int(os.environ.get("LEAKTOP_MOVING_SCANS", 10))
PTRACE_SEIZE, SYS_BPF = 0x4206, 321
LOST_AT_FIRST = {
    ("shop::Receipt", 56): (5, 0),
    (None, 1000): (5, 5),
    ("FILE", 472): (5, 0),
    ("shop::Ring<int>", 24): (3, 2),
    ("shop::Ring<long>", 24): (3, 2),
}


@pytest.fixture
def objects(build, start):
    return start(build("scan_objects.cpp", EAGER))


def lost(document):
    return {
        (group["type"], group["size"]): (group["blocks"], group["indirect_blocks"])
        for group in document["groups"]
    }


@pytest.mark.parametrize("flags", [("-s",), ("-fno-rtti",), ("-D_GLIBCXX_USE_CXX11_ABI=0",)], ids=" ".join)
def test_lists_what_is_lost_by_type(build, start, flags):
    """Nothing that is held awkwardly is among it, nor are the standard streams' buffers."""
    child = start(build("scan_objects.cpp", EAGER, *flags))
    document = scan(child.pid)
    assert lost(document) == LOST_AT_FIRST
    assert document["blind_spots"] == []
    assert (document["lost_blocks"], document["lost_bytes"]) == (21, 5 * (56 + 1000 + 472) + 6 * 24)
    assert (document["indirect_bytes"], document["probable_bytes"]) == (5000 + 4 * 24, 0)
    census = {group["type"]: group["blocks"] for group in document["census"]}
    assert (census["shop::Entry"], census["FILE"], census["shop::Article"]) == (5, 6, 1)
    assert document["live_bytes"] == sum(group["bytes"] for group in document["census"])
    assert child.ask("more") == "done"


def test_shows_contents_only_when_asked(objects):
    plain = leaktop("scan", objects.pid, "--fail-on-leak")
    assert plain.returncode == 3 and "shop::Receipt" in plain.stdout and "in 21 blocks" in plain.stdout
    assert "hunter2" not in plain.stdout + plain.stderr
    assert b"hunter2".hex() not in json.dumps(scan(objects.pid))
    assert "hunter2" in leaktop("scan", objects.pid, "--contents").stdout


def test_a_trace_gains_holders_and_origins(objects, attach):
    tracer = attach(objects.pid, "--scan", "--engine", "uprobe")
    for _ in range(3):
        assert objects.ask("more") == "done"
    document = tracer.finish()

    def reachability(function, allocator):
        (site,) = (each for each in sites_through(document, function) if each["allocator"] == allocator)
        return site["reachability"]

    assert reachability("lose_receipt", "operator new")["directly_lost_bytes"] == 15 * 56
    assert reachability("lose_receipt", "calloc")["indirectly_lost_bytes"] == 15 * 1000
    assert reachability("lose_file", "fopen")["lost_blocks"] == 15
    entries = reachability("add_entry", "operator new")
    assert (entries["lost_blocks"], entries["type"]) == (0, "shop::Entry")
    assert entries["held_by"] == ["shop::registry", "entries"]
    assert reachability("add_to_list", "calloc")["held_by"] == ["the stack of the main thread"]

    earlier = {group["type"]: group for group in document["lost_earlier"]}
    assert {name: group["blocks"] for name, group in earlier.items()} == {
        name: blocks for (name, _), (blocks, _) in LOST_AT_FIRST.items()
    }
    for name, function in (("shop::Receipt", "lose_receipt"), ("FILE", "lose_file")):
        assert earlier[name]["likely_site_id"] in [site["id"] for site in sites_through(document, function)]
    assert earlier["shop::Ring<int>"]["likely_site_id"] is None


@pytest.mark.parametrize("library", ["libtcmalloc_minimal.so.4", "libmimalloc.so.2"])
def test_other_allocators_are_not_checked(build, start, library):
    child = start(build("scan_graph.c", EAGER), 1, 300, env=os.environ | {"LD_PRELOAD": library})
    done = leaktop("scan", child.pid, "--format", "json", "--fail-on-leak")
    document = json.loads(done.stdout)
    assert done.returncode == 1 and document["lost_bytes"] is None
    assert document["blind_spots"][0].startswith("Reachability was not checked")
    assert library.partition(".")[0] in document["blind_spots"][0]


def test_a_python_program(start):
    program = """if True:
        import ctypes, json, sqlite3, sys, threading
        kept = [json.loads(json.dumps({"text": "x" * n, "list": [0] * n})) for n in range(600)]
        database = sqlite3.connect(":memory:")
        database.execute("create table t as select randomblob(100000)")
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        calloc = ctypes.CDLL(None).calloc
        calloc.restype = None
        print("ready", flush=True)
        for line in sys.stdin:
            for _ in range(100):
                calloc(1, 70008)
            print("done", flush=True)
    """
    child = start(sys.executable, "-c", program)
    before = scan(child.pid)
    assert before["lost_bytes"] < before["live_bytes"] / 200
    child.ask("leak")
    first = scan(child.pid)["groups"][0]
    assert first["size"] == 70008 and 60 <= first["blocks"] <= 100  # its own pools hold old pointers


def test_moving_pointers_are_never_lost(build, start):
    child = start(build("scan_mover.c", EAGER))
    checked = 0
    for result in scans(child.pid, MOVING_SCANS):
        if result.checked:
            checked += 1
            assert {group.size for group in result.lost} == {1208}
            assert 8 <= result.lost[0].blocks <= 10
    assert checked >= 0.9 * MOVING_SCANS


def test_progress_and_an_interrupt(build, start, children):
    child = start(build("scan_large.c"), 200, 56, 2, 1, "shuffled")
    shares = []
    (result,) = scans(child.pid, keep_going=lambda share: shares.append(share) or len(shares) <= 30)
    assert [spot.code for spot in result.blind_spots] == ["scan-interrupted"]
    assert shares == sorted(shares) and 0 < shares[-1] < 1

    # The signal comes while leaktop stands still in the walk, however fast the machine is.
    children.append(tracer := Tracer("scan", child.pid, "--format", "json"))
    wait_until(lambda: "libheap" in Path(f"/proc/{tracer.pid}/maps").read_text(), "the walk")
    for number in (signal.SIGSTOP, signal.SIGINT, signal.SIGCONT):
        tracer.send_signal(number)
    document = tracer.result()
    assert document["lost_bytes"] is None and "interrupted" in document["blind_spots"][0]
    assert child.ask("alive?")


def test_a_stopped_target_stays_stopped(objects):
    objects.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, objects.pid, os.WSTOPPED)
    assert lost(scan(objects.pid)) == LOST_AT_FIRST
    wait_until(lambda: "T (stopped)" in Path(f"/proc/{objects.pid}/status").read_text(), "the stop")


def test_under_a_debugger_the_losses_are_certain_only_with_bpf(objects, build, start):
    wait_until(lambda: "S (sleeping)" in Path(f"/proc/{objects.pid}/status").read_text(), "its sleep")
    assert ctypes.CDLL(None).ptrace(PTRACE_SEIZE, objects.pid, 0, 0) == 0
    document = scan(objects.pid)
    assert lost(document) == LOST_AT_FIRST and not document["blind_spots"]

    command = [*LEAKTOP, "scan", objects.pid, "--format", "json"]
    document = json.load(start(build("platform_denying.c"), SYS_BPF, *command, ready=False, cwd=ROOT).stdout)
    assert lost(document) == LOST_AT_FIRST and document["probable_bytes"] == document["lost_bytes"]
    assert document["blind_spot_codes"] == ["registers-unread"]
    assert "being debugged" in document["blind_spots"][0]


@pytest.mark.parametrize(
    "way", ["start nodes", "middle nodes", "start array", "middle array", "heirs array", "list array"]
)
def test_old_pointers_do_not_condemn_what_is_held(build, start, way):
    (result,) = scans(start(build("scan_recycled.c", EAGER), way).pid)
    assert {group.size for group in result.lost} <= {392, 408}
    blocks = sum(group.blocks for group in result.lost)
    assert (270 if way.endswith("array") else 10) <= blocks <= 300


def test_what_only_probably_lost_blocks_hold_is_probably_lost_too(build, start):
    (result,) = scans(start(build("scan_recycled.c", EAGER), "start array owners").pid)
    jobs, notes = (
        sum(group.blocks for group in result.lost if group.size in sizes)
        for sizes in ({392, 408}, {3000, 3016})
    )
    assert 270 <= notes <= jobs <= 300
    assert sum(group.probable_blocks * group.size for group in result.lost) > 20 * 3000


def test_run_scans_at_the_end(build):
    program = build("scan_objects.cpp", EAGER)
    done = leaktop("run", "--format", "json", "--fail-on-leak", "--", program, input="more\n")
    assert done.returncode == 3, done.stderr
    sites = sites_through(json.loads(done.stdout), "lose_receipt")
    assert sum(site["reachability"]["lost_blocks"] for site in sites) == 20
