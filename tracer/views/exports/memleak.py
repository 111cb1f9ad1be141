"""The layout of BCC's memleak."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tracer.model import Block, Frame, Site, Snapshot, Source
from tracer.text import printable
from tracer.views.exports.common import as_lines, whole_stack
from tracer.views.names import frame_place, module_name


class Layout(NamedTuple):
    top: int = 10
    sort: str = "size"  # or "count"
    older: float = 0.0  # seconds; younger blocks are left out
    show_blocks: bool = False


class _Outstanding(NamedTuple):
    size: int
    blocks: int
    site: Site


def render(snapshot: Snapshot) -> bytes:
    return _report(snapshot, _from_totals(snapshot), Layout(), ())


def render_live(source: Source, layout: Layout) -> bytes:
    snapshot = source.latest()
    if not (layout.older or layout.show_blocks):
        return _report(snapshot, _from_totals(snapshot), layout, ())
    stacks, listed = [], []
    for site in _in_memory(snapshot):
        if blocks := [block for block in source.blocks(site.id) if block.age >= layout.older]:
            size = sum(block.size * block.weight for block in blocks)
            stacks.append(_Outstanding(size, sum(block.weight for block in blocks), site))
            if layout.show_blocks:
                listed += blocks
    return _report(snapshot, stacks, layout, listed)


def _in_memory(snapshot: Snapshot) -> Iterable[Site]:
    return (site for site in snapshot.sites if site.stack.kind != "fd" and site.live_blocks > 0)


def _from_totals(snapshot: Snapshot) -> list[_Outstanding]:
    return [_Outstanding(site.live_bytes, site.live_blocks, site) for site in _in_memory(snapshot)]


def _report(snapshot: Snapshot, stacks: list[_Outstanding], layout: Layout, listed: Sequence[Block]) -> bytes:
    clock = time.strftime("%H:%M:%S", time.localtime(snapshot.started + snapshot.seconds))
    lines = [f"[{clock}] Top {layout.top} stacks with outstanding allocations:"]
    lines += [f"\taddr = {b.address:x} size = {b.size}" for b in sorted(listed, key=lambda block: block.size)]
    stacks.sort(key=lambda stack: stack.blocks if layout.sort == "count" else stack.size)
    for size, blocks, site in stacks[-layout.top :]:
        lines.append(f"\t{size} bytes in {blocks} allocations from stack")
        lines += map(_frame, whole_stack(site.stack)[1:])
    return as_lines(lines)


def _frame(frame: Frame) -> str:
    place = frame_place(frame) if frame.language == "python" else frame.module and module_name(frame.module)
    module = f" [{place}]" if place else ""
    return f"\t\t0x{frame.offset or 0:016x}\t{printable(frame.function or '[unknown]')}{module}"
