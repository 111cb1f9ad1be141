"""The ELF files that a process has loaded."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import resource
import stat
import time
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace

from tracer.errors import MalformedFile, TargetGone
from tracer.pace import Pace
from tracer.target.elf import Elf, Segment
from tracer.target.maps import GATE_PATH, PAGE, Mapping
from tracer.target.process import Process

_SPARE_DESCRIPTORS = 200
_MOST_UNREADABLE = 50
_LOADING_SECONDS = 0.15  # the loader reserves a library's whole range first, and then maps its code
_LOOKING_SHARE = 0.0005  # of a core


@dataclass(frozen=True, eq=False)
class Module:
    """Holds its file open, so frames can be named after an upgrade, a dlclose or the target's exit."""

    code: Mapping  # its first executable mapping
    elf: Elf
    bias: int  # address in the process minus address in the file
    build_id: str | None
    whole: bool = True  # or else only this code is mapped, as V8 does with a second copy of its builtins

    @property
    def path(self) -> str:
        return self.code.path

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @functools.cached_property
    def start(self) -> int:
        return self.bias + min(load.address for load in self.elf.loads) if self.whole else self.code.start

    @functools.cached_property
    def end(self) -> int:
        if not self.whole:
            return self.code.end
        return self.bias + max(load.address + load.memory_size for load in self.elf.loads)

    @functools.cached_property
    def spans(self) -> list[tuple[int, int]]:
        """Its own pages. Other files land in the holes that the kernel leaves in a program or loader."""
        return self._pages(self.elf.loads)

    @functools.cached_property
    def code_spans(self) -> list[tuple[int, int]]:
        return self._pages(load for load in self.elf.loads if load.executable)

    def _pages(self, loads: Iterable[Segment]) -> list[tuple[int, int]]:
        if not self.whole:
            return [(self.code.start, self.code.end)]
        starts = ((self.bias + load.address, load.memory_size) for load in loads)
        return [(start // PAGE * PAGE, -(-(start + size) // PAGE) * PAGE) for start, size in starts]

    def holds(self, address: int) -> bool:
        return self.start <= address < self.end and any(start <= address < end for start, end in self.spans)

    @property
    def open_path(self) -> str | None:
        """A path by which this process and its helpers reach the file. The vDSO has none."""
        return f"/proc/{os.getpid()}/fd/{self.elf.stream.fileno()}" if self.code.inode else None


def _place(elf: Elf, code: Mapping) -> Module:
    for load in elf.loads:
        if load.executable and load.offset // PAGE * PAGE <= code.offset < load.offset + load.file_size:
            return Module(code, elf, code.start - code.offset + load.offset - load.address, elf.build_id)
    raise MalformedFile(f"{code.path} is not mapped as its headers say.")


class _Files:
    """Opens each file once, however often the target loads it."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._elves: dict[Hashable, Elf] = {}
        self._modules: dict[tuple[Elf, Mapping], Module] = {}

    def _elf(self, handle: int, name: str) -> Elf:
        status = os.fstat(handle)
        if not stat.S_ISREG(status.st_mode):  # a mapped device could block, or act on being opened
            raise OSError("not a regular file")
        key = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
        if key not in self._elves:
            if len(self._elves) + _SPARE_DESCRIPTORS >= resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
                raise OSError("leaktop has too many files open; raise `ulimit -n`")
            with contextlib.ExitStack() as on_failure:
                stream = on_failure.enter_context(open(f"/proc/self/fd/{handle}", "rb", buffering=0))
                self._elves[key] = Elf(stream, name)
                on_failure.pop_all()
        return self._elves[key]

    def _is_whole(self, module: Module) -> bool:
        start, inode = module.start // PAGE * PAGE, module.code.inode
        if self._process.read(start, 4) == b"\x7fELF":
            return True
        maps = self._process.maps()  # its memory may be out of reach, or it has just been unloaded
        return module.code not in maps or any((each.start, each.inode) == (start, inode) for each in maps)

    def module(self, code: Mapping) -> Module:
        if code.path == "[vdso]":
            return _place(
                Elf(io.BytesIO(self._process.read(code.start, code.end - code.start)), code.path), code
            )
        try:
            handle = os.open(self._process.mapped_file(code), os.O_PATH)
            try:
                elf = self._elf(handle, code.path)
            finally:
                os.close(handle)
        except OSError as error:
            raise MalformedFile(f"{code.path} cannot be read ({error.strerror or error}).") from None
        if (elf, code) not in self._modules:
            module = _place(elf, code)
            self._modules[elf, code] = module if self._is_whole(module) else replace(module, whole=False)
        return self._modules[elf, code]


class Modules:
    """Follows loads and unloads from outside."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._files = _Files(process)
        self._known: dict[Mapping, Module | None] = {}
        self.loaded: list[Module] = []  # by address
        self.unreadable: dict[str, str] = {}  # why, by path
        self.visitors: set[Module] = set()  # loaded since the first look, and unloaded again
        self._first: set[Module] = set()
        self._virtual_size = 0  # at the last look, in pages
        self.resized_at = 0.0  # when a look last found another size
        self._looking, self._code_size = Pace(_LOOKING_SHARE, shortest=1), b""
        self._fresh: tuple[bytes, list[Module | None]] = b"", []  # since the last refresh, at this code size
        self.refresh()
        self._first.update(self.loaded)

    @property
    def late(self) -> set[Module]:
        """Loaded since the first look, and still there."""
        return set(self.loaded) - self._first

    def _read_code_size(self) -> bytes:
        return self._process.read_file("status").partition(b"VmLib:")[2][:16]

    def follow(self) -> bool:
        """As `refresh`, but cheap enough to call ten times a second."""
        before, virtual_size = self._code_size, self._process.virtual_pages()
        if virtual_size != self._virtual_size:
            self.resized_at = time.monotonic()
        self._virtual_size = virtual_size
        if time.monotonic() < self.resized_at + _LOADING_SECONDS:
            self._code_size = self._read_code_size()
        if self._code_size == before and not self._looking.due:  # a library may replace one of the same size
            return False
        with self._looking.working():
            return self.refresh()

    def refresh(self) -> bool:
        """Whether the list has changed."""
        known: dict[Mapping, Module | None] = {}
        loaded: list[Module] = []
        for code in self._process.executable_maps():
            # The vDSO has no file, and Yama can put the target's memory out of reach.
            readable = code.inode or (code.path == "[vdso]" and self._process.read(code.start, 1))
            if code.path == GATE_PATH or not readable:
                continue
            if loaded and code.inode == loaded[-1].code.inode and code.start < loaded[-1].end:
                continue
            module = known[code] = self._known[code] if code in self._known else self._open(code)
            if module:
                loaded.append(module)
        changed = loaded != self.loaded
        if changed and loaded:
            self.visitors |= set(self.loaded) - set(loaded) - self._first
        self._known, self.loaded = known, loaded
        self._fresh = b"", []
        return changed

    def _open(self, code: Mapping) -> Module | None:
        try:
            return self._files.module(code)
        except MalformedFile as error:
            if len(self.unreadable) >= _MOST_UNREADABLE:
                self.unreadable[""] = "At least one more file cannot be read."
            elif code in self._process.executable_maps():  # or else a dlopen or dlclose was under way
                self.unreadable[code.path] = str(error)
            return None

    def at(self, address: int) -> Module | None:
        return next((module for module in self.loaded if module.holds(address)), None)

    def just_loaded_at(self, address: int) -> Module | None:
        """One that has come since the last look. The next look finds the same object."""
        try:
            size = self._read_code_size()
            if size != self._fresh[0]:  # or else generated code would have the map read for each frame
                maps = [code for code in self._process.executable_maps() if code not in self._known]
                files = [code for code in maps if code.inode and code.path != GATE_PATH]
                self._fresh = size, list(map(self._open, files))
        except TargetGone:
            return None
        return next((new for new in self._fresh[1] if new and new.code.start <= address < new.code.end), None)
