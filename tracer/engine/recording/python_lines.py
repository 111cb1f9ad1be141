"""Decodes the three formats in which CPython has kept a code object's line numbers."""

from __future__ import annotations

import struct
from collections.abc import Iterator

# Each decoder yields the lines in the order of the bytecode: (bytes of bytecode, lines after the first).
_Spans = Iterator[tuple[int, "int | None"]]
_NO_LINE_3_10 = -128
_ONE_LINE_FORMS, _VARIABLE_FORMS, _NO_LOCATION = (10, 11, 12), (13, 14), 15


def _spans_3_9(table: bytes) -> _Spans:
    line = 0
    for size, step in struct.iter_unpack("Bb", table[: len(table) // 2 * 2]):
        yield size, line
        line += step
    yield 1 << 32, line


def _spans_3_10(table: bytes) -> _Spans:
    line = 0
    for size, step in struct.iter_unpack("Bb", table[: len(table) // 2 * 2]):
        if step != _NO_LINE_3_10:
            line += step
        yield size, None if step == _NO_LINE_3_10 else line


def _signed_varint(data: bytes) -> int:
    value = 0
    for index, byte in enumerate(data):
        value |= (byte & 63) << 6 * index
        if not byte & 64:
            break
    return -(value >> 1) if value & 1 else value >> 1


def _spans_3_11(table: bytes) -> _Spans:
    """Only the first byte of an entry has its top bit set."""
    line = 0
    for index, byte in enumerate(table):
        if byte & 128:
            form = byte >> 3 & 15
            if form in _ONE_LINE_FORMS:
                line += form - _ONE_LINE_FORMS[0]
            elif form in _VARIABLE_FORMS:
                line += _signed_varint(table[index + 1 : index + 7])
            yield 2 * ((byte & 7) + 1), None if form == _NO_LOCATION else line


def line_at(version: int, table: bytes, first_line: int, instruction: int) -> int | None:
    """The line of the instruction that many bytes into the bytecode; negative before the first has run."""
    if instruction < 0:
        return first_line
    for size, line in {9: _spans_3_9, 10: _spans_3_10}.get(version, _spans_3_11)(table):
        instruction -= size
        if instruction < 0:
            return None if line is None else first_line + line
    return None
