"""One scan, from the walk to its result."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.blind_spots import scan as causes
from tracer.heap.allocators.finding import Allocators
from tracer.heap.allocators.traced import Traced
from tracer.heap.coverage import if_mostly_unjudged, measure_coverage
from tracer.heap.errors import HeapUnreadable
from tracer.heap.marking import Marking
from tracer.heap.memory.base import Memory
from tracer.heap.naming.owners import cut_into_owners
from tracer.heap.naming.places import Owners
from tracer.heap.naming.roots import RootNames
from tracer.heap.naming.tree import prune
from tracer.heap.naming.types import name_types
from tracer.heap.native import IS_PYTHON, words
from tracer.heap.ranges import Range
from tracer.heap.roots import RootFinder
from tracer.heap.untouched import with_untouched_bytes
from tracer.heap.walk import WalkedHeap, walked
from tracer.model import BlockGroup
from tracer.scan_result import Effort, Fate, Fates, Scan

_EXPECTED_READINGS = 3  # of the whole memory: the walk and two full passes
_EVEN_PROGRESS = 0.8  # it leaves a fifth of the bar for an estimate that was too low
_CONTENT_BYTES = 64  # of a lost block: about a line of output
# leaktop keeps within a tenth of a large heap's size. These are the shares of that which depend on a choice.
_SHARE_FOR_POINTERS, _SHARE_FOR_WIDE_LABELS = 0.03, 0.02
# A smaller heap may take more than its share, up to this. Its scans are then two or three times as fast.
_MODEST_BYTES = 96 << 20
_WIDE_LABEL_BYTES = 4

Shape = tuple["str | None", int]  # a type and a usable size


def _progress(share: float) -> float:
    """The share of the expected bytes may pass 1. So toward the end, progress slows and never reaches 1."""
    return share if share < _EVEN_PROGRESS else 1 - _EVEN_PROGRESS * (1 - _EVEN_PROGRESS) / share


def _largest_first(groups: Iterable[BlockGroup]) -> tuple[BlockGroup, ...]:
    kept = (group for group in groups if group.blocks)
    return tuple(sorted(kept, key=lambda group: (-group.bytes, group.size, group.type or "")))


def _summed(tallies: NDArray[Any], names: Sequence[str | None], column: str) -> Counter[Shape]:
    """Several types can have one name, or none."""
    counts: Counter[Shape] = Counter()
    for index, size, count in tallies[["type", "size", column]][tallies[column] > 0].tolist():
        counts[names[index], size] += count
    return counts


def _lost_groups(
    tallies: NDArray[Any], names: Sequence[str | None], all_probable: bool
) -> tuple[BlockGroup, ...]:
    direct, indirect, probable = (
        _summed(tallies, names, column) for column in ("direct", "indirect", "probable")
    )
    return _largest_first(
        BlockGroup(
            *shape, blocks, indirect[shape], probable_blocks=blocks if all_probable else probable[shape]
        )
        for shape, blocks in (direct + indirect).items()
    )


def _contents(
    memory: Memory, tallies: NDArray[Any], names: Sequence[str | None], lost: Sequence[BlockGroup]
) -> dict[BlockGroup, bytes]:
    rows = tallies[["type", "size", "lost_example"]][tallies["lost_example"] > 0].tolist()
    examples = {(names[index], size): address for index, size, address in rows}
    return {
        group: memory.read_touched(examples[group.type, group.size], min(group.size, _CONTENT_BYTES))
        for group in lost
    }


def _fates(
    rows: NDArray[Any], owners: Owners | None, names: tuple[str | None, ...], python_types: frozenset[int]
) -> Fates:
    fate, size, type_index, node = (rows[name].astype(np.int64) for name in ("fate", "size", "type", "node"))
    owner = np.where(fate == Fate.HELD, owners.owner_of_node[node], -1) if owners else np.full(len(rows), -1)
    return Fates(rows["address"].copy(), fate, size, owner, type_index, names, python_types)


class _Scanner:
    def __init__(
        self, memory: Memory, heap: WalkedHeap, name_owners: bool, check: Callable[[], None]
    ) -> None:
        self._memory, self._heap, self._name_owners = memory, heap, name_owners
        self.roots = RootFinder(memory, heap, split_variables=name_owners)
        self.marking = Marking(memory, heap, self.roots, check)

    def scan(self, traced: NDArray[np.uint64] | None, list_lost: bool, contents: bool) -> Scan:
        memory, native, python = self._memory, self._heap.native, self._heap.python
        usage = native.usage(residence=False)
        room = max(_MODEST_BYTES, _SHARE_FOR_WIDE_LABELS * memory.private_bytes)
        spots = (*memory.blind_spots, *self._heap.blind_spots)
        try:
            self.marking.run(wide_labels=_WIDE_LABEL_BYTES * usage.blocks <= room)
            failure = None
        except HeapUnreadable as error:  # the census is still good
            if error.spot.code == causes.SCAN_INTERRUPTED.code:
                raise
            failure = error.spot
        types, tallies, nodes = native.results()
        names = name_types(memory, types, python)
        of_objects = frozenset(np.flatnonzero(types["flags"] & IS_PYTHON).tolist())
        census = Scan(
            (failure, *spots) if failure else spots,
            census=_largest_first(
                BlockGroup(*shape, count) for shape, count in _summed(tallies, names, "blocks").items()
            ),
            free_bytes=usage.free_bytes,
            overhead_bytes=self._heap.bytes - usage.used_bytes - usage.free_bytes,
            small_object_bytes=usage.small_object_bytes if python else None,
            python_version=python.version if python else None,
            python_types=frozenset(filter(None, (names[index] for index in of_objects))),
        )
        if failure:
            return census

        lost, owners = _lost_groups(tallies, names, all_probable=bool(self.marking.unread)), None
        if self._name_owners:
            tree = prune(nodes, len(types), python.variables.all if python else words(()))
            owners = cut_into_owners(memory, tree, RootNames(memory, self.roots), names, types, python)
            owners = owners._replace(owners=with_untouched_bytes(memory, native, self._heap.areas, owners))
        coverage = measure_coverage(memory, self._heap, self.roots.stacks)
        return census._replace(
            coverage=coverage,
            blind_spots=(*if_mostly_unjudged(coverage), *spots, *(self.marking.unread if lost else ())),
            lost=lost,
            owners=owners.owners if owners else None,
            traced=None if traced is None else _fates(native.look_up(traced), owners, names, of_objects),
            lost_blocks=_fates(native.list_lost(sum(group.blocks for group in lost)), None, names, of_objects)
            if list_lost
            else None,
            contents=_contents(memory, tallies, names, lost) if contents else {},
            surpluses=python.surpluses() if python else (),
        )


def scan_heap(
    memory: Memory,
    traced: NDArray[np.uint64] | None = None,
    keep_going: Callable[[float], bool] = lambda _: True,
    name_owners: bool = True,
    list_lost: bool = False,
    contents: bool = False,
    sizes: NDArray[np.uint64] | None = None,
) -> Scan:
    """`keep_going` gets the share that is done, now and then. Raises only TargetGone.

    `traced` are addresses whose fates are wanted. A caller that needs only the losses saves some time by
    turning off `name_owners`. `list_lost` and `contents` fill the fields of `Scan` that they are named after.
    Given their `sizes`, the traced blocks are judged in place of any allocator's, and all else is a root.
    """
    stand_in = None
    if traced is not None and sizes is not None:
        blocks = [Range(start, start + size) for start, size in zip(traced.tolist(), sizes.tolist())]
        stand_in = Allocators([Traced(blocks)], [])
    began, began_cpu = time.monotonic(), time.thread_time()
    expected, done = _EXPECTED_READINGS * memory.private_bytes + 1, 0.0

    def report(bytes_read: int) -> bool:
        nonlocal done
        done = max(done, _progress(bytes_read / expected))
        return keep_going(done)

    def check() -> None:
        if not keep_going(done):
            raise HeapUnreadable(causes.SCAN_INTERRUPTED())

    modest = min(_MODEST_BYTES, max(memory.private_bytes, 1 << 20))
    scanner, walked_at = None, 0.0
    try:
        allowance = max(modest, int(_SHARE_FOR_POINTERS * memory.private_bytes))
        with walked(memory, report, allowance, stand_in) as heap:
            walked_at = (began + time.monotonic()) / 2
            scanner = _Scanner(memory, heap, name_owners, check)
            scan = scanner.scan(traced, list_lost, contents)
    except HeapUnreadable as error:
        scan = Scan((error.spot, *memory.blind_spots))
    passes, pauses = (scanner.marking.passes, scanner.roots.pauses) if scanner else (0, [])
    seconds = time.monotonic() - began, time.thread_time() - began_cpu
    effort = Effort(*seconds, passes, len(pauses), sum(pauses), max(pauses, default=0.0))
    return scan._replace(effort=effort, walked_at=walked_at)
