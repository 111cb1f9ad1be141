"""Hands samples over to the scans, when the engine can no longer see their frees.

Most samples are then given up. But a finding has its stack from samples that a scan found lost, or in an
owner that grows. Those are kept, and each later scan checks on them: one that is no longer in use, or no
longer has the same holder, is dropped.

Blocks can also be offered before any scan has seen them. Their addresses may have changed hands by the time
that one does, so they are kept only from sites of whose offered blocks most turn out to be suspect.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection

import numpy as np
from numpy.typing import NDArray

from tracer.engine.recording.totals import BIRTH_SECONDS, NO_BLOCKS, Blocks, Totals

Holders = NDArray[np.int64]  # for each block, a number that stands for its owner from scan to scan; or these:
NO_HOLDER, NOT_IN_USE = 0, -1


def _holders_of(blocks: Blocks, addresses: NDArray[np.uint64], holders: Holders) -> Holders:
    """Looks each block up among the addresses, which are sorted."""
    if not len(addresses):
        return np.full(len(blocks.address), NOT_IN_USE)
    rows = np.minimum(np.searchsorted(addresses, blocks.address), len(addresses) - 1)
    return np.where(addresses[rows] == blocks.address, holders[rows], NOT_IN_USE)


class Handover:
    """Any thread may use it."""

    def __init__(self, recorded: Callable[[], Blocks]) -> None:
        """`recorded` gives the blocks whose frees the engine does see."""
        self._recorded = recorded
        self._lock = threading.Lock()
        self._kept, self._kept_holders = NO_BLOCKS, np.zeros(0, np.int64)  # `age` holds minus their birth
        self._offered = NO_BLOCKS  # likewise
        self._scanned, self._scanned_at = (NO_BLOCKS.address, self._kept_holders), 0.0
        self._suspects, self._offered_at = [NO_HOLDER], 0.0

    @property
    def scanned_at(self) -> float:
        """When the last scan began that was noted."""
        return self._scanned_at

    def blocks(self) -> Blocks:
        """The recorded ones, and those that were kept or are on offer."""
        with self._lock:
            recorded, kept = self._recorded(), self._kept.joined(self._offered)
        kept = kept._replace(age=kept.age + time.monotonic())
        return recorded.joined(kept.only(~np.isin(kept.address, recorded.address)))

    def note_scan(self, blocks: Blocks, holders: Holders, began: float) -> Blocks:
        """Takes what a scan found of `blocks`. Gives them back; one that changed hands has no weight."""
        holders = np.where(blocks.weight > 0, holders, NOT_IN_USE)
        order = np.argsort(blocks.address)
        with self._lock:
            self._scanned, self._scanned_at = (blocks.address[order], holders[order]), began
            is_unchanged = _holders_of(self._kept, *self._scanned) == self._kept_holders
            changed = self._kept.address[~is_unchanged]
            self._keep_only(is_unchanged)
            if self._offered_at < began:
                changed = np.append(changed, self._settle_offers())
        return blocks._replace(weight=blocks.weight * ~np.isin(blocks.address, changed))

    def offer(self, blocks: Blocks) -> None:
        """Blocks whose frees were seen until just now. They count for nothing until a scan has seen them."""
        with self._lock:
            self._keep_only(~np.isin(self._kept.address, blocks.address))
            self._offered, self._offered_at = (
                blocks._replace(age=blocks.age - time.monotonic()),
                time.monotonic(),
            )

    def _settle_offers(self) -> NDArray[np.uint64]:
        """Gives the addresses of those that it drops."""
        offered, self._offered = self._offered, NO_BLOCKS
        holders = _holders_of(offered, *self._scanned)
        is_suspect = np.isin(holders, self._suspects)
        is_believed = 2 * np.bincount(offered.site, is_suspect) >= np.bincount(offered.site)
        wanted = is_suspect & is_believed[offered.site]
        self._kept = self._kept.joined(offered.only(wanted))
        self._kept_holders = np.append(self._kept_holders, holders[wanted])
        return offered.address[~wanted]

    def suspect(self, holders: Collection[int]) -> None:
        """The owners that grow."""
        with self._lock:
            self._suspects = [NO_HOLDER, *holders]
            if len(self._kept_holders):
                self._keep_only(np.isin(self._kept_holders, self._suspects))

    def _keep_only(self, rows: NDArray[np.bool_]) -> None:
        self._kept, self._kept_holders = self._kept.only(rows), self._kept_holders[rows]

    def take(self, give_up: Callable[[], Blocks]) -> None:
        """`give_up` has the engine forget its samples, and gives them."""
        with self._lock:
            blocks = give_up()
            self._keep_only(~np.isin(self._kept.address, blocks.address))
            blocks = blocks._replace(age=blocks.age - time.monotonic())
            holders = _holders_of(blocks, *self._scanned)
            wanted = np.isin(holders, self._suspects) & (-blocks.age <= self._scanned_at + BIRTH_SECONDS)
            self._kept = self._kept.joined(blocks.only(wanted))
            self._kept_holders = np.append(self._kept_holders, holders[wanted])

    def added_to(self, totals: Totals) -> Totals:
        kept, count = self._kept, len(totals.exact)
        if not len(kept.site):
            return totals
        weight, size = kept.weight.astype(float), kept.size.astype(float)

        def by_site(column: NDArray[np.float64] | None) -> NDArray[np.float64]:
            return np.bincount(kept.site, column, count)[:count].astype(np.float64)

        blocks = totals.live_blocks + by_site(weight)
        ages = np.nan_to_num(totals.mean_age) * totals.live_blocks
        ages += by_site(weight * (kept.age + time.monotonic()))
        return totals._replace(
            live_bytes=totals.live_bytes + by_site(weight * size),
            live_blocks=blocks,
            variance_added=totals.variance_added + by_site(weight * (weight - 1) * size**2),
            live_samples=totals.live_samples + by_site(None),
            exact=totals.exact & (by_site(None) == 0),
            mean_age=ages / np.where(blocks > 0, blocks, np.nan),
        )
