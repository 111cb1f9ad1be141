"""Cuts the Python part of the tree of paths into owners, and names them as the code would.

The way leads from a variable through attributes, slots, closures and suspended frames, until it comes to a
container: `__main__.tracker.seen`. That is an owner, with all that hangs from its elements. An element is
only ever `[]`, since keys and values are the program's data. The cut goes further where an element has a
container that is longer than the one that it is in.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from tracer.heap.naming.containers import Container
from tracer.heap.naming.places import FEWEST_NESTED_ELEMENTS, LINKED, Place
from tracer.heap.naming.tree import Branch, Tree, with_descendants
from tracer.heap.native import IS_PYTHON, STEP_ELEMENT
from tracer.heap.python.objects import PASSAGE, Objects
from tracer.heap.python.runtime import Runtime
from tracer.heap.python.variables import Variables
from tracer.model import OwnerPath
from tracer.owner_paths import PYTHON_ELEMENT


class NativeCutter(Protocol):
    def place(self, place: Place) -> Place: ...

    def container_at(self, branch: Branch) -> Container | None: ...

    def enter(self, branch: Branch, place: Place, container: Container | None) -> None: ...


class _Way(NamedTuple):
    """How a branch was reached."""

    place: Place  # which has its blocks, unless it is an owner itself
    path: OwnerPath
    siblings: int | None = None  # the length of the container that it is in, if it is in one

    def then(self, steps: OwnerPath) -> _Way:
        """A module or a local variable begins without a dot, and needs no way to it."""
        return self._replace(path=(*self.path, *steps) if steps[0].startswith(".") else steps)


def _elements_below(branch: Branch) -> int:
    """As the tree has counted them: in the container itself, or in the block that stores them."""
    near = (each for child in branch.children for each in (child, *child.children))
    return max((each.blocks for each in near if each.step == STEP_ELEMENT), default=0)


def mark_cached_names(tree: Tree, runtime: Runtime, type_names: Sequence[str | None]) -> None:
    """Python keeps the names of the last 4,096 attributes that were looked up.

    An extension that asks by C string makes a new name each time, so that cache can go on filling for hours.
    It lies among the interpreter's own variables, which have room for only so many strings.
    """
    strings = [index for index, name in enumerate(type_names) if name == "str"]
    in_data = (root for root in tree.roots if runtime.module.holds(root.step))
    state = runtime.first_interpreter  # in 3.10 this has the cache, and is a block
    in_state = (branch for branch in tree.branches if state in (branch.address, branch.holder))
    for branch in (*in_data, *in_state):
        if branch.type in strings or branch.address == state:
            branch.bounded_types = strings


class PythonCutter:
    def __init__(self, objects: Objects, types: NDArray[Any], cutter: NativeCutter) -> None:
        self._objects, self._cutter = objects, cutter
        self._object_offsets = types["object_offset"].tolist()
        self._is_python = (types["flags"] & IS_PYTHON).tolist()

    def is_object(self, branch: Branch) -> bool:
        return bool(self._is_python[branch.type])

    def enter_variables(self, roots: list[Branch], variables: Variables, rest: Place) -> list[Branch]:
        """Returns the roots that are no variables of Python's. `rest` gets what is too small for an owner."""
        others = []
        for root in roots:
            if name := variables.name(root.step):
                self._step_to(root, root.address, self._with_place(_Way(rest, name)))
            else:
                others.append(root)
        return others

    def enter_from_native(self, branch: Branch, place: Place) -> None:
        self._step_to(branch, branch.address, _Way(place, place.path))

    def _with_place(self, way: _Way) -> _Way:
        return way._replace(place=self._cutter.place(Place(way.path, above=way.place)))

    def _step_to(self, branch: Branch, block: int, way: _Way) -> None:
        """`block` is the one of the branch's blocks that is read for them all."""
        if self.is_object(branch):
            self._object(branch, block, way)
        elif way.siblings is None:
            self._cutter.enter(branch, way.place, self._cutter.container_at(branch))
        else:
            self._follow(branch, block, {}, way)

    def _start_of(self, branch: Branch, block: int) -> int:
        """Of the object in one of the branch's blocks."""
        return block + int(self._object_offsets[branch.type])

    def _object(self, branch: Branch, block: int, way: _Way) -> None:
        objects, address = self._objects, self._start_of(branch, block)
        if branch.blocks > 1 and way.siblings is None:
            way = way._replace(siblings=branch.blocks)
        if (length := objects.length(address)) is None:
            if branch.blocks == 1 and (module := objects.module_name(address)):  # whoever has imported it
                way = self._with_place(way.then((module,))._replace(siblings=None))
            self._follow(branch, block, objects.fields(address), way)
            return
        if branch.blocks > 1:
            length = _elements_below(branch) // branch.blocks
        is_nested_owner = way.siblings is not None and length >= max(FEWEST_NESTED_ELEMENTS, way.siblings)
        if is_nested_owner:
            way = way if way.path == way.place.path else self._with_place(way)
            way.place.is_one_of_many = True
        if is_nested_owner or way.siblings is None:
            kind = objects.class_of(address).name or "container"
            way.place.containers.setdefault(
                address, Container(kind, address, 0, length, self._spare(branch, address))
            )
        siblings = max(length * branch.blocks, way.siblings or 0)
        self._follow(branch, block, {}, way.then((PYTHON_ELEMENT,))._replace(siblings=siblings))

    def _spare(self, branch: Branch, container: int) -> int:
        """0 unless the walk saw a table that has so much room. The container may have grown since."""
        spare = self._objects.spare_bytes(container) if branch.blocks == 1 else 0
        return spare if any(child.size > spare for child in branch.children) else 0

    def _example(self, block: int, child: Branch) -> tuple[int, int]:
        """Where this block of the holder has the child's pointer, and the block that it leads to there."""
        if child.holder == block or child.step == STEP_ELEMENT:
            return child.location, child.address
        location = block + child.step
        ours, theirs = self._objects.word(location), self._objects.word(child.location)
        is_like = ours and 0 <= theirs - child.address < child.size
        return location, ours - (theirs - child.address) if is_like else child.address

    def _follow(self, branch: Branch, block: int, names: dict[int, OwnerPath], way: _Way) -> None:
        way.place.branches.append(branch)
        for child in branch.children:
            location, target = self._example(block, child)
            name = None if child.step == STEP_ELEMENT and child.blocks > 1 else names.get(location)
            if name == PASSAGE:
                self._follow(child, target, names, way)
            elif name is None:
                self._step_to(child, target, way)
            elif name == way.path[-len(name) :]:  # as in `head.next.next`
                if way.siblings is None:
                    way.place.containers.setdefault(0, Container(LINKED, 0, 0, None))
                way.place.branches += with_descendants(child)
            elif way.siblings is None:
                self._step_to(child, target, self._with_place(way.then(name)))
            else:
                self._step_to(child, target, way.then(name))
