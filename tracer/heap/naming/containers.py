"""Recognises libstdc++'s containers by the shape of their headers, since stripped programs have no types.

Each function gets the address at which a header would begin, and says whether one does. The shapes check
themselves: a tree's root points back to its header, a deque's iterators lie within its map, and so on.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from typing import NamedTuple

from tracer.heap.memory.base import Memory
from tracer.heap.ranges import HIGHEST_ADDRESS
from tracer.target.maps import PAGE

_MOST_ELEMENTS = 1 << 40  # no memory holds more, and most pointers are larger
_LOWEST_ADDRESS = 4 << 20  # no program is loaded below it
_MOST_PADDING = 40  # from what was asked for to what malloc hands out; a mapped block is rounded to pages
_CLASSES_IN_A_DOUBLING = 4  # jemalloc rounds up to the next of these
_ATTEMPTS = 2  # the target may be changing the container
_ELEMENTS_LOOKED_AT = 32  # so many do not all look like strings or pointers by chance
_DEQUE_CHUNK = 512  # bytes; _GLIBCXX_DEQUE_BUF_SIZE
_LEAST_LOAD, _MOST_LOAD = 0.01, 1000  # wider than any real max_load_factor, and yet few other words fit
_SHORT_STRING = 15  # characters, which a string keeps within its header


class Container(NamedTuple):
    kind: str
    start: int  # of its header
    header_bytes: int
    elements: int | None
    spare_bytes: int = 0
    filled_bytes: int | None = None  # of a vector or a deque, whose elements' size may be learnt later


class Pointer(NamedTuple):
    """One that leads to the container's storage, with the block that it leads to."""

    location: int
    block: int
    size: int
    holder: int  # where the block or variable that it lies in begins; 0 if that is not known


def _words(memory: Memory, address: int, count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}Q", memory.read_touched(address, 8 * count).ljust(8 * count, b"\0"))


def _fits(asked: int, size: int) -> bool:
    padding = _MOST_PADDING if size < 16 * PAGE else PAGE + _MOST_PADDING
    return 0 <= size - asked < max(padding, asked / _CLASSES_IN_A_DOUBLING)


def _is_pointer(word: int) -> bool:
    return _LOWEST_ADDRESS <= word < HIGHEST_ADDRESS and word % 8 == 0


def _element_size(memory: Memory, start: int, filled: int) -> int | None:
    """Only for the few kinds of element that show their size. Numbers and structures do not."""
    count = min(filled // 8, 4 * _ELEMENTS_LOOKED_AT)
    words = _words(memory, start, count)

    def rows(width: int) -> list[tuple[int, tuple[int, ...]]]:
        whole = filled % (8 * width) == 0
        return [
            (start + 8 * at, words[at : at + width]) for at in range(0, count - width + 1, width) if whole
        ]

    def all_are(width: int, is_element: Callable[[int, tuple[int, ...]], bool]) -> bool:
        return any(row[0] for _, row in rows(width)) and all(is_element(*each) for each in rows(width))

    if all_are(
        4,
        lambda at, row: (
            row[1] <= _SHORT_STRING
            if row[0] == at + 16
            else _is_pointer(row[0]) and row[1] <= row[2] < 1 << 32
        ),
    ):
        return 32  # std::string
    if all_are(2, lambda _, row: row == (0, 0) or (_is_pointer(row[0]) and row[0] == row[1] + 16)):
        return 16  # std::shared_ptr from make_shared
    # In a vector of vectors, the second and the third word of an element lead to no block's start.
    if all_are(1, lambda _, row: not row[0] or (_is_pointer(row[0]) and row[0] % 16 == 0)) and all(
        first != second for first, second in zip(words, words[1:]) if first
    ):
        return 8
    return None


def _count(memory: Memory, start: int, contiguous: int, filled: int) -> int | None:
    size = _element_size(memory, start, contiguous) if filled else 1
    return filled // size if size else None


def _vector(memory: Memory, start: int, pointer: Pointer) -> Container | None:
    begin, end, limit = _words(memory, start, 3)
    if begin == pointer.block <= end <= limit and _fits(limit - begin, pointer.size):
        filled = end - begin
        return Container("std::vector", start, 24, _count(memory, begin, filled, filled), limit - end, filled)
    return None


def _string(memory: Memory, start: int, pointer: Pointer) -> Container | None:
    text, length, capacity = _words(memory, start, 3)
    has_buffer = capacity > _SHORT_STRING and text == pointer.block and _fits(capacity + 1, pointer.size)
    if has_buffer and length <= capacity and memory.read_touched(text + length, 1) == b"\0":
        return Container("std::string", start, 32, length, capacity - length)
    return None


def _hash_table(memory: Memory, start: int, pointer: Pointer) -> Container | None:
    buckets, bucket_count, first, count, load_factor, next_resize = _words(memory, start, 6)
    (most_load,) = struct.unpack("<f", struct.pack("<I", load_factor & 0xFFFFFFFF))
    if not (
        _is_pointer(buckets) and 0 < bucket_count < _MOST_ELEMENTS and _LEAST_LOAD <= most_load <= _MOST_LOAD
    ):
        return None
    is_prime = bucket_count <= 2 or pow(2, bucket_count - 1, bucket_count) == 1  # by Fermat's test
    if not is_prime or (pointer.location == start and not _fits(8 * bucket_count, pointer.size)):
        return None
    room = math.ceil(bucket_count * most_load) + 1
    if bool(first) == bool(count) and count <= room and next_resize <= room:
        return Container("std::unordered_map", start, 56, count)
    return None


def _tree(memory: Memory, start: int, _: Pointer) -> Container | None:
    header = start + 8  # after the comparison, which takes a word even if it is empty
    colour, root, leftmost, rightmost, count = _words(memory, header, 5)
    if colour & 0xFFFFFFFF or not all(map(_is_pointer, (root, leftmost, rightmost))):
        return None
    if _words(memory, root, 2)[1] == header and 0 < count < _MOST_ELEMENTS:
        return Container("std::map", start, 48, count)
    return None


def _ring(memory: Memory, start: int, _: Pointer) -> Container | None:
    """A std::list, or a hand-written list with a header like it. Only the former has a count."""
    first, last, count = _words(memory, start, 3)
    if (
        _is_pointer(first)
        and _is_pointer(last)
        and _words(memory, first, 2)[1] == _words(memory, last, 1)[0] == start
    ):
        return Container("std::list", start, 24, count)
    return None


def _deque(memory: Memory, start: int, _: Pointer) -> Container | None:
    table, table_size, front, front_first, front_last, front_node, back, back_first, back_last, back_node = (
        _words(memory, start, 10)
    )
    chunk = front_last - front_first
    if not (
        _is_pointer(table)
        and table <= front_node <= back_node < table + 8 * table_size
        and front_first <= front < front_last
        and back_first <= back < back_last == back_first + chunk
        and _words(memory, front_node, 1)[0] == front_first
    ):
        return None
    filled = (back_node - front_node) // 8 * chunk + (back - back_first) - (front - front_first)
    if chunk > _DEQUE_CHUNK:  # a large element has a chunk to itself
        return Container("std::deque", start, 80, filled // chunk, 0, filled)
    full = _words(memory, front_node + 8, 1)[0] if back_node - front_node > 8 else 0
    looked_at = (full, chunk) if full else (front, min(filled, front_last - front))
    return Container("std::deque", start, 80, _count(memory, *looked_at, filled), 0, filled)


# Each shape, with the offsets in its header of the pointers that lead to its storage.
_SHAPES = (
    (_deque, (0, 16, 24, 32, 40, 48, 56, 64, 72)),
    (_tree, (16, 24, 32)),
    (_hash_table, (0, 16)),
    (_ring, (0, 8)),
    (_vector, (0,)),
    (_string, (0,)),
)


def recognise(memory: Memory, pointer: Pointer) -> Container | None:
    """The container whose header has this pointer."""
    for _ in range(1 if memory.is_still else _ATTEMPTS):
        for shape, offsets in _SHAPES:
            for offset in offsets:
                start = pointer.location - offset
                if start >= pointer.holder and (container := shape(memory, start, pointer)):
                    return container
    return None
