"""The result of `leaktop scan`, as text and as JSON."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tracer.blind_spots import BlindSpot
from tracer.model import BlockGroup, Target
from tracer.text import format_bytes, printable
from tracer.views.document import SCHEMA, Json, blind_spots_document, target_document
from tracer.views.figures import plural
from tracer.views.layout import paragraphs, shortened, wrapped

_TYPE_WIDTH = 64


class ScanReport(NamedTuple):
    target: Target
    blind_spots: tuple[BlindSpot, ...]
    live: Sequence[BlockGroup] | None  # None if the heap could not be walked
    lost: Sequence[BlockGroup] | None  # None if reachability was not checked
    probable_bytes: int  # of the lost ones: only leftovers in other blocks point to them
    seconds: float
    passes: int
    longest_pause: float
    contents: Mapping[BlockGroup, bytes]


def _bytes(groups: Sequence[BlockGroup]) -> int:
    return sum(group.bytes for group in groups)


def _blocks(groups: Sequence[BlockGroup]) -> int:
    return sum(group.blocks for group in groups)


def _indirect_bytes(groups: Sequence[BlockGroup]) -> int:
    return sum(group.size * group.indirect_blocks for group in groups)


def _group_document(group: BlockGroup) -> Json:
    return {"type": group.type, "size": group.size, "bytes": group.bytes, "blocks": group.blocks}


def scan_document(report: ScanReport) -> Json:
    live, lost = report.live, report.lost
    return {
        "schema": SCHEMA,
        "target": target_document(report.target),
        **blind_spots_document(report.blind_spots),
        "live_bytes": None if live is None else _bytes(live),
        "live_blocks": None if live is None else _blocks(live),
        "lost_bytes": None if lost is None else _bytes(lost),
        "lost_blocks": None if lost is None else _blocks(lost),
        "direct_bytes": None if lost is None else _bytes(lost) - _indirect_bytes(lost),
        "indirect_bytes": None if lost is None else _indirect_bytes(lost),
        "probable_bytes": None if lost is None else report.probable_bytes,
        "seconds": round(report.seconds, 3),
        "passes": report.passes,
        "longest_pause_seconds": report.longest_pause,
        "groups": [
            _group_document(group)
            | {"indirect_blocks": group.indirect_blocks}
            | ({"contents": report.contents[group].hex()} if group in report.contents else {})
            for group in lost or ()
        ],
        "census": [_group_document(group) for group in live or ()],
    }


def _how_lost(group: BlockGroup) -> str:
    if group.indirect_blocks in (0, group.blocks):
        return "indirectly" if group.indirect_blocks else "directly"
    return "both"


def _dump(contents: bytes) -> list[str]:
    rows = [contents[at : at + 16] for at in range(0, len(contents), 16)]
    texts = ("".join(chr(byte) if 32 <= byte < 127 else "." for byte in row) for row in rows)
    return [f"{'':12}{row.hex(' '):48} {text}" for row, text in zip(rows, texts)]


def _table(groups: Sequence[BlockGroup], rows: int, report: ScanReport, lost: bool) -> list[str]:
    lines = [f"{'BYTES':>10} {'BLOCKS':>11} {'SIZE':>11}  {'LOST        ' * lost}TYPE"]
    for group in groups[:rows]:
        how = f"{_how_lost(group):12}" if lost else ""
        name = shortened(group.type or "-", _TYPE_WIDTH)
        lines.append(f"{format_bytes(group.bytes):>10} {group.blocks:>11,} {group.size:>11,}  {how}{name}")
        lines += _dump(report.contents.get(group, b"")) if lost else []
    if rest := groups[rows:]:
        lines.append(
            f"{format_bytes(_bytes(rest)):>10} {_blocks(rest):>11,}  in {plural(len(rest), 'more group')}"
        )
    return lines


def _headline(report: ScanReport) -> str:
    if report.lost is None:
        return "Could not tell what is lost."
    if not report.lost:
        where = "in the part of the heap that could be checked" if report.blind_spots else "in the heap"
        return f"Nothing is lost: something points to every block {where}."
    total, indirect = _bytes(report.lost), _indirect_bytes(report.lost)
    return (
        f"Lost: {format_bytes(total)} in {plural(_blocks(report.lost), 'block')} "
        f"({format_bytes(total - indirect)} directly, {format_bytes(indirect)} indirectly)."
    )


def _caveat(report: ScanReport) -> list[str]:
    if not report.probable_bytes:
        return []
    return wrapped(
        f"Of that, {format_bytes(report.probable_bytes)} is probable rather than certain: blocks that are "
        "like the other lost ones, and that only leftovers in recycled memory point to."
    )


def _advice(report: ScanReport) -> str:
    trace = f"`leaktop top {report.target.pid} --scan`"
    if report.lost:
        share = _bytes(report.lost) / (_bytes(report.live or report.lost) or 1)
        extent = f"{share:.0%}" if share >= 0.01 else "Less than 1%"
        return f"{extent} of the heap in use is lost. To see whether more is being lost, and where: {trace}."
    return f"Memory can grow while it is still referenced. To see where, and who holds it: {trace}."


def render_scan(report: ScanReport, rows: int) -> str:
    title = (
        f"{shortened(report.target.command, 60)} (pid {report.target.pid}), scanned in {report.seconds:.1f} s"
    )
    if report.longest_pause:
        milliseconds = 1000 * report.longest_pause
        title += f"; longest pause {milliseconds:.{1 if milliseconds >= 0.1 else 3}f} ms"
    census = []
    if report.live is not None:
        census = [f"In use: {format_bytes(_bytes(report.live))} in {plural(_blocks(report.live), 'block')}."]
        census += _table(report.live, rows, report, lost=False)
    return paragraphs(
        [title],
        [_headline(report), *(_table(report.lost, rows, report, lost=True) if report.lost else [])],
        _caveat(report),
        [line for spot in report.blind_spots for line in wrapped(f"Blind spot: {printable(spot.text)}")],
        census,
        wrapped(_advice(report)) if report.lost is not None else [],
    )
