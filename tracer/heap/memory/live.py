"""The memory of a running process. Reading it costs the process nothing but the stops for its registers."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from tracer.blind_spots import BlindSpot
from tracer.blind_spots import scan as causes
from tracer.errors import EngineUnavailable
from tracer.heap.errors import HeapUnreadable
from tracer.heap.memory.base import HiddenRoots, Memory, Segment, Source, data_segments
from tracer.heap.memory.mappings import is_shared_and_writable, may_hold_pointers
from tracer.heap.ranges import HIGHEST_ADDRESS
from tracer.symbols.files import DebugFiles
from tracer.target.maps import PAGE, Mapping
from tracer.target.memory import read_memory
from tracer.target.modules import Module
from tracer.target.process import Process
from tracer.target.ptrace import Capture, Thread, capture_threads

_log = logging.getLogger(__name__)

_PRESENT, _SWAPPED = 1 << 63, 1 << 62  # in an entry of pagemap
# The user data of an epoll registration, and the value that a POSIX timer will deliver.
_KEPT_BY_KERNEL = re.compile(rb"(?:\bdata:\s*|^signal: \d+/)([0-9a-f]+)", re.MULTILINE)
# Shared mappings are read from their files. A database maps far more than this, and keeps no pointers there.
_MOST_SHARED_BYTES = 256 << 20
_MOST_SHARED_FILES = 64  # each takes a descriptor
_LARGE_BYTES = 64 << 20  # less is read in the time that Python takes to start


def _has_idle_core() -> bool:
    running, _, _ = Path("/proc/loadavg").read_text().split()[3].partition("/")  # this thread among them
    return int(running) < len(os.sched_getaffinity(0))


class LiveMemory(Memory):
    """Good for one scan, as a context manager.

    Pages in swap are read, and so brought back, only if there are no more than `most_swap` bytes of them.
    A caller that holds all threads stopped gives them as `held_threads`.
    If someone waits for the result, a second thread helps on a large heap, where a core is idle.
    """

    def __init__(
        self,
        process: Process,
        modules: Sequence[Module],
        most_swap: float = 0,
        held_threads: Sequence[Thread] | None = None,
        is_awaited: bool = False,
    ) -> None:
        self.pid, self.modules, self.is_still = process.pid, modules, held_threads is not None
        self._process, self._held_threads = process, held_threads
        sizes = read_memory(process)
        self.private_bytes = sizes.anonymous_bytes + sizes.swap_bytes
        self.is_read_by_two_threads = is_awaited and self.private_bytes >= _LARGE_BYTES and _has_idle_core()
        self._may_swap_in = bool(most_swap) and sizes.swap_bytes <= most_swap
        self._leaves_swap = bool(sizes.swap_bytes) and not self._may_swap_in
        self._files = contextlib.ExitStack()
        self._partly_read: list[BlindSpot] = []

    def __enter__(self) -> LiveMemory:
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

    @functools.cached_property
    def debug_files(self) -> DebugFiles:
        files = DebugFiles(self._process.path("root"), (), lambda spot: _log.info("%s", spot))
        self._files.callback(files.close)
        return files

    def _open(self, path: str) -> int:
        descriptor = os.open(path, os.O_RDONLY)
        self._files.callback(os.close, descriptor)
        return descriptor

    @functools.cached_property
    def _pagemap(self) -> int:
        try:
            return self._open(self._process.path("pagemap"))
        except OSError as error:
            if not self._process.alive():
                raise self.gone() from None
            reason = f"the target's pagemap cannot be read ({error.strerror})."
            raise HeapUnreadable(causes.MEMORY_OUT_OF_REACH(reason=reason, remedy="")) from None

    def _page_entries(self, address: int, size: int) -> list[int]:
        if not 0 <= address < address + size < HIGHEST_ADDRESS:
            return []
        first = address // PAGE
        entries = os.pread(self._pagemap, 8 * ((address + size - 1) // PAGE - first + 1), 8 * first)
        return memoryview(entries).cast("Q").tolist()

    def read(self, address: int, size: int) -> bytes:
        if self._leaves_swap and any(entry & _SWAPPED for entry in self._page_entries(address, size)):
            return b""
        return self._process.read(address, size)

    def read_touched(self, address: int, size: int) -> bytes:
        wanted = _PRESENT | _SWAPPED if self._may_swap_in else _PRESENT
        entries = self._page_entries(address, size)
        if all(entry & wanted for entry in entries):
            return self._process.read(address, size)
        data = bytearray(size)
        for index, entry in enumerate(entries):
            start = max(address, (address // PAGE + index) * PAGE)
            if entry & wanted:
                part = self._process.read(start, min(address + size, start // PAGE * PAGE + PAGE) - start)
                data[start - address : start - address + len(part)] = part
        return bytes(data)

    def has_swap(self) -> bool:
        return not self._may_swap_in and bool(read_memory(self._process).swap_bytes)

    def untouched_bytes(self, address: int, size: int) -> int:
        return PAGE * sum(not entry & (_PRESENT | _SWAPPED) for entry in self._page_entries(address, size))

    def mappings(self) -> list[Mapping]:
        return self._process.maps()

    def cpu_seconds(self) -> float:
        return self._process.cpu_seconds()

    def gone(self) -> Exception:
        return self._process.gone()

    def source(self) -> Source:
        try:
            descriptor = self._process.memory_descriptor
        except EngineUnavailable as error:
            raise HeapUnreadable(causes.MEMORY_OUT_OF_REACH(reason=error, remedy=error.remedy)) from None
        return Source(descriptor, self._pagemap, self._shared_segments, self._may_swap_in)

    @functools.cached_property
    def _shared_segments(self) -> list[Segment]:
        """A page of shared memory keeps its contents when the kernel takes it out of the page table.

        Reading it through the target would fault it back in at the target's expense. Its file has it too.
        """
        shared = [
            each for each in self.mappings() if is_shared_and_writable(each) and may_hold_pointers(each)
        ]
        segments: list[Segment] = []
        room = _MOST_SHARED_BYTES
        for count, mapping in enumerate(sorted(shared, key=lambda each: each.end - each.start)):
            try:
                parts = self._parts_in_file(mapping) if count < _MOST_SHARED_FILES else None
            except OSError as error:
                _log.info("the file behind %s cannot be read: %s", mapping.path, error)
                parts = None
            size = sum(part.end - part.start for part in parts or ())
            if parts is not None and size <= room:
                segments, room = segments + parts, room - size
            elif not self._partly_read and mapping in self.mappings():
                self._partly_read.append(causes.SHARED_MAPPING_UNREAD(path=mapping.path))
        return sorted(segments)

    def _parts_in_file(self, mapping: Mapping) -> list[Segment] | None:
        path = self._process.mapped_file(mapping)
        if not stat.S_ISREG(os.stat(path).st_mode):  # a device could block, or act on being opened
            return None
        if not self._may_swap_in and _host_uses_swap() and self._has_swapped_pages(mapping):
            return None
        return list(data_segments(Segment(mapping.start, mapping.end, mapping.offset, self._open(path))))

    def _has_swapped_pages(self, mapping: Mapping) -> bool:
        """pagemap does not tell that of shared memory, so assume it of any page that is not mapped."""
        if mapping.end - mapping.start > _MOST_SHARED_BYTES:
            return True
        present = sum(
            bool(entry & _PRESENT) for entry in self._page_entries(mapping.start, mapping.end - mapping.start)
        )
        return present * PAGE < min(
            os.stat(self._process.mapped_file(mapping)).st_blocks * 512, mapping.end - mapping.start
        )

    def threads(self) -> Capture:
        if self._held_threads is not None:
            return Capture(tuple(self._held_threads), 0.0)
        return capture_threads(self._process)

    def _descriptors(self) -> Iterator[tuple[str, str]]:
        with os.scandir(self._process.path("fd")) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):  # it has just been closed
                    yield entry.name, os.readlink(entry.path)

    def hidden_roots(self) -> HiddenRoots:
        texts, unread = [], list(self._partly_read)
        interfaces = {"Linux AIO" for mapping in self.mappings() if mapping.path == "/[aio]"}
        try:
            for name, target in self._descriptors():
                if target == "anon_inode:[eventpoll]":
                    with contextlib.suppress(FileNotFoundError):
                        texts.append(self._process.read_file(f"fdinfo/{name}"))
                elif target == "anon_inode:[io_uring]":
                    interfaces.add("io_uring")
        except OSError as error:
            unread.append(self._kernel_roots_unread("target's epoll registrations", error))
        try:
            with open(self._process.path("timers"), "rb") as timers:
                texts.append(timers.read())
        except OSError as error:
            unread.append(self._kernel_roots_unread("target's POSIX timers", error))
        unread += [causes.IO_URING_UNREAD(interface=name) for name in sorted(interfaces)]
        return HiddenRoots(
            [int(word, 16) for text in texts for word in _KEPT_BY_KERNEL.findall(text)], unread
        )

    def _kernel_roots_unread(self, what: str, error: OSError) -> BlindSpot:
        if not self._process.alive():
            raise self.gone()
        return causes.KERNEL_ROOTS_UNREAD(what=what, reason=error.strerror)


def _host_uses_swap() -> bool:
    """Whether any swap device holds anything."""
    try:
        with open("/proc/swaps", "rb") as devices:
            return any(line.split()[-2] != b"0" for line in devices.read().splitlines()[1:])
    except FileNotFoundError:  # a kernel without swap
        return False
