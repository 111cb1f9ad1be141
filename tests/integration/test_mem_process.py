import ctypes.util
import json
import os
import re
import sys
from pathlib import Path

import pytest
from pytest import approx

from tests.support import Tracer, leaktop, require, wait_until
from tracer.accounting import breakdown
from tracer.footprint import Footprint
from tracer.heap.memory import live
from tracer.target import pagemap
from tracer.target.memory import read_memory, sizes
from tracer.target.modules import Modules
from tracer.target.process import Process

MIB = 1 << 20


@pytest.fixture
def shapes(root, build, start):
    return start(build("mem_shapes.c"))


def mem(pid, *options):
    done = leaktop("mem", pid, "--format", "json", *options)
    assert done.returncode == 0, done.stderr
    document = json.loads(done.stdout)
    (process,) = document["processes"]
    assert sum(process["breakdown"].values()) == process["resident_bytes"]
    return process | {"blind_spots": document["blind_spots"]}


def kernel(pid, name):
    return sizes(Path(f"/proc/{pid}/{name}").read_bytes())


def test_the_gate_is_shown_as_leaktops_own(shapes, attach):
    assert mem(shapes.pid)["breakdown"]["gate_bytes"] == 0
    attach(shapes.pid, "--no-scan")
    traced = mem(shapes.pid)
    assert traced["breakdown"]["gate_bytes"] > MIB and traced["breakdown"]["shared_bytes"] == 0
    assert not [each for each in traced["files"] if "leaktop" in each["path"].rpartition("/")[2]]


def test_each_kind_of_memory_is_found_where_it_was_put(shapes, tmp_path):
    (data := tmp_path / "data").write_bytes(b"x" * 5 * MIB)
    for request in ("private 7168", "shared 3072", "zeros 65536", f"file 5120 {data}", "threads 4"):
        shapes.ask(request)
    shapes.ask(f"reserve {150 << 20}")
    by_malloc = int(shapes.ask("blocks 10000"))
    process = mem(shapes.pid)
    parts = process["breakdown"]
    assert process["heap_in_use_bytes"] == approx(by_malloc, rel=0.01)
    assert parts["heap_in_use_bytes"] == approx(10_000 * 1000, rel=0.01)
    assert parts["heap_overhead_bytes"] == approx(10_000 * 8, rel=0.1)
    assert parts["anonymous_bytes"] == approx(7 * MIB, abs=MIB / 2)
    assert parts["stacks_bytes"] == approx(4 * MIB, abs=MIB / 4)
    assert parts["shared_bytes"] == 3 * MIB
    assert process["files"][0] == {"path": str(data), "resident_bytes": 5 * MIB}
    status, rollup = kernel(shapes.pid, "status"), kernel(shapes.pid, "smaps_rollup")
    assert (process["virtual_bytes"], process["swap_bytes"]) == (status["VmSize"], status["VmSwap"])
    assert process["resident_bytes"] == approx(rollup["Rss"], abs=MIB / 2)
    assert process["private_bytes"] == approx(rollup["Private_Clean"] + rollup["Private_Dirty"], abs=MIB / 2)
    assert "161 GB of it is only address space" in process["meaning"]
    assert "bytes_per_second" not in process


def test_the_target_is_neither_woken_nor_made_larger(shapes):
    for request in ("reserve 1048576", "touch 4096", "blocks 20000", "free", "threads 2"):
        shapes.ask(request)

    def state():
        status = Path(f"/proc/{shapes.pid}/status").read_text()
        switches = re.findall(r"ctxt_switches:\s+(\d+)|State:\s+(\w)|VmPTE:\s+(\d+)", status)
        return switches, kernel(shapes.pid, "smaps_rollup")["Anonymous"]

    wait_until(lambda: Path(f"/proc/{shapes.pid}/syscall").read_text().startswith("0 "), "it to read")
    before = state()
    assert mem(shapes.pid)["heap_free_bytes"] == approx(20_000_000, rel=0.03)
    assert state() == before


def test_both_ways_to_tell_private_from_shared_agree(shapes):
    for request in ("private 30720", "zeros 65536", "fork", "fork", "private 10240"):
        shapes.ask(request)
    with Process(shapes.pid) as process:
        rolled_up = pagemap.read_sharing(process, 0)
        walked = pagemap.read_sharing(process, 1 << 40)
    assert rolled_up == approx((10 * MIB, 20 * MIB), abs=MIB / 2)
    assert walked == approx(rolled_up, abs=MIB / 2)


def test_another_allocator_gives_null_and_says_why(root, build, start):
    require(library := ctypes.util.find_library("mimalloc"), "mimalloc")
    child = start(build("mem_shapes.c"), env={"LD_PRELOAD": library})
    child.ask("blocks 20000")
    process = mem(child.pid)
    assert process["heap_in_use_bytes"] is None and process["heap_free_bytes"] is None
    assert process["breakdown"]["anonymous_bytes"] > 20_000_000
    assert "mimalloc" in process["blind_spots"][0]
    assert "heap and other anonymous mappings" in leaktop("mem", child.pid).stdout


def test_a_target_that_is_partly_in_swap_is_read_only_on_request(shapes, monkeypatch):
    """A test must not turn swap on for the whole host, so cleared pages stand in for those in it."""
    shapes.ask("blocks 1000")
    monkeypatch.setattr(live, "read_memory", lambda process: read_memory(process)._replace(swap_bytes=4096))
    bare = Footprint(shapes.pid, "", "", 1, 0, 0, 4096)
    with Process(shapes.pid) as process:
        with live.LiveMemory(process, Modules(process).loaded) as memory:
            assert not memory.source().may_swap_in
        read, spots = breakdown.break_down(process, bare, True, lambda: True)
        (heap,) = (mapping for mapping in process.maps() if mapping.path == "[heap]")
        process.write(heap.start + 65536, bytes(8192))
        spared, (spot,) = breakdown.break_down(process, bare, False, lambda: True)
    assert spared.heap_in_use_bytes is None and "--swap-in" in spot.sentence
    assert read.heap_in_use_bytes == approx(1_000_000, rel=0.02) and not spots


def test_python_objects_are_told_from_the_heap(root, start):
    script = "kept = [bytes(200 + n % 2) for n in range(100_000)]; print('ready'); input()"
    process = mem(start(sys.executable, "-uc", script).pid)
    assert process["breakdown"]["python_arenas_bytes"] == approx(27_000_000, rel=0.15)
    assert "the line that makes them" in process["meaning"]


def test_an_exit_during_the_watch_still_gives_a_result(shapes, children):
    children.append(watcher := Tracer("mem", shapes.pid, "--duration", "1h", "--format", "json"))
    watcher.wait_for("watching")
    shapes.kill()
    result = watcher.result()
    assert result["ended"] == "the target exited"
    assert [(each["pid"], each["exited"]) for each in result["processes"]] == [(shapes.pid, True)]


def test_an_interrupt_ends_the_watch_with_the_whole_result(shapes, children):
    children.append(watcher := Tracer("mem", shapes.pid, "--duration", "1h", "--format", "json"))
    watcher.wait_for("watching")
    shapes.ask("blocks 5000")
    (process,) = watcher.finish()["processes"]
    assert process["change_bytes"] == approx(5_000_000, rel=0.1) and process["bytes_per_second"] > 0
    assert process["heap_in_use_bytes"] == approx(5_000_000, rel=0.01)


def test_hostile_names_stay_text(root, build, start, tmp_path):
    (program := tmp_path / "a\x1b]0;x\x07{0}").write_bytes(build("mem_shapes.c").read_bytes())
    program.chmod(0o755)
    child = start(program)
    for options in ([], ["--tree"]):
        output = leaktop("mem", child.pid, *options, env=os.environ | {"LC_ALL": "C"}).stdout
        assert "\x1b" not in output and "a\\x1b]0;x\\x07{0}" in output


@pytest.mark.parametrize("options", [[], ["--tree"]])
def test_no_such_target(options):
    done = leaktop("mem", "no-such-daemon", *options)
    assert done.returncode == 1 and "No running process" in done.stderr


def test_a_drained_queue_is_explained_as_free_space(lab):
    pid = lab.start()
    lab.load("fill", 5000)
    full = mem(pid)
    assert full["heap_in_use_bytes"] > 7_000_000 and "used again" not in full["meaning"]
    lab.load("drain")
    drained = mem(pid)
    assert drained["heap_in_use_bytes"] < 3_000_000 < 6_000_000 < drained["breakdown"]["heap_free_bytes"]
    text = " ".join(leaktop("mem", pid).stdout.split())
    assert "That part is used again" in text and "no leak" not in text
