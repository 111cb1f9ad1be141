#!/usr/bin/env python3
"""Measures for how long each of the gate engine's three stops holds a target. Needs root and gcc.

Usage: pause.py [THREADS=500]   a program that also times the gaps in its own running
       pause.py --schedd        the lab's schedd, under load

"helper" runs from the first thread's interrupt to the last one's release. "inside" is the longest gap that
one running thread saw; on a busy machine that includes other programs' turns, as the "idle" row shows.
"""

from __future__ import annotations

import collections
import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.support import ROOT, Child, compile_program
from tracer.engine.base import Subject
from tracer.engine.exports import ExportsCache
from tracer.engine.gate.detach import detach_gate
from tracer.engine.gate.mapping import map_gate
from tracer.engine.gate.patcher import Patcher
from tracer.engine.image import gate_image
from tracer.target.modules import Modules
from tracer.target.process import Process

ROUNDS = 20
Target = tuple[int, Callable[[], float]]  # its pid, and the longest gap since the last call


@contextlib.contextmanager
def clock_watcher(threads: str) -> Iterator[Target]:
    with Child([compile_program("safety_pauses.c"), threads]) as child:
        assert child.line() == "ready"
        yield child.pid, lambda: int(child.ask("")) / 1e6


@contextlib.contextmanager
def schedd() -> Iterator[Target]:
    lab = ROOT / "tests" / "condor"
    pid = int(subprocess.check_output([lab / "schedd", "start"]))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([lab / "load", "throughput", "1000"], **quiet):
        try:
            time.sleep(3)
            yield pid, lambda: 0.0
        finally:
            subprocess.run([lab / "schedd", "stop"], check=True, **quiet)


def measure(pid: int, gap: Callable[[], float]) -> dict[str, list[tuple[float, float]]]:
    pauses = collections.defaultdict(list)
    with Process(pid) as process:
        subject = Subject(process, Modules(process), ExportsCache())

        def patch() -> float:
            patcher.pause_seconds = 0
            patcher.patch()
            return patcher.pause_seconds

        def map_tables() -> float:
            patcher.pause_seconds = 0
            patcher.map_tables()
            return patcher.pause_seconds

        def detach() -> float:
            if patcher.tables:
                patcher.tables.close()
            return detach_gate(subject).pause_seconds

        patcher = Patcher(*subject)
        stops = {
            "map the gate": lambda: map_gate(process, gate_image().code, subject.modules.loaded)[1],
            "map its tables": map_tables,
            "patch slots": patch,
            "detach": detach,
            "idle": lambda: time.sleep(0.02) or 0.0,
        }
        for _ in range(ROUNDS):
            for name, stop in stops.items():
                gap()
                held = stop()
                time.sleep(0.01)  # until the thread has run again
                pauses[name].append((held, gap()))
    return pauses


def main() -> None:
    [argument] = sys.argv[1:] or ["500"]
    if argument != "--schedd" and not argument.isdigit():
        sys.exit(__doc__)
    with schedd() if argument == "--schedd" else clock_watcher(argument) as target:
        pauses = measure(*target)
    print(f"{'ms, of ' + str(ROUNDS):14}{'helper median':>15}{'worst':>8}{'inside median':>15}{'worst':>8}")
    for name, pairs in pauses.items():
        columns = ([1000 * seconds for seconds in column] for column in zip(*pairs))
        cells = (
            f"{statistics.median(each):15.2f}{max(each):8.2f}" if any(each) else " " * 23 for each in columns
        )
        print(f"{name:14}{''.join(cells)}")


if __name__ == "__main__":
    main()
