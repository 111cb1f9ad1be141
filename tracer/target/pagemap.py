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
from tracer.target.memory import sizes
from tracer.target.process import Process

# The bits of an entry of pagemap, which has one for each page.
_ENTRY_BYTES = 8
_PRESENT, _FILE_OR_SHARED, _EXCLUSIVE = (np.uint64(1 << bit) for bit in (63, 61, 56))
_FRAME = np.uint64((1 << 55) - 1)
_BATCH = 1 << 16  # pages: half a MB of entries for 256 MB of addresses
_COUNTED_IN_A_BATCH = 64  # shared pages whose users are counted, since each takes a system call
_MOST_ROLLED_UP = 256 << 20  # resident bytes; the lock is then held for a few milliseconds


class Sharing(NamedTuple):
    private_bytes: int  # resident, and mapped by no other process
    proportional_bytes: int | None  # each shared page divided among those that map it


@functools.cache
def _zero_frame() -> int:
    """The page that stands for all memory that was read but never written. Only root sees frames."""
    with mmap.mmap(-1, PAGE, mmap.MAP_PRIVATE) as memory, open("/proc/self/pagemap", "rb", 0) as own:
        memory.read_byte()
        address = np.frombuffer(memory, np.uint8).ctypes.data
        entry = os.pread(own.fileno(), _ENTRY_BYTES, address // PAGE * _ENTRY_BYTES)
        return int.from_bytes(entry, "little") & int(_FRAME)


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

    def _batches(
        self, start: int, end: int, anonymous: bool
    ) -> Iterator[tuple[NDArray[np.int64], NDArray[np.uint64]]]:
        """The numbers and the entries of the resident pages."""
        for first in range(start // PAGE, end // PAGE, _BATCH):
            count = min(_BATCH, end // PAGE - first)
            data = os.pread(self._descriptor, _ENTRY_BYTES * count, _ENTRY_BYTES * first)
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
            yield first + np.flatnonzero(resident), entries[resident]

    def anonymous_pages(self, start: int, end: int) -> Iterator[NDArray[np.int64]]:
        return (pages for pages, _ in self._batches(start, end, anonymous=True))

    def anonymous_bytes(self, start: int, end: int) -> int:
        return PAGE * sum(map(len, self.anonymous_pages(start, end)))

    def entries(self, mapping: Mapping) -> Iterator[NDArray[np.uint64]]:
        """Of its resident pages."""
        if mapping.permissions[:3] != "---":  # reservations can span terabytes
            anonymous = not mapping.inode and not mapping.executable
            yield from (entries for _, entries in self._batches(mapping.start, mapping.end, anonymous))

    def resident_bytes(self, mapping: Mapping) -> int:
        return PAGE * sum(map(len, self.entries(mapping)))


def _own_share(shared: NDArray[np.uint64]) -> float | None:
    """How many of these pages fall to one of the processes that map them, from an even sample."""
    if not len(shared):
        return 0
    frames = (shared[:: -(-len(shared) // _COUNTED_IN_A_BATCH)] & _FRAME).tolist()
    try:
        with open("/proc/kpagecount", "rb", 0) as file:
            counts = [int.from_bytes(os.pread(file.fileno(), 8, 8 * frame), "little") for frame in frames]
    except OSError:
        return None
    return len(shared) * sum(1 / max(count, 1) for count in counts) / len(counts) if any(counts) else None


def shares_its_shared_memory(process: Process) -> bool:
    """Whether another process maps most of what is resident in its shared mappings."""
    resident = alone = 0
    with Pagemap(process) as pagemap:
        for mapping in process.maps():
            for entries in pagemap.entries(mapping) if mapping.permissions[3] == "s" else ():
                resident += len(entries)
                alone += int(np.count_nonzero(entries & _EXCLUSIVE))
    return 2 * alone < resident


def read_sharing(process: Process, resident_bytes: int) -> Sharing:
    """The kernel's exact figures for a small process. A large one would wait too long for those."""
    if resident_bytes <= _MOST_ROLLED_UP:
        try:
            rollup = sizes(process.read_file("smaps_rollup"))
        except ProcessLookupError:  # it has just called exec
            raise process.gone() from None
        return Sharing(rollup["Private_Clean"] + rollup["Private_Dirty"], rollup["Pss"])
    private, share, counted = 0, 0.0, True
    with Pagemap(process) as pagemap:
        for mapping in process.maps():
            for entries in pagemap.entries(mapping):
                shared = entries[entries & _EXCLUSIVE == 0]
                private += len(entries) - len(shared)
                own = _own_share(shared)
                share, counted = share + (own or 0), counted and own is not None
    return Sharing(private * PAGE, round(private + share) * PAGE if counted else None)
