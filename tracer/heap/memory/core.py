"""The memory of a process, as a core file keeps it.

A core leaves out what can be had from the modules' files: their code, their symbols, and the constants that
name types. Those files are found by the paths in the core, and believed only if they have the core's build
id.
"""

from __future__ import annotations

import contextlib
import io
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence

from tracer.blind_spots import BlindSpot
from tracer.blind_spots import scan as causes
from tracer.errors import MalformedFile
from tracer.heap.memory.base import HiddenRoots, Memory, Segment, Source, data_segments
from tracer.heap.memory.core_file import CoreFile, MappedFile, NotACore, read_core
from tracer.heap.ranges import HIGHEST_ADDRESS, Range, without
from tracer.symbols.files import DebugFiles, Wanted
from tracer.symbols.root import Root
from tracer.target.elf import Elf
from tracer.target.maps import GATE_PATH, PAGE, Mapping
from tracer.target.modules import Module, code_as_loaded
from tracer.target.ptrace import Capture

_AT_RANDOM, _AT_SYSINFO_EHDR = 25, 33  # the first lies on the main thread's stack, the second is the vDSO
_MOST_MODULES = 900  # each takes a descriptor
_MOST_MISSING_NAMED = 5


class CoreMemory(Memory):
    """A context manager. Raises NotACore. `directories` are searched for the modules' files."""

    is_still = True

    def __init__(self, path: str, directories: Sequence[str] = ()) -> None:
        with contextlib.ExitStack() as self._files:
            try:
                descriptor = self._files.enter_context(open(path, "rb")).fileno()
                self.file = core = read_core(descriptor, path)
                self._segments = [
                    part
                    for start, size, offset in core.loads[["address", "file_size", "offset"]].tolist()
                    for part in data_segments(Segment(start, start + size, offset, descriptor))
                ]
            except OSError as error:
                raise NotACore(f"Cannot read {path}: {error.strerror or error}.") from None
            self.pid, self._path = core.pid, path
            self.private_bytes = sum(segment.end - segment.start for segment in self._segments)
            self._mappings = _mappings(core)
            self._debug_files = DebugFiles(None, directories, lambda _: None)
            self._files.callback(self._debug_files.close)
            self._load_modules()
            self._files = self._files.pop_all()

    def __enter__(self) -> CoreMemory:
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

    @property
    def debug_files(self) -> DebugFiles:
        return self._debug_files

    def _load_modules(self) -> None:
        modules: list[Module] = []
        missing: list[BlindSpot] = []
        for file in self.file.files:
            is_candidate = not file.offset and file.path != GATE_PATH and len(modules) < _MOST_MODULES
            if is_candidate and (head := self.read(file.start, PAGE)).startswith(b"\x7fELF"):
                if module := self._module(file, head):
                    modules.append(module)
                elif len(missing) < _MOST_MISSING_NAMED:
                    missing.append(causes.MODULE_NOT_FOUND(path=file.path))
        self.modules, self.blind_spots = modules, tuple(missing)
        dumped = [
            Range(start, start + size) for start, size in self.file.loads[["address", "file_size"]].tolist()
        ]
        for module in modules:
            for load in module.elf.loads:
                start, offset = (module.bias + load.address) // PAGE * PAGE, load.offset // PAGE * PAGE
                end = -(-(module.bias + load.address + load.file_size) // PAGE) * PAGE
                parts = without([Range(start, end)], dumped) if 0 <= start < end <= HIGHEST_ADDRESS else []
                descriptor = module.elf.stream.fileno()
                self._segments += [
                    Segment(first, last, offset + first - start, descriptor) for first, last, _ in parts
                ]
                dumped += parts
        self._segments.sort()

    def _candidates(self, file: MappedFile, head: bytes) -> Iterator[Elf]:
        if build_id := Elf(io.BytesIO(head), file.path).build_id:
            yield from self._debug_files.find(Wanted(file.path, build_id))
        else:
            with Root("/").open(file.path) as stream:
                if stream.read(PAGE) == head:
                    yield Elf(stream, file.path)

    def _module(self, file: MappedFile, head: bytes) -> Module | None:
        with contextlib.suppress(MalformedFile, OSError, ValueError):
            for found in self._candidates(file, head):
                if found.section(".symtab") and not found.section(".text"):  # only its debug information
                    continue
                stream = self._files.enter_context(
                    os.fdopen(os.dup(found.stream.fileno()), "rb", buffering=0)
                )
                elf = Elf(stream, file.path)
                bias = file.start - elf.loads[0].address // PAGE * PAGE
                code = code_as_loaded(elf, bias, Mapping(file.start, file.end, "r--p", 0, "", 1, file.path))
                return Module(code, elf, bias, elf.build_id)
        return None

    def read(self, address: int, size: int) -> bytes:
        """A hole in the core reads as zeros, as its memory did."""
        mapping = self._mappings[max(bisect_right(self._mappings, (address + 1,)) - 1, 0)]
        if not mapping.start <= address < mapping.end:
            return b""
        data = bytearray(size)
        for start, end, offset, descriptor in self._segments_from(address):
            if start >= address + size:
                break
            first, last = max(start, address), min(end, address + size)
            if first < last:
                part = os.pread(descriptor, last - first, offset + first - start)
                data[first - address : first - address + len(part)] = part
        return bytes(data)

    def _segments_from(self, address: int) -> Iterator[Segment]:
        first = max(bisect_right(self._segments, (address + 1,)) - 1, 0)
        return (self._segments[index] for index in range(first, len(self._segments)))

    def read_touched(self, address: int, size: int) -> bytes:
        return self.read(address, size)

    def mappings(self) -> list[Mapping]:
        return self._mappings

    def source(self) -> Source:
        return Source(-1, -1, self._segments, may_swap_in=True)

    def threads(self) -> Capture:
        return Capture(tuple(self.file.threads), 0.0)

    def hidden_roots(self) -> HiddenRoots:
        return HiddenRoots((), [causes.CORE_LACKS_ROOTS()])

    def cpu_seconds(self) -> float:
        return 0.0

    def gone(self) -> Exception:
        return NotACore(f"{self._path} has changed while it was read.", "Scan it once it is written in full.")


def _mappings(core: CoreFile) -> list[Mapping]:
    """As /proc/PID/maps would have had them. Of a file, only the parts that the core has count as private."""
    file_starts = [file.start for file in core.files]
    special = {
        core.auxiliary.get(_AT_RANDOM, 0): "[stack]",
        core.auxiliary.get(_AT_SYSINFO_EHDR, 0): "[vdso]",
    }
    mappings = []
    for start, size, dumped, flags in core.loads[["address", "memory_size", "file_size", "flags"]].tolist():
        permissions = "".join(letter if flags & bit else "-" for letter, bit in zip("rwx", (4, 2, 1))) + "p"
        file = core.files[max(bisect_right(file_starts, start) - 1, 0)]
        if not file.start <= start < file.end:
            path = next((name for address, name in special.items() if start <= address < start + size), "")
            mappings.append(Mapping(start, start + size, permissions, 0, "", 0, path))
        elif dumped:
            end = start + -(-dumped // PAGE) * PAGE
            mappings.append(
                Mapping(start, end, permissions, file.offset + start - file.start, "", 1, file.path)
            )
    taken = [Range(each.start, each.end) for each in mappings]
    for start, end, index in without(
        (Range(file.start, file.end, i) for i, file in enumerate(core.files)), taken
    ):
        file = core.files[index]
        mappings.append(Mapping(start, end, "r--s", file.offset + start - file.start, "", 1, file.path))
    return sorted(mappings)
