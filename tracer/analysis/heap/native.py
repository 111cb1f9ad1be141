"""The Python side of native/heap/heap.h. ctypes lets go of the GIL during each call."""

from __future__ import annotations

import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_int, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.analysis.heap.glibc import HeapUnreadable, Malloc, Run
from tracer.analysis.heap.ranges import Range
from tracer.built import built

ROOT_DEAD, ROOT_PRIVATE_FILE, ROOT_STACK = 1, 2, 4
UNKNOWN, HELD, DIRECT, INDIRECT = range(4)
TAG_FILE = 1
OUTSIDE_MEMORY = 8
_CANCELLED, _OUT_OF_MEMORY, _TARGET_GONE = 1, 2, 3
_PATIENCE_MICROSECONDS = 1000

Words = NDArray[np.uint64]
_Progress = ctypes.CFUNCTYPE(c_bool, c_uint64)


class Cancelled(HeapUnreadable):
    def __init__(self) -> None:
        super().__init__("the scan was interrupted")


class Roots(NamedTuple):
    ranges: Sequence[Range] = ()
    words: Sequence[int] = ()


class Usage(NamedTuple):
    blocks: int
    used_bytes: int
    free_bytes: int
    used_resident_bytes: int
    free_resident_bytes: int


class Pass(NamedTuple):
    rescued: int
    suspects: int
    changed_pages: int
    bytes_read: int
    broken_at: int


class Group(NamedTuple):
    tag: int
    size: int
    held: int
    direct: int
    indirect: int
    probable: int
    example: int


class _Setup(ctypes.Structure):
    _fields_ = (
        ("memory", c_int),
        ("pagemap", c_int),
        ("progress", _Progress),
        *((name, c_uint64) for name in ("regions", "region_count", "fastbins", "fastbin_count")),
        *((name, c_uint64) for name in ("constants", "constant_count", "safe_linking", "patience")),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(built("libheap.so")))
    library.heap_new.restype = library.heap_groups.restype = c_void_p
    for name in ("heap_walk", "heap_find_mapped", "heap_suspect_all", "heap_doubt", "heap_path"):
        getattr(library, name).restype = c_uint64
    return library


def _words(values: Sequence[Any]) -> Words:
    return np.array(values, np.uint64)


def _place(array: Words) -> tuple[int, int]:
    return array.ctypes.data, len(array)


class NativeHeap:
    """`keep_going` gets the bytes read so far, now and then."""

    def __init__(
        self,
        malloc: Malloc,
        runs: Sequence[Run],
        constants: Sequence[Range],
        keep_going: Callable[[int], bool],
    ) -> None:
        self._process = process = malloc.process
        self._regions = _words([(*run, 0) for run in sorted(runs)]).reshape(-1, 6)
        self._borrowed = (_Progress(keep_going), _words(malloc.fastbins()), _words(constants))
        progress, fastbins, constant_array = self._borrowed
        try:
            pagemap = os.open(process.path("pagemap"), os.O_RDONLY)
        except OSError as error:
            if not process.alive():
                raise process.gone() from None
            raise HeapUnreadable(f"its pagemap cannot be read ({error.strerror})") from None
        weakref.finalize(self, os.close, pagemap)
        arrays = (*_place(self._regions), *_place(fastbins), *_place(constant_array))
        setup = _Setup(
            process.memory_descriptor, pagemap, progress, *arrays, malloc.safe_linking, _PATIENCE_MICROSECONDS
        )
        self._heap = c_void_p(_library().heap_new(ctypes.byref(setup)))
        if not self._heap:
            raise self._failure(_OUT_OF_MEMORY)
        weakref.finalize(self, _library().heap_free, self._heap).atexit = False  # a thread may still use it

    def _failure(self, failure: int) -> Exception:
        if failure == _TARGET_GONE:
            return self._process.gone()
        return Cancelled() if failure == _CANCELLED else HeapUnreadable("leaktop ran out of memory")

    def _call(self, name: str, *arguments: Words | int) -> int:
        converted = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]
        result: int = getattr(_library(), name)(self._heap, *map(c_uint64, converted))
        if failure := _library().heap_failure(self._heap):
            raise self._failure(failure)
        return result

    def _call_with_roots(self, name: str, roots: Roots, *arguments: Words | int) -> int:
        ranges, words = _words(roots.ranges), _words(roots.words)
        return self._call(name, _words([*_place(ranges), *_place(words)]), *arguments)

    @property
    def runs(self) -> list[Run]:
        """After the walk, each ends where the walk did."""
        return [Run(*row[:5]) for row in self._regions.tolist()]

    def find_mapped(self, where: Sequence[Range], most: int) -> list[Run]:
        found = np.zeros((most, 3), np.uint64)
        count = self._call_with_roots("heap_find_mapped", Roots(where), found, most)
        return [Run(start, end) for start, end, _ in found[:count].tolist()]

    def walk(self) -> int:
        return self._call("heap_walk")

    def usage(self) -> Usage:
        self._call("heap_usage", result := np.zeros(len(Usage._fields), np.uint64))
        return Usage(*result.tolist())

    def mark(self, classes: Sequence[Roots], bytes_for_holders: int = 0) -> bool:
        """Says whether holders were noted."""
        noted = self._call("heap_suspect_all", bytes_for_holders)
        arrays = [_words(each) for roots in classes for each in roots]
        self._call("heap_mark", _words([_place(array) for array in arrays]), len(classes))
        return bool(noted)

    def doubt(self) -> bool:
        return bool(self._call("heap_doubt"))

    def settle_doubts(self) -> None:
        self._call("heap_settle_doubts")

    def confirm(self, roots: Roots, changed_only: bool) -> Pass:
        result = np.zeros(len(Pass._fields), np.uint64)
        self._call_with_roots("heap_confirm", roots, changed_only, result)
        return Pass(*result.tolist())

    def acquit(self) -> None:
        self._call("heap_acquit")

    def classify(self) -> list[Group]:
        self._call("heap_classify")
        address = self._call("heap_groups", count := _words([0]))
        rows = ctypes.string_at(address, int(count[0]) * 8 * len(Group._fields)) if address else b""
        return [
            Group(*row) for row in np.frombuffer(rows, np.uint64).reshape(-1, len(Group._fields)).tolist()
        ]

    def look_up(self, addresses: Sequence[int] | Words) -> Words:
        """A row for each: the address, size and state of the block that it lies in."""
        blocks = np.zeros((len(addresses), 3), np.uint64)
        blocks[:, 0] = addresses
        self._call("heap_look_up", blocks, len(blocks))
        return blocks

    def paths(self, addresses: Sequence[int], longest: int, hops: int) -> list[tuple[list[int], int]]:
        """For each block, the first pointers on a way from a root to it, and how many there are in all."""
        pointers, hops_left = np.zeros(longest, np.uint64), _words([hops])
        paths = []
        for address in addresses:
            length = self._call("heap_path", address, pointers, longest, hops_left)
            paths.append((pointers[:length].tolist(), length))
        return paths
