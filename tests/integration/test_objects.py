"""The gate samples Python's small objects by line, and leaves the interpreter as it was."""

import collections
import os
import signal
import struct
from pathlib import Path

import pytest

from tests import safety
from tests.engines import Traced
from tests.support import PROGRAMS, ROOT, require, sites_through, wait_until
from tracer.analysis.scans import Scans
from tracer.engine import layout
from tracer.model import Frame, Heap, Owner, TypeShare
from tracer.session.python_heap import PythonHeap
from tracer.target.cpython import VERSIONS

SCRIPT = PROGRAMS / "python_objects.py"
EVERY_CALL = 100_000  # a budget, in percent
EVENT_BYTES = 56


def python(version):
    path = Path("/usr/bin/python3") if version == "debian" else ROOT / "build/python" / version / "bin/python"
    require(path.exists(), f"Python {version}: run scripts/fetch-pythons")
    return path


@pytest.fixture
def service(root, start, monkeypatch):
    monkeypatch.setattr("tracer.engine.budget.QUIET_ALLOWANCE", 10.0)  # so that the window never closes
    return lambda version="3.12", **variables: start(python(version), SCRIPT, env=os.environ | variables)


def do(target, *requests):
    for request in requests:
        assert target.ask(request) == "ok", request


def hooked(traced, before):
    traced.engine.trace_objects()
    traced.until(lambda: traced.target.ask("allocators") != before)


def held(traced, column="live_blocks"):
    """The live blocks, by kind and by the innermost Python function and the text of its line."""
    totals, lines, found = traced.engine.totals(), SCRIPT.read_text().splitlines(), collections.Counter()
    for stack, blocks in zip(traced.engine.recorder.stacks, getattr(totals, column)):
        frame = next((frame for frame in stack.frames if isinstance(frame, Frame)), None)
        if blocks and frame and frame.file == str(SCRIPT):
            assert stack.complete
            found[stack.kind, frame.function, lines[frame.line - 1].strip()] += int(blocks)
    return found


def in_function(traced, function, kind=None):
    return sum(n for (its, name, _), n in held(traced).items() if name == function and kind in (None, its))


@pytest.mark.parametrize("version", ["oldest", *(f"3.{minor}" for minor in VERSIONS[1:]), "debian"])
def test_each_version_gives_the_line_and_is_left_as_it_was(service, version):
    target = service(version)
    do(target, "exercise", "keep 200", "drop")
    before, blocks = target.ask("allocators"), int(target.ask("blocks"))
    with Traced(target, "gate", EVERY_CALL) as traced:
        hooked(traced, before)
        do(target, "churn 100", "keep 50")
        assert held(traced)["object", "keep", "kept.append(Event())"] == 50
        assert not held(traced)["object", "churn", "Event()"]
        do(target, "drop")
        assert not in_function(traced, "keep", "object")
        do(target, "exercise")
        assert target.ask("in_child") == "True"
        assert not traced.says("object") and not traced.says("freed unseen")
    assert target.ask("allocators") == before
    assert abs(int(target.ask("blocks")) - blocks) < 100


def test_a_large_request_counts_once_even_if_it_is_shrunk(service):
    target = service()
    with Traced(target, "gate", EVERY_CALL) as traced:
        hooked(traced, target.ask("allocators"))
        do(target, "keep_large 20", "keep_shrunk 20")
        blocks, large, shrunk = (
            held(traced),
            "kept.append(bytes(1000))",
            "kept.append(os.read(reading, 4000))",
        )
        assert (blocks["heap", "keep_large", large], blocks["object", "keep_large", large]) == (20, 0)
        assert blocks["object", "keep_shrunk", shrunk] == 20
        assert blocks["heap", "keep_shrunk", shrunk] <= 1  # a block of the deque


@pytest.mark.parametrize("version", ["oldest", "3.13"])
def test_a_rare_line_is_sampled_beside_churn_of_the_same_objects(service, monkeypatch, version):
    monkeypatch.setattr("tracer.engine.budget.QUIET_ALLOWANCE", 0.002)
    monkeypatch.setattr("tracer.engine.gate.objects._CALL_SECONDS", 0)
    monkeypatch.setattr("tracer.engine.gate.presence.Presence.must_leave", lambda *_, **__: False)
    target = service(version)
    with Traced(target, "gate", 2) as traced:
        hooked(traced, target.ask("allocators"))
        line = "object", "rare_beside_churn", "kept.append(Event())"
        traced.until(lambda: held(traced, "live_samples")[line] >= 15, "rare_beside_churn 200000")
        # In one bucket with the churn, that would take 300,000 samples.
        assert traced.engine.recorder.counts().hits < 10_000


@pytest.mark.parametrize("version", ["oldest", "3.14"])
@pytest.mark.parametrize("tracemalloc_first", [True, False])
@pytest.mark.parametrize("stops_first", [True, False])
def test_beside_tracemalloc_in_any_order(service, version, tracemalloc_first, stops_first):
    target = service(version)
    before = target.ask("allocators")
    do(target, *["trace"] * tracemalloc_first)
    with Traced(target, "gate", EVERY_CALL) as traced:
        hooked(traced, before)
        do(target, "trace")
        seen = int(target.ask("traced_bytes"))
        do(target, "keep 50")
        assert in_function(traced, "keep", "object") == 50
        assert 50 * EVENT_BYTES <= int(target.ask("traced_bytes")) - seen < 100 * EVENT_BYTES
        do(target, "drop", *["untrace"] * stops_first)
        assert not in_function(traced, "keep", "object")
    do(target, "keep 10", "untrace", "exercise")
    assert target.ask("allocators") == before


def test_the_gate_leaves_the_table_by_itself_when_leaktop_and_its_guard_are_gone(service):
    target = service()
    before = target.ask("allocators")
    with Traced(target, "gate", EVERY_CALL) as traced:
        hooked(traced, before)
        do(target, "keep 50")
        for guard in wait_until(lambda: safety.guards_of(os.getpid()), "the guard"):
            os.kill(guard, signal.SIGKILL)
        wait_until(lambda: not safety.probes(target.pid), "the probes to go")
        do(target, "churn 1000")
        assert target.ask("allocators") == before
        do(target, "drop", "exercise")


def test_the_detach_restores_the_table_of_a_python_that_makes_no_call(service):
    target = service()
    with Traced(target, "gate", EVERY_CALL) as traced:
        hooked(traced, target.ask("allocators"))
        [gate], module = safety.gates(target.pid), traced.engine.recorder.interpreter.module

    data = b"".join(safety.read(target.pid, start, end - start) for start, end in module.spans)
    assert not any(gate.start <= word < gate.end for (word,) in struct.iter_unpack("<Q", data))


def test_a_busy_python_is_sampled_in_windows_that_stand_for_the_whole(service, monkeypatch):
    monkeypatch.setattr("tracer.engine.gate.objects.ObjectWindows._affordable_shift", lambda _: 2)
    monkeypatch.setattr("tracer.engine.gate.objects._PERIOD_SECONDS", 0.4)
    monkeypatch.setattr("tracer.engine.budget.QUIET_ALLOWANCE", 0.005)
    # Windows of that length cost more than the cap, which would send the gate away.
    monkeypatch.setattr("tracer.engine.gate.presence.Presence.must_leave", lambda *_, **__: False)
    target = service()
    with Traced(target, "gate", 2) as traced:
        do(target, "stay_busy")
        traced.engine.trace_objects()
        turns = iter(range(80))
        traced.until(lambda: next(turns, None) is None)
        truth, totals = int(target.ask("count_kept")), traced.engine.totals()
        assert truth / 2 < in_function(traced, "keep", "object") < truth * 2
        assert not any(
            exact and stack.kind == "object"
            for stack, exact in zip(traced.engine.recorder.stacks, totals.exact)
        )


def test_a_run_traces_lines_once_its_scans_show_that_pythons_heap_grows(service, attach):
    target = service()
    before, tracer = target.ask("allocators"), attach(target.pid)
    window = safety.gates(target.pid)[0].end + layout.offset_of(layout.GATE_STATE, "window")

    def calls_in_windows():
        do(target, "keep 20")
        return int.from_bytes(safety.read(target.pid, window, 4), "little")

    wait_until(lambda: calls_in_windows() > 2000, "the gate to stand in the table for a while")
    result = tracer.finish()
    assert result["scanned_at_seconds"] is not None
    assert "object" in {site["kind"] for site in sites_through(result, "keep")}
    assert target.ask("allocators") == before


@pytest.mark.parametrize("levels", [[None] * 30, [5000] * 30, [5000, 5400] * 15, [1000, *[5000] * 29]])
def test_a_heap_that_does_not_grow_is_not_hooked(levels):
    heap = PythonHeap()
    assert not any(heap.seems_to_grow(Heap(1.5 * scan, 0, 0), level, ()) for scan, level in enumerate(levels))


@pytest.mark.parametrize(("kind", "is_hooked"), [("Event", True), ("std::string", False)])
def test_a_slow_hoard_of_objects_is_hooked_while_garbage_makes_the_heap_swing(kind, is_hooked):
    heap, scans = PythonHeap(), Scans()
    for scan in range(8):
        hoard = Owner(("seen",), 9000 + 500 * scan, 90 + 5 * scan, types=(TypeShare(kind, 9000, 90),))
        judged = scans.add(Heap(1.5 * scan, 0, 0, (hoard,)))
        seems_to_grow = heap.seems_to_grow(judged, 1_000_000 * (5 - scan % 4), {"Event"})
    assert seems_to_grow == is_hooked


def test_debug_hooks_are_declined(service):
    target = service(PYTHONMALLOC="debug")
    with Traced(target, "gate") as traced:
        traced.engine.trace_objects()
        traced.until(lambda: traced.says("debug hooks"))
        do(target, "exercise")


def test_objects_that_come_from_malloc_are_not_counted_twice(service):
    target = service(PYTHONMALLOC="malloc")
    before = target.ask("allocators")
    with Traced(target, "gate", EVERY_CALL) as traced:
        traced.engine.trace_objects()
        traced.engine.watch()
        do(target, "keep 50")
        assert held(traced)["heap", "keep", "kept.append(Event())"] in (50, 51)  # and a block of the deque
        assert not in_function(traced, "keep", "object") and target.ask("allocators") == before


def test_the_uprobe_engine_says_that_it_cannot(service):
    with Traced(service(), "uprobe") as traced:
        traced.engine.trace_objects()
        assert traced.says("small objects", "--engine gate")
