"""The result of `leaktop scan`, as text and as JSON."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tracer.blind_spots.scan import MOSTLY_UNJUDGED
from tracer.model import LEAKING, BlockGroup, Coverage, Heap, Loss, Snapshot
from tracer.scan_result import Scan
from tracer.text import format_bytes, format_duration, printable
from tracer.views.document import Json, coverage_document, document, finite, rising_counts_document
from tracer.views.figures import format_rate, plural
from tracer.views.layout import COMMAND_WIDTH, in_job, paragraphs, section, shortened, wrapped
from tracer.views.names import finding_name
from tracer.views.owners import owner_table
from tracer.views.references import rising_counts

_TYPE_WIDTH = 64
_CENSUS_ROWS = 5  # the owners tell more
_DUMP_WIDTH = 16  # bytes a line, as in `hexdump -C`
_SHARED_KEYS = ("schema", "target", "blind_spots", "blind_spot_codes")


def _bytes(groups: Sequence[BlockGroup]) -> int:
    return sum(group.bytes for group in groups)


def _blocks(groups: Sequence[BlockGroup]) -> int:
    return sum(group.blocks for group in groups)


def _indirect_bytes(groups: Sequence[BlockGroup]) -> int:
    return sum(group.size * group.indirect_blocks for group in groups)


def _probable_bytes(groups: Sequence[BlockGroup]) -> int:
    return sum(group.size * group.probable_blocks for group in groups)


def _losses(heap: Heap | None) -> Mapping[tuple[str | None, int], Loss]:
    return {(loss.type, loss.size): loss for loss in heap.losses} if heap else {}


def _group_document(group: BlockGroup, scan: Scan) -> Json:
    return {
        "type": group.type,
        "language": group.type and ("python" if group.type in scan.python_types else "native"),
        "size": group.size,
        "bytes": group.bytes,
        "blocks": group.blocks,
    }


def _lost_document(group: BlockGroup, loss: Loss, scan: Scan) -> Json:
    return {
        **_group_document(group, scan),
        "indirect_blocks": group.indirect_blocks,
        "probable_blocks": group.probable_blocks,
        "verdict": loss.verdict,
        "bytes_per_second": finite(loss.bytes_per_second),
        **({"contents": scan.contents[group].hex()} if group in scan.contents else {}),
    }


def scan_document(snapshot: Snapshot, scan: Scan) -> Json:
    live, lost, heap = scan.census, scan.lost, snapshot.heap
    of_a_run, losses = document(snapshot), _losses(heap)
    return {
        **{key: of_a_run[key] for key in _SHARED_KEYS},
        "live_bytes": None if live is None else _bytes(live),
        "live_blocks": None if live is None else _blocks(live),
        "lost_bytes": None if lost is None else _bytes(lost),
        "lost_blocks": None if lost is None else _blocks(lost),
        "direct_bytes": None if lost is None else _bytes(lost) - _indirect_bytes(lost),
        "indirect_bytes": None if lost is None else _indirect_bytes(lost),
        "probable_bytes": None if lost is None else _probable_bytes(lost),
        "judged": scan.coverage and coverage_document(scan.coverage),
        "seconds": round(snapshot.seconds, 3),
        "scans": heap.scans if heap else 1,
        "passes": scan.effort.passes,
        "longest_pause_seconds": scan.effort.longest_pause,
        "growth": {"heap_bytes_per_second": finite(heap.bytes_per_second) if heap else None},
        "findings": of_a_run["findings"],
        "owners": of_a_run["owners"],
        "groups": [_lost_document(group, losses[group.type, group.size], scan) for group in lost or ()],
        "rising_counts": rising_counts_document(heap),
        "census": [_group_document(group, scan) for group in live or ()],
    }


def _how_lost(group: BlockGroup) -> str:
    if group.indirect_blocks in (0, group.blocks):
        return "indirectly" if group.indirect_blocks else "directly"
    return "both"


def _dump(contents: bytes) -> list[str]:
    rows = [contents[at : at + _DUMP_WIDTH] for at in range(0, len(contents), _DUMP_WIDTH)]
    texts = ("".join(chr(byte) if 32 <= byte < 127 else "." for byte in row) for row in rows)
    return [f"{'':12}{row.hex(' '):48} {text}" for row, text in zip(rows, texts)]


def _sizes(group: BlockGroup) -> str:
    return f"{format_bytes(group.bytes):>10} {group.blocks:>11,} {group.size:>11,}"


def _rest(groups: Sequence[BlockGroup]) -> list[str]:
    if not groups:
        return []
    return [
        f"{format_bytes(_bytes(groups)):>10} {_blocks(groups):>11,}  in {plural(len(groups), 'more group')}"
    ]


_SIZE_HEADINGS = f"{'BYTES':>10} {'BLOCKS':>11} {'SIZE':>11}"


def _lost_table(scan: Scan, heap: Heap | None, rows: int) -> list[str]:
    losses, has_rates = _losses(heap), bool(heap and heap.scans > 1)
    lines = [f"{_SIZE_HEADINGS}  LOST        {'     GROWTH  ' * has_rates}TYPE"]
    for group in (scan.lost or ())[:rows]:
        loss = losses[group.type, group.size]
        rate = format_rate(loss.bytes_per_second or 0) if loss.verdict in LEAKING else "-"
        name = shortened(group.type or "-", _TYPE_WIDTH)
        lines.append(f"{_sizes(group)}  {_how_lost(group):12}{f'{rate:>11}  ' * has_rates}{name}")
        lines += _dump(scan.contents.get(group, b""))
    return [*lines, *_rest((scan.lost or ())[rows:])] if scan.lost else []


def _census_table(census: Sequence[BlockGroup], rows: int) -> list[str]:
    lines = [f"{_sizes(group)}  {shortened(group.type or '-', _TYPE_WIDTH)}" for group in census[:rows]]
    return [f"{_SIZE_HEADINGS}  TYPE", *lines, *_rest(census[rows:])] if census else []


def _growth_headline(snapshot: Snapshot, heap: Heap) -> list[str]:
    span = f"{plural(heap.scans, 'scan')} over {format_duration(snapshot.seconds)}"
    lines = [
        f"{finding.verdict.upper()} {format_rate(finding.bytes_per_second)}: {finding_name(finding)}"
        for finding in snapshot.findings
    ]
    if lines:
        return lines
    if heap.verdict == "growing":
        return [f"The heap grows by {format_rate(heap.bytes_per_second or 0)}, but no one owner stands out."]
    levels: list[Heap | Loss] = [heap, *heap.losses]
    if any(each.verdict == "undecided" and (each.bytes_per_second or 0) > 0 for each in levels):
        return [f"{span.capitalize()} do not tell yet whether it grows. Give a longer --duration."]
    return [f"No owner and no loss kept growing in {span}."]


def _mostly_unjudged(snapshot: Snapshot) -> list[str]:
    return [spot.text for spot in snapshot.blind_spots if spot.code == MOSTLY_UNJUDGED.code]


def _judged(coverage: Coverage) -> list[str]:
    rest = ", ".join(f"{name} ({format_bytes(size)})" for name, size in coverage.rest)
    judged = f"Judged: {coverage.share:.0%} of {format_bytes(coverage.private_bytes)} of private memory."
    return wrapped(judged + f" The rest is {rest}." * bool(rest))


def _loss_headline(snapshot: Snapshot, scan: Scan) -> str:
    if scan.lost is None:
        return "Could not tell what is lost."
    if not scan.lost and _mostly_unjudged(snapshot):
        return "Could not tell whether anything is lost. The part that was checked has no lost block."
    if not scan.lost:
        where = "in the part of the heap that could be checked" if snapshot.blind_spots else "in the heap"
        return f"Nothing is lost: something points to every block {where}."
    total, indirect = _bytes(scan.lost), _indirect_bytes(scan.lost)
    return (
        f"{'Probably lost' if _probable_bytes(scan.lost) == total else 'Lost'}: {format_bytes(total)} in "
        f"{plural(_blocks(scan.lost), 'block')} "
        f"({format_bytes(total - indirect)} directly, {format_bytes(indirect)} indirectly)."
    )


def _caveat(lost: Sequence[BlockGroup]) -> list[str]:
    """If all of it is probable, a blind spot says why."""
    if _probable_bytes(lost) in (0, _bytes(lost)):
        return []
    return wrapped(
        f"Of that, {format_bytes(_probable_bytes(lost))} is probable rather than certain: blocks that are "
        "like the other lost ones, and that only stale pointers in recycled memory lead to."
    )


def _advice(snapshot: Snapshot, heap: Heap) -> str:
    share = heap.lost_bytes / max(heap.live_bytes, 1)
    percent = f"{share:.0%}" if share >= 0.01 else "Less than 1%"
    extent = f"{percent} of the heap in use is lost. " if share else ""
    if not snapshot.target.host:  # a core
        return f"{extent}To see what grows, scan two cores with -o, and compare them with `leaktop diff`."
    pid = snapshot.target.pid
    if heap.scans > 1:
        return extent + f"To see which code makes the blocks: `leaktop top {pid}`." * bool(snapshot.findings)
    return f"{extent}To see what grows: `leaktop scan {pid} -d 1m`, or with its code: `leaktop top {pid}`."


def render_scan(snapshot: Snapshot, scan: Scan, rows: int) -> str:
    target, heap = snapshot.target, snapshot.heap
    times = f"{heap.scans} times " if heap and heap.scans > 1 else ""
    title = f"{shortened(target.command, COMMAND_WIDTH)} (pid {target.pid}{in_job(target.job)}), "
    title += f"scanned {times}in {snapshot.seconds:.1f} s"
    if milliseconds := 1000 * scan.effort.longest_pause:
        title += f"; longest pause {milliseconds:.{1 if milliseconds >= 0.1 else 3}f} ms"
    in_use = []
    if scan.census is not None:
        in_use = [f"In use: {format_bytes(scan.live_bytes)} in {plural(scan.live_blocks, 'block')}."]
    first = _mostly_unjudged(snapshot)
    spots = [spot.text for spot in snapshot.blind_spots if spot.text not in first]
    return paragraphs(
        [line for text in first for line in wrapped(text)],
        [title],
        [printable(line) for line in _growth_headline(snapshot, heap)] if heap and times else [],
        [_loss_headline(snapshot, scan), *_lost_table(scan, heap, rows)],
        _caveat(scan.lost or ()),
        section(*rising_counts(heap)),
        [line for text in spots for line in wrapped(f"Blind spot: {printable(text)}")],
        _judged(scan.coverage) if scan.coverage else [],
        [*in_use, *map(printable, owner_table(heap.owners, rows) if heap else ())],
        _census_table(scan.census or (), min(rows, _CENSUS_ROWS) if heap else rows),
        wrapped(_advice(snapshot, heap)) if heap else [],
    )
