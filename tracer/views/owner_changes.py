"""How the owners and the losses of two runs' last scans differ, as rows for any view and as JSON."""

from __future__ import annotations

from typing import NamedTuple

from tracer.comparison import Comparison, LossChange, OwnerChange
from tracer.model import LEAKING, Loss, Owner
from tracer.owner_paths import bare_steps
from tracer.text import format_bytes, printable
from tracer.views import figures, names
from tracer.views.document import Json, finite

HEADINGS = ("OLD", "NEW", "CHANGE", "OWNER")
_NOTICEABLE = 0.001  # of the larger heap: two starts of one program differ by that much


class Row(NamedTuple):
    old: str
    new: str
    change: str
    name: str
    detail: str


def summary(comparison: Comparison) -> str | None:
    """None if neither run has a scan."""
    old, new = comparison.old.heap, comparison.new.heap
    if not (old and new):
        return f"Owners are not compared: {'NEW' if old else 'OLD'} has no scan." if old or new else None
    return (
        f"At their last scans the heap had {format_bytes(old.live_bytes)} in use in OLD and "
        f"{format_bytes(new.live_bytes)} in NEW, of which {format_bytes(old.lost_bytes)} and "
        f"{format_bytes(new.lost_bytes)} lost. Sizes also depend on a process's age and load."
    )


def rows(comparison: Comparison, most: int) -> list[Row]:
    """The largest changes, and one row for all the others, so that they add up."""
    changes: list[OwnerChange | LossChange] = [*(comparison.owners or ()), *(comparison.losses or ())]
    changes.sort(key=lambda change: -abs(change.change_bytes))
    largest = max((run.heap.live_bytes for run in (comparison.old, comparison.new) if run.heap), default=0)
    count = sum(abs(change.change_bytes) > _NOTICEABLE * largest for change in changes[:most])
    result = list(map(_row, changes[:count]))
    if rest := changes[count:]:
        old = sum(change.old.bytes for change in rest if change.old)
        new = sum(change.new.bytes for change in rest if change.new)
        name = figures.plural(len(rest), "other") if count else f"all {len(rest):,}, each about the same"
        result.append(Row(format_bytes(old), format_bytes(new), figures.format_change(new - old), name, ""))
    return result


def _row(change: OwnerChange | LossChange) -> Row:
    sides = (change.old, change.new)
    sizes = [format_bytes(side.bytes) if side else "-" for side in sides]
    if isinstance(change, LossChange):
        name = f"lost: {printable(change.type or 'blocks')} of {change.size:,} B"
        probable = max(side.probable_blocks for side in (change.old, change.new) if side)
        details = [f"{probable:,} of them only probably"] if probable else []
    else:
        name, details = names.owner_name(change.path), _owner_details(change)
    for run, side in zip(("OLD", "NEW"), sides):
        if side and side.verdict in LEAKING and side.bytes_per_second:
            details.append(f"{figures.format_rate(side.bytes_per_second)} in {run}")
    return Row(sizes[0], sizes[1], figures.format_change(change.change_bytes), name, "; ".join(details))


def _owner_details(change: OwnerChange) -> list[str]:
    old, new, details = change.old, change.new, []
    if old and new and old.elements is not None and new.elements not in (None, old.elements):
        details.append(f"from {old.elements:,} to {figures.plural(new.elements, 'element')}")
    if old and new and old.path != new.path:
        details.append(f"matched by its shape to {names.owner_name(old.path)}")
    return details


def changes_document(comparison: Comparison) -> Json:
    owners, losses = comparison.owners, comparison.losses
    return {
        "owners": None
        if owners is None
        else [{"path": bare_steps(change.path), **_sides(change)} for change in owners],
        "losses": None
        if losses is None
        else [{"type": change.type, "size": change.size, **_sides(change)} for change in losses],
    }


def _sides(change: OwnerChange | LossChange) -> Json:
    return {"change_bytes": change.change_bytes, "old": _side(change.old), "new": _side(change.new)}


def _side(side: Owner | Loss | None) -> Json | None:
    if side is None:
        return None
    figures_of_both = {
        "bytes": side.bytes,
        "blocks": side.blocks,
        "bytes_per_second": finite(side.bytes_per_second),
        "verdict": side.verdict,
    }
    if isinstance(side, Loss):
        return figures_of_both | {"probable_blocks": side.probable_blocks}
    return figures_of_both | {"path": bare_steps(side.path), "elements": side.elements}
