"""Turns the measured pairs into a table and a chart."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from overhead.tools import TOOLS
from overhead.workloads import WORKLOADS

_SHOWN_AT_MOST = 100  # beyond it, the target's own time is lost in the error of the estimate
_CHARTED = ("schedd", "eventlog", "malloc")


class Pair(NamedTuple):
    workload: str
    tool: str
    cost: float  # the workload's CPU seconds for a unit of work
    baseline: float  # the same, in the untraced copy
    own_cores: float  # the tool's; NaN if it has no process
    shown_ratio: float  # NaN but for leaktop


def ratio_and_interval(pairs: list[Pair]) -> tuple[float, float, float]:
    """The geometric mean, and its 95% confidence interval."""
    from scipy import stats

    logs = [math.log(pair.cost / pair.baseline) for pair in pairs]
    mean = statistics.fmean(logs)
    spread = stats.sem(logs) * stats.t.ppf(0.975, len(logs) - 1) if len(logs) > 1 else math.nan
    return math.exp(mean), math.exp(mean - spread), math.exp(mean + spread)


def _grouped(pairs: Iterable[Pair]) -> dict[tuple[str, str], list[Pair]]:
    groups = defaultdict(list)
    for pair in pairs:
        groups[pair.workload, pair.tool].append(pair)
    return {(w, t): groups[w, t] for w in WORKLOADS for t in TOOLS if (w, t) in groups}


def _mean(values: Iterable[float], form: str) -> str:
    known = [value for value in values if not math.isnan(value)]
    return format(statistics.fmean(known), form) if known else ""


def table(pairs: Iterable[Pair]) -> str:
    lines = [
        "| Workload | Tool | Pairs | Ratio | 95% interval | Shown | Added, of a core | Tool's CPU |",
        "|---" * 8 + "|",
    ]
    for (workload, tool), group in _grouped(pairs).items():
        ratio, low, high = ratio_and_interval(group)
        form = ".3f" if ratio < 2 else ".1f" if ratio < 100 else ".0f"
        shown = [pair.shown_ratio for pair in group if pair.shown_ratio < _SHOWN_AT_MOST]
        cells = [
            *(
                workload,
                tool,
                len(group),
                f"{ratio:{form}}",
                f"{low:{form}} to {high:{form}}" if len(group) > 1 else "",
            ),
            _mean(shown, form),
            _mean((pair.cost - pair.baseline for pair in group), ".3%") if workload == "idle" else "",
            _mean((pair.own_cores for pair in group), ".1%"),
        ]
        lines.append("| " + " | ".join(map(str, cells)) + " |")
    return "\n".join(lines)


def chart(pairs: Iterable[Pair], path: Path) -> None:
    from matplotlib import figure, rcParams, ticker

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "leaktop", "font.size": 9})
    groups = _grouped(pairs)
    tools = [tool for tool in TOOLS if tool not in ("gate-20", "jemalloc")]
    page = figure.Figure((9, 3.2), layout="constrained")
    for workload, axes in zip(_CHARTED, page.subplots(1, len(_CHARTED), sharey=True)):
        for row, tool in enumerate(tools):
            if group := groups.get((workload, tool)):
                ratio, low, high = ratio_and_interval(group)
                colour = "#c2410c" if tool in ("gate", "uprobe") else "#64748b"
                axes.errorbar(ratio, row, xerr=[[ratio - low], [high - ratio]], fmt="o", color=colour)
                label = f"{ratio:.2f}" if ratio < 10 else f"{ratio:.0f}"
                axes.annotate(label, (high, row), (6, 0), textcoords="offset points", va="center")
        axes.set(title=workload, xscale="log", xlabel="CPU time, against untraced", xmargin=0.2)
        axes.set_yticks(range(len(tools)), tools)
        axes.set_ylim(len(tools) - 0.5, -0.5)
        axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        axes.spines[["top", "right"]].set_visible(False)
    page.savefig(path, metadata={"Date": None})
