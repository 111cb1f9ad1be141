"""The Python side of native/heap/scan.c. ctypes lets go of the GIL during each call.

Every structure that crosses is a row of 64-bit words, so each is passed as a numpy array.
"""

from __future__ import annotations

import ctypes
import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Union

import numpy as np
from numpy.typing import NDArray

from tracer.blind_spots import scan as causes
from tracer.built import built
from tracer.heap.errors import HeapUnreadable
from tracer.heap.memory.base import Memory
from tracer.heap.ranges import Range
from tracer.target.cpu import cpu_flags

Words = NDArray[np.uint64]
Argument = Union[int, NDArray[Any]]
_Progress = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_uint64)
_CANCELLED, _OUT_OF_MEMORY = 1, 2  # of `enum failure`; the third is that the target has gone

ONE_PIECE = 63  # as the `granule_bits` of an area that is a single block
UNTYPED, TYPE_FILE = 0, 1
IS_PYTHON = 1  # among the flags of a type
# The roots that have no address. The first is named in native/heap/losses.h.
UNPLACED_ROOT, REGISTERS_ROOT, KERNEL_ROOT = 1, 2, 3
WAITING_ROOT, STRAY_ROOT = 4, 5  # from native/heap/python_counts.h
SMALL_VARIABLES_ROOT = 6
# Steps that are no offset, and the parent of a root; from native/heap/paths.h.
STEP_ELEMENT, STEP_LEAF, STEP_DEEPER = (2**64 - 1 - n for n in (1, 2, 3))
NO_NODE = 2**32 - 1
_X86_64_V3 = {"abm", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "popcnt"}  # as the kernel names them


class RootFlags(enum.IntFlag):
    """See `enum root_flags` in native/heap/roots.h."""

    PRIVATE_FILE = 1
    STACK = 2
    DEAD = 4
    AS_ONE = 8
    CODE = 16
    UNPLACED = 32


class Area(NamedTuple):
    """See native/heap/allocator.h."""

    start: int
    end: int
    reach: int
    granule_bits: int
    overhead: int
    allocator: int  # the address of its `struct allocator`
    detail: int


class Roots(NamedTuple):
    ranges: Sequence[Range] = ()
    words: Sequence[tuple[int, int]] = ()  # a pointer, and the root that has it


class Usage(NamedTuple):
    blocks: int
    used_bytes: int
    free_bytes: int
    used_resident_bytes: int
    free_resident_bytes: int
    small_object_bytes: int  # of those in use: the ones in Python's arenas


class Unread(NamedTuple):
    swapped_pages: int
    failed_pages: int
    failed_at: int


class Pass(NamedTuple):
    acquitted: int
    suspects: int
    changed_pages: int
    bytes_read: int
    broken_at: int


def _record(**names_by_format: str) -> list[tuple[str, str]]:
    return [(name, f"<{form}") for form, names in names_by_format.items() for name in names.split()]


# The first members of `struct type`, `struct kind` and `struct node`, and all of `struct fate`.
_TYPE = _record(u8="tag ignored_words object_offset flags")
_TALLY = _record(u8="type size blocks direct indirect probable lost_example")
_NODE = _record(
    u8="step blocks bytes location holder address size",
    u4="parent type merged_into entries round root descendants",
    u2="fields",
    u1="depth depth_in_container is_array",
)
_FATE = np.dtype(_record(u8="address fate size type node"))


class Results(NamedTuple):
    types: NDArray[Any]
    tallies: NDArray[Any]
    nodes: NDArray[Any]


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(built("libheap.so" if cpu_flags() >= _X86_64_V3 else "libheap-baseline.so")))


def _copied(address: int, count: int, stride: int, members: list[tuple[str, str]]) -> NDArray[Any]:
    names, formats = zip(*members)
    layout = np.dtype({"names": names, "formats": formats, "itemsize": stride})
    return np.frombuffer(ctypes.string_at(address, count * stride) if count else b"", layout)


class NativeScan:
    """One picture of a heap, as a context manager. `keep_going` gets the bytes read so far, now and then."""

    def __init__(self, memory: Memory, keep_going: Callable[[int], bool]) -> None:
        self._memory = memory
        self._lent: list[Words] = []
        self._progress = _Progress(keep_going)
        source = memory.source()
        self._scan = np.zeros(_library().scan_size() // 8 + 1, np.uint64)
        descriptors = source.process % 2**64, source.pagemap % 2**64
        setup = [*descriptors, *self.lend(source.segments), source.may_swap_in, memory.is_still]
        self.call("scan_open", words(setup), ctypes.cast(self._progress, ctypes.c_void_p).value or 0)
        if memory.is_read_by_two_threads:
            self.call("scan_use_second_thread")

    def __enter__(self) -> NativeScan:
        return self

    def __exit__(self, *_: object) -> None:
        _library().scan_close(ctypes.c_void_p(self._scan.ctypes.data))

    def lend(self, rows: Iterable[Any]) -> tuple[int, int]:
        """The address and the length of an array that lasts as long as the scan."""
        self._lent.append(array := words(rows))
        return array.ctypes.data, len(array)

    def call(self, name: str, *arguments: Argument) -> None:
        """Its first argument is the scan, which also serves as the `struct memory` that allocators take."""
        values = [
            each.ctypes.data if isinstance(each, np.ndarray) else each for each in (self._scan, *arguments)
        ]
        failure = getattr(_library(), name)(*map(ctypes.c_uint64, values))
        if failure == _CANCELLED:
            raise HeapUnreadable(causes.SCAN_INTERRUPTED())
        if failure == _OUT_OF_MEMORY:
            raise HeapUnreadable(causes.SCAN_OUT_OF_MEMORY())
        if failure:
            raise self._memory.gone()

    def ask(self, name: str, count: int, *arguments: Argument) -> list[int]:
        """For a function that writes so many words to its last argument."""
        self.call(name, *arguments, answer := np.zeros(count, np.uint64))
        return [int(word) for word in answer]

    def _with_roots(self, name: str, roots: Roots, answers: int, *arguments: Argument) -> list[int]:
        ranges, pointers = words(roots.ranges), words(roots.words)
        described = words([ranges.ctypes.data, len(ranges), pointers.ctypes.data, len(pointers)])
        return self.ask(name, answers, described, *arguments)

    def take_picture(
        self, areas: Sequence[Area], modules: Sequence[Range], pointer_allowance: int, python: Sequence[int]
    ) -> int:
        """Returns the address at which an allocator's layout made no sense, or 0.

        `python` is a `struct python_setup`, or empty.
        """
        setup = [*self.lend(areas), *self.lend(each[:2] for each in modules), pointer_allowance]
        setup.append(self.lend(python)[0] if python else 0)
        return self.ask("scan_take_picture", 1, words(setup))[0]

    def take_unread(self) -> Unread:
        return Unread(*self.ask("scan_take_unread", len(Unread._fields)))

    def usage(self, residence: bool) -> Usage:
        return Usage(*self.ask("scan_usage", len(Usage._fields), residence))

    def read_roots(self, roots: Roots) -> None:
        self._with_roots("scan_read_roots", roots, 0)

    def learn(self, wide_labels: bool) -> None:
        self.call("scan_learn", wide_labels)

    def claim_anchored(self, roots: Roots) -> None:
        self._with_roots("scan_claim_anchored", roots, 0)

    def search(self, roots: Roots) -> None:
        self._with_roots("scan_search", roots, 0)

    def search_variables(self, slots: Words) -> None:
        self.call("scan_search_variables", slots, len(slots))

    def find_suspects(self, roots: Roots) -> int:
        return self._with_roots("scan_find_suspects", roots, 1)[0]

    def confirm(self, roots: Roots, is_full: bool) -> Pass:
        return Pass(*self._with_roots("scan_confirm", roots, len(Pass._fields), is_full))

    def lead_to_unowned(self, ranges: Sequence[Range]) -> list[bool]:
        return [
            bool(answer) for answer in self._with_roots("scan_leads_to_unowned", Roots(ranges), len(ranges))
        ]

    def settle(self) -> None:
        self.call("scan_settle")

    def results(self) -> Results:
        arrays = self.ask("scan_results", 3 * len(Results._fields))
        places = zip(arrays[::3], arrays[1::3], arrays[2::3], (_TYPE, _TALLY, _NODE))
        return Results(*(_copied(at, count, stride, members) for at, count, stride, members in places))

    def python_modules(self) -> list[int]:
        at, count, stride = self.ask("scan_python_results", 6)[:3]
        return [int(each) for each in _copied(at, count, stride, _record(u8="address"))["address"]]

    def popular_objects(self) -> NDArray[Any]:
        at, count, stride = self.ask("scan_python_results", 6)[3:]
        return _copied(at, count, stride, _record(u8="address type references pointers"))

    def look_up(self, addresses: Words) -> NDArray[Any]:
        fates = np.zeros(len(addresses), _FATE)
        fates["address"] = addresses
        self.call("scan_look_up", fates, len(fates))
        return fates

    def list_lost(self, count: int) -> NDArray[Any]:
        self.call("scan_list_lost", fates := np.zeros(count, _FATE))
        return fates


def words(rows: Iterable[Any]) -> Words:
    return np.array(list(rows), np.uint64)
