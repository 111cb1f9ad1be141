"""Loss records in memcheck's layout. Only blocks that a scan has checked get memcheck's words."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tracer.model import LEAKING, Frame, Reachability, Site, Snapshot
from tracer.text import format_duration, printable
from tracer.views import conclusions, figures
from tracer.views.exports.common import as_lines, descriptors, whole_stack
from tracer.views.names import module_name

_STATES = ("definitely lost", "indirectly lost", "still reachable", "not scanned")


class _Record(NamedTuple):
    size: int
    blocks: int
    state: str
    site: Site


def render(snapshot: Snapshot) -> bytes:
    records = sorted((r for site in snapshot.sites for r in _records(site)), key=lambda record: record.size)
    lines = [
        f"leaktop: what was allocated in {format_duration(snapshot.seconds)} and not freed",
        f"Command: {printable(snapshot.target.command)}",
        "",
    ]
    for site in filter(descriptors, snapshot.sites):
        lines += [f"{site.live_blocks:,} open file descriptors", *_stack(site), ""]
    for number, (size, blocks, state, site) in enumerate(records, 1):
        place = f"loss record {number:,} of {len(records):,}"
        lines += [f"{size:,} bytes in {blocks:,} blocks are {state} in {place}", *_stack(site), ""]
    lines += ["LEAK SUMMARY:", *_summary(snapshot, records), ""]
    lines.append(conclusions.headline(snapshot, conclusions.suspects(snapshot)))
    lines += [f"Blind spot: {printable(spot.text)}" for spot in snapshot.blind_spots]
    return as_lines([f"=={snapshot.target.pid}== {line}" for line in lines])


def _records(site: Site) -> Iterator[_Record]:
    """A scan counts lost blocks as one figure, so blocks are shared out by bytes."""
    scan = site.reachability or Reachability(0, 0, 0, 0)
    direct, indirect, held, lost_blocks = (
        scan.direct_bytes,
        scan.indirect_bytes,
        scan.held_bytes,
        scan.lost_blocks,
    )
    unscanned = max(0, site.live_bytes - direct - indirect - held)
    counts = (
        *_share(lost_blocks, direct, indirect),
        *_share(site.live_blocks - lost_blocks, held, unscanned),
    )
    for size, blocks, state in zip((direct, indirect, held, unscanned), counts, _STATES):
        if size > 0:
            yield _Record(size, max(1, blocks), state, site)


def _share(blocks: int, first: int, second: int) -> tuple[int, int]:
    share = round(blocks * first / (first + second)) if first else 0
    return share, blocks - share


def _stack(site: Site) -> list[str]:
    frames = whole_stack(site.stack)
    lines = [f"   {'by' if depth else 'at'} {_frame(frame)}" for depth, frame in enumerate(frames)]
    notes = [f"{site.verdict}, {figures.growth_with_error(site)}"] if site.verdict in LEAKING else []
    if not site.exact:
        notes.append(f"estimated from samples: {figures.held_by(site)}")
    return [*lines, *(f" {note}" for note in notes)]


def _frame(frame: Frame) -> str:
    text = f"0x{frame.offset or 0:X}: {printable(frame.function or '???')}"
    if frame.file and frame.line:
        return f"{text} ({module_name(frame.file)}:{frame.line})"
    return f"{text} (in {printable(frame.module)})" if frame.module else text


def _summary(snapshot: Snapshot, records: list[_Record]) -> list[str]:
    totals = {state: [(r.size, r.blocks) for r in records if r.state == state] for state in _STATES}
    if snapshot.scanned is None:  # "definitely lost: 0 bytes" would read as a clean result
        totals = {state: parts for state, parts in totals.items() if parts or state == "not scanned"}
    totals["suppressed"] = [(rule.live_bytes, rule.live_blocks) for rule in snapshot.suppressed]
    return [
        f"{state:>18}: {sum(size for size, _ in parts):,} bytes in {sum(n for _, n in parts):,} blocks"
        for state, parts in totals.items()
    ]
