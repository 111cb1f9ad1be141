"""Follows each owner of the last scan back through the earlier ones, and gives its levels in each.

A scan reads a heap that moves. An owner may be found by another path than before, or be cut off from a larger
one, or be caught half moved. None of that is growth, nor a fall, so such readings are mended here.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tracer.analysis.owner_pairs import main_type, pair_up
from tracer.growth import Indices
from tracer.model import UNPLACED, Heap, Owner, OwnerPath
from tracer.series import Floats

# Usual steps by which a reading must stand out to be skipped. Mere noise hardly ever does.
_FAR_STEPS = 4
_SAME_SIZE = 2  # An owner that is found by another path is still within this factor of its size.


class OwnerLevels(NamedTuple):
    """A row for each scan, and a column for each owner of the last."""

    bytes: Floats  # that are filled, so that a vector that doubles rises evenly
    blocks: Floats  # without those that only fill a cache of fixed size
    elements: Floats  # by the container's own count; failing that, its blocks
    touched: Floats  # bytes in pages that have been used


def _by_last_step(owner: Owner) -> Hashable:
    """Its holder was reached by another way. A global has no such step."""
    return owner.path[1:][-1:] or owner.path, main_type(owner)


def _by_kind(owner: Owner) -> Hashable:
    """It has two holders itself."""
    return (owner.container, main_type(owner)) if owner.container and main_type(owner) else owner.path


def _is_about_as_large(first: Owner, second: Owner) -> bool:
    smaller, larger = sorted(owner.bytes - owner.spare_bytes for owner in (first, second))
    return larger <= _SAME_SIZE * smaller


def _sightings(heaps: Sequence[Heap]) -> Iterator[tuple[int, int, Owner]]:
    """The row, the column and the owner, wherever a scan has one of the last scan's owners.

    An owner is known by its path. But an object may be in two tables at one moment and in one at the next,
    and then its path changes. So where a scan lacks an owner, and has a single like one that the later scans
    lack, the two are the same.
    """
    later = dict(enumerate(heaps[-1].owners))  # by column: as it was next seen
    column_of = {owner.path: column for column, owner in later.items()}
    other_paths: dict[OwnerPath, int] = {}
    for row in reversed(range(len(heaps))):
        owners = heaps[row].owners
        found = {other_paths[owner.path]: owner for owner in owners if owner.path in other_paths}
        found |= {column_of[owner.path]: owner for owner in owners if owner.path in column_of}
        if strangers := [
            each for each in owners if each.path not in column_of and each.path not in other_paths
        ]:
            missing = {owner.path: column for column, owner in later.items() if column not in found}
            sought = [later[column] for column in missing.values()]
            for stranger, known in pair_up(strangers, sought, (_by_last_step, _by_kind)):
                if stranger and known and _is_about_as_large(stranger, known):
                    column = other_paths[stranger.path] = missing[known.path]
                    found[column] = stranger
        later.update(found)
        yield from ((row, column, owner) for column, owner in found.items())


def owner_levels(seconds: Floats, heaps: Sequence[Heap]) -> tuple[OwnerLevels, Indices]:
    """Also gives the row in which each owner was first seen. Before that, it is taken to have stood still."""
    owners = heaps[-1].owners
    column_of = {owner.path: column for column, owner in enumerate(owners)}
    levels = np.zeros((len(OwnerLevels._fields), len(heaps), len(owners)))
    seen = np.zeros(levels.shape[1:], bool)
    for row, column, owner in _sightings(heaps):
        levels[:, row, column] = (
            owner.bytes - owner.spare_bytes,
            owner.blocks - owner.bounded_blocks,
            np.nan if owner.elements is None or owner.bounded_blocks else owner.elements,
            owner.bytes - owner.untouched_bytes,
        )
        seen[row, column] = True
    in_motion = [sum(owner.bytes for owner in heap.owners if owner.path == UNPLACED) for heap in heaps]

    _fill_in_elements(seconds, OwnerLevels(*levels))

    # A part of an owner becomes an owner itself once it is large enough. That is no change in either of them.
    first_rows = seen.argmax(axis=0)
    for column in np.flatnonzero(first_rows).tolist():
        first, path = int(first_rows[column]), owners[column].path
        above = (column_of[path[:end]] for end in range(len(path) - 1, 0, -1) if path[:end] in column_of)
        part = levels[:, first, column, None]
        if (parent := next(above, None)) is not None:
            fall = levels[:, first - 1, parent, None] - levels[:, first, parent, None]
            levels[:, :first, parent] -= np.clip(fall, 0, part)
        levels[:, :first, column] = part

    # A container that moved while it was read is short by what went to the catch-all owner. Skip that
    # reading.
    for row in range(1, len(heaps)):
        after = min(row + 1, len(heaps) - 1)
        dip = levels[0, row - 1] - levels[0, row]
        is_torn = (dip > 0) & (dip <= in_motion[row] - in_motion[row - 1])
        if after == row:
            levels[:, row, is_torn] = levels[:, row - 1, is_torn]
        else:
            share = (seconds[row] - seconds[row - 1]) / (seconds[after] - seconds[row - 1])
            between = (1 - share) * levels[:, row - 1] + share * levels[:, after]
            levels[:, row, is_torn] = between[:, is_torn]
    _skip_outliers(seconds, levels)
    return OwnerLevels(*levels), first_rows


def _fill_in_elements(seconds: Floats, levels: OwnerLevels) -> None:
    """A container that changes just as it is read has no count in that scan. Other owners never have one."""
    is_unknown = np.isnan(levels.elements)
    is_no_container = 2 * is_unknown.sum(axis=0) >= (levels.blocks > 0).sum(axis=0)
    levels.elements[:, is_no_container] = levels.blocks[:, is_no_container]
    for column in np.flatnonzero(is_unknown.any(axis=0) & ~is_no_container).tolist():
        known = ~is_unknown[:, column]
        levels.elements[:, column] = np.interp(seconds, seconds[known], levels.elements[known, column])


def _skip_outliers(seconds: Floats, levels: Floats) -> None:
    """Now and then one scan misses a block that is being moved, or follows a stale pointer to it.

    Its reading then lies far above or below both of its neighbours, and is replaced by the line between them.
    """
    if len(seconds) < 3:
        return
    steps = np.diff(levels, axis=1)
    into, out_of = steps[:, :-1], steps[:, 1:]
    usual, between_neighbours = np.median(np.abs(steps), axis=1, keepdims=True), np.abs(into + out_of)
    is_far = np.minimum(np.abs(into), np.abs(out_of)) > np.maximum(_FAR_STEPS * usual, between_neighbours)
    share = ((seconds[1:-1] - seconds[:-2]) / (seconds[2:] - seconds[:-2]))[:, None]
    between = (1 - share) * levels[:, :-2] + share * levels[:, 2:]
    levels[:, 1:-1] = np.where(is_far.any(axis=0), between, levels[:, 1:-1])
