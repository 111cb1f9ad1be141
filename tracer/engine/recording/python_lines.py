"""Decodes the three formats in which CPython has kept a code object's line numbers."""

from __future__ import annotations

import struct
from collections.abc import Iterator

# Each decoder yields the lines in the order of the bytecode: (bytes of bytecode, lines after the first).
_Spans = Iterator[tuple[int, "int | None"]]
_NO_LINE_3_10 = -128
_ALL_THE_REST = 1 << 32  # bytes of bytecode
# From 3.11 on, an entry begins with a byte 1ffffsss: its form, and one less than the number of instructions
# that it covers. Its numbers follow in pieces of six bits, the lowest first.
_STARTS_AN_ENTRY, _PIECE_BITS, _MORE_PIECES, _MOST_PIECES = 0x80, 6, 0x40, 6
_INSTRUCTION_BYTES = 2
_ONE_LINE_FORMS, _VARIABLE_FORMS, _NO_LOCATION = (10, 11, 12), (13, 14), 15


def _spans_3_9(table: bytes) -> _Spans:
    """Pairs of a size, and the step to the line that comes after it."""
    line = 0
    for size, step in struct.iter_unpack("Bb", table[: len(table) // 2 * 2]):
        yield size, line
        line += step
    yield _ALL_THE_REST, line


def _spans_3_10(table: bytes) -> _Spans:
    """Pairs of a size, and the step to its own line."""
    line = 0
    for size, step in struct.iter_unpack("Bb", table[: len(table) // 2 * 2]):
        if step != _NO_LINE_3_10:
            line += step
        yield size, None if step == _NO_LINE_3_10 else line


def _signed_varint(data: bytes) -> int:
    """The lowest bit is the sign."""
    value = 0
    for index, byte in enumerate(data):
        value |= byte % (1 << _PIECE_BITS) << _PIECE_BITS * index
        if not byte & _MORE_PIECES:
            break
    return -(value >> 1) if value & 1 else value >> 1


def _spans_3_11(table: bytes) -> _Spans:
    """Only the first byte of an entry has its top bit set."""
    line = 0
    for index, byte in enumerate(table):
        if byte & _STARTS_AN_ENTRY:
            form, more_instructions = divmod(byte - _STARTS_AN_ENTRY, 8)
            if form in _ONE_LINE_FORMS:
                line += form - _ONE_LINE_FORMS[0]
            elif form in _VARIABLE_FORMS:
                line += _signed_varint(table[index + 1 : index + 1 + _MOST_PIECES])
            yield _INSTRUCTION_BYTES * (1 + more_instructions), None if form == _NO_LOCATION else line


def line_at(version: int, table: bytes, first_line: int, instruction: int) -> int | None:
    """The line of the instruction that many bytes into the bytecode; negative before the first has run."""
    if instruction < 0:
        return first_line
    for size, line in {9: _spans_3_9, 10: _spans_3_10}.get(version, _spans_3_11)(table):
        instruction -= size
        if instruction < 0:
            return None if line is None else first_line + line
    return None
