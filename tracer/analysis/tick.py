"""Builds the model's sites and findings from columns, as far as someone reads them."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from tracer.analysis.columns import Floats, Indices
from tracer.analysis.findings import finding_of, suspicion
from tracer.analysis.lazy import Lazy
from tracer.analysis.trend import VERDICTS, Judgement
from tracer.engine.recording.totals import Totals
from tracer.model import Finding, Reachability, Site, Stack

Opened = Mapping[int, tuple[tuple[str, int], ...]]


class Tick(NamedTuple):
    """One update's columns, which later updates leave alone."""

    ids: Indices
    stacks: list[Stack]
    now: Totals
    judged: Judgement
    reachability: Mapping[int, Reachability]
    refers_to: Opened

    def sites(self, columns: Indices) -> Sequence[Site]:
        return Lazy(len(columns), lambda part: self._sites(columns[part]))

    def findings(self, parts: list[list[int]]) -> Sequence[Finding]:
        @functools.cache
        def ranked() -> list[Finding]:
            sites = iter(self._sites(np.concatenate(parts)))  # at once: each call has a fixed cost
            return sorted((finding_of(islice(sites, len(part))) for part in parts), key=suspicion)

        return Lazy(len(parts), lambda part: ranked()[part])

    def _sites(self, columns: Indices) -> list[Site]:
        now, judged = self.now, self.judged
        stacks = [self.stacks[column] for column in columns.tolist()]
        ids = self.ids[columns].tolist()

        def whole(field: Floats) -> list[int]:
            numbers: list[int] = np.rint(np.maximum(field[columns], 0)).astype(np.int64).tolist()
            return numbers

        variance = np.maximum(now.variance_added[columns] - now.variance_removed[columns], 0)
        has_bytes = np.array([stack.kind != "fd" for stack in stacks])
        return list(
            map(
                Site,
                ids,
                stacks,
                whole(now.live_bytes),
                whole(now.live_blocks),
                (np.sqrt(variance) * has_bytes).tolist(),
                now.exact[columns].tolist(),
                whole(now.allocated_blocks),
                whole(now.freed_blocks),
                [None if math.isnan(age) else age for age in now.mean_age[columns].tolist()],
                [VERDICTS[verdict] for verdict in judged.verdict[columns].tolist()],
                (judged.rate[columns] * has_bytes).tolist(),
                judged.error[columns].tolist(),
                judged.block_rate[columns].tolist(),
                map(self.reachability.get, ids),
                [self.refers_to.get(site, ()) for site in ids],
            )
        )
