"""Foresees what the loader will bind a lazy slot to, where that is certain.

A lazy slot is bound at its first call. To see that call, leaktop must know the answer before the loader does,
and a wrong answer sends a block to another allocator's `free`. The rules here are those of `check_match` and
`do_lookup_x` in glibc's elf/dl-lookup.c. Wherever the answer depends on something that cannot be seen from
outside, or that may yet change, there is none, and the slot is left until the loader has bound it.
"""

from __future__ import annotations

import collections
import os
from collections.abc import Sequence

from tracer.engine.exports import Entry, Exports
from tracer.errors import MalformedFile
from tracer.target.elf import Version

_OLDEST_VERSION = 2  # the number of a file's first version


def answers(offered: Version, wanted: Version) -> bool:
    """Whether the loader accepts a definition of one version for a reference to another."""
    if wanted.name is None:
        return offered.number <= _OLDEST_VERSION or not offered.hidden
    if offered.name is None:
        return not offered.hidden and not wanted.hidden
    return offered.name == wanted.name


def _loaded_at_start(linked: Sequence[Exports], loader: Exports | None) -> set[Exports]:
    """The program, what was preloaded, and all that those need. They come first in the loader's list.

    The loader is one of them, so all that precede it are too. After it, the run goes on for as long as each
    is needed by an earlier one.
    """
    certain = linked.index(loader) + 1 if loader in linked else 1
    needed: set[str] = set()
    for count, exports in enumerate(linked):
        elf = exports.module.elf
        try:
            if count >= certain and needed.isdisjoint((elf.soname, exports.module.name)):
                return set(linked[:count])
            needed.update(map(os.path.basename, elf.needed))
        except MalformedFile:  # which its exports report
            return set(linked[:count])
    return set(linked)


class Binder:
    def __init__(self, linked: Sequence[Exports], loader: Exports | None, others: Sequence[Exports]) -> None:
        """`linked` is in the loader's order. `others` are the modules that its list lacks."""
        self._at_start = _loaded_at_start(linked, loader)
        # A library in LD_AUDIT may change any binding. It is loaded apart from the rest.
        self._audited = any("la_version" in exports.dynamic for exports in others)
        self._definitions: dict[str, list[tuple[Exports, Entry]]] = collections.defaultdict(list)
        for exports in linked:
            for entry in exports.entries.values():
                if entry.address is not None:
                    self._definitions[entry.function].append((exports, entry))

    def foresee(self, owner: Exports, reference: Entry) -> int | None:
        """The address that the loader will give this module for this symbol, if that is certain."""
        matches = [
            (exports, entry)
            for exports, entry in self._definitions[reference.function]
            if answers(entry.version, reference.version)
        ]
        if self._audited or not matches or not reference.is_ordinary:
            return None
        (definer, definition), *rivals = matches
        # Only what was loaded at the start has a fixed place in the search. Any other library can be
        # unloaded, or overtaken by one that is opened with RTLD_GLOBAL.
        if definer not in self._at_start or not definition.is_ordinary:
            return None
        # A library that was opened with RTLD_DEEPBIND, or linked as symbolic, searches in another order.
        if rivals and (owner not in self._at_start or owner.module.elf.is_symbolic):
            return None
        for exports, rival in rivals:
            # Within one file the hash table decides. Under LD_DYNAMIC_WEAK, strong beats weak.
            if exports is definer or (definition.is_weak and not rival.is_weak):
                return None
        return definer.module.bias + (definition.address or 0)
