#!/usr/bin/env python3
"""What leaktop's two tracepoints cost a process that is not traced. Needs root, and an otherwise idle host.

The kernel runs both for every process. So the bystander takes turns with and without them, and is compared
with itself.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.engines import Traced
from tests.support import Child, compile_program
from tracer.engine.base import ALL_SIZES, Engine, Subject
from tracer.engine.exports import ExportsCache
from tracer.engine.gate.engine import GateEngine
from tracer.engine.guard import Cleanup
from tracer.engine.recording.system_call_probe import OTHER_CALL_NANOSECONDS
from tracer.engine.resources.tracepoint import Tracepoint
from tracer.target.modules import Modules
from tracer.target.process import Process

UPKEEP_SECONDS = 0.1  # as in a run that watches system calls
SLEEPS = "sleep 500"
BATCH = 100_000  # calls, which take some 10 ms


def report(what: str, ratios: list[float]) -> float:
    low, middle, high = statistics.quantiles(ratios)
    print(f"{what}: {middle:.3f} (quartiles {low:.3f} to {high:.3f})")
    return middle


def timers(engine: Engine, bystander: Child, pairs: int) -> None:
    """The engine must not have been started, or its own tracepoint would always be there."""
    ratios = []
    for _ in range(pairs):
        without = float(bystander.ask(SLEEPS))
        with contextlib.closing(engine.recorder.probe_gate([], (0, 0), Cleanup())):
            ratios.append(float(bystander.ask(SLEEPS)) / without)
    report("a sleep, while timers are traced", ratios)


def _batch(bystander: Child) -> float:
    return float(bystander.ask(f"call {BATCH}"))


def attached(engine: Engine, bystander: Child, pairs: int) -> float:
    """What a call costs while the tracepoint is there, against just before."""
    ratios = []
    for _ in range(pairs):
        without = _batch(bystander)
        engine.recorder.system_calls.limit_spending(math.inf)
        engine.recorder.system_calls.limit_others(math.inf)
        with contextlib.closing(engine.recorder.system_calls.attach()):
            ratios.append(_batch(bystander) / without)
    return report("a system call, while the tracepoint is attached", ratios)


def share_attached(engine: Engine, bystander: Child, seconds: float) -> float:
    """Of the calls that the bystander makes flat out, by the tracepoint's own count.

    A host's speed drifts by more in a minute than the few percent that are to be measured.
    """
    probe, calls = engine.recorder.system_calls, 0
    before, end, upkeep_at = probe.seconds_of_others, time.monotonic() + seconds, 0.0
    with contextlib.closing(Tracepoint(probe, engine.budget)) as tracepoint:
        while (now := time.monotonic()) < end:
            if now >= upkeep_at:
                engine.steer()
                tracepoint.steer(wanted=True)
                upkeep_at = now + UPKEEP_SECONDS
            _batch(bystander)
            calls += BATCH
    return (probe.seconds_of_others - before) * 1e9 / OTHER_CALL_NANOSECONDS / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--pairs", type=int, default=200)
    arguments = parser.parse_args()
    program = [compile_program("bystander.c")]
    with Child(program) as target, Child(program) as bystander:
        assert target.line() == bystander.line() == "ready"
        with Process(target.pid) as process:
            subject = Subject(process, Modules(process), ExportsCache())
            with contextlib.closing(GateEngine(subject, None, ALL_SIZES)) as engine:
                timers(engine, bystander, arguments.pairs)
        with Traced(target, "gate") as traced:
            ratio = attached(traced.engine, bystander, arguments.pairs)
            share = share_attached(traced.engine, bystander, arguments.seconds)
    overall = 1 + share * (ratio - 1)
    print(f"over {arguments.seconds:g} s it met {share:.1%} of the calls, which makes {overall:.3f}")


if __name__ == "__main__":
    main()
