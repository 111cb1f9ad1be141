"""Finds the separate debug files of a module. A file counts only if its build id or checksum matches."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import stat
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from tracer.blind_spots import BlindSpot
from tracer.blind_spots import names as causes
from tracer.errors import MalformedFile
from tracer.symbols.jobs.worker import Job
from tracer.symbols.root import Root
from tracer.symbols.sandbox import Sandbox
from tracer.target.elf import Elf

_SYSTEM = "/usr/lib/debug"
_LARGEST_CHECKSUMMED = 4 << 30  # a checksum reads the whole file, which the target's owner chooses
_LONGEST_LINK = 4096  # PATH_MAX
_CHUNK_BYTES = 1 << 20
# Ten minutes fetch the largest debug files, of some hundreds of MB, over a slow line.
_DOWNLOAD = Job("tracer.symbols.jobs.debuginfod", seconds=600, memory_bytes=512 << 20, keeps_user=True)


class Wanted(NamedTuple):
    path: str
    build_id: str | None
    link: str | None = None  # the file name in .gnu_debuglink
    checksum: int | None = None
    is_open: bool = False  # the file at `path`, so that only others are wanted


def _link(elf: Elf, section_name: str) -> tuple[str, bytes] | None:
    """A link to another file is its name and then, after a NUL, what identifies it."""
    if not (section := elf.section(section_name)):
        return None
    name, _, rest = elf.read_at(section.offset, min(section.file_size, _LONGEST_LINK)).partition(b"\0")
    return os.fsdecode(name), rest


def debug_file_of(elf: Elf) -> Wanted:
    name, rest = _link(elf, ".gnu_debuglink") or (None, b"")
    checksum = int.from_bytes(rest[-4:], "little") if rest else None
    return Wanted(elf.name, elf.build_id, name, checksum, is_open=True)


def supplement_of(elf: Elf) -> Wanted | None:
    """What dwz has moved into a file that several modules share."""
    link = _link(elf, ".gnu_debugaltlink")
    return link and Wanted(os.path.join(os.path.dirname(elf.name), link[0]), link[1].hex())


def has_dwarf(elf: Elf) -> bool:
    return bool(elf.section(".debug_info") or elf.section(".zdebug_info"))


def _matches(elf: Elf, wanted: Wanted) -> bool:
    if wanted.build_id:
        return elf.build_id == wanted.build_id
    if wanted.checksum is None or os.fstat(elf.stream.fileno()).st_size > _LARGEST_CHECKSUMMED:
        return False
    elf.stream.seek(0)
    checksum = 0
    while chunk := elf.stream.read(_CHUNK_BYTES):
        checksum = zlib.crc32(chunk, checksum)
    return checksum == wanted.checksum


def _files_under(top: str) -> Iterator[str]:
    yield top  # it may be a file
    for directory, _, names in os.walk(top):
        # A build tree's objects have no build id, and thousands of sections.
        yield from (os.path.join(directory, name) for name in names if not name.endswith((".o", ".dwo")))


def _by_build_id(directories: Sequence[str]) -> dict[str | None, list[str]]:
    """The ELF files there, whatever they are called. Those with DWARF come first."""
    found: dict[str | None, list[str]] = defaultdict(list)
    for path in chain.from_iterable(map(_files_under, directories)):
        with contextlib.suppress(OSError, MalformedFile):
            if stat.S_ISREG((status := os.stat(path)).st_mode) and status.st_size:
                with open(path, "rb", buffering=0) as stream:
                    namesakes = found[(elf := Elf(stream, path)).build_id]
                    namesakes.insert(0 if has_dwarf(elf) else len(namesakes), path)
    return found


class DebugFiles:
    """Looks in the target's `root`, on the host and in the user's `directories`."""

    def __init__(
        self, root: str | None, directories: Sequence[str], complain: Callable[[BlindSpot], None]
    ) -> None:
        self._host = Root("/")
        self._roots = [self._host]
        self._directories = [os.path.abspath(directory) for directory in directories]
        self._complain = complain
        self._downloads: dict[str, str | None] = {}
        if root:
            try:
                self._roots.insert(0, Root(root))
            except OSError as error:
                complain(causes.DEBUG_ROOT_UNREADABLE(reason=error.strerror))

    def close(self) -> None:
        for root in self._roots:
            root.close()

    @functools.cached_property
    def offered(self) -> dict[str | None, list[str]]:
        """The files that the user gave, by build id."""
        return _by_build_id(self._directories)

    def _places(self, wanted: Wanted) -> Iterator[tuple[Root, str, bool]]:
        """Where to look, and whether only the wanted file belongs there."""
        if (build_id := wanted.build_id) and re.fullmatch("[0-9a-f]+", build_id):
            for root in self._roots:
                yield root, f"{_SYSTEM}/.build-id/{build_id[:2]}/{build_id[2:]}.debug", True
            for path in self.offered.get(build_id, ()):
                yield self._host, path, True
        root = self._roots[0]
        path = root.inside(wanted.path)
        if wanted.link:
            directory = os.path.dirname(path)
            for place in (directory, f"{directory}/.debug", _SYSTEM + directory):
                yield root, f"{place}/{wanted.link}", wanted.link != os.path.basename(path)
        if not wanted.is_open:
            yield root, path, False

    def _open(self, root: Root, path: str, wanted: Wanted, expected: bool) -> Iterator[Elf]:
        try:
            stream = root.open(path)
        except (FileNotFoundError, NotADirectoryError, ValueError):  # most places that are tried have no file
            return
        except OSError as error:
            if isinstance(error, PermissionError) and root is not self._host:
                return  # a user's FUSE mount does not even tell root whether there is such a file
            if expected and error.errno != errno.EINVAL:  # that one is for an empty file, or a device
                self._complain(
                    causes.DEBUG_FILE_UNUSABLE(path=wanted.path, reason=f"{path}: {error.strerror}.")
                )
            return
        with stream:
            try:
                if not _matches(elf := Elf(stream, path), wanted):
                    raise MalformedFile(f"{path} belongs to another build.")
            except MalformedFile as error:
                if expected:
                    self._complain(causes.DEBUG_FILE_UNUSABLE(path=wanted.path, reason=error))
                return
            yield elf

    def _download(self, wanted: Wanted, sandbox: Sandbox) -> str | None:
        if not wanted.build_id or not os.environ.get("DEBUGINFOD_URLS", "").strip():
            return None
        if wanted.build_id not in self._downloads:
            [(path, error)] = sandbox.ask(_DOWNLOAD, [wanted.build_id]) or [(None, errno.ETIMEDOUT)]
            self._downloads[wanted.build_id] = path
            if error not in (0, errno.ENOENT):
                self._complain(causes.DEBUGINFOD_FAILED(reason=os.strerror(error)))
        return self._downloads[wanted.build_id]

    def find(self, wanted: Wanted, downloader: Sandbox | None = None) -> Iterator[Elf]:
        """Matching files, each open until the next is asked for. The network is tried last."""
        for root, path, expected in self._places(wanted):
            yield from self._open(root, path, wanted, expected)
        if downloader and (fetched := self._download(wanted, downloader)):
            with contextlib.suppress(OSError):
                yield from self._open(self._host, os.path.abspath(fetched), wanted, True)
