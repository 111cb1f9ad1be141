"""Finds jemalloc's variables by their shape, since it may be linked in, under any prefix, and stripped."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.heap.caching import per_file
from tracer.heap.memory.base import Memory
from tracer.heap.native import Words
from tracer.heap.ranges import Range
from tracer.target import jemalloc
from tracer.target.maps import PAGE
from tracer.target.modules import Module

_WINDOW = 4 << 20  # of the globals, that is read at once

# A row of `bin_infos`: the block's size, the slab's size, its slots (and shards), its slots again, and the
# words of its bitmap.
_ROW_WORDS = 5
_LARGEST_SMALL = 14336  # with pages of 4 KiB
_MOST_SLOTS = 512
_FEWEST_CLASSES, _MOST_CLASSES = 16, 64  # builds have 36 or 39


class Classes(NamedTuple):
    """One copy's table of small size classes."""

    address: int
    rows: list[tuple[int, int, int]]  # `struct size_class` of native/heap/allocators/jemalloc.h


class Globals(NamedTuple):
    """What the zero-initialised globals of a module have that may be jemalloc's."""

    span: Range
    tables: list[Classes]
    addresses: Words  # of the words that point into anonymous memory
    values: Words


has_jemalloc = per_file(jemalloc.has_jemalloc)


def lie_within(values: Words, ranges: Sequence[Range]) -> NDArray[np.bool_]:
    """The ranges are sorted, and apart."""
    starts, ends = (np.array([each[field] for each in ranges], np.uint64) for field in (0, 1))
    return starts.searchsorted(values, "right") > ends.searchsorted(values, "right")


def _rows_from(words: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    for at in range(0, len(words) - _ROW_WORDS + 1, _ROW_WORDS):
        size, slab_size, slots, bits, bitmap_words = words[at : at + _ROW_WORDS]
        is_sized = size and size % 8 == 0 and slab_size % PAGE == 0 and 0 < bits <= _MOST_SLOTS
        if not (is_sized and bits == slots % 2**32 == slab_size // size and bitmap_words == -(-bits // 64)):
            return
        yield size, slab_size, bits


def _tables_in(words: Words, address: int) -> Iterator[Classes]:
    """A table ends with the largest small class, so it is read backwards from there."""
    for last in np.flatnonzero(words == _LARGEST_SMALL).tolist():
        if not list(_rows_from(words[last : last + _ROW_WORDS].tolist())):
            continue
        first = last
        while max(0, last - _MOST_CLASSES * _ROW_WORDS) <= first - _ROW_WORDS and list(
            _rows_from(words[first - _ROW_WORDS : first].tolist())
        ):
            first -= _ROW_WORDS
        rows = list(_rows_from(words[first : last + _ROW_WORDS].tolist()))
        if _FEWEST_CLASSES <= len(rows) <= _MOST_CLASSES and rows[0][0] <= 16:
            yield Classes(address + 8 * first, rows)


def read_globals(memory: Memory, module: Module, anonymous: Sequence[Range]) -> Globals:
    load = max(module.elf.loads, key=lambda load: load.memory_size - load.file_size)
    start = (module.bias + load.address + load.file_size) // 8 * 8
    end = module.bias + load.address + load.memory_size
    tables: dict[int, Classes] = {}
    addresses, values = [], []
    for at in range(start, end, _WINDOW):
        data = memory.read_touched(at, min(_WINDOW + PAGE, end - at))  # a table may straddle two windows
        words = np.frombuffer(data, "<u8", len(data) // 8)
        tables |= {table.address: table for table in _tables_in(words, at)}
        places = np.flatnonzero(words[: _WINDOW // 8])
        places = places[lie_within(words[places], anonymous) & (words[places] % 8 == 0)]
        addresses.append((at + 8 * places).astype(np.uint64))
        values.append(words[places])
    return Globals(
        Range(start, end), list(tables.values()), np.concatenate(addresses), np.concatenate(values)
    )
