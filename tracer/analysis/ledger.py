"""Keeps the recorder's totals over time, in a column for each site that has held something."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Sequence
from itertools import compress, count
from typing import get_args

import numpy as np

from tracer.analysis.columns import widened
from tracer.analysis.families import Families
from tracer.analysis.sites import Lives, judge_sites, slope_over
from tracer.engine.recording.totals import Totals
from tracer.growth import Indices, Judgement
from tracer.model import Kind, Series, Stack
from tracer.series import Floats, History


class SiteLedger:
    """Most sites never hold anything at a tick, and get no column. `history` is for any thread."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.column_of = np.zeros(0, np.intp)  # by site id; -1 for none
        self.last_active: Floats = np.zeros(0)  # by site id: when it last allocated
        self.ids = np.zeros(0, np.intp)  # this and the next four are by column
        self.stacks: list[Stack] = []
        self.kinds = np.zeros(0, np.array(get_args(Kind)).dtype)
        self.is_shown = np.zeros(0, bool)
        self.first_seen: Floats = np.zeros(0)
        self._lock = threading.Lock()
        self._filter: Callable[[Stack], bool] | None = None
        self._allocated: Floats = np.zeros(0)
        self._families = Families()
        # Seven digits are plenty for a sampled total, and there may be 100,000 of them.
        self._levels, self._blocks = History(np.float32), History(np.float32)
        self._block_seconds: Floats = np.zeros(0)  # the lifetimes so far of all its blocks, summed
        for history in (self._levels, self._blocks):
            history.append(0.0, ())

    def add(
        self, seconds: float, totals: Totals, stacks: Sequence[Stack], shown: Callable[[Stack], bool] | None
    ) -> Totals:
        """Gives the totals by column."""
        with self._lock:
            before, self.seconds = self.seconds, max(seconds, self.seconds + 1e-6)
            self._admit(totals)
            self._follow_stacks(stacks, shown)
            now = Totals._make(field[self.ids] for field in totals)
            mean_blocks = (widened(self._blocks.levels[-1], len(self.ids)) + now.live_blocks) / 2
            self._block_seconds = widened(self._block_seconds, len(self.ids)) + mean_blocks * (
                self.seconds - before
            )
            level = np.where(self.kinds == "fd", now.live_blocks, now.live_bytes)
            self._levels.append(self.seconds, np.maximum(level, 0))
            self._blocks.append(self.seconds, now.live_blocks)
        return now

    def judge(self, now: Totals) -> tuple[Judgement, Floats]:
        """What the trace alone says of each column, and its blocks a second."""
        held = np.nan_to_num(now.mean_age) * now.live_blocks
        # All the time that its blocks have had, less what the live ones have, was that of the freed ones.
        freed = np.clip(self._block_seconds - held, 0, now.freed_blocks * self.seconds)
        lives, seconds = Lives(now.live_samples, now.freed_blocks, freed, held), self._levels.seconds
        judged = judge_sites(seconds, self._levels.levels, lives, ~now.frees_missed, self._families)
        return judged, slope_over(seconds, self._blocks.levels, judged.seconds)

    def columns_of(self, ids: Sequence[int]) -> Indices:
        """Of those of these sites that have one."""
        known = np.array(ids, np.intp)
        columns = self.column_of[known[known < len(self.column_of)]]
        return columns[columns >= 0]

    def history(self, site_id: int) -> Series:
        """Live bytes over time; for descriptors, their number."""
        with self._lock:
            column = int(self.column_of[site_id]) if 0 <= site_id < len(self.column_of) else -1
            seconds = self._levels.seconds.tolist()
            return Series(
                seconds, self._levels.levels[:, column].tolist() if column >= 0 else [0.0] * len(seconds)
            )

    def _admit(self, totals: Totals) -> None:
        rows = len(totals.live_blocks)
        self.last_active = widened(self.last_active, rows)
        self.last_active[totals.allocated_blocks != widened(self._allocated, rows)] = self.seconds
        self._allocated = totals.allocated_blocks.copy()
        self.column_of = widened(self.column_of, rows, -1)
        new = np.flatnonzero((totals.live_blocks > 0) & (self.column_of < 0))
        if len(new):
            self.column_of[new] = len(self.ids) + np.arange(len(new))
            self.ids = np.concatenate([self.ids, new])
            self.first_seen = widened(self.first_seen, len(self.ids), self.seconds)

    def _follow_stacks(self, stacks: Sequence[Stack], shown: Callable[[Stack], bool] | None) -> None:
        """A stack is replaced when its names arrive."""
        current = list(map(stacks.__getitem__, self.ids.tolist()))
        changed = list(compress(count(), map(operator.is_not, current, self.stacks)))
        changed += range(len(self.stacks), len(current))
        self.stacks = current
        if changed:
            fresh = [current[column] for column in changed]
            self.kinds = widened(self.kinds, len(current))
            self.kinds[changed] = [stack.kind for stack in fresh]
            self._families.assign(changed, fresh)
        if shown != self._filter:
            self._filter, changed = shown, list(range(len(current)))
        if changed:
            self.is_shown = widened(self.is_shown, len(current))
            self.is_shown[changed] = [shown is None or shown(current[column]) for column in changed]
