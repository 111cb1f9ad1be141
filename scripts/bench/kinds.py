#!/usr/bin/env python3
"""What the tracepoint adds to a system call, and what a Python frame adds to a sample. Needs root."""

from __future__ import annotations

import contextlib
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.engines import Traced
from tests.support import Child
from tracer.engine.base import Engine
from tracer.engine.resources.tracepoint import Tracepoint

ROUNDS = 15
TARGET = """import os, sys, time
def calls(count):
    began = time.thread_time()
    for _ in range(count):
        os.getppid()
    return (time.thread_time() - began) / count * 1e9
def allocate(depth):
    return allocate(depth - 1) if depth else sum(len(bytes(1000)) for _ in range(1000))
print("ready", flush=True)
for line in sys.stdin:
    print(eval(line), flush=True)
"""


def system_calls(engine: Engine, targets: dict[str, Child]) -> None:
    added: dict[str, list[float]] = {name: [] for name in targets}
    for _ in range(ROUNDS):
        without = {name: float(target.ask("calls(200_000)")) for name, target in targets.items()}
        with contextlib.closing(Tracepoint(engine.recorder.system_calls, engine.budget)) as tracepoint:
            tracepoint.steer(wanted=True)
            for name, target in targets.items():
                added[name].append(float(target.ask("calls(200_000)")) - without[name])
    for name, figures in added.items():
        print(f"a system call of {name}: {statistics.median(figures):+.0f} ns")


def python_frames(engine: Engine, target: Child) -> None:
    def in_recorder(depth: int) -> float:
        before = engine.recorder.counts().recorder_seconds
        target.ask(f"allocate({depth})")
        return (engine.recorder.counts().recorder_seconds - before) * 1e9

    each = statistics.median((in_recorder(40) - in_recorder(0)) / 40 / 1000 for _ in range(ROUNDS))
    print(f"a Python frame in a sample: {each:+.0f} ns")


def main() -> None:
    command = [sys.executable, "-c", TARGET]
    with Child(command) as target, Child(command) as bystander:
        assert target.line() == bystander.line() == "ready"
        with Traced(target, "uprobe") as traced:
            system_calls(traced.engine, {"the target": target, "another process": bystander})
            python_frames(traced.engine, target)


if __name__ == "__main__":
    main()
