"""Which pages of a process are resident.

/proc/PID/smaps tells the same, but holds the target's mmap lock for a whole mapping: seconds, for a huge
one. pagemap lets go of it after every 2 MB.
"""

from __future__ import annotations

import functools
import mmap
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.errors import NotPermitted
from tracer.target.maps import PAGE, Mapping
from tracer.target.process import Process

_PRESENT, _FILE_OR_SHARED, _EXCLUSIVE = (np.uint64(1 << bit) for bit in (63, 61, 56))
_FRAME = np.uint64((1 << 55) - 1)
_BATCH = 1 << 16


class Residence(NamedTuple):
    resident_bytes: int
    private_bytes: int


@functools.cache
def _zero_frame() -> int:
    """The page that stands for all memory that was read but never written. Only root sees frames."""
    with mmap.mmap(-1, PAGE, mmap.MAP_PRIVATE) as memory, open("/proc/self/pagemap", "rb", 0) as own:
        memory.read_byte()
        address = np.frombuffer(memory, np.uint8).ctypes.data
        return int.from_bytes(os.pread(own.fileno(), 8, address // PAGE * 8), "little") & int(_FRAME)


class Pagemap:
    def __init__(self, process: Process) -> None:
        self._process = process
        try:
            self._descriptor = os.open(process.path("pagemap"), os.O_RDONLY)
        except PermissionError:
            raise NotPermitted(f"Not permitted to inspect process {process.pid}.") from None
        except (FileNotFoundError, ProcessLookupError):
            raise process.gone() from None

    def __enter__(self) -> Pagemap:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def _batches(self, start: int, end: int, anonymous: bool) -> Iterator[tuple[NDArray[np.int64], int]]:
        """The resident pages' numbers, and how many of them are private."""
        for first in range(start // PAGE, end // PAGE, _BATCH):
            data = os.pread(self._descriptor, 8 * min(_BATCH, end // PAGE - first), 8 * first)
            if not data and not self._process.alive():
                raise self._process.gone()
            entries = np.frombuffer(data, "<u8")
            resident = entries >= _PRESENT
            if not resident.any():
                continue
            if _zero_frame():
                resident &= entries & _FRAME != _zero_frame()
            if anonymous:  # the huge zero page
                resident &= entries & _FILE_OR_SHARED == 0
            yield first + np.flatnonzero(resident), int(np.count_nonzero(entries[resident] & _EXCLUSIVE))

    def anonymous_pages(self, start: int, end: int) -> Iterator[NDArray[np.int64]]:
        return (pages for pages, _ in self._batches(start, end, anonymous=True))

    def residence(self, mapping: Mapping) -> Residence:
        resident = private = 0
        if mapping.permissions[:3] != "---":  # reservations can span terabytes
            for pages, exclusive in self._batches(
                mapping.start, mapping.end, not mapping.inode and not mapping.executable
            ):
                resident += len(pages)
                private += exclusive
        return Residence(resident * PAGE, private * PAGE)
