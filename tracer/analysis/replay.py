"""Judges a part of a recorded run again, with the rules of the live run."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tracer.analysis.columns import Floats, ratio
from tracer.analysis.findings import group, suspicion
from tracer.analysis.trend import GROWING, LOST, VERDICTS, Evidence, Trend
from tracer.model import Finding, Series, Site


def judge_range(
    sites: Sequence[Site], history: Callable[[int], Series], start: float, end: float
) -> tuple[list[Site], list[Finding]]:
    """`sites` are as they were at `end`. A series holds each value until its next point."""
    times, values = _on_one_axis([history(site.id) for site in sites], start, end)
    if not len(times):
        return [], []
    descriptors = np.array([site.stack.kind == "fd" for site in sites])
    blocks = np.array([site.live_blocks for site in sites], float)
    held = np.where(descriptors, blocks, [site.live_bytes for site in sites])
    variance = np.square([site.bytes_error for site in sites]) + ratio(held**2, blocks)
    blocks_per_unit, nothing = ratio(blocks, held), np.zeros(len(sites))

    trend = Trend()
    trend.families.assign(range(len(sites)), [site.stack for site in sites])
    for seconds, value in zip(times - times[0], values):
        trend.append(seconds, value, np.ceil(value * blocks_per_unit - 1e-6), nothing)
    # The live run may have had a reason to withhold a verdict, such as frees that it could not see.
    trusted = np.array([site.verdict != "undecided" for site in sites])
    judged = trend.judge(
        Evidence(values[-1], blocks, ratio(held**2, variance), nothing, variance, trusted, *[nothing] * 3)
    )

    change = values[-1] - values[0]
    rising = judged.verdict == GROWING
    judged.verdict[np.array([site.verdict == "lost" for site in sites]) & (rising | (change > 0))] = LOST
    mean = change / max(times[-1] - times[0], 1e-9)
    rates = np.where(rising, judged.rate, mean)
    errors = np.where(rising, judged.error, np.abs(mean) / np.sqrt(np.maximum(trend.records.count - 1, 1)))
    block_rates = np.where(rising, judged.block_rate, mean * blocks_per_unit)
    columns = (judged.verdict, rates * ~descriptors, errors, block_rates)
    again = [
        site._replace(
            verdict=VERDICTS[verdict], bytes_per_second=rate, rate_error=error, blocks_per_second=pace
        )
        for site, verdict, rate, error, pace in zip(sites, *(column.tolist() for column in columns))
    ]
    return sorted((site for site in again if site.live_blocks), key=suspicion), group(again)


def _on_one_axis(series: Sequence[Series], start: float, end: float) -> tuple[Floats, Floats]:
    axes = {id(each.seconds): each.seconds for each in series}
    times = np.unique(np.concatenate([np.zeros(0), *axes.values()]))
    times = times[(times >= start) & (times <= end)]
    points = {key: np.searchsorted(axis, times, "right") for key, axis in axes.items()}
    values = np.empty((len(times), len(series)))
    for column, each in enumerate(series):
        values[:, column] = np.concatenate([np.zeros(1), each.values])[points[id(each.seconds)]]
    return times, values
