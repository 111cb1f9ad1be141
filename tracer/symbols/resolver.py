"""Names the addresses of one module, from whatever files describe it. All of this may block."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from tracer.blind_spots import BlindSpot
from tracer.blind_spots import names as causes
from tracer.errors import MalformedFile
from tracer.model import Frame
from tracer.symbols.demangle import demangle
from tracer.symbols.files import DebugFiles, Wanted, debug_file_of, has_dwarf, supplement_of
from tracer.symbols.jobs.worker import Job
from tracer.symbols.sandbox import Sandbox
from tracer.symbols.tables import CODE, covering, symbol_tables
from tracer.target.elf import Elf

# Real debug files take seconds and some hundreds of MB. The limits are for damaged ones.
_DWARF = Job("tracer.symbols.jobs.dwarf", seconds=60, memory_bytes=1 << 30)
_MOST_BLIND_SPOTS = 50  # nobody reads more, and a target can load any number of damaged files
_MOST_FILES = 8  # for one module; the usual places hold fewer


class Place(NamedTuple):
    symbol: str | None
    file: str | None = None
    line: int | None = None


def _add_names(names: dict[int, str], more: Mapping[int, str]) -> dict[int, str]:
    """A known name gives way only to itself with a version, as in `fopen@@GLIBC_2.2.5`."""
    for offset, name in more.items():
        if offset not in names or name.startswith(f"{names[offset]}@"):
            names[offset] = name
    return names


class Resolver:
    def __init__(self, root: str | None, debug_directories: Sequence[str]) -> None:
        self._blind_spots: dict[BlindSpot, None] = {}
        self._unusable: set[tuple[str, str | None]] = set()
        self._files = DebugFiles(root, debug_directories, self.complain)

    def close(self) -> None:
        self._files.close()

    def complain(self, spot: BlindSpot) -> None:
        if len(self._blind_spots) >= _MOST_BLIND_SPOTS:
            spot = causes.MORE_FILES_UNUSABLE()
        self._blind_spots[spot] = None

    @property
    def blind_spots(self) -> tuple[BlindSpot, ...]:
        return tuple(self._blind_spots)

    @property
    def offered(self) -> dict[str | None, list[str]]:
        return self._files.offered

    def _damaged(self, why: object) -> None:
        self.complain(causes.SYMBOLS_DAMAGED(reason=why))

    def _files_describing(self, module: Elf | Wanted, downloader: Sandbox) -> Iterator[Elf]:
        """The module itself if it is open, and then its debug files."""
        if isinstance(module, Elf):
            yield module
            try:
                module = debug_file_of(module)
            except MalformedFile as error:
                self._damaged(error)
                return
        yield from self._files.find(module, downloader)

    def _look_up(self, elf: Elf, offsets: Collection[int], names: dict[int, str]) -> dict[int, str]:
        """Adds to `names` what it lacks."""
        # Only the full symbol table spells out versions, which suppressions for other tools need.
        has_versions = self._defines_versions(elf)
        for table in symbol_tables(elf, self._damaged):
            wanted = [offset for offset in offsets if has_versions or offset not in names]
            _add_names(names, {offset: name for offset, (name, _) in covering(table, CODE, wanted).items()})
            if len(names) == len(offsets) and not has_versions:
                break
        return names

    @staticmethod
    def _defines_versions(elf: Elf) -> bool:
        try:
            return elf.section(".gnu.version_d") is not None
        except MalformedFile:  # which the look-up of its symbols reports
            return False

    def names(self, module: Elf, offsets: Collection[int]) -> dict[int, list[Place]]:
        """Quickly, from the module's own symbol tables."""
        names = self._look_up(module, offsets, {})
        return {offset: [Place(names.get(offset))] for offset in offsets}

    def _read_dwarf(self, elf: Elf, offsets: Sequence[int], sandbox: Sandbox) -> dict[int, list[Place]]:
        descriptor, shared = elf.stream.fileno(), None
        if wanted := supplement_of(elf):
            supplements = self._files.find(wanted, sandbox)  # holds the file open
            if not (supplement := next(supplements, None)):
                raise MalformedFile(f"{elf.name} needs {wanted.path}, which was not found.")
            shared = supplement.stream.fileno()
        questions = [(descriptor, shared, offset) for offset in offsets]
        answers = sandbox.ask(_DWARF, questions, [descriptor, shared or descriptor])
        if len(answers) < len(questions) and not sandbox.closed:
            raise MalformedFile(f"the DWARF in {elf.name} is damaged, or too large to read.")
        return {offset: [Place(*place) for place in places] for offset, places in zip(offsets, answers)}

    def details(
        self, module: Elf | Wanted, offsets: Collection[int], sandbox: Sandbox
    ) -> dict[int, list[Place]]:
        """With lines and inlined functions, innermost first. Empty if there is no more than `names` gives.

        It goes through the module and its debug files until one has DWARF for these offsets, and gathers
        symbols on the way. The outermost function is named by its symbol where there is one, so that it has
        the same name with and without DWARF.
        """
        names: dict[int, str] = {}
        places: dict[int, list[Place]] = {}
        for elf in itertools.islice(self._files_describing(module, sandbox), _MOST_FILES):
            if elf is not module:
                self._look_up(elf, offsets, names)
            identity = elf.name, module.build_id
            try:
                if identity not in self._unusable and has_dwarf(elf):
                    places = self._read_dwarf(elf, sorted(offsets), sandbox)
                    if any(places.values()):
                        break
            except MalformedFile as error:
                self._unusable.add(identity)
                self.complain(causes.LINES_UNREADABLE(reason=error))
        if isinstance(module, Elf) and (names or places):
            names = _add_names(self._look_up(module, offsets, {}), names)
        for offset, name in names.items():
            *inlined, outermost = places.get(offset) or [Place(None)]
            places[offset] = [*inlined, outermost._replace(symbol=name)]
        return {offset: found for offset, found in places.items() if found}


def to_frames(
    places: Mapping[Frame, Sequence[Place]], sandbox: Sandbox, demangled: dict[str, str] | None = None
) -> dict[Frame, tuple[Frame, ...]]:
    """Fills in bare frames, which have only a module, an offset and a build id. `demangled` is a cache."""
    readable = {} if demangled is None else demangled
    symbols = {each.symbol for found in places.values() for each in found if each.symbol}
    readable.update(demangle([symbol for symbol in symbols if symbol not in readable], sandbox))

    def fill(bare: Frame, place: Place, inlined: bool) -> Frame:
        function = readable[place.symbol] if place.symbol else None
        symbol = place.symbol if place.symbol != function else None
        return bare._replace(
            function=function, file=place.file, line=place.line, inlined=inlined, symbol=symbol
        )

    return {
        bare: tuple(fill(bare, place, depth < len(found)) for depth, place in enumerate(found, 1))
        for bare, found in places.items()
    }
