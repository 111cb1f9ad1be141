"""Reads what leaktop needs of an ELF file, trusting none of it.

pyelftools reads the headers. Symbols and relocations run to hundreds of thousands, so numpy takes those.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import os
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from elftools.elf.structs import ELFStructs
from numpy.typing import NDArray

from tracer.errors import MalformedFile
from tracer.target.maps import round_up
from tracer.target.symbol_table import SYMBOL, SymbolTable
from tracer.text import decode

_HEAD_BYTES = 4096  # the headers and the build id lie within these, so they tell two builds apart
_BUILD_ID_NOTE = b"\3\0\0\0GNU\0"  # its type and its name
_NT_GNU_BUILD_ID = 3
_NOTE_HEADER = struct.Struct("<III")  # the sizes of its name and of its contents, and its type
_LONGEST_BUILD_ID = 64  # linkers write 8 to 32 bytes

# These only bound what a damaged file can cost. Each is far beyond what linkers write.
_LARGEST_TABLE = 256 << 20
_MOST_SEGMENTS = 256
_MOST_SECTIONS = 4096
_MOST_RELOCATIONS = 100_000  # against the few symbols that are asked about
_MOST_VERSIONS = 1024
_MOST_NOTE_BYTES = 4096
_MOST_SECTION_NAME_BYTES = 1 << 20
_MOST_DYNAMIC_ENTRIES = 4096
_LONGEST_HASH_CHAIN = 4096

_DYNAMIC_ENTRY = struct.Struct("<QQ")  # its tag and its value
_PF_X, _PF_W = 1, 2
_RELOCATION = np.dtype([("address", "<u8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])
_NO_SYMBOLS = SymbolTable(np.zeros(0, SYMBOL), b"")
_DT_PLTRELSZ, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_RELA, _DT_RELASZ = 2, 4, 5, 6, 7, 8
_DT_STRSZ, _DT_JMPREL, _DT_GNU_HASH = 10, 23, 0x6FFFFEF5
_DT_VERSYM, _DT_VERDEF, _DT_VERNEED = 0x6FFFFFF0, 0x6FFFFFFC, 0x6FFFFFFE
_DT_NEEDED, _DT_SONAME, _DT_SYMBOLIC, _DT_FLAGS = 1, 14, 16, 30
_DF_SYMBOLIC = 2
_HIDDEN_VERSION = 0x8000
_VERDEF = "<4xH6xII"  # vd_ndx, vd_aux and vd_next
_VERNEED = "<8xII"  # vn_aux and vn_next
_VERNAUX = "<6xHII"  # vna_other, vna_name and vna_next
_LONGEST_NAME = 4096  # PATH_MAX, for a needed library may be named by its path


class ForeignFile(MalformedFile):
    """It is for another processor, or for 32 bits."""


class Segment(NamedTuple):
    type: str
    address: int
    offset: int
    file_size: int
    memory_size: int
    flags: int
    alignment: int = 1

    @property
    def executable(self) -> bool:
        return bool(self.flags & _PF_X)

    @property
    def writable(self) -> bool:
        return bool(self.flags & _PF_W)


class Relocation(NamedTuple):
    address: int
    type: int
    symbol: str
    addend: int
    entry: int  # the symbol's place in the dynamic symbol table


class Version(NamedTuple):
    """The version of a symbol that a file defines or asks for."""

    name: str | None = None  # such as GLIBC_2.2.5
    number: int = 1  # the file's own. 0 and 1 mean no version, and 2 is its oldest.
    hidden: bool = False  # it matches only a symbol of the very same version


@functools.cache
def _structs() -> Any:
    structs: Any = ELFStructs(little_endian=True, elfclass=64)
    structs.create_basic_structs()
    structs.create_advanced_structs(e_machine="EM_X86_64")
    return structs


def stamp_of(status: os.stat_result) -> tuple[int, ...]:
    """It differs after any change to a file: unlike the time of the last write, ctime cannot be set back."""
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


def _build_id_among(notes: bytes) -> str | None:
    """A note is a header, a name and its contents, each padded to four bytes."""
    at = 0
    while at + _NOTE_HEADER.size <= len(notes):
        name_size, size, kind = _NOTE_HEADER.unpack_from(notes, at)
        name = at + _NOTE_HEADER.size
        contents = name + round_up(name_size, 4)
        if kind == _NT_GNU_BUILD_ID and notes[name:contents] == b"GNU\0" and 0 < size <= _LONGEST_BUILD_ID:
            return notes[contents : contents + size].hex()
        at = contents + round_up(size, 4)
    return None


class Elf:
    """Addresses are the file's own. Every method may raise MalformedFile, and is safe in any thread."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self.stream = stream
        self.name = name
        # An image in memory may be shared, as the vDSO's is, and must outlast a close of its stream.
        self._image = stream.getvalue() if isinstance(stream, io.BytesIO) else b""
        self._opened = None if isinstance(stream, io.BytesIO) else os.fstat(stream.fileno())
        self._intact_at = stamp_of(self._opened) if self._opened else ()
        self.size = self._opened.st_size if self._opened else len(self._image)
        with self._parsing():
            self.head = self.read_at(0, min(self.size, _HEAD_BYTES))
            if self.read_at(0, 4) != b"\x7fELF":
                raise MalformedFile(f"{name} is not an ELF file.")
            # Not ELFFile, which refuses a file with damaged sections. The loader needs none.
            self._header = header = _structs().Elf_Ehdr.parse(self.read_at(0, 64))
            if (header["e_ident"]["EI_CLASS"], header["e_machine"]) != ("ELFCLASS64", "EM_X86_64"):
                raise ForeignFile(f"{name} is not built for x86-64.")
            self.entry: int = header["e_entry"]
            self.segments = [
                Segment(
                    str(h.p_type), h.p_vaddr, h.p_offset, h.p_filesz, h.p_memsz, h.p_flags, h.p_align or 1
                )
                for h in self._headers("Phdr", "e_phoff", min(header["e_phnum"], _MOST_SEGMENTS))
            ]
        self.loads = [segment for segment in self.segments if segment.type == "PT_LOAD"]

    @contextlib.contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except MalformedFile:
            raise
        except Exception as error:  # pyelftools raises many kinds on damaged input
            raise MalformedFile(f"{self.name} is not a well-formed ELF file.") from error

    def _headers(self, kind: str, offset_field: str, count: int) -> list[Any]:
        layout = getattr(_structs(), f"Elf_{kind}")
        size = layout.sizeof()
        table = self.read_at(self._header[offset_field], size * count)
        return [layout.parse(table[i * size : (i + 1) * size]) for i in range(count)]

    def require_intact(self) -> None:
        """Once a library is unloaded, its file may be overwritten, and would then give another's names.

        The same contents may be touched, deleted or moved into a copy. Without a build id, a file that was
        written to must be taken for another.
        """
        if not self._opened or stamp_of(status := os.fstat(self.stream.fileno())) == self._intact_at:
            return
        is_written = os.path.samestat(status, self._opened) and status.st_mtime_ns != self._opened.st_mtime_ns
        has_build_id = _BUILD_ID_NOTE in self.head  # `build_id` would read the file, and so come back here
        head = os.pread(self.stream.fileno(), _HEAD_BYTES, 0)
        if (status.st_size, head) != (self.size, self.head) or (is_written and not has_build_id):
            raise MalformedFile(f"The contents that {self.name} had when it was loaded are gone.")
        self._intact_at = stamp_of(status)

    def read_at(self, offset: int, size: int) -> bytes:
        stream, data = self.stream, b""
        with self._parsing():
            if offset >= 0 and 0 <= size <= _LARGEST_TABLE:
                if isinstance(stream, io.BytesIO):
                    data = self._image[offset : offset + size]
                elif offset + size <= self.size:  # pread allocates first
                    data = os.pread(stream.fileno(), size, offset)
                    self.require_intact()
        if len(data) != size:
            raise MalformedFile(f"{self.name} is truncated or has a table of impossible size.")
        return data

    def load_at(self, address: int) -> Segment:
        for load in self.loads:
            if 0 <= address - load.address < load.file_size:
                return load
        raise MalformedFile(f"{self.name} refers to an address that it does not contain.")

    def file_offset(self, address: int) -> int:
        load = self.load_at(address)
        return address - load.address + load.offset

    def read(self, address: int, size: int) -> bytes:
        return self.read_at(self.file_offset(address), size) if size else b""

    def segment(self, kind: str) -> Segment | None:
        return next((segment for segment in self.segments if segment.type == kind), None)

    @functools.cached_property
    def _sections(self) -> list[Any]:
        with self._parsing():
            return self._headers("Shdr", "e_shoff", min(self._header["e_shnum"], _MOST_SECTIONS))

    @functools.cached_property
    def _section_names(self) -> bytes:
        with self._parsing():
            table = self._sections[self._header["e_shstrndx"]]
            return self.read_at(table.sh_offset, min(table.sh_size, _MOST_SECTION_NAME_BYTES))

    def section(self, name: str) -> Segment | None:
        for h in self._sections:
            if self._section_names.startswith(name.encode() + b"\0", h.sh_name) and h.sh_type != "SHT_NOBITS":
                return Segment(name, h.sh_addr, h.sh_offset, h.sh_size, h.sh_size, 0)
        return None

    def _notes(self) -> Iterator[Segment]:
        yield from (segment for segment in self.segments if segment.type == "PT_NOTE")
        # What dwz has split off has no segments, and those of a debug file may lead elsewhere.
        with contextlib.suppress(MalformedFile):
            yield from filter(None, [self.section(".note.gnu.build-id")])

    @functools.cached_property
    def build_id(self) -> str | None:
        for notes in self._notes():
            with contextlib.suppress(MalformedFile):
                content = self.read_at(notes.offset, min(notes.file_size, _MOST_NOTE_BYTES))
                if found := _build_id_among(content):
                    return found
        return None

    @functools.cached_property
    def _dynamic_entries(self) -> list[tuple[int, int]]:
        segment = self.segment("PT_DYNAMIC")
        if not segment:
            return []
        count = min(segment.file_size // _DYNAMIC_ENTRY.size, _MOST_DYNAMIC_ENTRIES)
        table = self.read_at(segment.offset, count * _DYNAMIC_ENTRY.size)
        return list(itertools.takewhile(lambda entry: entry[0], _DYNAMIC_ENTRY.iter_unpack(table)))

    @functools.cached_property
    def _dynamic(self) -> dict[int, int]:
        return dict(self._dynamic_entries)

    def _dynamic_string(self, offset: int) -> str:
        size = min(self._dynamic.get(_DT_STRSZ, 0) - offset, _LONGEST_NAME)
        return decode(self.read(self._dynamic.get(_DT_STRTAB, 0) + offset, size).partition(b"\0")[0])

    @functools.cached_property
    def soname(self) -> str | None:
        return self._dynamic_string(self._dynamic[_DT_SONAME]) if _DT_SONAME in self._dynamic else None

    @functools.cached_property
    def needed(self) -> list[str]:
        """The libraries that the loader loads with this file."""
        return [self._dynamic_string(value) for tag, value in self._dynamic_entries if tag == _DT_NEEDED]

    @property
    def is_symbolic(self) -> bool:
        """Whether the loader looks for its symbols in the file itself first."""
        return _DT_SYMBOLIC in self._dynamic or bool(self._dynamic.get(_DT_FLAGS, 0) & _DF_SYMBOLIC)

    def _array(self, address: int, dtype: Any, count: int) -> NDArray[Any]:
        return np.frombuffer(self.read(address, count * np.dtype(dtype).itemsize), dtype)

    def _relocation_table(self) -> NDArray[Any]:
        tags = self._dynamic
        return np.concatenate(
            [
                self._array(tags.get(start, 0), _RELOCATION, tags.get(size, 0) // _RELOCATION.itemsize)
                for start, size in ((_DT_RELA, _DT_RELASZ), (_DT_JMPREL, _DT_PLTRELSZ))
            ]
        )

    def _dynamic_symbol_count(self) -> int:
        """Only the hash tables tell: the loader needs no count, and section headers may be stripped.

        The old table states the count. GNU's has four header words, a Bloom filter, the buckets, and then a
        word for each exported symbol. A bucket gives the first symbol of its chain, and a word's lowest bit
        ends a chain. So the last symbol is at the end of the chain that starts last.
        """
        tags = self._dynamic
        if _DT_HASH in tags:
            return int(self._array(tags[_DT_HASH], "<u4", 2)[1])
        if _DT_GNU_HASH not in tags:
            return 0
        bucket_count, first, bloom_words = self._array(tags[_DT_GNU_HASH], "<u4", 3).tolist()
        buckets = tags[_DT_GNU_HASH] + 16 + 8 * bloom_words
        last = int(self._array(buckets, "<u4", bucket_count).max(initial=0))
        if last < first:  # nothing is exported, and `first` need not cover the imports
            return int(self._relocation_table()["symbol"].max(initial=0)) + 1
        for index in range(last, last + _LONGEST_HASH_CHAIN):
            if self.read(buckets + 4 * (bucket_count + index - first), 1)[0] & 1:
                return index + 1
        raise MalformedFile(f"{self.name} has an endless hash chain.")

    def dynamic_symbols(self) -> SymbolTable:
        tags = self._dynamic
        if _DT_SYMTAB not in tags:
            return _NO_SYMBOLS
        return SymbolTable(
            self._array(tags[_DT_SYMTAB], SYMBOL, self._dynamic_symbol_count()),
            self.read(tags.get(_DT_STRTAB, 0), tags.get(_DT_STRSZ, 0)),
        )

    def dynamic_symbol_at(self, entry: int) -> int:
        """The address of an entry of the dynamic symbol table."""
        return self._dynamic[_DT_SYMTAB] + entry * SYMBOL.itemsize

    def _chain(self, start: int | None, layout: str) -> Iterator[tuple[int, ...]]:
        """The address and fields of each record in a list whose last field is the step to the next."""
        at = start
        for _ in range(_MOST_VERSIONS):
            if at is None:
                return
            *fields, step = struct.unpack(layout, self.read(at, struct.calcsize(layout)))
            yield (at, *fields)
            at = at + step if step else None

    @functools.cached_property
    def _versions(self) -> dict[int, Version]:
        """By number: those that the file defines, and those that it needs of other files."""
        versions = {}
        for at, number, to_names in self._chain(self._dynamic.get(_DT_VERDEF), _VERDEF):
            name = int.from_bytes(self.read(at + to_names, 4), "little")
            versions[number] = Version(self._dynamic_string(name), number)
        needs = (
            need
            for at, to_needs in self._chain(self._dynamic.get(_DT_VERNEED), _VERNEED)
            for need in self._chain(at + to_needs, _VERNAUX)
        )
        for _, marked, name in itertools.islice(needs, _MOST_VERSIONS):
            number = marked & ~_HIDDEN_VERSION
            versions[number] = Version(self._dynamic_string(name), number, marked != number)
        return versions

    def version_of(self, entry: int) -> Version:
        """Of an entry of the dynamic symbol table."""
        if _DT_VERSYM not in self._dynamic:
            return Version()
        marked = int.from_bytes(self.read(self._dynamic[_DT_VERSYM] + 2 * entry, 2), "little")
        number = marked & ~_HIDDEN_VERSION
        version = self._versions.get(number) if number > 1 else Version(None, number)
        if not version:
            raise MalformedFile(f"{self.name} has a symbol of a version that it does not list.")
        return version._replace(hidden=version.hidden or marked != number)

    def static_symbols(self) -> SymbolTable:
        table, strings = self.section(".symtab"), self.section(".strtab")
        if not table or not strings:
            return _NO_SYMBOLS
        entries = self.read_at(table.offset, table.file_size // SYMBOL.itemsize * SYMBOL.itemsize)
        return SymbolTable(np.frombuffer(entries, SYMBOL), self.read_at(strings.offset, strings.file_size))

    def relocations(self, symbols: dict[int, str]) -> list[Relocation]:
        """The dynamic relocations against these entries of the dynamic symbol table."""
        table = self._relocation_table()
        chosen = table[np.isin(table["symbol"], list(symbols))][:_MOST_RELOCATIONS].tolist()
        return [
            Relocation(address, kind, symbols[entry], addend, entry)
            for address, kind, entry, addend in chosen
        ]
