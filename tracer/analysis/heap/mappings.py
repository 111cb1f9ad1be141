"""Tells a process's mappings apart by what they are for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tracer.analysis.heap.ranges import Range, merged
from tracer.target.maps import GATE_BYTES, GATE_PATH, PAGE, Mapping


def is_unnamed(mapping: Mapping) -> bool:
    return not mapping.path or mapping.path.startswith(("[heap]", "[anon:", "/anon_hugepage"))


def is_anonymous(mapping: Mapping) -> bool:
    return is_unnamed(mapping) and mapping.permissions in ("rw-p", "rwxp")


def anonymous_ranges(mappings: Sequence[Mapping]) -> list[Range]:
    return merged(Range(each.start, each.end) for each in mappings if is_anonymous(each))


def gate_ranges(mappings: Sequence[Mapping]) -> list[Range]:
    starts = (each.start for each in mappings if each.path == GATE_PATH and each.offset == 0)
    return [Range(start, start + GATE_BYTES) for start in starts]


def control_blocks(
    mappings: Sequence[Mapping], read: Callable[[int, int], bytes]
) -> Iterator[tuple[Mapping, int]]:
    """glibc puts one at the top of each thread's stack. Its first and third words point to itself."""
    for below, mapping in zip(mappings, mappings[1:]):
        guarded = below.end == mapping.start and below.permissions == "---p"
        if is_anonymous(mapping) and (guarded or "stack" in mapping.path):
            last_page = mapping.end - PAGE
            data = read(last_page, PAGE)
            words = np.frombuffer(data, "<u8", len(data) // 8)
            own = (last_page + 8 * np.arange(len(words))).astype(np.uint64)[:-2]
            yield from ((mapping, block) for block in own[(words[:-2] == own) & (words[2:] == own)].tolist())
