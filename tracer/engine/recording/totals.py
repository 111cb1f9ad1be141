"""What the recorder has counted, as columns: the engine's whole output besides the stacks."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.engine import layout
from tracer.engine.recording.gaps import Gaps

# A stack's missed frees matter once there is one for this many live samples.
SAMPLES_A_MISSED_FREE = 20
BIRTH_SECONDS = 0.002  # by which a block's age can be off: its birth is kept in milliseconds


class Totals(NamedTuple):
    """One row a site, indexed by its id. Rows are only ever appended. All figures are weighted."""

    live_bytes: NDArray[np.float64]
    live_blocks: NDArray[np.float64]
    allocated_blocks: NDArray[np.float64]
    freed_blocks: NDArray[np.float64]
    # Sums of w(w-1)size² over the samples taken and freed so far (size 1 for descriptors).
    # Their difference bounds the variance of live_bytes.
    variance_added: NDArray[np.float64]
    variance_removed: NDArray[np.float64]
    live_samples: NDArray[np.float64]  # recorded blocks, not weighted
    mean_age: NDArray[np.float64]  # seconds; NaN with no live block
    exact: NDArray[np.bool_]
    frees_missed: NDArray[np.bool_]  # some frees bypass the engine, so a rise proves nothing
    # What live_bytes lacks, by the gate's count of calls; see `gaps`. The variance knows nothing of it.
    unsampled_bytes: NDArray[np.float64]


def corrected(totals: Totals) -> Totals:
    """With the unsampled bytes counted in. No sample's own block is taken away.

    What is added may be another stack's, so it adds to the variance, as too heavy a sample has done already.
    """
    share = totals.unsampled_bytes / np.maximum(totals.live_bytes, 1)
    share = np.maximum(share, np.minimum(totals.live_samples / np.maximum(totals.live_blocks, 1) - 1, 0))
    more_bytes, more_blocks = share * totals.live_bytes, share * totals.live_blocks
    return totals._replace(
        live_bytes=totals.live_bytes + more_bytes,
        live_blocks=totals.live_blocks + more_blocks,
        allocated_blocks=totals.allocated_blocks + more_blocks,
        variance_added=totals.variance_added + np.maximum(more_bytes, 0) ** 2,
        unsampled_bytes=np.zeros(len(share)),
    )


class Thinning(NamedTuple):
    is_thinned: NDArray[np.bool_]  # for each of the gate's buckets: it has let a call go unrecorded
    gaps: Gaps


class Blocks(NamedTuple):
    """The recorded blocks that are outstanding, one row each."""

    address: NDArray[np.uint64]
    size: NDArray[np.uint64]
    weight: NDArray[np.uint64]
    site: NDArray[np.int64]
    age: NDArray[np.float64]

    def only(self, rows: NDArray[Any]) -> Blocks:
        return Blocks._make(column[rows] for column in self)

    def joined(self, others: Blocks) -> Blocks:
        return Blocks._make(map(np.concatenate, zip(self, others)))


NO_BLOCKS = Blocks._make(np.zeros(0, kind) for kind in ("u8", "u8", "u8", "i8", "f8"))


class Quarry(NamedTuple):
    """Blocks that scans see piling up, and whose stack the engine is to find."""

    sizes: tuple[int, ...]  # usable
    blocks_per_second: float


def sum_by_site(
    rows: NDArray[Any], sites: NDArray[np.int64], count: int, thinning: Thinning | None
) -> tuple[Totals, NDArray[np.float64]]:
    """From rows of layout.STACK_TOTALS. Also gives the bytes that each site has ever allocated."""
    added, removed = rows["added"], rows["removed"]

    def by_site(column: NDArray[Any]) -> NDArray[np.float64]:
        return np.bincount(sites, column, count).astype(np.float64, copy=False)

    def live(field: str) -> NDArray[np.int64]:
        # A row is copied while probes change it, so a figure can be off by one sample.
        difference: NDArray[np.int64] = np.maximum((added[field] - removed[field]).view(np.int64), 0)
        return difference

    def variance(flow: NDArray[Any]) -> NDArray[np.float64]:
        return by_site(flow["variance_small"] + flow["variance_large"] * 2.0**layout.VARIANCE_SHIFT)

    blocks = live("blocks")
    # `born` is the sum of the live blocks' birth times in milliseconds, so this is the sum of their ages.
    ages = (blocks.view(np.uint64) * np.uint64(time.monotonic() * 1000) - rows["born"]).view(np.int64)
    live_blocks, variance_added = by_site(blocks), variance(added)
    live_samples = by_site(np.maximum(rows["live_samples"].astype(np.int32), 0))
    exact, live_bytes, unsampled_bytes = variance_added == 0, live("bytes"), np.zeros(count)
    if thinning is not None:
        buckets = rows["bucket"].astype(np.int64) % layout.BUCKETS
        exact[sites[thinning.is_thinned[buckets]]] = False
        unsampled_bytes = by_site(thinning.gaps.bytes_of_stacks(buckets, blocks, live_bytes))
    totals = Totals(
        live_bytes=by_site(live_bytes),
        live_blocks=live_blocks,
        allocated_blocks=by_site(added["blocks"]),
        freed_blocks=by_site(removed["blocks"]),
        variance_added=variance_added,
        variance_removed=variance(removed),
        live_samples=live_samples,
        mean_age=np.maximum(by_site(ages), 0) / np.where(live_blocks > 0, 1000 * live_blocks, np.nan),
        exact=exact,
        frees_missed=by_site(rows["missed_frees"]) * SAMPLES_A_MISSED_FREE > live_samples,
        unsampled_bytes=unsampled_bytes,
    )
    return totals, by_site(added["bytes"])
