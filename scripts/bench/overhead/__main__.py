"""Measures the CPU time that each tracer adds to each workload.

Each pair is two fresh copies of the workload, one traced and one not. They run at once and on the same core,
so the scheduler interleaves them every few milliseconds, and changes in the machine's speed hit both alike.
Two copies still differ by a percent or so, by their layout in memory. So leaktop traces each in turn.
"""

from __future__ import annotations

import argparse
import json
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product, repeat
from pathlib import Path

import numpy as np
from overhead import lab, report
from overhead.report import Pair
from overhead.tools import TOOLS, Tool, attached
from overhead.workloads import WORKLOADS, Running, Workload


def _spend(running: Running, seconds: float) -> tuple[float, float]:
    """The CPU time taken, and the work done."""
    before = lab.cpu_seconds(running.pid)
    done = running.work(seconds)
    return lab.cpu_seconds(running.pid) - before, done


def _costs(copies: Sequence[Running], steps: int, seconds: float) -> list[float]:
    """The copies begin each step together, so that both are in the same phase of their work."""
    with ThreadPoolExecutor(len(copies)) as pool:
        spent = np.sum([list(pool.map(_spend, copies, repeat(seconds))) for _ in range(steps)], axis=0)
    return [cpu / done for cpu, done in spent]


def _turn(workload: Workload, tool: Tool, copies: Sequence[Running]) -> list[float]:
    """Traces the first copy. Gives the figures of a Pair."""
    with attached(tool, copies[0].pid) as tracer:
        if workload.settling_steps:
            _costs(copies, workload.settling_steps, workload.step_seconds)
        began, own = time.monotonic(), tracer.cpu_seconds()
        costs = _costs(copies, workload.steps, workload.step_seconds)
        own_cores = (tracer.cpu_seconds() - own) / (time.monotonic() - began)
    return [*costs, own_cores, tracer.shown_ratio]


def _measure(workload_name: str, tool_name: str, first_minute: bool) -> Pair:
    workload, tool = WORKLOADS[workload_name], TOOLS[tool_name]
    warming_steps = workload.settling_steps if first_minute else 0
    if first_minute:
        workload = workload._replace(settling_steps=0, steps=round(60 / workload.step_seconds))
    with workload.start(tool.wrapper) as traced, workload.start(tool.baseline) as plain:
        for running in (traced, plain):
            os.sched_setaffinity(running.pid, sorted(os.sched_getaffinity(0))[: workload.cores])
        if warming_steps:
            _costs((traced, plain), warming_steps, workload.step_seconds)
        turns = [_turn(workload, tool, (traced, plain))]
        if tool.takes_turns:
            turns.append(_turn(workload, tool, (plain, traced)))
    return Pair(workload_name, tool_name, *np.mean(turns, axis=0).tolist())


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="NAME")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS), metavar="NAME")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--results", type=Path, default=lab.ROOT / "build" / "overhead.jsonl", help="is added to"
    )
    parser.add_argument("--first-minute", action="store_true", help="of a loop's trace, which is its dearest")
    parser.add_argument("--chart", type=Path, metavar="SVG")
    parser.epilog = f"Workloads: {', '.join(WORKLOADS)}. Tools: {', '.join(TOOLS)}."
    arguments = parser.parse_args()
    with open(arguments.results, "a", buffering=1) as results:
        for _, workload, tool in product(range(arguments.rounds), arguments.workloads, arguments.tools):
            pair = _measure(workload, tool, arguments.first_minute)
            print(f"{workload}, {tool}: {pair.cost / pair.baseline:.3f}", flush=True)
            print(json.dumps(pair._asdict()), file=results)
    pairs = [Pair(**json.loads(line)) for line in arguments.results.read_text().splitlines()]
    print(report.table(pairs))
    if arguments.chart:
        report.chart(pairs, arguments.chart)


main()
