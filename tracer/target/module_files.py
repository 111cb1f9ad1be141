"""Opens the ELF files that a process has mapped, without keeping their space on its disk.

Frames are named later than they are recorded, so a module's contents must outlast its dlclose. But an open
file keeps its blocks after it is deleted, and a program that unpacks, loads and deletes a plugin would fill
its disk. So leaktop holds a file only while the target has it mapped, and otherwise keeps a copy in its own
memory.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import resource
import stat
import weakref
from collections.abc import Collection, Hashable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tracer.errors import MalformedFile
from tracer.target.elf import Elf, stamp_of
from tracer.target.fuse import copy_as_its_user
from tracer.target.memory_file import memory_file
from tracer.target.process import Process

_log = logging.getLogger(__name__)
_SPARE_DESCRIPTORS = 200  # for all else that leaktop opens
# A file that is loaded during the run is copied at once, as the target may delete or overwrite it before
# leaktop looks again. So is any file on a disk that is nearly full. But most such files stay, so this is done
# only while it is cheap.
_LARGEST_EARLY_COPY, _ROOM_FOR_EARLY_COPIES = 16 << 20, 32 << 20
_NEARLY_FULL_BYTES = 256 << 20  # many times what can be unloaded between two looks
_ROOM_FOR_COPIES = 256 << 20  # beyond it, an unloaded module's frames that are still unnamed stay so
MOST_SHARED_FILES = 512  # a large Python program loads some hundreds


class _Opened(NamedTuple):
    elf: Elf
    stamp: tuple[int, ...]
    written_at: int


def _is_same_build(old: Elf, new: Elf, was_written: bool) -> bool:
    """Of two readings of one inode. An upgrade or a `touch` changes its times, and leaves it the same."""
    return (old.head, old.size) == (new.head, new.size) and (bool(new.build_id) or not was_written)


def _is_nearly_full(descriptor: int) -> bool:
    """Of the file system that it is on. One that has no size, or is read-only, cannot fill up."""
    disk = os.fstatvfs(descriptor)
    can_fill = disk.f_blocks and not disk.f_flag & os.ST_RDONLY
    return bool(can_fill) and disk.f_bavail * disk.f_frsize < _NEARLY_FULL_BYTES


class UsersFiles:
    """Copies of the files that a user's FUSE mount keeps from root. Each is made once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Elf | OSError] = {}
        self._room = _ROOM_FOR_COPIES
        self._stall: TimeoutError | None = None  # after one, no other file is waited for

    def open(self, process: Process, path: str, name: str) -> Elf:
        handle = os.open(path, os.O_PATH)
        try:
            # Even stat is refused. This text has the mount's number and, from Linux 5.14, the inode's.
            key = os.readlink(path), Path(f"/proc/self/fdinfo/{handle}").read_bytes()
            if key not in self._known:
                self._known[key] = self._stall or self._copy(process, handle, name)
        finally:
            os.close(handle)
        if isinstance(known := self._known[key], OSError):
            raise OSError(str(known))
        return known

    def _copy(self, process: Process, handle: int, name: str) -> Elf | OSError:
        try:
            copy = copy_as_its_user(process, handle, self._room)
        except OSError as error:
            self._stall = error if isinstance(error, TimeoutError) else None
            return error
        self._room -= copy.tell()
        with contextlib.ExitStack() as unless_kept:
            weakref.finalize(elf := Elf(unless_kept.enter_context(copy), name), copy.close)
            unless_kept.pop_all()
        return elf


@contextlib.contextmanager
def _regular_file(path: str) -> Iterator[tuple[int, os.stat_result]]:
    """A handle through which it can be opened. A mapped device could block, or act on being opened."""
    handle = os.open(path, os.O_PATH)
    try:
        if not stat.S_ISREG((status := os.fstat(handle)).st_mode):
            raise OSError("not a regular file")
        yield handle, status
    finally:
        os.close(handle)


class SharedFiles:
    """For the many short processes of a check, which mostly load the same files. Each is parsed once.

    Only the latest are remembered. Any other is closed when the last of its users has gone.
    """

    def __init__(self) -> None:
        self._latest: dict[Hashable, Elf] = {}

    def open(self, path: str, name: str, late: bool) -> Elf:
        with _regular_file(path) as (handle, status), contextlib.ExitStack() as unless_kept:
            if not (elf := self._latest.pop(stamp := stamp_of(status), None)):
                stream = unless_kept.enter_context(open(f"/proc/self/fd/{handle}", "rb", buffering=0))
                weakref.finalize(elf := Elf(stream, name), stream.close)
                unless_kept.pop_all()
        self._latest[stamp] = elf
        if len(self._latest) > MOST_SHARED_FILES:
            del self._latest[next(iter(self._latest))]
        return elf

    def let_go(self, mapped: Collection[Elf]) -> None:
        """Another process may be about to load them."""


class ModuleFiles:
    """Opens each file once, however often the target loads it."""

    def __init__(self) -> None:
        self._by_inode: dict[Hashable, _Opened] = {}
        self._by_content: dict[bytes, Elf] = {}
        self._originals: dict[Elf, Hashable] = {}  # those that read the target's own file
        self._copied_bytes = 0
        self._opened = 0

    def open(self, path: str, name: str, late: bool) -> Elf:
        """`late` tells that it was loaded during the run. Raises OSError and MalformedFile."""
        with _regular_file(path) as (handle, status):
            inode, stamp = (status.st_dev, status.st_ino), stamp_of(status)
            known = self._by_inode.get(inode)
            if known and known.stamp == stamp:
                return known.elf
            with contextlib.ExitStack() as unless_kept:
                elf = Elf(unless_kept.enter_context(self._reopen(handle)), name)
                is_same = known and _is_same_build(known.elf, elf, known.written_at != status.st_mtime_ns)
                kept = known.elf if known and is_same else self._keep(elf, inode, late)
                if kept is elf:
                    unless_kept.pop_all()
            self._by_inode[inode] = _Opened(kept, stamp, status.st_mtime_ns)
            return kept

    def _reopen(self, handle: int) -> BinaryIO:
        if self._opened + _SPARE_DESCRIPTORS >= resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
            raise OSError("leaktop has too many files open; raise `ulimit -n`")
        return open(f"/proc/self/fd/{handle}", "rb", buffering=0)

    def _keep(self, elf: Elf, inode: Hashable, late: bool) -> Elf:
        """Gives an earlier one instead if that has the same contents."""
        is_wanted = elf.size <= _LARGEST_EARLY_COPY and (late or _is_nearly_full(elf.stream.fileno()))
        content = elf.read_at(0, elf.size) if is_wanted else b""
        # A program that reloads a plugin makes the same file again and again.
        if known := self._by_content.get(digest := hashlib.sha256(content).digest()):
            return known
        if content and self._copied_bytes + elf.size <= _ROOM_FOR_EARLY_COPIES:
            self._replace(elf, elf.size)
            self._by_content[digest] = elf
        else:
            self._originals[elf] = inode
        self._opened += 1
        return elf

    def _replace(self, elf: Elf, size: int) -> None:
        """Puts a copy behind the file's descriptor, from which other threads may be reading."""
        with memory_file("leaktop-module") as copy:
            copied = 0
            while sent := os.sendfile(copy.fileno(), elf.stream.fileno(), copied, size - copied):
                copied += sent
            elf.require_intact()
            os.dup2(copy.fileno(), elf.stream.fileno(), inheritable=False)
        self._copied_bytes += copied

    def let_go(self, mapped: Collection[Elf]) -> None:
        """Closes the target's files, except those that it still has mapped."""
        for elf in [elf for elf in self._originals if elf not in mapped]:
            inode = self._originals.pop(elf)
            if elf.stream.closed:
                continue
            size = os.fstat(elf.stream.fileno()).st_size
            try:
                if self._copied_bytes + size > _ROOM_FOR_COPIES:
                    raise OSError("there is no room for a copy")
                self._replace(elf, size)
            except (OSError, MalformedFile) as error:
                _log.info("%s is unloaded, and its names are lost: %s", elf.name, error)
                with open(os.devnull, "rb") as nothing:
                    os.dup2(nothing.fileno(), elf.stream.fileno(), inheritable=False)
                if inode in self._by_inode and self._by_inode[inode].elf is elf:
                    del self._by_inode[inode]
