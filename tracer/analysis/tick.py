"""Builds the model's sites from columns, as far as someone reads them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import repeat
from typing import NamedTuple

import numpy as np

from tracer.engine.recording.totals import Totals
from tracer.growth import VERDICTS, Indices, Judgement
from tracer.model import Evidence, Reachability, Site, Stack
from tracer.series import Floats

Opened = Mapping[int, tuple[tuple[str, int], ...]]


class Tick(NamedTuple):
    """One update's columns, which later updates leave alone."""

    ids: Indices
    stacks: list[Stack]
    now: Totals
    judged: Judgement
    block_rates: Floats
    reachability: Mapping[int, Reachability]
    refers_to: Opened

    def sites(self, columns: Indices) -> list[Site]:
        """With the verdicts of the trace alone."""
        now, judged = self.now, self.judged.only(columns)
        stacks = [self.stacks[column] for column in columns.tolist()]
        ids = self.ids[columns].tolist()

        def whole(figures: Floats) -> list[int]:
            numbers: list[int] = np.rint(np.maximum(figures, 0)).astype(np.int64).tolist()
            return numbers

        variance = np.maximum(now.variance_added[columns] - now.variance_removed[columns], 0)
        has_bytes = np.array([stack.kind != "fd" for stack in stacks])
        spans = (judged.gain.tolist(), judged.seconds.tolist(), whole(judged.rises), whole(judged.falls))
        return list(
            map(
                Site,
                ids,
                stacks,
                whole(now.live_bytes[columns]),
                whole(now.live_blocks[columns]),
                (np.sqrt(variance) * has_bytes).tolist(),
                now.exact[columns].tolist(),
                whole(now.allocated_blocks[columns]),
                whole(now.freed_blocks[columns]),
                [None if math.isnan(age) else age for age in now.mean_age[columns].tolist()],
                [VERDICTS[verdict] for verdict in judged.verdict.tolist()],
                (judged.rate * has_bytes).tolist(),
                judged.error.tolist(),
                self.block_rates[columns].tolist(),
                map(self.reachability.get, ids),
                [self.refers_to.get(site, ()) for site in ids],
                repeat(None),
                map(Evidence._make, zip(repeat("trace"), *spans, judged.chance.tolist())),
            )
        )
