"""Judges a part of a recorded run again, by the same steps as a live run."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tracer.analysis.account import Gauges
from tracer.analysis.claims import Witnesses
from tracer.analysis.conclusion import conclude, with_account
from tracer.analysis.families import Families
from tracer.analysis.findings import by_code, samples_of, suspicion
from tracer.analysis.forecast import forecasts
from tracer.analysis.scans import judge_scans
from tracer.analysis.sites import Lives, judge_sites
from tracer.growth import VERDICTS, ratio
from tracer.model import Heap, Memory, Series, Site, Snapshot
from tracer.series import Floats, History


def judge_range(
    snapshot: Snapshot,
    history: Callable[[int], Series],
    start: float,
    scans: Sequence[Heap] = (),
    memories: Sequence[tuple[float, Memory]] = (),
) -> Snapshot:
    """The snapshot, judged by what happened from `start` until then.

    `scans` and `memories`, with their times, may cover more. A series holds each value until its next point.
    """
    end, stored = snapshot.seconds, snapshot.sites
    seconds, levels = _on_one_axis([history(site.id) for site in stored], start, end)
    sites = _by_the_trace(stored, seconds, levels)
    column_of = {site.id: column for column, site in enumerate(sites)}
    heaps = [heap for heap in scans if heap.seconds <= end]
    # A range that lies between rare scans is judged by those around it.
    heaps = heaps[min(sum(heap.seconds < start for heap in heaps), max(len(heaps) - 2, 0)) :]
    gauges = Gauges()
    for moment, memory in memories:
        if start <= moment <= end:
            gauges.add(moment, memory)
    measured = gauges.measure(heaps)

    # The live run may have had a reason to doubt a site's lost blocks, such as frees that it could not see.
    believed = (
        site for site, then in zip(sites, stored) if then.verdict != "undecided" or not _has_lost(site)
    )
    witnesses = Witnesses(
        start,
        end,
        list(believed),
        lambda site: Series(seconds.tolist(), levels[:, column_of[site]].tolist()),
        lambda some: by_code(some, [site.stack for site in stored]),
        judge_scans(heaps) if heaps else None,
    )
    conclusion = conclude(witnesses, measured)
    growth = snapshot.growth and snapshot.growth._replace(advice=None)
    return snapshot._replace(
        sites=sorted((conclusion.settled(site) for site in sites if site.live_blocks), key=suspicion),
        findings=conclusion.findings,
        heap=conclusion.heap,
        growth=growth and with_account(growth, conclusion, measured),
        forecasts=forecasts(snapshot.memory, measured, conclusion.findings) if snapshot.memory else (),
        smallest_leak=None,
    )


def _has_lost(site: Site) -> bool:
    return bool(site.reachability and site.reachability.lost_blocks)


def _by_the_trace(sites: Sequence[Site], seconds: Floats, levels: Floats) -> list[Site]:
    if not len(seconds):
        return []
    families = Families()
    families.assign(range(len(sites)), [site.stack for site in sites])
    # A recording has no lifetimes. Where they made the live run withhold its verdict, it is withheld again.
    lives = Lives(np.array([samples_of(site) for site in sites]), *np.zeros((3, len(sites))))
    trusted = np.array([site.verdict != "undecided" for site in sites], bool)
    judged = judge_sites(seconds, levels, lives, trusted, families)
    blocks = np.array([site.live_blocks for site in sites], float)
    block_rates = judged.rate * ratio(blocks, levels[-1])
    return [
        site._replace(
            verdict=VERDICTS[judged.verdict[column]],
            bytes_per_second=0.0 if site.stack.kind == "fd" else float(judged.rate[column]),
            rate_error=float(judged.error[column]),
            blocks_per_second=float(block_rates[column]),
            evidence=judged.evidence(column, "trace"),
        )
        for column, site in enumerate(sites)
    ]


def _on_one_axis(series: Sequence[Series], start: float, end: float) -> tuple[Floats, Floats]:
    """The readings in range, thinned as a live run would have thinned them."""
    axes = {id(each.seconds): each.seconds for each in series}
    times = np.unique(np.concatenate([np.zeros(0), *axes.values()]))
    kept = History()
    for moment in times[(times >= start) & (times <= end)].tolist():
        kept.append(moment, ())
    points = {key: np.searchsorted(axis, kept.seconds, "right") for key, axis in axes.items()}
    levels = np.empty((len(kept.seconds), len(series)))
    for column, each in enumerate(series):
        levels[:, column] = np.concatenate([np.zeros(1), each.values])[points[id(each.seconds)]]
    return kept.seconds, levels
