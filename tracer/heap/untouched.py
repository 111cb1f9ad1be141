"""Measures how much of each owner's large blocks the target has never touched.

A pool, or an array that doubles, takes a large block and then fills it for minutes. No block comes or goes
meanwhile, but its pages are touched one after another, and that shows who grows and how fast.

The heap is probed at even steps. Where a probe meets a large block, the pages up to the next probe count for
that block's owner.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracer.heap.memory.base import Memory
from tracer.heap.naming.places import Owners
from tracer.heap.native import Area, NativeScan
from tracer.model import Owner
from tracer.scan_result import Fate
from tracer.target.maps import PAGE

_SHORTEST_STEP = 16 * PAGE
_MOST_PROBES = 1 << 16  # on a larger heap the steps are longer
_LARGE_STEPS = 4  # of a large block. One step is wrong at each of its ends.
_LARGEST_BLOCK = 4 << 30  # a larger one is a reservation, and to ask for all its pages would take long


def with_untouched_bytes(
    memory: Memory, native: NativeScan, areas: Sequence[Area], owners: Owners
) -> tuple[Owner, ...]:
    step = max(sum(area.end - area.start for area in areas) // _MOST_PROBES // PAGE * PAGE, _SHORTEST_STEP)
    wide = [area for area in areas if area.end - area.start >= _LARGE_STEPS * step]
    # An area that begins with a header has been unmapped since the walk if that is gone.
    wide = [area for area in wide if not (area.overhead and memory.untouched_bytes(area.start, 1))]
    probes = [np.arange(area.start // PAGE * PAGE + PAGE, area.end, step, dtype=np.uint64) for area in wide]
    if not probes:
        return owners.owners
    ends = np.repeat([area.end for area in wide], [len(each) for each in probes])
    met = native.look_up(np.concatenate(probes))
    is_large = (
        (met["fate"] == Fate.HELD) & (met["size"] >= _LARGE_STEPS * step) & (met["size"] <= _LARGEST_BLOCK)
    )
    owner_of_probe = owners.owner_of_node[met["node"][is_large].astype(np.int64)]
    untouched = [0] * len(owners.owners)
    for owner, start, end in zip(
        owner_of_probe.tolist(), met["address"][is_large].tolist(), ends[is_large].tolist()
    ):
        if owner >= 0:
            untouched[owner] += memory.untouched_bytes(start, min(step, end - start))
    return tuple(
        owner._replace(untouched_bytes=min(size, owner.bytes))
        for owner, size in zip(owners.owners, untouched)
    )
