"""Chooses an address for a mapping of leaktop's, where the target has had nothing and will put nothing.

An address that is merely free will not do. It may be a hole in a reservation that the target later unmaps
whole or fills with MAP_FIXED, or the room into which a stack or the brk heap grows. The target's history
cannot be seen, so this takes addresses that the kernel never hands out:

    program, brk heap ->          <- libraries and all other mappings, loader | HERE          <- main stack

The kernel maps the loader first, at one end of its area for mappings, and everything else to one side of it.
The other side is within a direct jump of the C library. If it is cramped, or the target has put something
there by itself, the choice is the empty stretch below where position-independent programs are loaded.
"""

from __future__ import annotations

from collections.abc import Sequence

from tracer.errors import EngineUnavailable
from tracer.target.maps import GATE_BYTES, GATE_PATH, Mapping, round_up
from tracer.target.memory import soft_limit
from tracer.target.process import AT_BASE, AT_ENTRY, Process

_ALIGNMENT = 2 << 20  # what one page table covers, so that the mapping needs as few as can be
_MARGIN = 16 << 20  # from any neighbour, which so can grow in place, and still faults when it is overrun
# A place needs so much nothing around it that leaktop takes about a thousandth of the room, whoever wants it.
_EMPTY_BYTES = 4 << 30
# The kernel loads programs from 0x555555554000 up, and other mappings get here only after 40 TiB of them.
# The address, memory and thread sanitizers all leave this part to the program.
_BELOW_PROGRAMS = range(0x5500_0000_0000, 0x5555_0000_0000, 2 * _EMPTY_BYTES)


def _is_leaktops(mapping: Mapping, gates: Sequence[int]) -> bool:
    return any(gate <= mapping.start < gate + GATE_BYTES for gate in gates)


def _overlapping(mappings: Sequence[Mapping], start: int, end: int) -> list[Mapping]:
    return [mapping for mapping in mappings if mapping.start < end and start < mapping.end]


def _stack_room(process: Process, mappings: Sequence[Mapping]) -> list[Mapping]:
    """The main stack, as large as its limit lets it grow. Without a limit, only _EMPTY_BYTES protects it."""
    room = soft_limit(process, "stack size") or 0
    return [
        each._replace(start=min(each.start, each.end - room)) for each in mappings if each.path == "[stack]"
    ]


def _behind_the_loader(process: Process, theirs: Sequence[Mapping]) -> range:
    """The addresses to try on the loader's empty side, the nearest first. Empty if there is no such side."""
    told = process.auxiliary_vector()
    inside = told.get(AT_BASE) or told.get(AT_ENTRY, 0)  # the loader may have been run as the program
    if not (found := _overlapping(theirs, inside, inside + 1)):
        return range(0)
    loader = [
        mapping for mapping in theirs if mapping.inode == found[0].inode and mapping.path == found[0].path
    ]
    low, high = loader[0].start, loader[-1].end
    # Its zeroed data and the kernel's own pages may lie right beside it, within the margin.
    above = _overlapping(theirs, high + _MARGIN // 2, high + _EMPTY_BYTES)
    below = _overlapping(theirs, low - _EMPTY_BYTES, low - _MARGIN // 2)
    libraries = [each for each in _overlapping(theirs, low - _MARGIN, high + _MARGIN) if each.inode]
    upwards = any(each.start >= high for each in libraries)  # the old layout, of `setarch -L`
    if upwards:
        return range(0) if below else range(low - 2 * _MARGIN, low - _EMPTY_BYTES // 2, -_MARGIN)
    return range(0) if above else range(high + _MARGIN, high + _EMPTY_BYTES // 2, _MARGIN)


def unused_address(process: Process) -> int:
    """Where GATE_BYTES can be mapped. Use MAP_FIXED_NOREPLACE, as the target runs on meanwhile."""
    mappings = process.maps()
    gates = [mapping.start for mapping in mappings if mapping.path == GATE_PATH and mapping.offset == 0]
    # The kernel puts pages for another tool's uprobes near the probed code.
    theirs = [each for each in mappings if not _is_leaktops(each, gates) and "[uprobes" not in each.path]
    theirs += _stack_room(process, mappings)
    empty_stretches = (
        range(middle, middle + _EMPTY_BYTES // 2, _MARGIN)
        for middle in reversed(_BELOW_PROGRAMS)
        if not _overlapping(theirs, middle - _EMPTY_BYTES, middle + _EMPTY_BYTES)
    )
    for candidates in (_behind_the_loader(process, theirs), next(empty_stretches, range(0))):
        for candidate in candidates:
            address = round_up(candidate, _ALIGNMENT)
            if not _overlapping(mappings, address, address + GATE_BYTES):
                return address
    raise EngineUnavailable(
        "The target has reserved every part of its address space that the gate could safely use.",
        "Use --engine uprobe.",
    )
