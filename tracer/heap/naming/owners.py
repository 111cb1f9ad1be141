"""Cuts the tree of paths into owners.

From each root, the way leads down through single objects, field by field, until it comes to a container. That
is an owner, with all that hangs from its elements. The cut goes further only where a few elements each have a
large container of their own. An object on the way is an owner too if it holds much beside its containers.
Whatever is small counts with what holds it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from tracer.heap.memory.base import Memory
from tracer.heap.naming.containers import Container, Pointer, recognise
from tracer.heap.naming.members import name_members
from tracer.heap.naming.places import (
    ARRAY,
    FEWEST_NESTED_ELEMENTS,
    LINKED,
    Hop,
    Owners,
    Place,
    as_owners,
    without_the_small,
)
from tracer.heap.naming.python import PythonCutter, mark_cached_names
from tracer.heap.naming.roots import SMALL_VARIABLES, RootName, RootNames
from tracer.heap.naming.tree import Branch, Tree, with_descendants
from tracer.heap.native import STEP_ELEMENT
from tracer.heap.python.heap import PythonHeap
from tracer.model import OwnerPath

_SMALLEST_NESTED_BUFFER = 64 << 10  # as in native/heap/links.c
# Of the bytes of several buffers. The length of one that has this much is as good as theirs. What hangs from
# them does not count, as their spare room is full of stale pointers.
_NEARLY_ALL = 0.9
# Blocks of one type and size that come so often on one path are the levels of a recursive structure.
_REPEATS_OF_RECURSION = 3
# A pool's blocks differ in size, and are linked by one field. An object's first member may well begin with a
# pointer too, but hardly so often in a row.
_REPEATS_OF_A_STEP = 3
_HOLDER_PADDING = 24  # a block that is only this much larger than a container's header is that container
_ANY_ELEMENT = Hop(None, None)


def _repeats_in_shape(branch: Branch, head: Branch, count: int = 0) -> bool:
    count += (branch.type, branch.size) == (head.type, head.size)
    below = (child for child in branch.children if child.blocks == 1)
    return count >= _REPEATS_OF_RECURSION or any(_repeats_in_shape(child, head, count) for child in below)


def _repeats_step(branch: Branch, step: int, count: int = 0) -> bool:
    further = (child for child in branch.children if (child.step, child.type) == (step, branch.type))
    return count >= _REPEATS_OF_A_STEP or any(_repeats_step(child, step, count + 1) for child in further)


def _is_recursive(branch: Branch) -> bool:
    """Whether blocks like this one come again and again below it, or one field leads on and on."""
    steps = (child.step for child in branch.children if child.step != STEP_ELEMENT)
    return _repeats_in_shape(branch, branch) or any(_repeats_step(branch, step) for step in steps)


def _is_about(count: int, nodes: int) -> bool:
    """The list may have changed since the walk, and elements may hold blocks that pass for nodes."""
    return nodes / 4 <= count <= 2 * nodes


def _pointer(branch: Branch, variable: int | None = None) -> Pointer:
    return Pointer(branch.location, branch.address, branch.size, variable or branch.holder)


class _Cutter:
    def __init__(self, memory: Memory, type_names: Sequence[str | None]) -> None:
        self._memory, self._type_names = memory, type_names
        self.places: dict[tuple[OwnerPath, tuple[Hop, ...]], Place] = {}
        self.python: PythonCutter | None = None

    def place(self, place: Place) -> Place:
        return self.places.setdefault((place.start, place.hops), place)

    def below(self, above: Place, *hops: Hop) -> Place:
        return self.place(Place(above.start, (*above.hops, *hops), above, above.variable))

    def container_at(self, branch: Branch, variable: int | None = None) -> Container | None:
        """The container that this step leads into, if it is one. A root may lie in the `variable`."""
        if branch.is_array or branch.step == STEP_ELEMENT:
            return Container(ARRAY, branch.location, 0, branch.blocks)
        if known := recognise(self._memory, _pointer(branch, variable)):
            # A hand-written ring has no count, so the third word of its header is something else.
            if known.kind == "std::list" and not _is_about(known.elements or 0, branch.blocks):
                return known._replace(kind=LINKED, header_bytes=16, elements=branch.blocks)
            if known.kind != "std::string" or branch.blocks == 1:  # text is linked to nothing
                return known
        if branch.blocks > 1:
            return Container(LINKED, branch.location, 8, branch.blocks)
        return Container(LINKED, branch.location, 8, None) if _is_recursive(branch) else None

    def _hop(self, holder: Branch, offset: int) -> Hop:
        return Hop(self._type_names[holder.type], offset)

    def enter(self, branch: Branch, place: Place, container: Container | None) -> None:
        if self.python and self.python.is_object(branch) and branch.blocks == 1:
            self.python.enter_from_native(branch, place)
            return
        if container and container.kind == LINKED and container.elements is None:  # recursive
            place.containers.setdefault(container.start, container)
            place.branches += with_descendants(branch)
            return
        place.branches.append(branch)
        if container:
            place.containers.setdefault(container.start, container)
            self._within_container(branch, place, [_ANY_ELEMENT], is_storage=branch.blocks == 1)
            return
        for child in branch.children:
            container = self.container_at(child)
            if child.step == STEP_ELEMENT:
                self.enter(child, place, container)
                continue
            hop = self._hop(branch, (container.start if container else child.location) - child.holder)
            fills_block = container is not None and branch.size < container.header_bytes + _HOLDER_PADDING
            self.enter(
                child, self.below(place, hop._replace(is_silent=fills_block and not hop.offset)), container
            )

    def _nested_in(self, holder: Branch, branch: Branch) -> Container | None:
        """What is known of a container that each of `holder` has, if it is large enough to be an owner."""
        instances = min(holder.blocks, branch.blocks)
        elements = max(
            [branch.blocks, *(each.blocks for each in branch.children if each.step == STEP_ELEMENT)]
        )
        is_long = elements >= instances * max(instances, FEWEST_NESTED_ELEMENTS)
        is_large = branch.blocks <= FEWEST_NESTED_ELEMENTS and branch.size >= _SMALLEST_NESTED_BUFFER
        if branch.step == STEP_ELEMENT or not (is_long or is_large):
            return None
        known = recognise(self._memory, _pointer(branch))
        is_buffer = known and (known.kind == "std::string" or known.filled_bytes is not None)
        speaks_for_all = branch.blocks == 1 or branch.size >= _NEARLY_ALL * branch.bytes
        if known and (holder.blocks == 1 or (is_buffer and speaks_for_all)):
            return known
        if not known and (branch.type, branch.size) == (holder.type, holder.size):
            return None  # more of the same structure, whose link was changing as it was read
        kind = known.kind if known else ARRAY if branch.blocks == instances else LINKED
        return Container(kind, known.start if known else branch.location, 0, elements if is_long else None)

    def _within_container(self, holder: Branch, place: Place, hops: list[Hop], is_storage: bool) -> None:
        """`holder` is the container's elements, what hangs from them, or the one block that stores them."""
        for child in holder.children:
            nested = None if is_storage else self._nested_in(holder, child)
            offset = (nested.start if nested else child.location) - child.holder
            hop = _ANY_ELEMENT if child.step == STEP_ELEMENT else self._hop(holder, offset)
            further = hops if is_storage else [*hops, hop]
            if nested:
                inner = self.below(place, *further)
                inner.is_one_of_many |= holder.blocks > 1
                self.enter(child, inner, nested)
            else:
                place.branches.append(child)
                self._within_container(child, place, further, is_storage=False)

    def _root_place(self, name: RootName, address: int, offset: int | None) -> Place:
        """`offset` is that of the pointer or its container, as `name.offset` is that of `address`."""
        if name.is_variable and name.offset is not None:
            variable = (name.module, address - name.offset - name.module.bias) if name.module else None
            whole = self.place(Place((name.name,), variable=variable))
            return whole if offset is None else self.below(whole, Hop(None, offset, is_silent=not offset))
        rest = self.place(Place((f"small globals of {name.name}" if name.module else name.name,)))
        if offset is None:
            return rest
        start = (f"{name.name}{offset:+#x}",) if name.module else (name.name, f"{offset:+#x}")
        return self.place(Place(start, above=rest))

    def enter_roots(self, roots: Sequence[Branch], names: Mapping[int, RootName], smallest: int) -> None:
        # In a structure that has an array among other members, only the pointers like the array's are part of
        # it.
        arrays = {(_variable_of(root, names), root.type, root.size) for root in roots if root.is_array}
        headers: dict[int, Place] = {}  # by the address of each of their words
        for root in sorted(roots, key=lambda root: -root.total_bytes):
            name = names[root.step]
            if name.offset is None:  # the pointers of such a root have nothing in common
                self._root_place(name, root.step, None).branches += with_descendants(root)
            elif root.step in headers and not root.is_array:
                headers[root.step].branches += with_descendants(root)
            elif name.is_variable and (_variable_of(root, names), root.type, root.size) in arrays:
                # The first pointer of a sparse array changes as it fills, so its place is no part of the
                # name.
                self.enter(
                    root, self._root_place(name, root.step, None), Container(ARRAY, root.step, 0, root.blocks)
                )
            else:
                is_worth_a_look = root.total_bytes >= smallest or (name.is_variable and root.blocks > 1)
                container = self.container_at(root, _variable_of(root, names)) if is_worth_a_look else None
                start, size = (container.start, container.header_bytes) if container else (root.step, 0)
                place = self._root_place(name, root.step, name.offset + start - root.step)
                headers.update(dict.fromkeys(range(start, start + size, 8), place))
                self.enter(root, place, container)


def _variable_of(root: Branch, names: Mapping[int, RootName]) -> int | None:
    name = names[root.step]
    return root.step - name.offset if name.is_variable and name.offset is not None else None


def cut_into_owners(
    memory: Memory,
    tree: Tree,
    root_names: RootNames,
    type_names: Sequence[str | None],
    types: NDArray[Any],
    python: PythonHeap | None,
) -> Owners:
    cutter = _Cutter(memory, type_names)
    roots = tree.roots
    if python:
        mark_cached_names(tree, python.runtime, type_names)
        cutter.python = PythonCutter(python.objects, types, cutter)
        rest = cutter.place(Place((SMALL_VARIABLES,)))
        roots = cutter.python.enter_variables(roots, python.variables, rest)
    cutter.enter_roots(roots, root_names.of({root.step for root in roots}), tree.smallest_owner)
    places = without_the_small(list(cutter.places.values()), tree.smallest_owner)
    name_members(memory, places)
    return as_owners(places, tree, type_names)
