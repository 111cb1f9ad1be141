"""The ELF files that a process has loaded."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from tracer.errors import MalformedFile, TargetGone
from tracer.pace import Pace
from tracer.target.elf import Elf, Segment
from tracer.target.link_list import Link, LinkList, debug_address, read_link_list
from tracer.target.maps import GATE_PATH, PAGE, Mapping, round_up
from tracer.target.module_files import ModuleFiles, SharedFiles, UsersFiles
from tracer.target.process import AT_ENTRY, Process

_log = logging.getLogger(__name__)
_MOST_UNREADABLE = 50  # each is a blind spot, and nobody reads more
_LOADING_SECONDS = 0.15  # the loader reserves a library's whole range first, and then maps its code
_LOOKING_SHARE = 0.0005  # of a core


@dataclass(frozen=True, eq=False)
class Module:
    """Keeps its file's contents, so frames can be named after an upgrade, a dlclose or the target's exit."""

    code: Mapping  # its first executable mapping, as the loader made it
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
        return [(start // PAGE * PAGE, round_up(start + size)) for start, size in starts]

    def holds(self, address: int) -> bool:
        return self.start <= address < self.end and any(start <= address < end for start, end in self.spans)


def module_at(modules: Iterable[Module], address: int) -> Module | None:
    return next((module for module in modules if module.holds(address)), None)


def _place(elf: Elf, code: Mapping) -> Module:
    for load in elf.loads:
        if load.executable and load.offset // PAGE * PAGE <= code.offset < load.offset + load.file_size:
            return Module(code, elf, code.start - code.offset + load.offset - load.address, elf.build_id)
    raise MalformedFile(f"{code.path} is not mapped as its headers say.")


def code_as_loaded(elf: Elf, bias: int, file: Mapping) -> Mapping:
    """The mapping that the loader made of a file's code, before the program put another in its place."""
    for load in elf.loads:
        if load.executable:
            start, end = bias + load.address, bias + load.address + load.file_size
            span = start // PAGE * PAGE, round_up(end)
            return Mapping(*span, "r-xp", load.offset // PAGE * PAGE, file.device, file.inode, file.path)
    raise MalformedFile(f"{file.path} has no code.")


@functools.lru_cache(1)
def _parse_vdso(image: bytes) -> Elf:
    """Every process has the same one."""
    return Elf(io.BytesIO(image), "[vdso]")


def entry_point(process: Process) -> int:
    """Of the program that the kernel executed."""
    return process.auxiliary_vector().get(AT_ENTRY, 0)


def find_link_list(process: Process, modules: Iterable[Module]) -> LinkList | None:
    """None for a static program, and before the loader has started."""
    for module in modules:
        section = module.elf.segment("PT_DYNAMIC")
        if section and (
            address := debug_address(process, module.bias + section.address, section.memory_size)
        ):
            return read_link_list(process, address)
    return None


class Modules:
    """Follows loads and unloads from outside.

    Most modules are found by the mapping of their code. Some programs copy their code onto huge pages, and
    then no mapping of it names a file. Those are found through the loader's list.
    """

    def __init__(self, process: Process, files: ModuleFiles | SharedFiles | None = None) -> None:
        self._process = process
        self._users_files = UsersFiles()
        self._files = files or ModuleFiles()
        self._modules: dict[tuple[Elf, Mapping], Module] = {}
        self._known: dict[Mapping, Module | None] = {}  # by executable mapping
        self.loaded: list[Module] = []  # by address
        self.lasting: set[Module] = set()  # of those, some that can never be unloaded
        self.later_links = 0  # where the loader's list goes on to the others, if that is known
        self.unreadable: dict[str, str] = {}  # why, by path
        self.visitors: set[Module] = set()  # loaded since the first look, and unloaded again
        self._first: set[Module] = set()
        self._virtual_size = 0  # at the last look, in pages
        self.resized_at = 0.0  # when a look last found another size
        self._looking, self._code_size = Pace(_LOOKING_SHARE, shortest=1), b""
        self.refresh()
        self._first.update(self.loaded)

    @property
    def late(self) -> set[Module]:
        """Loaded since the first look, and still there."""
        return set(self.loaded) - self._first

    def _read_code_size(self) -> bytes:
        return self._process.read_file("status").partition(b"VmLib:")[2][:16]

    def follow(self) -> bool:
        """As `refresh`, but cheap enough to call ten times a second.

        It goes from the cheapest figure to the dearest. Only after the virtual size has changed is the size
        of the libraries' code read, and only if that has changed too, or a look is due anyway, the maps.
        """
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
        """Reads the executable mappings again, and gives whether the list has changed.

        A module's first executable mapping stands for it, and further ones within it are passed over. New
        code that belongs to no file may be a module's that was moved, which the loader's list then tells.
        """
        known: dict[Mapping, Module | None] = {}
        last: Module | None = None
        for code in self._process.executable_maps():
            if last and code.start < last.end and (code.inode == last.code.inode or last.holds(code.start)):
                continue
            module = known[code] = self._current(code)
            last = module or last
        if unexplained := [code for code in known if not known[code] and code not in self._known]:
            self._find_moved(unexplained, known)
        loaded = sorted(set(filter(None, known.values())), key=lambda module: module.code.start)
        changed = loaded != self.loaded
        if changed and loaded:
            self.visitors |= set(self.loaded) - set(loaded) - self._first
        self._known, self.loaded = known, loaded
        if changed or not self.later_links:
            self._find_lasting()
        if loaded:  # a process that is exiting has none, and the run is about to end
            self._files.let_go({module.elf for module in loaded})
        return changed

    def _find_lasting(self) -> None:
        link_list = find_link_list(self._process, self.loaded)
        links = link_list.lasting if link_list else []
        addresses = [entry_point(self._process), *(link.dynamic_section for link in links)]
        self.lasting = set(filter(None, map(self.at, addresses)))
        self.later_links = links[-1].next_at if links else 0

    def _current(self, code: Mapping) -> Module | None:
        """A plugin that is unloaded, overwritten and loaded again has the very same line in the maps."""
        if code not in self._known:
            return self._open(code)
        known = self._known[code]
        if known and known.code == code and code.inode and known not in self.lasting:
            with contextlib.suppress(MalformedFile):  # it has just been unloaded, as the next look will find
                return self._module(self._elf(self._process.mapped_file(code), code.path), code)
        return known

    def _is_whole(self, module: Module) -> bool:
        start, inode = module.start // PAGE * PAGE, module.code.inode
        if self._process.read(start, 4) == b"\x7fELF":
            return True
        maps = self._process.maps()  # its memory may be out of reach, or it has just been unloaded
        return module.code not in maps or any((each.start, each.inode) == (start, inode) for each in maps)

    def _elf(self, path: str, name: str) -> Elf:
        try:
            with contextlib.suppress(PermissionError):
                return self._files.open(path, name, late=bool(self._first))
            return self._users_files.open(self._process, path, name)
        except OSError as error:
            raise MalformedFile(f"{name} cannot be read ({error.strerror or error}).") from None

    def _module(self, elf: Elf, code: Mapping) -> Module:
        """The same object whenever the same file is in the same place."""
        if (elf, code) not in self._modules:
            module = _place(elf, code)
            self._modules[elf, code] = module if self._is_whole(module) else replace(module, whole=False)
        return self._modules[elf, code]

    def _open(self, code: Mapping) -> Module | None:
        try:
            if code.inode and code.path != GATE_PATH:
                return self._module(self._elf(self._process.mapped_file(code), code.path), code)
            # The vDSO has no file, and Yama can put the target's memory out of reach.
            if code.path == "[vdso]" and (image := self._process.read(code.start, code.end - code.start)):
                return _place(_parse_vdso(image), code)
        except MalformedFile as error:
            if len(self.unreadable) >= _MOST_UNREADABLE:
                self.unreadable[""] = "At least one more file cannot be read."
            elif code in self._process.executable_maps():  # or else a dlopen or dlclose was under way
                self.unreadable[code.path] = str(error)
        return None

    def _find_moved(self, unexplained: list[Mapping], known: dict[Mapping, Module | None]) -> None:
        """Looks among these mappings for the code of the program, and of whatever the loader lists."""
        modules = [module for module in known.values() if module]

        def is_missing(address: int) -> bool:
            return not any(module.holds(address) for module in modules)

        def adopt(module: Module | None) -> None:
            for code in unexplained:
                if module and any(start < code.end and code.start < end for start, end in module.code_spans):
                    known[code] = module
                    modules.append(module)
                    self.unreadable.pop(code.path, None)  # huge pages may come from a file

        if is_missing(entry := entry_point(self._process)):
            adopt(self._moved_program(entry))
        link_list = find_link_list(self._process, modules)
        starts = {module.bias for module in modules}
        for link in link_list.links if link_list else ():
            if link.bias not in starts and is_missing(link.dynamic_section):
                adopt(self._moved_library(link))

    def _moved_program(self, entry: int) -> Module | None:
        try:
            path = self._process.path("exe")
            name, status = os.readlink(path).removesuffix(" (deleted)"), os.stat(path)
            device = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}"
            file = next(
                (mapping for mapping in self._process.maps() if mapping.path == name),
                Mapping(0, 0, "", 0, device, status.st_ino, name),  # its data may have been moved too
            )
            elf = self._elf(path, name)
            return self._module(elf, code_as_loaded(elf, entry - elf.entry, file))
        except (OSError, MalformedFile) as error:
            _log.debug("the program's file is of no use: %s", error)
            return None

    def _moved_library(self, link: Link) -> Module | None:
        for file in self._process.maps():
            if file.inode and file.start <= link.dynamic_section < file.end:
                try:
                    elf = self._elf(self._process.mapped_file(file), file.path)
                    return self._module(elf, code_as_loaded(elf, link.bias, file))
                except MalformedFile as error:
                    _log.debug("a library that the loader lists is of no use: %s", error)
        return None

    def probe_path(self, module: Module, address: int) -> str:
        """The path by which to place a uprobe at this address of the module's file. Raises MalformedFile."""
        for code in self._process.executable_maps():
            if code.inode == module.code.inode and code.start <= module.bias + address < code.end:
                return self._process.mapped_file(code)
        raise MalformedFile(
            f"The code of {module.name} has been moved off its file, where no uprobe can reach it."
        )

    def at(self, address: int) -> Module | None:
        return module_at(self.loaded, address)

    def mapped_now_at(self, address: int) -> Module | None:
        """For one that has come since the last look. The next look comes soon, and finds the same object."""
        self._looking.hurry()
        with contextlib.suppress(TargetGone):
            for code in self._process.executable_maps():
                if code.start <= address < code.end:
                    return self._current(code)
        return None
