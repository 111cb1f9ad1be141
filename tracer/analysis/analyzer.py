"""Turns the recorder's totals, tick by tick, into ranked sites and findings."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from itertools import compress, count
from types import MappingProxyType
from typing import Any, get_args

import numpy as np

from tracer.analysis.columns import Floats, Indices, ratio, widened
from tracer.analysis.findings import DESCRIPTOR_BYTES
from tracer.analysis.grouping import label_stacks, survey
from tracer.analysis.promises import SAMPLES_NEEDED, SHORTEST_SPAN
from tracer.analysis.teardown import Teardown
from tracer.analysis.tick import Opened, Tick
from tracer.analysis.trend import GROWING, UNDECIDED, Evidence, Judgement, Trend
from tracer.engine.recording.totals import Totals
from tracer.model import Finding, Kind, Reachability, Series, Site, Stack

_KINDS = get_args(Kind)
_DESCRIPTOR, _MAPPING = _KINDS.index("fd"), _KINDS.index("mmap")
_NOTHING: Mapping[int, Any] = MappingProxyType({})


def smallest_leak(seconds: float, weight: float, size: float) -> float | None:
    """Bytes a second at which a leak of `size`-byte blocks, sampled 1 in `weight`, has had its verdict.

    None while the run is too short for any rise to count.
    """
    return SAMPLES_NEEDED * weight * size / seconds if seconds >= SHORTEST_SPAN else None


class Analyzer:
    """Only sites that have held something at a tick get a column in the trend; most never do."""

    def __init__(self) -> None:
        self.teardown = Teardown()
        self._trend = Trend()
        self._lock = threading.Lock()
        self._seconds = 0.0
        self._column_of = np.zeros(0, np.intp)  # by site id; -1 for none
        self._ids = np.zeros(0, np.intp)  # this and the next four are by column
        self._stacks: list[Stack] = []
        self._kinds = np.zeros(0, np.int8)
        self._is_shown = np.zeros(0, bool)
        self._freed: Floats = np.zeros(0)
        self._filter: Callable[[Stack], bool] | None = None
        self._allocated: Floats = np.zeros(0)  # this and the next are by site id
        self._last_active: Floats = np.zeros(0)
        self._live_bytes = 0, 0
        self._labels: dict[int, int] = {}  # the finding of each leaking column
        self._survey, self._surveyed = survey(()), 0  # and of how many stacks

    def update(
        self,
        seconds: float,
        totals: Totals,
        stacks: Sequence[Stack],
        reachability: Mapping[int, Reachability] = _NOTHING,
        shown: Callable[[Stack], bool] | None = None,
        refers_to: Opened = _NOTHING,
    ) -> tuple[Sequence[Site], Sequence[Finding]]:
        """Sites that hold something, and findings, each the most suspicious first."""
        with self._lock:
            self._seconds = max(seconds, self._seconds + 1e-6)
            self._admit(totals)
            self._follow_stacks(stacks, shown)
            now = Totals._make(field[self._ids] for field in totals)
            value = np.maximum(np.where(self._kinds == _DESCRIPTOR, now.live_blocks, now.live_bytes), 0)
            self._trend.append(
                self._seconds, value, now.live_blocks, now.freed_blocks - widened(self._freed, len(value))
            )
            self._freed = now.freed_blocks
        variance = np.maximum(now.variance_added - now.variance_removed, 0) + ratio(value**2, now.live_blocks)
        scan = self._scan_columns(reachability)
        age = np.where(np.isnan(now.mean_age), 0, now.mean_age) * now.live_blocks
        judged = self._trend.judge(
            Evidence(value, now.live_blocks, now.live_samples, age, variance, ~now.frees_missed, *scan)
        )

        order = self._ranked(now, judged)
        held, mapped = np.maximum(now.live_bytes[order], 0), self._kinds[order] == _MAPPING
        self._live_bytes = round(held[~mapped].sum()), round(held[mapped].sum())
        tick = Tick(self._ids, self._stacks, now, judged, dict(reachability), dict(refers_to))
        leaking = order[judged.verdict[order] <= GROWING]
        sites, findings = tick.sites(order), tick.findings(self._parts(leaking, stacks))
        self.teardown.note(seconds, float(value[leaking].sum()), sites, findings)
        return sites, findings

    def live_bytes(self) -> tuple[int, int]:
        """Allocated and mapped, by the sites that the last update gave."""
        return self._live_bytes

    def history(self, site_id: int) -> Series:
        """Live bytes over time; for descriptors, their number."""
        with self._lock:
            column = int(self._column_of[site_id]) if 0 <= site_id < len(self._column_of) else -1
            return self._trend.history.series(column if column >= 0 else None)

    def _admit(self, totals: Totals) -> None:
        rows = len(totals.live_blocks)
        self._last_active = widened(self._last_active, rows)
        self._last_active[totals.allocated_blocks != widened(self._allocated, rows)] = self._seconds
        self._allocated = totals.allocated_blocks.copy()
        self._column_of = widened(self._column_of, rows, -1)
        new = np.flatnonzero((totals.live_blocks > 0) & (self._column_of < 0))
        if len(new):
            self._column_of[new] = len(self._ids) + np.arange(len(new))
            self._ids = np.concatenate([self._ids, new])

    def _follow_stacks(self, stacks: Sequence[Stack], shown: Callable[[Stack], bool] | None) -> None:
        current = list(map(stacks.__getitem__, self._ids.tolist()))
        changed = list(compress(count(), map(operator.is_not, current, self._stacks)))
        if not self._labels.keys().isdisjoint(changed):
            self._labels, self._surveyed = {}, 0
        changed += range(len(self._stacks), len(current))
        self._stacks = current
        if changed:
            fresh = [current[column] for column in changed]
            self._kinds = widened(self._kinds, len(current))
            self._kinds[changed] = [_KINDS.index(stack.kind) for stack in fresh]
            self._trend.families.assign(changed, fresh)
        if shown != self._filter:
            self._filter, changed = shown, list(range(len(current)))
        if changed:
            self._is_shown = widened(self._is_shown, len(current))
            self._is_shown[changed] = [shown is None or shown(current[column]) for column in changed]

    def _scan_columns(self, reachability: Mapping[int, Reachability]) -> Floats:
        columns = np.zeros((3, len(self._ids)))
        for site_id, found in reachability.items():
            if found.lost_blocks and site_id < len(self._column_of) and self._column_of[site_id] >= 0:
                lost_bytes = found.direct_bytes + found.indirect_bytes
                columns[:, self._column_of[site_id]] = found.held_bytes, lost_bytes, found.lost_blocks
        return columns

    def _ranked(self, now: Totals, judged: Judgement) -> Indices:
        """The columns to show, in the order of `findings.suspicion`."""
        leaking = judged.verdict <= GROWING
        columns = np.flatnonzero(self._is_shown & (leaking | (now.live_blocks > 0)))
        rate = judged.rate * np.where(self._kinds == _DESCRIPTOR, DESCRIPTOR_BYTES, 1) * leaking
        rank = np.minimum(judged.verdict, UNDECIDED)
        return columns[np.lexsort((-now.live_bytes[columns], -rate[columns], rank[columns]))]

    def _parts(self, leaking: Indices, stacks: Sequence[Stack]) -> list[list[int]]:
        """The columns of each finding."""
        if not len(leaking):
            return []
        columns = leaking.tolist()
        if self._labels.keys() != set(columns):
            # Start-up code would make the event loop look like a minor branch.
            since = min(float(self._trend.records.first_time[leaking].min()) + 2, self._seconds / 2)
            is_active = self._last_active >= since
            is_active[self._ids[leaking]] = True
            active = np.flatnonzero(is_active)
            if not 0.8 * len(active) <= self._surveyed <= 1.25 * len(active):
                self._survey, self._surveyed = survey([stacks[row] for row in active.tolist()]), len(active)
            labels = label_stacks([self._stacks[column] for column in columns], self._survey)
            self._labels = dict(zip(columns, labels))
        parts: dict[int, list[int]] = {}
        for column in columns:
            parts.setdefault(self._labels[column], []).append(column)
        return list(parts.values())
