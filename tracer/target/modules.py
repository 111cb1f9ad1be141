"""The ELF files that a process has loaded."""

from __future__ import annotations

import io
import os
import stat
from dataclasses import dataclass
from typing import BinaryIO

from tracer.errors import MalformedFile
from tracer.target.elf import Elf
from tracer.target.maps import GATE_PATH, PAGE, Mapping
from tracer.target.process import Process


@dataclass(frozen=True, eq=False)
class Module:
    """Holds its file open, so frames can be named after an upgrade, a dlclose or the target's exit."""

    code: Mapping  # its first executable mapping
    elf: Elf
    bias: int  # address in the process minus address in the file
    build_id: str | None

    @property
    def path(self) -> str:
        return self.code.path

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def start(self) -> int:
        return self.bias + min(load.address for load in self.elf.loads)

    @property
    def end(self) -> int:
        return self.bias + max(load.address + load.memory_size for load in self.elf.loads)

    @property
    def open_path(self) -> str | None:
        """A path by which this process and its helpers reach the file. The vDSO has none."""
        return f"/proc/{os.getpid()}/fd/{self.elf.stream.fileno()}" if self.code.inode else None


def _open_regular(path: str) -> BinaryIO:
    # Look before opening: a mapped device could block, or act on being opened.
    handle = os.open(path, os.O_PATH)
    try:
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            raise OSError("not a regular file")
        return open(f"/proc/self/fd/{handle}", "rb", buffering=0)
    finally:
        os.close(handle)


def open_module(process: Process, code: Mapping) -> Module:
    stream: BinaryIO
    if code.path == "[vdso]":
        stream = io.BytesIO(process.read(code.start, code.end - code.start))
    else:
        try:
            stream = _open_regular(process.mapped_file(code))
        except OSError as error:
            raise MalformedFile(f"{code.path} cannot be read ({error.strerror or error}).") from None
    try:
        elf = Elf(stream, code.path)
        for load in elf.loads:
            if load.executable and load.offset // PAGE * PAGE <= code.offset < load.offset + load.file_size:
                bias = code.start - code.offset + load.offset - load.address
                return Module(code, elf, bias, elf.build_id)
        raise MalformedFile(f"{code.path} is not mapped as its headers say.")
    except MalformedFile:
        stream.close()
        raise


class Modules:
    """Follows loads and unloads from outside."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._known: dict[Mapping, Module | None] = {}
        self.loaded: list[Module] = []  # by address
        self.unreadable: dict[str, str] = {}  # why, by path
        self.refresh()

    def refresh(self) -> bool:
        """Whether the list has changed."""
        known: dict[Mapping, Module | None] = {}
        loaded: list[Module] = []
        for code in self._process.executable_maps():
            if code.path == GATE_PATH or not (code.inode or code.path == "[vdso]"):
                continue
            if loaded and code.inode == loaded[-1].code.inode and code.start < loaded[-1].end:
                continue
            module = known[code] = self._known[code] if code in self._known else self._open(code)
            if module:
                loaded.append(module)
        changed = loaded != self.loaded
        self._known, self.loaded = known, loaded
        return changed

    def _open(self, code: Mapping) -> Module | None:
        try:
            return open_module(self._process, code)
        except MalformedFile as error:
            if code in self._process.executable_maps():  # or else a dlopen or dlclose was under way
                self.unreadable[code.path] = str(error)
            return None

    def at(self, address: int) -> Module | None:
        return next((module for module in self.loaded if module.start <= address < module.end), None)
