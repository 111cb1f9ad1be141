"""Prunes the tree of paths that marking has built, to the branches that are large enough to matter."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.heap.native import NO_NODE, SMALL_VARIABLES_ROOT, STEP_DEEPER, STEP_LEAF, UNPLACED_ROOT

SMALLEST_OWNER = 8192  # as in native/heap/owners.c. Anything smaller counts with what holds it.
_MOST_BRANCHES = 1 << 14  # in a huge heap, the smallest owner is larger


@dataclass(eq=False)
class Branch:
    """A node of the tree (see native/heap/paths.h), with all the small nodes below it."""

    step: int
    type: int
    blocks: int  # of the node alone
    bytes: int  # likewise
    location: int
    holder: int
    address: int
    size: int
    is_array: bool
    total_bytes: int  # with all below it
    bytes_by_type: Counter[int] = field(default_factory=Counter)
    blocks_by_type: Counter[int] = field(default_factory=Counter)
    bounded_types: Sequence[int] = ()  # its blocks of these fill a cache of fixed size, which is no growth
    children: list[Branch] = field(default_factory=list)


class Tree(NamedTuple):
    roots: list[Branch]
    branches: list[Branch]
    branch_of_node: NDArray[np.int64]  # an index into `branches`
    smallest_owner: int


def with_descendants(branch: Branch) -> Iterator[Branch]:
    yield branch
    for child in branch.children:
        yield from with_descendants(child)


def _totals(parents: NDArray[np.int64], sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Adds each node's size to all its ancestors, one generation at a time."""
    totals, at = sizes.copy(), np.flatnonzero(sizes)
    carried = sizes[at]
    while len(at):
        has_parent = parents[at] != NO_NODE
        at, inverse = np.unique(parents[at][has_parent], return_inverse=True)
        carried = np.bincount(inverse, carried[has_parent], len(at)).astype(np.int64)
        totals[at] += carried
    return totals


def prune(nodes: NDArray[Any], type_count: int, variables: NDArray[np.uint64]) -> Tree:
    """`variables` are Python's roots. There are tens of thousands, so the small ones become one branch."""
    parents, sizes = nodes["parent"].astype(np.int64), nodes["bytes"].astype(np.int64)
    totals, numbers = _totals(parents, sizes), np.arange(len(nodes))
    # A power of two, so that it does not change from one scan to the next.
    smallest = max(SMALLEST_OWNER, 1 << (int(sizes.sum()) // _MOST_BRANCHES).bit_length())
    is_root = parents == NO_NODE
    is_path = (nodes["step"] != STEP_LEAF) & (nodes["step"] != STEP_DEEPER)
    is_kept = (is_root & (totals > 0)) | (is_path & (totals >= smallest))
    keeper = np.where(is_kept | is_root, numbers, parents)
    small = np.flatnonzero(is_kept & is_root & (totals < smallest) & np.isin(nodes["step"], variables))
    keeper[small], is_kept[small[1:]] = small[:1], False
    while not np.array_equal(further := keeper[keeper], keeper):
        keeper = further

    kept = np.flatnonzero(is_kept)
    columns = [
        nodes[name][kept].tolist()
        for name in ("step", "type", "blocks", "bytes", "location", "holder", "address", "size", "is_array")
    ]
    branches = [Branch(*row) for row in zip(*columns, totals[kept].tolist())]
    index = np.full(len(nodes), -1)
    index[kept] = np.arange(len(kept))
    if len(small):
        branches[index[small[0]]].step = SMALL_VARIABLES_ROOT
    roots: list[Branch] = []
    for number, branch, parent in zip(kept.tolist(), branches, parents[kept].tolist()):
        if number < type_count:  # the tree had no room for these
            branch.step, branch.is_array = UNPLACED_ROOT, True
        (roots if parent == NO_NODE else branches[index[keeper[parent]]].children).append(branch)

    counted = np.flatnonzero(nodes["blocks"])
    pairs, inverse = np.unique(
        index[keeper[counted]] * type_count + nodes["type"][counted], return_inverse=True
    )
    sums = (
        np.bincount(inverse, nodes[name][counted]).astype(np.int64).tolist() for name in ("bytes", "blocks")
    )
    for pair, size, blocks in zip(pairs.tolist(), *sums):
        branch = branches[pair // type_count]
        branch.bytes_by_type[pair % type_count], branch.blocks_by_type[pair % type_count] = size, blocks
    return Tree(roots, branches, index[keeper], smallest)
