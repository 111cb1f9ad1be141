"""Cuts the tree of paths into owners.

From each root, the way leads down through single objects, field by field, until it comes to a container. That
is an owner, with all that hangs from its elements. The cut goes further only where a few elements each have a
large container of their own. An object on the way is an owner too if it holds much beside its containers.
Whatever is small counts with what holds it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.heap.memory.base import Memory
from tracer.heap.naming.containers import Container, Pointer, recognise
from tracer.heap.naming.roots import RootName, RootNames
from tracer.heap.naming.tree import Branch, Tree
from tracer.heap.native import STEP_ELEMENT
from tracer.model import Owner, OwnerPath, TypeShare

ELEMENT = "[]"  # the step into any element of a container
_LINKED, _ARRAY = "linked structure", "array"
_TYPES_SHOWN = 5
_MOST_OWNERS = 1000  # the smallest beyond these count with their module's other globals
# A container within an element is an owner if it has this many elements, and more than there are containers
# like it. The attributes of each job in a queue are not; the history of each of ten sessions is.
_FEWEST_NESTED_ELEMENTS = 128
_SMALLEST_NESTED_BUFFER = 64 << 10
# Blocks of one type and size that come so often on one path are the levels of a recursive structure.
_REPEATS_OF_RECURSION = 3
_HOLDER_PADDING = 24  # a block that is only this much larger than a container's header is that container


@dataclass(eq=False)
class _Place:
    """A possible owner."""

    path: OwnerPath
    above: (
        _Place | None
    )  # which takes its blocks if it is too small; None if it is an owner whatever its size
    branches: list[Branch] = field(default_factory=list)
    containers: dict[int, Container] = field(default_factory=dict)  # by the address of the header
    is_one_of_many: bool = False  # it stands for a like container in each element of another

    @property
    def bytes(self) -> int:
        return sum(sum(branch.bytes_by_type.values()) for branch in self.branches)


class Owners(NamedTuple):
    owners: tuple[Owner, ...]  # the largest first
    owner_of_node: NDArray[np.int64]  # an index into those


def _signed(offset: int) -> str:
    return f"{offset:+#x}"


def _is_recursive(branch: Branch, head: Branch | None = None, count: int = 0) -> bool:
    """Whether blocks like this one come again and again below it, through single objects."""
    head = head or branch
    count += (branch.type, branch.size) == (head.type, head.size)
    below = (child for child in branch.children if child.blocks == 1)
    return count >= _REPEATS_OF_RECURSION or any(_is_recursive(child, head, count) for child in below)


def _with_descendants(branch: Branch) -> Iterator[Branch]:
    yield branch
    for child in branch.children:
        yield from _with_descendants(child)


class _Cutter:
    def __init__(self, memory: Memory, type_names: Sequence[str | None]) -> None:
        self._memory, self._type_names = memory, type_names
        self.places: dict[OwnerPath, _Place] = {}

    def place(self, path: OwnerPath, above: _Place | None) -> _Place:
        return self.places.setdefault(path, _Place(path, above))

    def container_at(self, branch: Branch) -> Container | None:
        """The container that this step leads into, if it is one."""
        if not (branch.is_array or branch.step == STEP_ELEMENT):
            known = recognise(self._memory, Pointer(branch.location, branch.address, branch.size))
            # A hand-written ring has no count, so the third word of its header is something else.
            if known and known.kind == "std::list" and not 0.5 < (known.elements or 0) / branch.blocks < 2:
                return known._replace(kind=_LINKED, header_bytes=16, elements=branch.blocks)
            if known:
                return known
        if branch.is_array or branch.step == STEP_ELEMENT:
            return Container(_ARRAY, branch.location, 0, branch.blocks)
        if branch.blocks > 1:
            return Container(_LINKED, branch.location, 8, branch.blocks)
        if _is_recursive(branch):
            return Container(_LINKED, branch.location, 8, None)
        return None

    def _field(self, holder: Branch, offset: int) -> str:
        return (self._type_names[holder.type] or "") + _signed(offset)

    def enter(self, branch: Branch, place: _Place, container: Container | None) -> None:
        place.branches.append(branch)
        if container:
            place.containers.setdefault(container.start, container)
            self._within_container(branch, place, [ELEMENT], is_storage=branch.blocks == 1)
            return
        for child in branch.children:
            container = self.container_at(child)
            offset = (container.start if container else child.location) - branch.address
            is_whole_block = (
                container and not offset and branch.size < container.header_bytes + _HOLDER_PADDING
            )
            if child.step == STEP_ELEMENT or is_whole_block:
                self.enter(child, place, container)
            else:
                self.enter(child, self.place((*place.path, self._field(branch, offset)), place), container)

    def _nested_in(self, holder: Branch, branch: Branch) -> Container | None:
        """What is known of a container that each of `holder` has, if it is large enough to be an owner."""
        instances = min(holder.blocks, branch.blocks)
        elements = max(
            [branch.blocks, *(child.blocks for child in branch.children if child.step == STEP_ELEMENT)]
        )
        is_long = elements >= instances * max(instances, _FEWEST_NESTED_ELEMENTS)
        is_large = branch.blocks <= _FEWEST_NESTED_ELEMENTS and branch.size >= _SMALLEST_NESTED_BUFFER
        if branch.step == STEP_ELEMENT or not (is_long or is_large):
            return None
        known = recognise(self._memory, Pointer(branch.location, branch.address, branch.size))
        if known and holder.blocks == 1:
            return known
        kind = known.kind if known else _ARRAY if branch.blocks == instances else _LINKED
        return Container(kind, known.start if known else branch.location, 0, elements if is_long else None)

    def _within_container(self, holder: Branch, place: _Place, steps: list[str], is_storage: bool) -> None:
        """`holder` is the container's elements, what hangs from them, or the one block that stores them."""
        for child in holder.children:
            nested = None if is_storage else self._nested_in(holder, child)
            offset = (nested.start if nested else child.location) - child.holder
            further = (
                steps
                if is_storage
                else [*steps, ELEMENT if child.step == STEP_ELEMENT else self._field(holder, offset)]
            )
            if nested:
                inner = self.place((*place.path, *further), place)
                inner.is_one_of_many |= holder.blocks > 1
                self.enter(child, inner, nested)
            else:
                place.branches.append(child)
                self._within_container(child, place, further, is_storage=False)


def _root_place(cutter: _Cutter, name: RootName, offset: int | None) -> _Place:
    if name.is_variable:
        whole = cutter.place((name.name,), None)
        return cutter.place((name.name, _signed(offset)), whole) if offset else whole
    rest = cutter.place((f"small globals of {name.name}" if name.module else name.name,), None)
    if offset is None:
        return rest
    return cutter.place((name.name + _signed(offset),) if name.module else (name.name, _signed(offset)), rest)


def _absorb_small(places: Sequence[_Place], smallest: int) -> list[_Place]:
    """A place comes after the one above it, so going backwards passes small ones up step by step."""
    for place in reversed(places):
        if place.above and place.bytes < smallest:
            place.above.branches += place.branches
            place.branches = []
    return sorted((place for place in places if place.branches), key=lambda place: (-place.bytes, place.path))


def _as_owner(place: _Place, type_names: Sequence[str | None]) -> Owner:
    sizes: Counter[str | None] = Counter()
    blocks: Counter[str | None] = Counter()
    for branch in place.branches:
        for index, size in branch.bytes_by_type.items():
            sizes[type_names[index]] += size
            blocks[type_names[index]] += branch.blocks_by_type[index]
    types = tuple(TypeShare(name, size, blocks[name]) for name, size in sizes.most_common(_TYPES_SHOWN))
    containers = list(place.containers.values())
    counts = [each.elements for each in containers if each.elements is not None]
    kinds = Counter(each.kind for each in containers)
    return Owner(
        place.path,
        sum(sizes.values()),
        sum(blocks.values()),
        (max(counts) if place.is_one_of_many else sum(counts))
        if len(counts) == len(containers) > 0
        else None,
        types,
        container=kinds.most_common(1)[0][0] if len(kinds) == 1 else _ARRAY if kinds else None,
        spare_bytes=sum(each.spare_bytes for each in containers),
    )


def cut_into_owners(
    memory: Memory, tree: Tree, root_names: RootNames, type_names: Sequence[str | None]
) -> Owners:
    cutter = _Cutter(memory, type_names)
    names = root_names.of({root.step for root in tree.roots})
    for root in tree.roots:
        name = names[root.step]
        if name.offset is None:  # the pointers of such a root have nothing in common
            _root_place(cutter, name, None).branches += _with_descendants(root)
            continue
        container = (
            cutter.container_at(root) if root.total_bytes >= tree.smallest_owner or name.is_variable else None
        )
        start = container.start if container else root.step
        offset = 0 if root.is_array and name.is_variable else name.offset + start - root.step
        cutter.enter(root, _root_place(cutter, name, offset), container)

    places = _absorb_small(list(cutter.places.values()), tree.smallest_owner)
    if len(places) > _MOST_OWNERS:
        rest = _Place(
            ("other small owners",),
            None,
            [branch for place in places[_MOST_OWNERS:] for branch in place.branches],
        )
        places = sorted([*places[:_MOST_OWNERS], rest], key=lambda place: -place.bytes)
    places = [place for place in places if place.bytes]
    owner_of_branch = {branch: index for index, place in enumerate(places) for branch in place.branches}
    by_branch = np.array([*(owner_of_branch.get(branch, -1) for branch in tree.branches), -1])
    return Owners(tuple(_as_owner(place, type_names) for place in places), by_branch[tree.branch_of_node])
