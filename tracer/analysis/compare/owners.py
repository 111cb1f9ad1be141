"""Compares the last scans of two runs, owner by owner.

An owner is known by its path, which a restart does not change. A new version may move a field or an unnamed
global, and so change a step of the path that is only an offset. Such owners are known by their shape instead:
the names that their paths do have, their kind of container and their main type.
"""

from __future__ import annotations

import re
from collections.abc import Hashable

from tracer.analysis.compare.signatures import library_name
from tracer.analysis.owner_pairs import Pair, main_type, pair_up
from tracer.comparison import LossChange, OwnerChange
from tracer.model import UNPLACED, Heap, Owner
from tracer.symbols.suffixes import without_marks

_OFFSET = re.compile(r"[+-]0x[0-9a-f]+$")
_LIBRARY = re.compile(r"\S+\.so\b\S*")
_NUMBER_OF_A_STATIC = re.compile(r"\.\d+$")  # C compilers number the static variables of functions.


def _named_path(owner: Owner) -> tuple[str, ...]:
    """Without what changes from one version to the next."""
    root, *steps = (_OFFSET.sub("", step) for step in owner.path)
    root = _LIBRARY.sub(lambda library: library_name(library[0]), root)
    return _NUMBER_OF_A_STATIC.sub("", without_marks(root)), *filter(None, steps)


def _by_path_and_shape(owner: Owner) -> Hashable:
    """After a new version has moved its fields, another container may lie at the same path."""
    return owner.path, owner.container, main_type(owner)


def _by_path(owner: Owner) -> Hashable:
    """A variable may get another kind of container. Without a name, nothing says that it is the same one."""
    return (owner.path, owner.container) if any(map(_OFFSET.search, owner.path)) else owner.path


def _by_shape(owner: Owner) -> Hashable:
    return _named_path(owner), owner.container, main_type(owner)


def match_owners(old: Heap, new: Heap) -> list[Pair]:
    before, after = ([owner for owner in heap.owners if owner.path != UNPLACED] for heap in (old, new))
    return pair_up(before, after, (_by_path_and_shape, _by_shape, _by_path))


def compare_owners(old: Heap, new: Heap) -> tuple[OwnerChange, ...]:
    unplaced = (next((owner for owner in heap.owners if owner.path == UNPLACED), None) for heap in (old, new))
    changes = [OwnerChange(*pair) for pair in (*match_owners(old, new), tuple(unplaced)) if any(pair)]
    return tuple(sorted(changes, key=lambda change: -abs(change.change_bytes)))


def compare_losses(old: Heap, new: Heap) -> tuple[LossChange, ...]:
    before, after = ({(loss.type, loss.size): loss for loss in heap.losses} for heap in (old, new))
    changes = (LossChange(*key, before.get(key), after.get(key)) for key in before | after)
    return tuple(sorted(changes, key=lambda change: -abs(change.change_bytes)))
