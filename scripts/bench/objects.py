#!/usr/bin/env python3
"""What tracing lines costs a Python program that mostly makes objects, and how true the figures are.

scripts/bench/objects.py [--python PYTHON] [--seconds 20] [--rounds 3] [--tools leaktop tracemalloc memray]

Two copies of the program run at once on one core, so that changes in the machine's speed hit both alike. One
is traced, and the figure is the ratio of their CPU times for the same work. The copies then swap roles. It
needs root, and `memray` needs that package in PYTHON. The tool `always` is leaktop with a window that never
closes.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.engines import Traced
from tests.support import Child
from tracer.engine.gate import objects
from tracer.model import Frame

# A service with a bounded cache and a hoard. A signal asks for its counts, so that its loop holds nothing
# else.
PROGRAM = """
import collections, signal, sys, time

class Event:
    def __init__(self, number):
        self.name = f"event-{number:040}"
        self.when = time.time()

def hoard(number):
    kept.append(b"%050d" % number)

def answer(*_):
    exec(sys.stdin.readline(), globals())
    print(number, time.process_time(), len(kept), flush=True)

signal.signal(signal.SIGUSR1, answer)
recent, kept, number = collections.deque(maxlen=20_000), [], 0
print("ready", flush=True)
while True:
    for number in range(number + 1, number + 201):
        recent.append(Event(number))
    hoard(number)
"""
INSIDE = {
    "tracemalloc": ("import tracemalloc; tracemalloc.start()", "tracemalloc.stop()"),
    "memray": (
        "import memray; null = memray.FileDestination('/dev/null', True, False); "
        "tracker = memray.Tracker(destination=null, trace_python_allocators=True); tracker.__enter__()",
        "tracker.__exit__(None, None, None)",
    ),
}
SETTLING_SECONDS, UPKEEP_SECONDS = 5, 0.1


def ask(copy: Child, statement: str = "") -> list[float]:
    """Gives its work, its CPU time and the size of its hoard."""
    copy.send(statement)
    copy.send_signal(signal.SIGUSR1)
    return list(map(float, copy.line().split()))


@contextlib.contextmanager
def leaktop(copy: Child) -> Iterator[Callable[[float], None]]:
    """Gives a function that keeps the engine going, as a run does."""
    with Traced(copy, "gate") as traced:
        engine, hoard_before = traced.engine, ask(copy)[2]
        engine.trace_objects()

        def keep_going(seconds: float) -> None:
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                time.sleep(UPKEEP_SECONDS)
                engine.watch()
                if time.monotonic() > engine.budget.settled_at + 1 or engine.is_urgent():
                    engine.steer()

        yield keep_going
        seen = sum(
            blocks
            for stack, blocks in zip(engine.recorder.stacks, engine.totals().live_blocks)
            if any(isinstance(frame, Frame) and frame.function == "hoard" for frame in stack.frames)
        )
        cost = engine.budget.cost()
        truth = ask(copy)[2] - hoard_before
        print(f"  hoard seen / true {seen / truth:.2f}; cost shown {1 + cost.added / cost.target:.3f}")


@contextlib.contextmanager
def tracing(tool: str, copy: Child) -> Iterator[Callable[[float], None]]:
    if tool in INSIDE:
        ask(copy, INSIDE[tool][0])
        yield time.sleep
        ask(copy, INSIDE[tool][1])
    elif tool == "untraced":
        yield time.sleep
    else:
        usual = objects._MOST_SHIFT
        objects._MOST_SHIFT = 0 if tool == "always" else usual
        with leaktop(copy) as keep_going:
            yield keep_going
        objects._MOST_SHIFT = usual


def ratio(tool: str, traced: Child, plain: Child, seconds: float) -> float:
    with tracing(tool, traced) as wait:
        wait(SETTLING_SECONDS if tool in ("leaktop", "always") else 0)
        before = ask(traced), ask(plain)
        wait(seconds)
        after = ask(traced), ask(plain)
    costs = [(end[1] - start[1]) / (end[0] - start[0]) for start, end in zip(before, after)]
    return costs[0] / costs[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    tools = ["leaktop", "always", "untraced", *INSIDE]
    parser.add_argument("--tools", nargs="+", choices=tools, default=["leaktop", *INSIDE])
    arguments = parser.parse_args()
    for tool in arguments.tools:
        if tool == "memray" and subprocess.run([arguments.python, "-c", "import memray"]).returncode:
            sys.exit(f"Install memray for {arguments.python}, or leave it out with --tools.")
        ratios = []
        for _ in range(arguments.rounds):
            copies = [Child([arguments.python, "-c", PROGRAM]) for _ in range(2)]
            try:
                for copy in copies:
                    assert copy.line() == "ready"
                    os.sched_setaffinity(copy.pid, [min(os.sched_getaffinity(0))])
                turns = [ratio(tool, *order, arguments.seconds) for order in (copies, copies[::-1])]
                ratios.append(math.sqrt(math.prod(turns)))
            finally:
                for copy in copies:
                    copy.end()
        print(f"{tool}: {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})", flush=True)


if __name__ == "__main__":
    main()
