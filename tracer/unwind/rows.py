"""A module's .eh_frame as sorted rows. Quick enough, at milliseconds a library, to need no cache on disk.

.eh_frame holds a small program for each function, which BPF could not run. native/cfi runs them all ahead of
time. Each row says how to find the caller's frame, from its address up to that of the next row.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.built import built
from tracer.errors import MalformedFile
from tracer.target.elf import Elf

ROW = np.dtype([("address", "u4"), ("recipe", "u4")])
MOST_ROWS = 1 << 23  # 64 MiB of them
_RELATIVE_32_BITS = 0x1B  # DW_EH_PE_pcrel | DW_EH_PE_sdata4, which is what linkers write


class Table(NamedTuple):
    rows: NDArray[Any]  # the first has address 0
    damaged: int  # entries that could not be read


@functools.cache
def _compiler() -> Any:
    function = ctypes.CDLL(str(built("libcfi.so"))).compile_eh_frame
    word, pointer = ctypes.c_uint64, ctypes.c_void_p
    function.restype, function.argtypes = word, [ctypes.c_char_p, word, word, pointer, word, pointer]
    return function


def _eh_frame(elf: Elf) -> tuple[int, bytes]:
    """Its address and its contents. Without a section header, it is read to the end of its segment."""
    with contextlib.suppress(MalformedFile):  # the segments can still lead there
        if section := elf.section(".eh_frame"):
            return section.address, elf.read_at(section.offset, section.file_size)
    if not (index := elf.segment("PT_GNU_EH_FRAME")):
        return 0, b""
    header = elf.read(index.address, 8)
    if header[1] != _RELATIVE_32_BITS:
        raise MalformedFile(f"{elf.name} has an .eh_frame_hdr in an unknown encoding.")
    address = index.address + 4 + int.from_bytes(header[4:], "little", signed=True)
    load = elf.load_at(address)
    return address, elf.read(address, load.address + load.file_size - address)


def compile_table(elf: Elf) -> Table:
    """The compiler runs twice: to count the rows, and to write them."""
    address, section = _eh_frame(elf)
    damaged = ctypes.c_uint64()
    count = _compiler()(section, len(section), address, None, 0, ctypes.byref(damaged))
    if count > MOST_ROWS:
        raise MalformedFile(f"{elf.name} has more unwind information than leaktop can hold.")
    rows = np.zeros(count + 1, ROW)
    _compiler()(section, len(section), address, rows[1:].ctypes.data, count, ctypes.byref(damaged))
    return Table(_without_redundant(_sorted(rows)), damaged.value)


def _sorted(rows: NDArray[Any]) -> NDArray[Any]:
    """By address, and then by recipe. Sorting each row as one word is much faster than sorting records."""

    def swap_halves(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
        return words << np.uint64(32) | words >> np.uint64(32)

    return swap_halves(np.sort(swap_halves(rows.view(np.uint64)), kind="stable")).view(ROW)


def _without_redundant(rows: NDArray[Any]) -> NDArray[Any]:
    """Keeps the last row of each address, and the first of each run of one recipe.

    Where one function ends and the next begins, the empty recipe of the end sorts first, and so gives way.
    """
    rows = rows[np.append(rows["address"][1:] != rows["address"][:-1], True)]
    kept: NDArray[Any] = rows[np.append(True, rows["recipe"][1:] != rows["recipe"][:-1])]
    return kept
