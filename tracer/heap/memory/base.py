"""What a scan needs to know of the memory that it reads. None of it is trusted."""

from __future__ import annotations

import abc
import errno
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tracer.blind_spots import BlindSpot
from tracer.symbols.files import DebugFiles
from tracer.target.maps import PAGE, Mapping
from tracer.target.modules import Module, module_at
from tracer.target.ptrace import Capture


class Segment(NamedTuple):
    """Addresses whose contents are in a file. It mirrors `struct segment` of native/heap/memory.h."""

    start: int
    end: int
    offset: int
    descriptor: int


class Source(NamedTuple):
    """Where the bulk reads come from."""

    process: int  # the descriptors of /proc/PID/mem and pagemap; -1 for a core
    pagemap: int
    segments: Sequence[Segment]  # sorted
    may_swap_in: bool


class HiddenRoots(NamedTuple):
    """What holds blocks outside the target's own pages."""

    words: Sequence[int]  # left with the kernel
    unread: Sequence[BlindSpot]  # why there may be more


class Memory(abc.ABC):
    pid: int
    modules: Sequence[Module]
    is_still: bool  # nothing changes while it is read, so one look is enough
    private_bytes: int  # about how much there is to read
    blind_spots: tuple[BlindSpot, ...] = ()
    is_read_by_two_threads = False

    @property
    @abc.abstractmethod
    def debug_files(self) -> DebugFiles:
        """Where the modules' separate debug files are found."""

    @abc.abstractmethod
    def read(self, address: int, size: int) -> bytes:
        """Short or empty where it cannot be read."""

    @abc.abstractmethod
    def read_touched(self, address: int, size: int) -> bytes:
        """For an address that is only a guess: a page that the target has not touched is not faulted in."""

    @abc.abstractmethod
    def mappings(self) -> list[Mapping]: ...

    @abc.abstractmethod
    def source(self) -> Source:
        """Raises HeapUnreadable. The descriptors stay this object's."""

    @abc.abstractmethod
    def threads(self) -> Capture: ...

    @abc.abstractmethod
    def hidden_roots(self) -> HiddenRoots: ...

    @abc.abstractmethod
    def cpu_seconds(self) -> float: ...

    @abc.abstractmethod
    def gone(self) -> Exception:
        """The error to raise when the memory has vanished."""

    def has_swap(self) -> bool:
        """Whether some of it may be passed over for being in swap."""
        return False

    def untouched_bytes(self, address: int, size: int) -> int:
        """Of the pages in that range, those that the target has never used. 0 if that is not known."""
        return 0

    def word(self, address: int) -> int:
        """0 where it cannot be read."""
        data = self.read(address, 8)
        return int.from_bytes(data, "little") if len(data) == 8 else 0

    @functools.cached_property
    def _module_of_page(self) -> Callable[[int], Module | None]:
        """Thousands of roots lie in a few pages, and a program may have hundreds of modules."""
        return functools.cache(lambda page: module_at(self.modules, page * PAGE))

    def module_at(self, address: int) -> Module | None:
        return self._module_of_page(address // PAGE)


def data_segments(whole: Segment) -> Iterator[Segment]:
    """The parts of a segment that are not holes in its file. A hole is all zeros, and can span terabytes."""
    position, end = whole.offset, whole.offset + whole.end - whole.start
    while position < end:
        try:
            data = os.lseek(whole.descriptor, position, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # there is no more data
                return
            raise
        hole = os.lseek(whole.descriptor, data, os.SEEK_HOLE)
        first = max(position, data - (data - whole.offset) % PAGE)
        position = min(end, hole + (whole.offset - hole) % PAGE)
        if first < position:
            start = whole.start + first - whole.offset
            yield Segment(start, start + position - first, first, whole.descriptor)
