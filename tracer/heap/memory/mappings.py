"""Tells a process's mappings apart by what they are for."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tracer.heap.ranges import Range, merged
from tracer.target.maps import GATE_BYTES, GATE_PATH, Mapping

# The kernel's own pages, devices, rings and leaktop's gate. Reading a device can have effects.
_NOT_MEMORY = re.compile(
    r"\[v|\[uprobes|anon_inode:|socket:|/sys/|/proc/|/\[aio|/memfd:leaktop-|/dev/(?!zero$|shm/|hugepages/)"
)


def is_unnamed(mapping: Mapping) -> bool:
    return not mapping.path or mapping.path.startswith(("[heap]", "[anon:", "/anon_hugepage"))


def is_anonymous(mapping: Mapping) -> bool:
    return is_unnamed(mapping) and mapping.permissions in ("rw-p", "rwxp")


def is_shared_and_writable(mapping: Mapping) -> bool:
    return mapping.permissions[1] == "w" and mapping.permissions[3] == "s"


def may_hold_pointers(mapping: Mapping) -> bool:
    """A private mapping may have been written before it was made read-only, or sealed altogether."""
    is_private = mapping.permissions[3] == "p"
    return (is_private or is_shared_and_writable(mapping)) and not _NOT_MEMORY.match(mapping.path)


def anonymous_ranges(mappings: Sequence[Mapping]) -> list[Range]:
    return merged(Range(each.start, each.end) for each in mappings if is_anonymous(each))


def gate_ranges(mappings: Sequence[Mapping]) -> list[Range]:
    """The gate remembers the addresses of the traced blocks, and must not be taken for their holder."""
    starts = (each.start for each in mappings if each.path == GATE_PATH and each.offset == 0)
    return [Range(start, start + GATE_BYTES) for start in starts]
