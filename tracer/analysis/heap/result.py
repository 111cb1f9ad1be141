"""What a scan found, by type and by traced site."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tracer.analysis.heap.names import Names
from tracer.analysis.heap.native import DIRECT, HELD, INDIRECT, UNKNOWN, Group, NativeHeap
from tracer.analysis.heap.roots import RootSet
from tracer.engine.recording.totals import Blocks
from tracer.errors import TargetGone
from tracer.model import BlockGroup, Reachability

_MOST_HOLDERS = 200
_LONGEST_PATH = 6
_MOST_HOPS = 5_000_000
_MOST_SHAPES = 20_000

Shape = tuple["str | None", int]  # type and usable size


class Marked(NamedTuple):
    native: NativeHeap
    names: Names
    roots: RootSet


class _Traced(NamedTuple):
    """The recorded blocks of one site, usable size and state."""

    site: int
    size: int
    state: int
    blocks: int
    asked_bytes: int
    example: int


def _largest_first(groups: Iterable[BlockGroup]) -> tuple[BlockGroup, ...]:
    kept = (group for group in groups if group.blocks > 0)
    return tuple(sorted(kept, key=lambda group: (-group.bytes, group.size, group.type or "")))


class Census(NamedTuple):
    live: tuple[BlockGroup, ...]  # the lost ones included
    lost: tuple[BlockGroup, ...]
    lost_examples: dict[Shape, int]  # an address
    probable_bytes: int  # of the lost ones: only leftovers in the unused parts of other blocks point to them


def take_census(groups: Sequence[Group], names: Names) -> Census:
    types = names.types({group.tag for group in groups})
    live: Counter[Shape] = Counter()
    lost: Counter[Shape] = Counter()
    indirect: Counter[Shape] = Counter()
    examples = {}
    for group in groups:
        shape = types[group.tag], group.size
        live[shape] += group.held + group.direct + group.indirect
        if group.direct or group.indirect:
            lost[shape] += group.direct + group.indirect
            indirect[shape] += group.indirect
            examples[shape] = group.example
    return Census(
        _largest_first(BlockGroup(*shape, count) for shape, count in live.items()),
        _largest_first(BlockGroup(*shape, count, indirect[shape]) for shape, count in lost.items()),
        examples,
        sum(group.probable * group.size for group in groups),
    )


@dataclass(frozen=True)
class HeapScan:
    """Holds bitmaps of a few percent of the heap's size, until it is dropped.

    Types are read from the target when they are asked for, so ask before it is let go.
    """

    blind_spots: tuple[str, ...]
    census: Census | None = None  # None if the heap could not be walked
    marked: Marked | None = None  # None if reachability was not checked
    passes: int = 0
    longest_pause: float = 0.0

    @property
    def checked(self) -> bool:
        return self.marked is not None

    def by_site(self, blocks: Blocks) -> dict[int, Reachability]:
        """For the sites that have a block in glibc's heap. Bytes are those asked for, weighted."""
        rows = self._traced(blocks)
        types = self._types([row.example for row in rows[:_MOST_SHAPES]])
        held = [row for row in rows if row.state == HELD]
        # Rows come largest first, so a site's first row decides its type and its holder.
        examples = {row.site: row.example for row in reversed(held)}
        chosen = list(dict.fromkeys(row.site for row in held))[:_MOST_HOLDERS]
        holders = dict(zip(chosen, self._holders([examples[site] for site in chosen])))
        sites: dict[int, Reachability] = {}
        for row in rows:
            site = sites.get(row.site) or Reachability(
                0, 0, 0, 0, holders.get(row.site, ()), types.get(row.example)
            )
            sites[row.site] = site._replace(
                direct_bytes=site.direct_bytes + row.asked_bytes * (row.state == DIRECT),
                indirect_bytes=site.indirect_bytes + row.asked_bytes * (row.state == INDIRECT),
                lost_blocks=site.lost_blocks + row.blocks * (row.state != HELD),
                held_bytes=site.held_bytes + row.asked_bytes * (row.state == HELD),
            )
        return sites

    def lost_earlier(self, blocks: Blocks) -> tuple[BlockGroup, ...]:
        """The lost blocks that these do not account for, each group with its likely origin.

        That is the site that loses the most blocks of the same type and size. A site that loses none is
        named only for a known type, as many sites make blocks of any one size.
        """
        if not self.census or not self.census.lost:
            return ()
        sizes = {group.size for group in self.census.lost}
        rows = [row for row in self._traced(blocks) if row.size in sizes]
        rows.sort(key=lambda row: row.state == HELD)
        types = self._types([row.example for row in rows[:_MOST_SHAPES]])
        traced: Counter[Shape] = Counter()
        origins: dict[Shape, int] = {}
        for row in rows:
            shape = types.get(row.example), row.size
            traced[shape] += row.blocks * (row.state != HELD)
            if row.state != HELD or shape[0]:
                origins.setdefault(shape, row.site)
        groups = []
        for group in self.census.lost:
            shape = group.type, group.size
            left = group.blocks - traced[shape]
            groups.append(
                BlockGroup(*shape, left, group.indirect_blocks * left // group.blocks, origins.get(shape))
            )
        return _largest_first(groups)

    def _traced(self, blocks: Blocks) -> list[_Traced]:
        """The largest first."""
        if not self.marked or not len(blocks.address):
            return []
        found = self.marked.native.look_up(blocks.address).astype(np.int64)
        keys = np.column_stack([blocks.site, found[:, 1], found[:, 2]])
        unique, first, inverse = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        weight = blocks.weight.astype(np.float64)
        counts, asked = (np.bincount(inverse.ravel(), each) for each in (weight, weight * blocks.size))
        table = np.column_stack([unique, counts, asked, found[first, 0]]).astype(np.int64)
        rows = (_Traced(*row) for row in table[np.argsort(-asked, kind="stable")].tolist())
        return [row for row in rows if row.state != UNKNOWN]

    def _types(self, addresses: Sequence[int]) -> dict[int, str | None]:
        with contextlib.suppress(TargetGone):
            if self.marked:
                tags = {address: self.marked.names.tag_of(address) for address in addresses}
                types = self.marked.names.types(set(tags.values()))
                return {address: types[tag] for address, tag in tags.items()}
        return {}

    def _holders(self, addresses: Sequence[int]) -> list[tuple[str, ...]]:
        """For each block: a root, then the blocks on the way from there."""
        if not self.marked:
            return []
        native, names, roots = self.marked
        paths = native.paths(addresses, _LONGEST_PATH, _MOST_HOPS)
        root_names = names.roots({pointers[0] for pointers, _ in paths if pointers}, roots)
        on_the_way = [pointer for pointers, _ in paths for pointer in pointers[1:]]
        blocks = dict(zip(on_the_way, native.look_up(on_the_way).tolist()))
        types = self._types([address for address, _, _ in blocks.values()])
        steps = {
            at: types.get(address) or f"a block of {size} B" for at, (address, size, _) in blocks.items()
        }
        holders = []
        for pointers, length in paths:
            path = [root_names[pointers[0]], *(steps[at] for at in pointers[1:])] if pointers else []
            holders.append((*path, f"{length - len(path):,} more") if length > len(path) else tuple(path))
        return holders
