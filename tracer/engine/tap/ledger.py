"""The blocks that one process has outstanding, kept from the tap's reports.

Reports are only appended, in batches. When the blocks are needed, or the batches have outgrown them, all are
sorted by address: the last report for an address says whether a block lives there, and which. Arrays are
never changed, so a forked child starts with its parent's for nothing.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.engine import layout

_LEAST_BACKLOG = 1 << 16  # reports; sorting fewer costs more for each
_WORD_MASK = (1 << 64) - 1


class Entries(NamedTuple):
    """Columns, with a row for each report or block."""

    address: NDArray[np.uint64]
    size: NDArray[np.uint64]
    stack: NDArray[np.uint64]  # a digest; 0 if it is unknown
    serial: NDArray[np.uint64]  # the report's place among all of the run, from 1. It is 0 for a release.
    born: NDArray[np.float64]  # time.monotonic(), when the report was read

    def only(self, rows: NDArray[np.bool_] | NDArray[np.int64]) -> Entries:
        return Entries._make(column[rows] for column in self)


_NO_WORDS = np.zeros(0, np.uint64)
_NOTHING = Entries(_NO_WORDS, _NO_WORDS, _NO_WORDS, _NO_WORDS, np.zeros(0))


class Ledger:
    def __init__(self, parent: Ledger | None = None) -> None:
        self._batches: list[Entries] = [parent.blocks() if parent else _NOTHING]  # the blocks, then reports
        self._backlog = 0
        self._allocations: Counter[int] = Counter()  # by stack
        self.halvings: int = parent.halvings if parent else 0  # of the share of addresses that is recorded
        self.reports = 0

    @property
    def unsampled(self) -> int:
        """An address is recorded unless its hash has one of these bits."""
        return _WORD_MASK ^ (_WORD_MASK >> self.halvings)

    def add(self, reports: Entries) -> None:
        self._batches.append(reports)
        self._backlog += len(reports.address)
        self.reports += len(reports.address)
        if self._backlog > max(_LEAST_BACKLOG, len(self._batches[0].address)):
            self.blocks()

    def allocations(self) -> Counter[int]:
        """How many blocks each stack has made in this process."""
        self.blocks()
        return self._allocations

    def blocks(self) -> Entries:
        """By address."""
        if self._batches[1:]:
            every = Entries._make(map(np.concatenate, zip(*self._batches)))
            reported = slice(len(self._batches[0].address), None)
            stacks, counts = np.unique(every.stack[reported][every.serial[reported] != 0], return_counts=True)
            self._allocations.update(dict(zip(stacks.tolist(), (counts << self.halvings).tolist())))
            order = np.argsort(every.address, kind="stable")
            addresses = every.address[order]
            last = order[np.append(addresses[1:] != addresses[:-1], True)[: len(order)]]
            self._batches, self._backlog = [every.only(last[every.serial[last] != 0])], 0
        if self.halvings:  # the release of a block that has fallen out of the sample is not reported
            hashes = self._batches[0].address * np.uint64(layout.TAP_MULTIPLIER)
            self._batches = [self._batches[0].only(hashes & np.uint64(self.unsampled) == 0)]
        return self._batches[0]
