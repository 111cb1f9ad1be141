"""Python frames, descriptors and mappings, through the gate and quickly enough for an emulated kernel."""

import contextlib
import sys
from pathlib import Path

import pytest

from tests.engines import Traced
from tests.support import require
from tracer.engine.resources.ledgers import Descriptors
from tracer.engine.resources.watcher import Resources
from tracer.model import Frame
from tracer.target.process import Process

SCRIPT = """import mmap, os, sys
def leak():
    kept.append(bytearray(99_999))
    kept.append(os.pipe())
    kept.append(mmap.mmap(-1, 1 << 20))
    kept.append(bytes(40 << 20))
    kept.append([float(each) for each in range(50_000)])
kept = []
print("ready", flush=True)
for _ in sys.stdin:
    leak()
    print("done", flush=True)
"""


def test_descriptors_that_come_and_go_are_not_said_to_be_missed(start):
    source = "print('ready')\nwhile True: kept = [open('/dev/null') for _ in range(int(input()))]; print()"
    target = start(sys.executable, "-uc", source)
    with Process(target.pid) as process:
        ledger, missed = Descriptors(process), []
        for count in (2, 0, 2, 9):
            target.ask(count)
            ledger.poll(0, at_once=True)
            missed.append(ledger.missed)
    assert missed == [2, 0, 0, 9]


@pytest.mark.kernels
def test_a_script_is_blamed_by_line_for_each_kind(root, start):
    require(Path("/usr/bin/python3").exists(), "the distribution's Python")
    target = start("/usr/bin/python3", "-IS", "-c", SCRIPT)
    with Traced(target, "gate", 100_000) as traced:
        with contextlib.closing(Resources(traced.engine, from_the_start=True)) as resources:
            for _ in range(3):
                target.ask("")
            totals = resources.added_to(traced.engine.totals(), last=True)
            assert not resources.blind_spots()
        held = {}
        for stack, blocks, size in zip(traced.engine.recorder.stacks, totals.live_blocks, totals.live_bytes):
            lines = [(each.function, each.line) for each in stack.frames if isinstance(each, Frame)]
            if blocks and lines and not 0 < size < 99_999:
                held[(stack.kind, *lines)] = (blocks, size)
    # Lines 6 and 7 make malloc and Python map memory for themselves, which gets no site.
    assert {key: value for key, value in held.items() if key[0] != "heap" or key[1] == ("leak", 3)} == {
        ("heap", ("leak", 3), ("<module>", 11)): (3, 300_000),
        ("fd", ("leak", 4), ("<module>", 11)): (6, 0),
        ("mmap", ("leak", 5), ("<module>", 11)): (3, 3 << 20),
    }


def test_pythons_frame_stacks_are_mappings_like_any_other(root, start):
    source = """import sys, threading
def descend(depth):
    return descend(depth - 1) if depth else (arrived.release(), threading.Event().wait())
arrived = threading.Semaphore(0)
print("ready", flush=True)
for _ in sys.stdin:
    threading.Thread(target=descend, args=[200], daemon=True).start()
    print(arrived.acquire(), flush=True)
"""
    require(Path("/usr/bin/python3").exists(), "the distribution's Python")
    target = start("/usr/bin/python3", "-IS", "-c", source)
    with Traced(target, "gate", 100_000) as traced:
        with contextlib.closing(Resources(traced.engine, from_the_start=True)) as resources:
            assert [target.ask("") for _ in range(3)] == ["True"] * 3
            totals = resources.added_to(traced.engine.totals(), last=True)
        in_descend = [
            size
            for stack, size in zip(traced.engine.recorder.stacks, totals.live_bytes)
            if stack.kind == "mmap" and "descend" in {getattr(each, "function", "") for each in stack.frames}
        ]
    assert sum(in_descend) == 3 * (16 << 10)
