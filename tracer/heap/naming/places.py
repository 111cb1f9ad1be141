"""The places that may become owners, and the last step from those to the owners themselves."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.heap.naming.containers import Container
from tracer.heap.naming.tree import Branch, Tree
from tracer.model import Owner, OwnerPath, TypeShare
from tracer.target.modules import Module

ELEMENT = "[]"  # the step into any element of a container
ARRAY, LINKED = "array", "linked structure"  # the containers that are not libstdc++'s
# A container within an element is an owner if it has this many elements, and more than there are containers
# like it. The attributes of each job in a queue are not; the history of each of ten sessions is.
FEWEST_NESTED_ELEMENTS = 128
_TYPES_SHOWN = 5
_MOST_OWNERS = 1000
_THE_REST = ("other small owners",)


class Hop(NamedTuple):
    """One step of a path through native objects."""

    class_name: str | None  # of the object that it starts in, if a vtable tells
    offset: int | None  # None for any element
    is_silent: bool = False  # it leads to the very start, and is left out unless it has a member's name

    @property
    def steps(self) -> OwnerPath:
        if self.offset is None:
            return (ELEMENT,)
        return () if self.is_silent else (f"{self.class_name or ''}{self.offset:+#x}",)


@dataclass(eq=False)
class Place:
    start: OwnerPath  # the steps that have their names already
    hops: tuple[Hop, ...] = ()
    # It takes this one's blocks if those are few. If None, this is an owner however small.
    above: Place | None = None
    variable: tuple[Module, int] | None = None  # at which the hops begin, by its address in the module's file
    branches: list[Branch] = field(default_factory=list)
    containers: dict[int, Container] = field(default_factory=dict)  # by the address of the header
    is_one_of_many: bool = False  # it stands for a like container in each element of another

    @property
    def path(self) -> OwnerPath:
        return (*self.start, *(step for hop in self.hops for step in hop.steps))

    @property
    def bytes(self) -> int:
        return sum(sum(branch.bytes_by_type.values()) for branch in self.branches)

    def take_over(self, other: Place, with_containers: bool) -> None:
        self.branches += other.branches
        other.branches = []
        if with_containers:
            self.containers |= other.containers
            self.is_one_of_many |= other.is_one_of_many


class Owners(NamedTuple):
    owners: tuple[Owner, ...]  # the largest first
    owner_of_node: NDArray[np.int64]  # an index into those


def without_the_small(places: Sequence[Place], smallest: int) -> list[Place]:
    """A place comes after the one above it, so going backwards passes small ones up step by step."""
    for place in reversed(places):
        if place.above and place.bytes < smallest:
            place.above.take_over(place, with_containers=place.path == place.above.path)
    return [place for place in places if place.bytes]


def _elements(place: Place) -> int | None:
    counts = [each.elements for each in place.containers.values() if each.elements is not None]
    if not counts or len(counts) < len(place.containers):
        return None
    return max(counts) if place.is_one_of_many else sum(counts)


def _as_owner(place: Place, type_names: Sequence[str | None]) -> Owner:
    sizes: Counter[str | None] = Counter()
    blocks: Counter[str | None] = Counter()
    for branch in place.branches:
        for index, size in branch.bytes_by_type.items():
            sizes[type_names[index]] += size
            blocks[type_names[index]] += branch.blocks_by_type[index]
    bounded = [(branch, index) for branch in place.branches for index in branch.bounded_types]
    kinds = {each.kind for each in place.containers.values()}
    return Owner(
        place.path,
        sum(sizes.values()),
        sum(blocks.values()),
        _elements(place),
        tuple(TypeShare(name, size, blocks[name]) for name, size in sizes.most_common(_TYPES_SHOWN)),
        container=kinds.pop() if len(kinds) == 1 else ARRAY if kinds else None,
        spare_bytes=sum(each.spare_bytes for each in place.containers.values())
        + sum(branch.bytes_by_type[index] for branch, index in bounded),
        bounded_blocks=sum(branch.blocks_by_type[index] for branch, index in bounded),
    )


def as_owners(places: Iterable[Place], tree: Tree, type_names: Sequence[str | None]) -> Owners:
    """Places that have come to have one path are one owner."""
    by_path: dict[OwnerPath, Place] = {}
    for place in places:
        if (first := by_path.setdefault(place.path, place)) is not place:
            first.take_over(place, with_containers=True)
    ranked = sorted(by_path.values(), key=lambda place: (-place.bytes, place.path))
    if len(ranked) > _MOST_OWNERS:
        rest = Place(
            _THE_REST, branches=[branch for place in ranked[_MOST_OWNERS:] for branch in place.branches]
        )
        ranked = sorted([*ranked[:_MOST_OWNERS], rest], key=lambda place: -place.bytes)
    owner_of_branch = {branch: index for index, place in enumerate(ranked) for branch in place.branches}
    by_branch = np.array([*(owner_of_branch.get(branch, -1) for branch in tree.branches), -1])
    return Owners(tuple(_as_owner(place, type_names) for place in ranked), by_branch[tree.branch_of_node])
