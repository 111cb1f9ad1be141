"""Measures the CPU time that each tracer adds to each workload.

Every run starts the workload afresh, lets it settle, and then measures it. Untraced runs come before and
after each traced one, and the tools take turns, so that a drift in the machine's speed cancels.
"""

from __future__ import annotations

import argparse
import json
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from overhead import lab, report
from overhead.report import Pair
from overhead.tools import TOOLS, Tool, attached
from overhead.workloads import WORKLOADS, Workload


def _run(workload: Workload, tool: Tool) -> tuple[float, float | None, float | None]:
    with workload.start(tool.wrapper) as running:
        with attached(tool, running.pid) as tracer:
            running.work(workload.settling_seconds)
            members = list(lab.family(tracer.pid)) if tracer.pid else []
            began, before, own = time.monotonic(), lab.cpu_seconds([running.pid]), lab.cpu_seconds(members)
            done = running.work(workload.seconds)
            cost = (lab.cpu_seconds([running.pid]) - before) / done
            own_cores = (lab.cpu_seconds(members) - own) / (time.monotonic() - began) if members else None
        return cost, own_cores, tracer.shown_ratio


def _measure(name: str, tools: Sequence[str]) -> Iterator[Pair]:
    workload, latest = WORKLOADS[name], {}
    for tool_name in tools:
        tool = TOOLS[tool_name]
        before = latest.get(tool.baseline) or _run(workload, Tool(tool.baseline))[0]
        cost, *rest = _run(workload, tool)
        latest = {tool.baseline: _run(workload, Tool(tool.baseline))[0]}
        yield Pair(name, tool_name, cost, math.sqrt(before * latest[tool.baseline]), *rest)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="NAME")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS), metavar="NAME")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--results", type=Path, default=lab.ROOT / "build" / "overhead.jsonl", help="is added to"
    )
    parser.add_argument("--chart", type=Path, metavar="SVG")
    parser.epilog = f"Workloads: {', '.join(WORKLOADS)}. Tools: {', '.join(TOOLS)}."
    arguments = parser.parse_args()
    with open(arguments.results, "a", buffering=1) as results:
        for name in arguments.workloads:
            for pair in _measure(name, arguments.tools * arguments.rounds):
                print(f"{pair.workload}, {pair.tool}: {pair.cost / pair.baseline:.3f}", flush=True)
                print(json.dumps(pair._asdict()), file=results)
    pairs = [Pair(**json.loads(line)) for line in arguments.results.read_text().splitlines()]
    print(report.table(pairs))
    if arguments.chart:
        report.chart(pairs, arguments.chart)


main()
