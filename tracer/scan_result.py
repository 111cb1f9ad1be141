"""What one scan of a heap found. It is plain data, and stays good after the target has gone.

All sizes are usable sizes, since allocators do not keep the size that was asked for.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.blind_spots import BlindSpot
from tracer.model import BlockGroup, Coverage, Heap, Loss, Owner, Surplus


class Fate(enum.IntEnum):
    UNKNOWN = 0  # no block in use lay at that address, or reachability was not checked
    HELD = 1
    DIRECTLY_LOST = 2  # nothing points to it
    INDIRECTLY_LOST = 3  # only lost blocks point to it


class Fates(NamedTuple):
    """What became of some blocks, as columns with a row for each."""

    address: NDArray[np.uint64]
    fate: NDArray[np.int64]
    size: NDArray[np.int64]
    owner: NDArray[np.int64]  # an index into the scan's `owners`; -1 unless the block is held
    type: NDArray[np.int64]  # an index into `type_names`
    type_names: tuple[str | None, ...]
    python_types: frozenset[int] = frozenset()  # the indices of those that are types of Python objects


class Effort(NamedTuple):
    """What a scan took."""

    seconds: float = 0.0
    cpu_seconds: float = 0.0  # of the thread that scanned
    passes: int = 0  # that confirmed the losses
    stops: int = 0  # times that the threads' registers were read
    paused_seconds: float = 0.0  # the longest pause of each of those, summed
    longest_pause: float = 0.0

    def plus(self, other: Effort) -> Effort:
        summed = Effort._make(map(sum, zip(self, other)))
        return summed._replace(longest_pause=max(self.longest_pause, other.longest_pause))


class Scan(NamedTuple):
    blind_spots: tuple[BlindSpot, ...]
    effort: Effort = Effort()
    walked_at: float = 0.0  # time.monotonic() in the middle of the walk, which the figures describe
    census: tuple[BlockGroup, ...] | None = None  # of all blocks in use; None if the heap was not walked
    free_bytes: int | None = None  # that the allocators keep
    overhead_bytes: int | None = None  # their headers and padding
    lost: tuple[BlockGroup, ...] | None = None  # None if reachability was not checked
    owners: tuple[Owner, ...] | None = None  # likewise. Like the groups, the largest come first.
    coverage: Coverage | None = None  # None if reachability was not checked
    traced: Fates | None = None  # of the addresses that the scan was given, in their order
    lost_blocks: Fates | None = None  # of every lost block, if the scan was asked for that
    contents: Mapping[BlockGroup, bytes] = {}  # the start of one block of each lost group, likewise
    small_object_bytes: int | None = None  # in use in Python's arenas; None if there is no Python to read
    surpluses: tuple[Surplus, ...] = ()  # the largest few
    python_version: int | None = None  # the minor one
    python_types: frozenset[str] = frozenset()  # the names of those types that are Python's

    @property
    def checked(self) -> bool:
        return self.lost is not None

    @property
    def live_bytes(self) -> int:
        return sum(group.bytes for group in self.census or ())

    @property
    def live_blocks(self) -> int:
        return sum(group.blocks for group in self.census or ())

    def as_heap(self, seconds: float) -> Heap | None:
        """The part that a run keeps, dated in seconds since the attach."""
        if self.lost is None or self.owners is None:
            return None
        losses = tuple(
            Loss(
                group.type,
                group.size,
                group.blocks,
                probable_blocks=group.probable_blocks,
                indirect_blocks=group.indirect_blocks,
            )
            for group in self.lost
        )
        sizes = self.live_bytes, self.live_blocks
        return Heap(
            seconds,
            *sizes,
            self.owners,
            losses,
            self.free_bytes,
            self.overhead_bytes,
            surpluses=self.surpluses,
            coverage=self.coverage,
        )
