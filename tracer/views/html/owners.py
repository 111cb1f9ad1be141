"""The part of a report that says who holds the heap: a treemap, and a table."""

from __future__ import annotations

from xml.etree.ElementTree import Element

from tracer.model import Heap
from tracer.text import format_bytes, format_duration
from tracer.views import figures, owners
from tracer.views.document import Json
from tracer.views.html.page import badge, left_out, table, tag
from tracer.views.names import owner_name

_MOST_ROWS = 25
_MOST_CHILDREN = 60  # of one box. More would be too small to read, so the rest are drawn as one.


def owner_section(heap: Heap) -> list[Element]:
    rows: list[list[Element | str]] = [
        [
            badge(owner.verdict),
            format_bytes(owner.bytes),
            f"{owner.blocks:,}",
            owners.growth_of(owner),
            tag(
                "span",
                tag("code", owner_name(owner.path), title=owner_name(owner.path, short=False)),
                tag("span", f" {owners.contents(owner)}", class_="faint"),
            ),
        ]
        for owner in sorted(heap.owners, key=owners.rank)[:_MOST_ROWS]
    ]
    when = f"At the last scan, {format_duration(heap.seconds)} after the attach"
    legend = "Each box counts blocks of every age. Orange keeps rising, and red is lost. Click to zoom."
    return [
        tag("h2", "Who holds the heap"),
        tag("p", f"{when}: {owners.describe_heap(heap)}."),
        tag("p", legend, class_="faint"),
        tag("div", id="treemap"),
        table(("Verdict", "Held", "Blocks", "Growth", "Owner"), rows, "sites"),
        *left_out(len(heap.owners) - _MOST_ROWS, "owner"),
    ]


def treemap(heap: Heap) -> list[Json]:
    """The boxes that report.js draws. Each names its parent by its place in the list."""
    top = owners.tree(heap)
    boxes = [_box(None, "heap", sum(branch.bytes for branch in top), [], "group")]
    pending = [(0, top)]
    while pending:
        parent, branches = pending.pop()
        for branch in branches[:_MOST_CHILDREN]:
            boxes.append(_box(parent, owner_name(branch.steps), branch.bytes, _facts(branch), _tone(branch)))
            pending.append((len(boxes) - 1, branch.children))
        if rest := branches[_MOST_CHILDREN:]:
            name = figures.plural(len(rest), "smaller owner")
            boxes.append(_box(parent, name, sum(branch.bytes for branch in rest), [], "held"))
    return boxes


def _box(parent: int | None, name: str, size: int, facts: list[str], tone: str) -> Json:
    return {
        "parent": parent,
        "name": name,
        "bytes": size,
        "facts": [format_bytes(size), *facts],
        "tone": tone,
    }


def _facts(branch: owners.Branch) -> list[str]:
    rate = owners.growth_of(branch)
    contents = owners.contents(branch.owner) if branch.owner else ""
    return [*([f"{branch.verdict}, {rate}"] if rate != "-" else []), *filter(None, [contents])]


def _tone(branch: owners.Branch) -> str:
    if branch.path[0] == owners.LOST:
        return "lost"
    return "group" if branch.children else "growing" if branch.verdict == "growing" else "held"
