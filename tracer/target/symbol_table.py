"""Finds entries by name in an ELF symbol table, without decoding the rest."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.text import decode

SYMBOL = np.dtype(
    [("name", "<u4"), ("info", "u1"), ("other", "u1"), ("section", "<u2"), ("value", "<u8"), ("size", "<u8")]
)
TYPE_MASK, _BINDING_SHIFT = 15, 4  # the two halves of `info`
_STT_FUNC, _STT_GNU_IFUNC = 2, 10
_STB_GLOBAL, _STB_WEAK = 1, 2
_MOST_NAMESAKES = 100_000  # a damaged table could give every entry a wanted name
_LONGEST_NAME = 4096  # or one that never ends
_HEAD_BYTES = 8  # so much of a name is compared as one number


class Symbol(NamedTuple):
    address: int
    size: int
    indirect: bool  # the address is that of a resolver, not of the function
    entry: int  # its place in the table


class SymbolTable(NamedTuple):
    entries: NDArray[Any]
    strings: bytes

    def name(self, index: int) -> str:
        start = int(self.entries["name"][index])
        return decode(self.strings[start : start + _LONGEST_NAME].partition(b"\0")[0])

    def beginning(self, heads: Collection[bytes]) -> dict[int, str]:
        """The entries whose names begin so. Heads are of one length, at most 8, and NULs end a name.

        The first letters of all names are gathered at once, one place at a time, with NULs past the end of a
        short one. Each name's head is then one word, and only the names that match are decoded.
        """
        if not self.strings or not heads:
            return {}
        letters, at = np.frombuffer(self.strings, np.uint8), self.entries["name"].astype(np.int64)
        found = np.zeros((len(at), _HEAD_BYTES), np.uint8)
        for place in range(len(next(iter(heads)))):
            found[:, place] = letters.take(at, mode="clip")
            at += found[:, place] != 0
        wanted = np.array([int.from_bytes(head, "little") for head in heads], np.uint64)
        indices = np.flatnonzero(np.isin(found.view("<u8")[:, 0], wanted))[:_MOST_NAMESAKES]
        return {index: self.name(index) for index in indices.tolist()}

    def indices(self, names: Collection[str]) -> dict[int, str]:
        """The entries that have one of these names."""
        candidates = self.beginning({name.encode()[:_HEAD_BYTES].ljust(_HEAD_BYTES, b"\0") for name in names})
        wanted = set(names)
        return {index: name for index, name in candidates.items() if name in wanted}

    def is_ordinary(self, index: int) -> bool:
        """Whether the entry is a global or weak function of default visibility, or a reference to one."""
        entry = self.entries[index]
        binding, kind = entry["info"] >> _BINDING_SHIFT, entry["info"] & TYPE_MASK
        is_function = kind == _STT_FUNC or not entry["section"]
        return binding in (_STB_GLOBAL, _STB_WEAK) and is_function and not entry["other"]

    def is_weak(self, index: int) -> bool:
        return bool(self.entries["info"][index] >> _BINDING_SHIFT == _STB_WEAK)

    def defined(self, names: Collection[str]) -> dict[str, Symbol]:
        found = {}
        for index, name in self.indices(names).items():
            entry = self.entries[index]
            if entry["section"]:
                indirect = bool(entry["info"] & TYPE_MASK == _STT_GNU_IFUNC)
                found[name] = Symbol(int(entry["value"]), int(entry["size"]), indirect, index)
        return found
