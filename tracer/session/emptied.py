"""Lists the sites that allocated and hold nothing at the end. They tell `diff` what code ran."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tracer.engine.recording.totals import Totals
from tracer.model import Series, Site, Stack


def emptied_sites(
    totals: Totals, stacks: Sequence[Stack], listed: Sequence[Site], history: Callable[[int], Series]
) -> Iterator[Site]:
    """`listed` are the snapshot's sites, which may include some that were freed as the target shut down."""
    listed_ids = {site.id for site in listed}
    is_emptied = (np.rint(totals.allocated_blocks) > 0) & (np.rint(totals.live_blocks) <= 0)
    for number in np.flatnonzero(is_emptied).tolist():
        if number not in listed_ids:
            calls = round(totals.allocated_blocks[number])
            yield Site(
                number,
                stacks[number],
                live_bytes=0,
                live_blocks=0,
                exact=bool(totals.exact[number]),
                allocated_blocks=calls,
                freed_blocks=calls,
                verdict="steady",
                peak=round(max(history(number).values, default=0)),
            )
