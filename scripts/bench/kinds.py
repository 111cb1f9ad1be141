#!/usr/bin/env python3
"""What the tracepoint adds to a system call, and what a Python frame adds to a sample. Needs root."""

from __future__ import annotations

import contextlib
import statistics
import subprocess
import sys
from collections.abc import Iterator

from tracer.engine.base import ALL_SIZES, Engine, Subject
from tracer.engine.choose import start_engine
from tracer.engine.exports import ExportsCache
from tracer.engine.resources.tracepoint import Tracepoint
from tracer.target.modules import Modules
from tracer.target.process import Process

ROUNDS = 15
TARGET = """import os, sys, time
def calls(count):
    began = time.thread_time()
    for _ in range(count):
        os.getppid()
    return (time.thread_time() - began) / count * 1e9
def allocate(depth):
    return allocate(depth - 1) if depth else sum(len(bytes(1000)) for _ in range(1000))
print(flush=True)
for line in sys.stdin:
    print(eval(line), flush=True)
"""


class Target(subprocess.Popen[str]):
    def __init__(self) -> None:
        super().__init__(
            [sys.executable, "-c", TARGET], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.stdout.readline()

    def ask(self, expression: str) -> float:
        print(expression, file=self.stdin, flush=True)
        return float(self.stdout.readline())


@contextlib.contextmanager
def traced(target: Target) -> Iterator[Engine]:
    with Process(target.pid) as process:
        subject = Subject(process, Modules(process), ExportsCache())
        with contextlib.closing(start_engine(subject, "uprobe", None, ALL_SIZES)) as engine:
            yield engine


def system_calls(engine: Engine, targets: dict[str, Target]) -> None:
    added: dict[str, list[float]] = {name: [] for name in targets}
    for _ in range(ROUNDS):
        without = {name: target.ask("calls(200_000)") for name, target in targets.items()}
        with contextlib.closing(Tracepoint(engine.recorder, engine.budget)) as tracepoint:
            tracepoint.steer(wanted=True)
            for name, target in targets.items():
                added[name].append(target.ask("calls(200_000)") - without[name])
    for name, figures in added.items():
        print(f"a system call of {name}: {statistics.median(figures):+.0f} ns")


def python_frames(engine: Engine, target: Target) -> None:
    def in_recorder(depth: int) -> int:
        before = int(engine.recorder.tallies["probe_nanoseconds"])
        target.ask(f"allocate({depth})")
        return int(engine.recorder.tallies["probe_nanoseconds"]) - before

    each = statistics.median((in_recorder(40) - in_recorder(0)) / 40 / 1000 for _ in range(ROUNDS))
    print(f"a Python frame in a sample: {each:+.0f} ns")


if __name__ == "__main__":
    with Target() as target, Target() as bystander, traced(target) as engine:
        system_calls(engine, {"the target": target, "another process": bystander})
        python_frames(engine, target)
