"""The two ways in which samples of Python's small objects differ from those of malloc's blocks.

The gate puts an object that it follows into malloc's heap, where its usable size is another than that of its
fellows in the pools. And Python keeps dead objects of some types on free lists, and hands them out again
without asking its allocator. Such an object has the stack of the line that first asked for its memory. That
is whichever line needs the most of them at once, and so often not the one that leaks.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Optional

import numpy as np
from numpy.typing import NDArray

from tracer.model import BlockGroup, Frame, Reachability, Site
from tracer.scan_result import Fate, Scan

MAY_BE_A_BYSTANDER = (
    "Python reuses such objects, and this stack is only the one that first allocated their memory. If it "
    "keeps none of them, look at other code that makes the same type."
)

_POOL_GRANULE = 16  # pymalloc rounds each request up to this
_REUSED = frozenset(("tuple", "list", "dict", "float", "slice", "_contextvars.Context", "Context"))
_REUSED_UP_TO_3_10 = frozenset(("frame",))
_REUSED_FROM_3_14 = frozenset(("int", "method", "builtin_function_or_method", "range"))
# The table of a dict with up to five keys is no object, and has a free list too. It is known by its size.
_SMALL_TABLE_UP_TO_3_10, _SMALL_TABLE = 168, 120
# Of a site's lost bytes. A few contents seem to be lost directly, as their holder was being made.
_DIRECT_SHARE = 0.1

_Shape = tuple[Optional[str], int]  # a type and a usable size


def may_be_reused(scan: Scan, asked: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """For each traced block: whether Python has a free list for its like. `asked` are their sizes."""
    if not (fates := scan.traced) or not (version := scan.python_version):
        return np.zeros(len(asked), bool)
    is_old = version <= 10
    names = _REUSED | (_REUSED_UP_TO_3_10 if is_old else _REUSED_FROM_3_14 if version >= 14 else frozenset())
    types = [index for index in fates.python_types if fates.type_names[index] in names]
    is_untyped = np.array([name is None for name in fates.type_names])[fates.type]
    is_table = is_untyped & (asked == (_SMALL_TABLE_UP_TO_3_10 if is_old else _SMALL_TABLE))
    reused: NDArray[np.bool_] = np.isin(fates.type, types) | is_table
    return reused


def is_reused(site: Site) -> bool:
    return bool(site.reachability and site.reachability.is_reused)


def without_bystanders(sites: Sequence[Site]) -> Sequence[Site]:
    """Those sites of one bug that are known to have a part in it; all, if none is.

    A site of reused objects is believed where the same Python line also makes fresh ones that stay.
    """
    lines = {_python_line(site) for site in sites if not is_reused(site)}
    return [site for site in sites if not is_reused(site) or _python_line(site) in lines] or sites


def _python_line(site: Site) -> Frame | None:
    return next((frame for frame in site.stack.frames if frame.language == "python"), None)


def with_their_contents(bugs: Sequence[Sequence[Site]]) -> list[list[Site]]:
    """Joins the bugs among these losses of Python objects that are parts of one.

    A lost object and what it holds are often made by different lines. So a bug that loses nothing directly
    is part of one that does. So is a bug of reused objects, if another loses the same kind in the same way.
    """
    joined = [list(bug) for bug in bugs]
    of_python = [bug for bug in joined if any(site.stack.kind == "object" for site in bug)]
    for bug in of_python:
        others = [other for other in of_python if other is not bug and _shapes(other, only_direct=True)]
        if direct := _shapes(bug, only_direct=True):
            fresh = [other for other in others if all(map(is_reused, bug)) and not all(map(is_reused, other))]
            wholes = [other for other in fresh if direct & _shapes(other, only_direct=True)]
        else:
            alike = [other for other in others if _shapes(bug) & _shapes(other)]
            containers = [other for other in others if all(map(is_reused, other))]
            wholes = alike or containers or others
        if len(wholes) == 1:
            wholes[0] += bug
            bug.clear()
    return [bug for bug in joined if bug]


def _shapes(sites: Sequence[Site], only_direct: bool = False) -> set[_Shape]:
    """Of their lost blocks. With `only_direct`, of just the sites at which a loss begins."""
    found = (site.reachability for site in sites if site.reachability)
    chosen = (each for each in found if not only_direct or _loses_directly(each))
    return {(name, size) for each in chosen for name, size, _ in each.lost_groups}


def _loses_directly(found: Reachability) -> bool:
    return found.direct_bytes > _DIRECT_SHARE * (found.direct_bytes + found.indirect_bytes)


def as_if_pooled(scan: Scan, asked: NDArray[np.uint64], is_sampled_object: NDArray[np.bool_]) -> Scan:
    """The scan, with each lost object that the gate has moved in the group of those that it has not.

    A loss is known by its type and size. Without this, one leak would be a large loss that no site makes, and
    a small one that has the sites.
    """
    if not (fates := scan.traced) or not scan.lost:
        return scan
    moved = is_sampled_object & (fates.fate >= Fate.DIRECTLY_LOST)
    pooled = -(-asked.astype(np.int64) // _POOL_GRANULE) * _POOL_GRANULE
    changes: Counter[_Shape] = Counter()
    indirect: Counter[_Shape] = Counter()
    rows = np.column_stack([fates.type, fates.size, pooled, fates.fate == Fate.INDIRECTLY_LOST])[moved]
    for (index, before, after, is_indirect), count in Counter(map(tuple, rows.tolist())).items():
        for size, change in ((before, -count), (after, count)):
            changes[fates.type_names[index], size] += change
            indirect[fates.type_names[index], size] += change * is_indirect
    return scan._replace(
        census=_changed(scan.census or (), changes, Counter()),
        lost=_changed(scan.lost, changes, indirect),
        traced=fates._replace(size=np.where(moved, pooled, fates.size)),
    )


def _changed(
    groups: Sequence[BlockGroup],
    changes: Counter[_Shape],
    indirect: Counter[_Shape],
) -> tuple[BlockGroup, ...]:
    by_shape = {(group.type, group.size): group for group in groups}
    for shape, change in changes.items():
        group = by_shape.get(shape, BlockGroup(*shape, 0))
        blocks = group.blocks + change
        by_shape[shape] = group._replace(
            blocks=blocks,
            indirect_blocks=group.indirect_blocks + indirect[shape],
            probable_blocks=min(group.probable_blocks, blocks),
        )
    kept = (group for group in by_shape.values() if group.blocks > 0)
    return tuple(sorted(kept, key=lambda group: -group.bytes))
