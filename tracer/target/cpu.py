"""What the host's CPU can do, and how it saves a thread's vector registers."""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import NDArray

# An XSAVE area, in words. Its header says which parts are in use, and then which have a place in it.
_HEADER = 64
_IS_COMPACTED = 1 << 63
_X87, SSE, _AVX = slice(0, 20), slice(20, 52), slice(72, 104)
_LATER_PART_WORDS = (8, 8, 8, 64, 128)  # MPX's two, then AVX-512's masks, upper halves and upper registers


@functools.cache
def cpu_flags() -> frozenset[str]:
    with open("/proc/cpuinfo") as lines:
        return frozenset(next((line.split() for line in lines if line.startswith("flags")), []))


def _places(compacted: int) -> list[slice]:
    """Of each part, by its number. The later ones differ between CPUs, unless the area is compacted."""
    places = [_X87, SSE, _AVX]
    if compacted & _IS_COMPACTED:
        for words in _LATER_PART_WORDS:
            start = places[-1].stop
            places.append(slice(start, start + words * (compacted >> len(places) & 1)))
    return places


def saved_vectors(area: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The registers in an area that the kernel has saved.

    XSAVE skips a part whose registers are all zero, and only notes that in the header. The part then keeps
    what was saved there before, and such an old pointer would hide a lost block.
    """
    if "xsave" not in cpu_flags():
        return area[:_HEADER]
    in_use, compacted = area[_HEADER : _HEADER + 2].tolist()
    registers = area.copy()
    for part, place in enumerate(_places(compacted)):
        if not in_use >> part & 1:
            registers[place] = 0
    return registers
