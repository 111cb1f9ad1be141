"""Pairs the owners of two scans by what they have in common."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Optional

from tracer.model import Owner

Pair = tuple[Optional[Owner], Optional[Owner]]
Key = Callable[[Owner], Hashable]


def main_type(owner: Owner) -> str | None:
    return next((share.type for share in owner.types if share.type), None)


def pair_up(before: Sequence[Owner], after: Sequence[Owner], keys: Iterable[Key]) -> list[Pair]:
    """Each owner is in one pair. It has a partner only if no other owner is as like it.

    The surest of the `keys` comes first, and each later one is tried only on the owners that are still alone.
    """
    pairs: list[Pair] = []
    for key in keys:
        ours, theirs = _unique(before, key), _unique(after, key)
        matched = [(ours[each], theirs[each]) for each in ours if each in theirs]
        taken_before, taken_after = ({pair[side].path for pair in matched} for side in (0, 1))
        before = [owner for owner in before if owner.path not in taken_before]
        after = [owner for owner in after if owner.path not in taken_after]
        pairs += matched
    return [*pairs, *((owner, None) for owner in before), *((None, owner) for owner in after)]


def _unique(owners: Iterable[Owner], key: Key) -> dict[Hashable, Owner]:
    alike = defaultdict(list)
    for owner in owners:
        alike[key(owner)].append(owner)
    return {each: some[0] for each, some in alike.items() if len(some) == 1}
