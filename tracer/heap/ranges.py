"""Ranges of addresses."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tracer.target.maps import PAGE

HIGHEST_ADDRESS = 1 << 47  # user space ends here, unless a program asks for five-level paging's addresses


class Range(NamedTuple):
    start: int
    end: int
    flags: int = 0


def merged(ranges: Iterable[Range]) -> list[Range]:
    """Sorted, with those that overlap or touch made one. Flags are dropped."""
    union: list[Range] = []
    for start, end, _ in sorted(ranges):
        if union and start <= union[-1].end:
            union[-1] = Range(union[-1].start, max(end, union[-1].end))
        elif start < end:
            union.append(Range(start, end))
    return union


def without(ranges: Iterable[Range], holes: Iterable[Range]) -> list[Range]:
    gaps = merged(holes)
    gap_ends = [gap.end for gap in gaps]
    pieces = []
    for whole in ranges:
        start, end, flags = whole
        index = bisect_right(gap_ends, start)
        while index < len(gaps) and gaps[index].start < end:
            if start < gaps[index].start:
                pieces.append(Range(start, gaps[index].start, flags))
            start = gaps[index].end
            index += 1
        if start < end:
            pieces.append(whole if start == whole.start else Range(start, end, flags))
    return pieces


def within(ranges: Iterable[Range], bounds: Iterable[Range]) -> list[Range]:
    return without(ranges, without([Range(0, 1 << 64)], bounds))


def whole_pages(part: Range) -> Range:
    return Range(part.start // PAGE * PAGE, -(-part.end // PAGE) * PAGE, part.flags)


def split_at(ranges: Iterable[Range], bounds: Sequence[int]) -> list[Range]:
    """The bounds are sorted."""
    pieces = []
    for start, end, flags in ranges:
        cuts = [start, *bounds[bisect_right(bounds, start) : bisect_left(bounds, end)], end]
        pieces += [Range(first, last, flags) for first, last in zip(cuts, cuts[1:])]
    return pieces
