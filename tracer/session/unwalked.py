"""Finds the lost ones among the traced blocks of an allocator that cannot be walked.

A scan cannot list such an allocator's blocks, but the trace knows some of them. A second scan takes those for
the whole heap, and all other writable memory for roots. That misses some losses, and invents none. It can
afford only so many blocks, which are shared out equally among the largest sites.
"""

from __future__ import annotations

import numpy as np

from tracer.analysis import fates
from tracer.blind_spots import BlindSpot
from tracer.blind_spots import scan as causes
from tracer.engine.recording.totals import Blocks
from tracer.model import Reachability
from tracer.scan_result import Fate, Scan

# Each block cuts the roots in two, and those are gathered anew for every pass.
_MOST_BLOCKS, _MOST_SITES = 1024, 128
# A block may still have the allocator's link to the next that was handed out. So one that is left out, and is
# thus a root, holds those after it, up to the end of their batch. Blocks are chosen in runs of some batches.
_RUN_LENGTH = 256
# Such links hold about half of a sampled leak. A site that holds far more does not grow by its losses.
_HELD_FOR_EACH_LOST = 4
_UNWALKED = {
    cause.code
    for cause in (causes.FOREIGN_MALLOC, causes.NO_KNOWN_HEAP, causes.SECOND_MALLOC, causes.JEMALLOC_UNREAD)
}


def left_unjudged(scan: Scan, blocks: Blocks) -> Blocks:
    """Some of the blocks that the scan had no allocator for, weighted to stand for all of their sites.

    Each site's blocks are put in order of age, and cut into runs. Of a site that has three times its quota,
    every third run is chosen.
    """
    if not any(spot.code in _UNWALKED for spot in scan.blind_spots):
        return blocks.only(np.zeros(0, np.int64))
    if scan.traced:
        blocks = blocks.only(scan.traced.fate == Fate.UNKNOWN)
    largest = np.argsort(-np.bincount(blocks.site, blocks.size * blocks.weight))[:_MOST_SITES]
    blocks = blocks.only(np.isin(blocks.site, largest))
    blocks = blocks.only(np.lexsort((-blocks.age, blocks.site)))
    _, first_rows, site_of_row, counts = np.unique(
        blocks.site, return_index=True, return_inverse=True, return_counts=True
    )
    quota = _MOST_BLOCKS // max(len(counts), 1)
    run = (np.arange(len(site_of_row)) - first_rows[site_of_row]) // min(quota, _RUN_LENGTH)
    stride = np.ceil(counts / quota).astype(np.int64)
    is_chosen = run % stride[site_of_row] == 0
    scale = counts / np.bincount(site_of_row, is_chosen, len(counts))
    weights = np.rint(blocks.weight * scale[site_of_row]).astype(np.uint64)
    return blocks._replace(weight=weights).only(is_chosen)


def losers(scan: Scan, blocks: Blocks) -> dict[int, Reachability]:
    """Any stale pointer holds a block here, so one that seems to be held counts as not checked."""
    return {
        site: found._replace(
            held_bytes=0, usable_bytes=sum(size * count for _, size, count in found.lost_groups)
        )
        for site, found in fates.by_site(scan._replace(owners=()), blocks).items()
        if found.lost_blocks
        and _HELD_FOR_EACH_LOST * (found.direct_bytes + found.indirect_bytes) >= found.held_bytes
    }


def reworded(spot: BlindSpot) -> BlindSpot:
    """Once the traced blocks have been judged, it is no longer true that nothing was checked."""
    if spot.code not in (causes.FOREIGN_MALLOC.code, causes.NO_KNOWN_HEAP.code):
        return spot
    return causes.ONLY_TRACED_JUDGED(reason=spot.sentence.partition(": ")[2])
