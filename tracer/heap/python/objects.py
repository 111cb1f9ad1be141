"""Reads single objects from outside, for the names that the program's code gives to what they hold.

The interpreter runs on meanwhile, so any read may give nonsense. That costs a name, and never more.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.heap.memory.base import Memory
from tracer.heap.python.runtime import Runtime
from tracer.heap.ranges import HIGHEST_ADDRESS
from tracer.model import OwnerPath

# These are the same in every version. tests/programs/object_offsets.c checks that.
_TYPE, _LENGTH = 8, 16
_NAME, _BASIC_SIZE, _FLAGS, _MEMBERS, _BASE, _DICT_OFFSET = 24, 32, 168, 240, 256, 288  # of a type
_KEYS, _VALUES = 32, 40  # of a dict
_TYPE_DICT = 264
_LIST_ROOM = _SET_MASK = 32
_SET_ENTRY_BYTES = 16
MODULE_DICT = _CELL_CONTENTS = _GENERATOR_FRAME = 16  # the last up to 3.10
_INNER_FRAME = 24  # of a frame object, from 3.11
_MANAGED_DICT, _MANAGED_VALUES = -24, -32  # the latter in 3.11 only
_MEMBER = struct.Struct("<QI4xq16x")  # its name, its kind and its offset
_OBJECT_MEMBERS = (6, 16)  # the kinds that hold an object
_TEXT = struct.Struct("<16xQ8xB")  # a string's length and state
_INTERNED, _COMPACT, _ASCII = 0b11, 1 << 5, 1 << 6
_HAS_MANAGED_DICT = 1 << 4
_REFERENCE_TAGS = 7  # the low bits of a frame's pointers, from 3.14
_OF_A_GENERATOR = 0x20 | 0x80 | 0x200  # flags of code: a generator, a coroutine, an asynchronous generator
_EXECUTING = 0  # a generator's state; higher ones have ended
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}

_LENGTH_AT = {"dict": 16, "list": 16, "tuple": 16, "set": 24, "frozenset": 24, "collections.deque": 16}
_GENERATORS = ("generator", "coroutine", "async_generator")
_WRAPPED = ("fget", "__func__", "__wrapped__")  # a property or a method is known by its own name
_TYPE_NAME = re.compile(rb"([^\0-\x1f]+)\0")
_MODULE_NAME = re.compile(r"[\w.-]+")
# Whatever a damaged object claims.
_LONGEST_NAME, _MOST_BASES, _MOST_MEMBERS, _MOST_LOCALS, _MOST_ENTRIES = 200, 16, 256, 1024, 1 << 16
_MOST_ATTRIBUTES = 1024  # an object that has more is used as a table, so its attributes are data

PASSAGE: OwnerPath = ()  # as the name of a field that only leads on to the object's other fields


class Class(NamedTuple):
    name: str | None
    lineage: tuple[str | None, ...]  # its own name and those of its bases
    members: dict[int, str]  # by offset


class Entries(NamedTuple):
    """Of a dict: the address of each key, and the address at which its value's is kept."""

    keys: NDArray[np.uint64]
    slots: NDArray[np.uint64]
    values: NDArray[np.uint64]  # zeros if the keys are shared


class Call(NamedTuple):
    """The variables of a frame, each by the address of its slot."""

    names: dict[int, OwnerPath]  # the whole ones, as of `server.main().sessions`
    arguments: list[int]
    can_be_suspended: bool


class _Table(NamedTuple):
    """A dict's keys."""

    first_entry: int  # an address
    index_bytes: int
    entry_words: int  # the last two are the key and the value
    entries: int  # that have been used, if only for a while
    room: int


_NO_ENTRIES = Entries(*np.zeros((3, 0), np.uint64))


def _call_of(module: str | None, name: str) -> OwnerPath:
    return (module, f".{name}()") if module else (f"{name}()",)


class Objects:
    def __init__(self, memory: Memory, runtime: Runtime) -> None:
        self._memory, self._runtime, self._offsets = memory, runtime, runtime.offsets
        self._classes: dict[int, Class] = {}
        self._names: dict[int, str | None] = {}

    def word(self, address: int) -> int:
        return self._memory.word(address) if 0 < address < HIGHEST_ADDRESS else 0

    def _read(self, address: int, size: int) -> bytes:
        """Padded with zeros."""
        return (self._memory.read(address, size) if 0 < address < HIGHEST_ADDRESS else b"").ljust(size, b"\0")

    def _words(self, address: int, count: int) -> NDArray[np.uint64]:
        return np.frombuffer(self._read(address, 8 * count), np.uint64)

    # ---- Names ----

    def _c_string(self, address: int) -> str | None:
        found = _TYPE_NAME.match(self._read(address, _LONGEST_NAME))
        return found[1].decode(errors="replace") if found else None

    def _text(self, string: int, only_interned: bool) -> str:
        length, state = _TEXT.unpack(self._read(string, _TEXT.size))
        width = state >> 2 & 7
        if length > _LONGEST_NAME or not state & _COMPACT or width not in _ENCODINGS:
            return ""
        if only_interned and not state & _INTERNED:
            return ""
        start = string + self._offsets["ascii_text" if state & _ASCII else "wide_text"]
        return self._read(start, length * width).decode(_ENCODINGS[width], "replace")

    def identifier(self, string: int) -> str | None:
        """The compiler interns every name. A string that it has not seen is data, even among attributes."""
        if string not in self._names:
            text = self._text(string, only_interned=True)
            self._names[string] = text if text.isidentifier() else None
        return self._names[string]

    def type_name(self, type_address: int) -> str | None:
        return self._c_string(self.word(type_address + _NAME))

    def namespace_name(self, entries: Entries, key: str = "__name__") -> str | None:
        """A module's first global is its name."""
        if not len(entries.keys) or self.identifier(int(entries.keys[0])) != key:
            return None
        name = self._text(self.word(int(entries.slots[0])), only_interned=False)
        return name if _MODULE_NAME.fullmatch(name) else None

    # ---- Classes ----

    def _members(self, type_address: int) -> Iterator[tuple[int, str]]:
        table = self.word(type_address + _MEMBERS)
        for index in range(_MOST_MEMBERS if table else 0):
            name, kind, offset = _MEMBER.unpack(self._read(table + index * _MEMBER.size, _MEMBER.size))
            if not name:
                return
            if kind in _OBJECT_MEMBERS and (text := self._c_string(name)) and text.isidentifier():
                yield offset, text

    def class_of(self, address: int) -> Class:
        if (type_address := self.word(address + _TYPE)) not in self._classes:
            bases = [type_address]
            while len(bases) < _MOST_BASES and (base := self.word(bases[-1] + _BASE)):
                bases.append(base)
            lineage = tuple(map(self.type_name, bases))
            members = {offset: name for base in bases for offset, name in self._members(base)}
            self._classes[type_address] = Class(lineage[0], lineage, members)
        return self._classes[type_address]

    def length(self, address: int) -> int | None:
        """None unless the object is a container."""
        known = [_LENGTH_AT[name] for name in self.class_of(address).lineage if name in _LENGTH_AT]
        return self.word(address + known[0]) if known else None

    def spare_bytes(self, address: int) -> int:
        """The part of a container's table that later elements will take. Without it, a hoard grows evenly."""
        lineage, length = self.class_of(address).lineage, self.length(address) or 0
        if "list" in lineage:
            room = self.word(address + _LIST_ROOM)
            size = 8 * room
        elif "set" in lineage:
            size = _SET_ENTRY_BYTES * (self.word(address + _SET_MASK) + 1)
            room = size // _SET_ENTRY_BYTES * 3 // 5  # it grows when it is so full
        elif "dict" in lineage and not self.word(address + _VALUES):
            table = self._table(self.word(address + _KEYS))
            room, size = table.room, table.index_bytes + 8 * table.entry_words * table.room
        else:
            return 0
        return size * (room - length) // room if length < room < 1 << 32 else 0

    def module_name(self, address: int) -> str | None:
        is_module = "module" in self.class_of(address).lineage
        return self.namespace_name(self.entries(self.word(address + MODULE_DICT))) if is_module else None

    def describe(self, address: int, variable: OwnerPath | None) -> str:
        kind = self.class_of(address)
        if "type" in kind.lineage:
            return f"the class {self.type_name(address)}"
        return (
            f"the {kind.name or 'object'} {''.join(variable)}" if variable else f"one {kind.name or 'object'}"
        )

    # ---- Dicts ----

    def _table(self, keys: int) -> _Table:
        """It has a header, an index with `size` places, and entries for two thirds of those."""
        if self._runtime.version <= 10:
            _, size, _, _, count = self._words(keys, 5).tolist()
            index_bytes = size * (1 if size <= 0xFF else 2 if size <= 0xFFFF else 4)
            return _Table(keys + 40 + index_bytes, index_bytes, 3, count, size * 2 // 3)
        size_bits, index_bits, kind, count = struct.unpack("<8xBBB13xQ", self._read(keys, 32))
        index_bytes, has_hashes = 1 << index_bits, kind == 0
        return _Table(keys + 32 + index_bytes, index_bytes, 2 + has_hashes, count, (2 << size_bits) // 3)

    def _entries(self, keys: int, values: int) -> Entries:
        """The objects of one class share their keys, and each has only an array of `values`."""
        first, _, width, count, _ = self._table(keys)
        if not 0 < count <= _MOST_ENTRIES or first >= HIGHEST_ADDRESS or values >= HIGHEST_ADDRESS:
            return _NO_ENTRIES
        numbers = np.arange(count, dtype=np.uint64)
        start, step = (values + self._offsets["values"], 8) if values else (first + 8 * width - 8, 8 * width)
        rows = self._words(first, width * count).reshape(count, width)
        return Entries(rows[:, -2], np.uint64(start) + np.uint64(step) * numbers, rows[:, -1])

    def entries(self, dictionary: int) -> Entries:
        return self._entries(*self._words(dictionary + _KEYS, 2).tolist())

    def _named(self, entries: Entries) -> dict[int, OwnerPath]:
        pairs = (
            zip(entries.slots.tolist(), entries.keys.tolist())
            if len(entries.keys) <= _MOST_ATTRIBUTES
            else ()
        )
        return {slot: (f".{name}",) for slot, key in pairs if (name := self.identifier(key))}

    def _in_dict_at(self, location: int) -> dict[int, OwnerPath]:
        if not (dictionary := self.word(location)):
            return {}
        passages = dict.fromkeys((location, dictionary + _KEYS, dictionary + _VALUES), PASSAGE)
        return passages | self._named(self.entries(dictionary))

    def _attributes(self, address: int) -> dict[int, OwnerPath]:
        """Up to 3.10 they are in a dict. Later versions make that only on demand, each in its own way."""
        version, type_address = self._runtime.version, self.word(address + _TYPE)
        flags = self.word(type_address + _FLAGS)
        if version <= 10 or not flags & _HAS_MANAGED_DICT:
            offset = self.word(type_address + _DICT_OFFSET)
            return self._in_dict_at(address + offset) if 0 < offset < 1 << 32 else {}
        location = address + (_MANAGED_VALUES if version == 11 else _MANAGED_DICT)
        pointer, shared = self.word(location), self.word(type_address + self._offsets["shared_keys"])
        if version == 11 and pointer:
            return {location: PASSAGE} | self._named(self._entries(shared, pointer))
        if version == 12 and pointer % 2:  # it is one less than the address of the values
            return {location: PASSAGE} | self._named(self._entries(shared, pointer + 1))
        names = self._in_dict_at(address + _MANAGED_DICT)
        if flags & self._offsets["inline_values_flag"]:
            names |= self._named(self._entries(shared, address + self.word(type_address + _BASIC_SIZE)))
        return names

    # ---- Code ----

    def _items(self, sequence: int) -> list[int]:
        count = min(self.word(sequence + _LENGTH), _MOST_LOCALS)
        return [int(item) for item in self._words(sequence + self._offsets["tuple_items"], count)]

    def _local_names(self, code: int) -> list[str | None]:
        """In the order of a frame's slots. The free variables come last."""
        tables = (
            ("local_names", "cell_names", "free_names") if self._runtime.version <= 10 else ("local_names",)
        )
        strings = (item for table in tables for item in self._items(self.word(code + self._offsets[table])))
        return [self.identifier(string) for string in strings]

    def _instance_name(self, address: int) -> OwnerPath | None:
        """As of `server.Server()`. A class that is written in Python begins with its module's name."""
        type_address = self.word(address + _TYPE)
        entries = self.entries(self.word(type_address + _TYPE_DICT))
        module, kind = self.namespace_name(entries, "__module__"), self.type_name(type_address)
        return _call_of(module, kind) if module and kind else None

    def call_in(self, frame: int) -> Call | None:
        """None unless the frame runs code that has variables."""
        code = self.word(frame + self._offsets["code"]) & ~_REFERENCE_TAGS
        if self.word(code + _TYPE) != self._runtime.code_type or not (names := self._local_names(code)):
            return None
        module = self.namespace_name(self.entries(self.word(frame + self._offsets["globals"])))
        function = self._text(self.word(code + self._offsets["name"]), only_interned=False)
        call, first = _call_of(module, function), frame + self._offsets["locals"]
        slots = {first + 8 * index: (*call, f".{name}") for index, name in enumerate(names) if name}
        # An object may be in any of its methods when a scan comes, and must have the same name in all.
        if names[0] == "self" and (instance := self._instance_name(self.word(first) & ~_REFERENCE_TAGS)):
            slots[first] = instance
        count, flags = (self.word(code + self._offsets[name]) % 2**32 for name in ("arguments", "code_flags"))
        arguments = [slot for slot in slots if slot < first + 8 * count]
        return Call(slots, arguments, bool(flags & _OF_A_GENERATOR))

    def call_of_generator(self, generator: int) -> Call | None:
        """None if it has ended, and its frame has only stale pointers."""
        if self._runtime.version <= 10:
            return self.call_in(self.word(generator + _GENERATOR_FRAME))
        (state,) = struct.unpack("b", self._read(generator + self._offsets["generator_state"], 1))
        return self.call_in(generator + self._offsets["generator_frame"]) if state <= _EXECUTING else None

    def _in_function(self, function: int) -> dict[int, OwnerPath]:
        """The variables of its closure, and the default values of its arguments."""
        closure = self.word(location := function + self._offsets["function_closure"])
        cells = self._items(closure) if closure else []
        names = self._local_names(self.word(function + self._offsets["function_code"])) if cells else []
        fields: dict[int, OwnerPath] = {
            location: PASSAGE,
            function + self._offsets["function_defaults"]: (".__defaults__",),
            function + self._offsets["function_keyword_defaults"]: (".__kwdefaults__",),
        }
        for index, (cell, name) in enumerate(zip(cells, names[-len(cells) :])):
            fields[closure + self._offsets["tuple_items"] + 8 * index] = PASSAGE
            fields[cell + _CELL_CONTENTS] = (f".{name}",) if name else PASSAGE
        return fields

    def fields(self, address: int) -> dict[int, OwnerPath]:
        """By the address of each pointer: `.attribute`, the whole name of a local variable, or PASSAGE."""
        kind, is_old = self.class_of(address), self._runtime.version <= 10
        if kind.name in _GENERATORS:
            passage = {address + _GENERATOR_FRAME: PASSAGE} if is_old else {}
            return passage | (call.names if (call := self.call_of_generator(address)) else {})
        if kind.name == "frame":
            call = self.call_in(address if is_old else self.word(address + _INNER_FRAME))
            return call.names if call else {}
        members = {
            address + offset: (f".{name}",) for offset, name in kind.members.items() if name not in _WRAPPED
        }
        of_function = self._in_function(address) if kind.name == "function" else {}
        return members | self._attributes(address) | of_function
