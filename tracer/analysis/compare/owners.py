"""Compares the last scans of two runs, owner by owner.

An owner is known by its path, which a restart does not change. A new version may move a field or an unnamed
global, and so change a step of the path that is only an offset. Such owners are known by their shape instead:
the names that their paths do have, their kind of container and their main type.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Optional

from tracer.analysis.compare.signatures import library_name
from tracer.comparison import LossChange, OwnerChange
from tracer.model import UNPLACED, Heap, Owner
from tracer.symbols.suffixes import without_marks

Pair = tuple[Optional[Owner], Optional[Owner]]
_OFFSET = re.compile(r"[+-]0x[0-9a-f]+$")
_LIBRARY = re.compile(r"\S+\.so\b\S*")
_NUMBER_OF_A_STATIC = re.compile(r"\.\d+$")  # C compilers number the static variables of functions.


def _named_path(owner: Owner) -> tuple[str, ...]:
    """Without what changes from one version to the next."""
    root, *steps = (_OFFSET.sub("", step) for step in owner.path)
    root = _LIBRARY.sub(lambda library: library_name(library[0]), root)
    return _NUMBER_OF_A_STATIC.sub("", without_marks(root)), *filter(None, steps)


def _main_type(owner: Owner) -> str | None:
    return next((share.type for share in owner.types if share.type), None)


def _by_path_and_shape(owner: Owner) -> Hashable:
    """After a new version has moved its fields, another container may lie at the same path."""
    return owner.path, owner.container, _main_type(owner)


def _by_path(owner: Owner) -> Hashable:
    """A variable may get another kind of container. Without a name, nothing says that it is the same one."""
    return (owner.path, owner.container) if any(map(_OFFSET.search, owner.path)) else owner.path


def _by_shape(owner: Owner) -> Hashable:
    return _named_path(owner), owner.container, _main_type(owner)


def match_owners(old: Heap, new: Heap) -> list[Pair]:
    """Each owner is in one pair. It has a partner only if no other owner is as like it."""
    before, after = ([owner for owner in heap.owners if owner.path != UNPLACED] for heap in (old, new))
    pairs: list[Pair] = []
    for key in (_by_path_and_shape, _by_shape, _by_path):
        ours, theirs = _unique(before, key), _unique(after, key)
        matched = [(ours[each], theirs[each]) for each in ours if each in theirs]
        taken_before, taken_after = ({pair[side].path for pair in matched} for side in (0, 1))
        before = [owner for owner in before if owner.path not in taken_before]
        after = [owner for owner in after if owner.path not in taken_after]
        pairs += matched
    return [*pairs, *((owner, None) for owner in before), *((None, owner) for owner in after)]


def _unique(owners: Iterable[Owner], key: Callable[[Owner], Hashable]) -> dict[Hashable, Owner]:
    alike = defaultdict(list)
    for owner in owners:
        alike[key(owner)].append(owner)
    return {each: some[0] for each, some in alike.items() if len(some) == 1}


def compare_owners(old: Heap, new: Heap) -> tuple[OwnerChange, ...]:
    unplaced = (next((owner for owner in heap.owners if owner.path == UNPLACED), None) for heap in (old, new))
    changes = [OwnerChange(*pair) for pair in (*match_owners(old, new), tuple(unplaced)) if any(pair)]
    return tuple(sorted(changes, key=lambda change: -abs(change.change_bytes)))


def compare_losses(old: Heap, new: Heap) -> tuple[LossChange, ...]:
    before, after = ({(loss.type, loss.size): loss for loss in heap.losses} for heap in (old, new))
    changes = (LossChange(*key, before.get(key), after.get(key)) for key in before | after)
    return tuple(sorted(changes, key=lambda change: -abs(change.change_bytes)))
