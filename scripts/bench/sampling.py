#!/usr/bin/env python3
"""Measures the gate's accuracy, its time to a verdict, and how leaktop grows with what it has recorded.

Usage: sampling.py accuracy [RUNS [SECONDS [BUDGET]]] | naming [RUNS] | growth
"""

from __future__ import annotations

import contextlib
import re
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from tests.support import Child, Tracer, compile_program
from tracer.model import Snapshot
from tracer.session.loop import Session
from tracer.session.settings import Settings
from tracer.session.trace import Trace
from tracer.target.lookup import select

SAMPLES_AT_THE_SAME_COST = 1200  # a second, at best: 2% of a core, at 17 µs each
SAMPLES_FOR_A_VERDICT = 15


@contextlib.contextmanager
def started() -> Iterator[Child]:
    target = Child([compile_program(Path(__file__).resolve().with_name("known.cpp"))])
    try:
        target.line()
        yield target
    finally:
        target.end()


def accuracy(runs: int = 5, seconds: int = 20, budget: int = 2) -> None:
    misses, scores = [], {"every block": [], "a random quarter": []}
    for _ in range(runs):
        with started() as target:
            tracer = Tracer("top", target.pid, "--format", "json", "--budget", budget)
            tracer.wait_for("attached")
            truth = list(map(int, target.ask(f"mix {seconds}").split()))
            found = {
                int(number[1]): site
                for site in tracer.finish()["sites"]
                if (number := re.search(r"site<(\d+)>", site["frames"][0]["function"]))
            }
        for number, held in enumerate(truth):
            miss = found.get(number, {"live_bytes": 0})["live_bytes"] - held
            if held >= sum(truth) / 100:
                misses.append(abs(miss) / held)
            if held and number in found:
                kept = "every block" if number % 20 < 2 else "a random quarter"
                scores[kept].append(abs(miss) / max(found[number]["live_bytes_error"], 1))
    within = statistics.fmean(miss <= 0.1 for miss in misses)
    print(f"{len(misses)} sites that hold 1% or more: {within:.1%} within 10% of the truth")
    print(f"median miss {statistics.median(misses):.1%}, worst {max(misses):.1%}")
    for kept, theirs in scores.items():
        one, two = (statistics.fmean(score <= width for score in theirs) for width in (1, 2))
        print(
            f"{len(theirs)} sites that keep {kept}: {one:.1%} within one stated error, {two:.1%} within two"
        )


def _names_the_leak(snapshot: Snapshot) -> bool:
    return any("leak_" in (frame.function or "") for each in snapshot.findings for frame in each.frames)


def seconds_to_verdict(kind: str) -> tuple[float | None, int]:
    with started() as target:
        churned = int(target.ask(f"{kind} 1"))
        session = Session(select(str(target.pid)), Settings(duration=60), lambda _: None)
        target.send(f"{kind} 100")
        last = session.run(lambda snapshot: session.stop() if _names_the_leak(snapshot) else None)
        return last.seconds if _names_the_leak(last) else None, churned


def naming(runs: int = 5) -> None:
    for kind in ("own", "shared") * runs:
        seconds, churned = seconds_to_verdict(kind)
        by_bytes = SAMPLES_FOR_A_VERDICT * churned / SAMPLES_AT_THE_SAME_COST / 500
        outcome = f"named after {seconds:.0f} s" if seconds else "not named in 60 s"
        print(f"{kind} site: {outcome}; churn {churned / 1e9:.1f} GB/s; by bytes, {by_bytes / 3600:.0f} h")


def _refresh_after(trace: Trace, target: Child, request: str) -> str:
    asking = threading.Thread(target=target.ask, args=(request,))
    asking.start()
    while asking.is_alive():
        asking.join(0.1)
        trace.attend()
    seconds = []
    for _ in range(10):
        time.sleep(1)
        trace.attend()
        began = time.perf_counter()
        snapshot = trace.snapshot()
        seconds.append(time.perf_counter() - began)
    resident = re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())
    return (
        f"{sum(site.live_blocks for site in snapshot.sites):,} blocks at {len(snapshot.sites):,} sites: "
        f"refresh {statistics.median(seconds) * 1000:.1f} ms, at most {max(seconds) * 1000:.0f}; "
        f"{int(resident[1]) / 1000:.0f} MB"
    )


def growth() -> None:
    for settings, requests in (
        (Settings(), ["flood 1000000", "flood 9000000", "flood 40000000"]),
        (Settings("uprobe"), ["stacks 100000"]),
    ):
        with started() as target, contextlib.closing(Trace(target.pid, settings)) as trace:
            for request in requests:
                print(_refresh_after(trace, target, request))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, naming, growth)}
    if not sys.argv[1:] or sys.argv[1] not in parts:
        sys.exit(__doc__)
    parts[sys.argv[1]](*map(int, sys.argv[2:]))
