#!/usr/bin/env python3
"""Measures what a trace costs after a simulated day, when its tables are crowded. Needs root.

Two copies of the 1,000 surviving sites work in step on one core. Both leak, and with no budget to speak of
the trace records those blocks until its table is over half full. Its clock is then put forward by a day, in
steps, so that every history fills and every pace has settled. Then the copies are compared, at the default
budget, and again after the detach.
"""

from __future__ import annotations

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

DAY, STEPS = 86_400, 100
SHORT_STEP, SHORT_STEPS = 2, 50
CROWDED = 0.55  # of the table of blocks; from a half on, it fills only logarithmically
LEAKED_AT_ONCE = 10_000


class Clock:
    """Takes the place of time.monotonic, before leaktop is imported."""

    def __init__(self) -> None:
        self.ahead, self._real = 0.0, time.monotonic

    def __call__(self) -> float:
        return self._real() + self.ahead


time.monotonic = clock = Clock()

from tests.support import Child, compile_program  # noqa: E402
from tracer.engine.budget import DEFAULT_PERCENT  # noqa: E402
from tracer.session.loop import Session  # noqa: E402
from tracer.session.settings import Settings  # noqa: E402
from tracer.target.lookup import select  # noqa: E402
from tracer.target.process import Process  # noqa: E402


def ask_all(copies: list[Child], request: float) -> list[int]:
    for copy in copies:
        copy.send(request)
    return [int(copy.line().split()[1]) for copy in copies]


def ratio(copies: list[Child], seconds: int) -> float:
    """Of the CPU time for the same work."""
    with Process(copies[0].pid) as first, Process(copies[1].pid) as second:
        before = first.cpu_seconds(), second.cpu_seconds()
        steps = ask_all(copies, seconds)
        return (first.cpu_seconds() - before[0]) / steps[0] / ((second.cpu_seconds() - before[1]) / steps[1])


def age(session: Session, copies: list[Child]) -> None:
    engine = session._traces.main.engine
    while engine.recorder.fill() < CROWDED:
        if ended := session.latest().ended:
            sys.exit(f"The trace has ended: {ended}.")
        ask_all(copies, -LEAKED_AT_ONCE)
        time.sleep(0.3)
    engine.budget.percent = engine.budget.cap.percent = DEFAULT_PERCENT
    # The last steps are short. A long one would count as part of the last minute, and so raise the cap.
    for step in [DAY / STEPS] * STEPS + [SHORT_STEP] * SHORT_STEPS:
        clock.ahead += step
        time.sleep(0.15)
    while session._traces.main.scan:
        time.sleep(1)
    print(
        f"{engine.recorder.counts().live_samples:,} samples; the table is {engine.recorder.fill():.0%} full"
    )


def main(seconds: int) -> None:
    program = compile_program(Path(__file__).resolve().parent / "overhead" / "loops.cpp")
    command = [program, "survivors", 1]
    with Child(command) as traced, Child(command) as plain, ThreadPoolExecutor(1) as pool:
        copies = [traced, plain]
        for copy in copies:
            copy.line()
            os.sched_setaffinity(copy.pid, [0])
        ratio(copies, 4)  # until their heaps are full
        session = Session(select(str(traced.pid)), Settings(budget_percent=100_000), print)
        running = pool.submit(session.run)
        try:
            age(session, copies)
            began, own = time.monotonic(), time.process_time()
            measured = ratio(copies, seconds)
            own = (time.process_time() - own) / (time.monotonic() - began)
            cost, minute = session.latest().cost, session._traces.main.engine.budget.cap.minute
        finally:
            session.stop()
            running.result()
        untraced = ratio(copies, seconds)
        print(f"the target's CPU time: {measured / untraced:.4f}; the copies differ by {untraced - 1:.2%}")
        print(
            f"the cap counted {minute.added / minute.own:.2%}, {minute.passing / minute.own:.2%} for passing"
        )
        print(f"leaktop's own: {own:.2%} of a core; the gate was in for {cost.seen_share:.3%} of the day")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60)
    main(parser.parse_args().seconds)
