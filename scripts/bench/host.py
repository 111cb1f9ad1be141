#!/usr/bin/env python3
"""What leaktop's two tracepoints cost a process that is not traced. Needs root, and an otherwise idle host.

The kernel runs both for every process. So the bystander takes turns with and without them, and is compared
with itself.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.engines import Traced
from tests.support import Child, compile_program
from tracer.engine.resources.tracepoint import Tracepoint

UPKEEP_SECONDS = 0.1  # as in a run that watches system calls
BATCH = "call 100000"  # some 10 ms


def timers(target: Child, bystander: Child, pairs: int) -> None:
    ratios = []
    for _ in range(pairs):
        without = float(bystander.ask("sleep 3000"))
        with Traced(target, "gate"):
            ratios.append(float(bystander.ask("sleep 3000")) / without)
    low, middle, high = statistics.quantiles(ratios)
    print(f"a sleep, while timers are traced: {middle:.3f} (quartiles {low:.3f} to {high:.3f})")


def calls_for(seconds: float, bystander: Child, upkeep: Callable[[], object]) -> float:
    """The mean cost of a call."""
    costs, end, upkeep_at = [], time.monotonic() + seconds, 0.0
    while (now := time.monotonic()) < end:
        if now >= upkeep_at:
            upkeep()
            upkeep_at = now + UPKEEP_SECONDS
        costs.append(float(bystander.ask(BATCH)))
    return statistics.mean(costs)


def system_calls(target: Child, bystander: Child, seconds: float, percent: float) -> None:
    with Traced(target, "gate", percent) as traced:
        engine = traced.engine
        before = calls_for(seconds / 4, bystander, engine.steer)
        with contextlib.closing(Tracepoint(engine.recorder.system_calls, engine.budget)) as tracepoint:
            during = calls_for(seconds, bystander, lambda: (engine.steer(), tracepoint.steer(wanted=True)))
        after = calls_for(seconds / 4, bystander, engine.steer)
    print(
        f"a system call, over {seconds:g} s at --budget {percent:g}: {2 * during / (before + after):.3f} "
        f"({before:.0f} ns before, {during:.0f} during, {after:.0f} after)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--pairs", type=int, default=30)
    arguments = parser.parse_args()
    program = [compile_program("bystander.c")]
    with Child(program) as target, Child(program) as bystander:
        assert target.line() == bystander.line() == "ready"
        timers(target, bystander, arguments.pairs)
        system_calls(target, bystander, arguments.seconds, 2)
        system_calls(target, bystander, arguments.seconds / 10, 100_000)  # attached throughout


if __name__ == "__main__":
    main()
