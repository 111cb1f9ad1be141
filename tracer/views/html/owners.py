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
    boxes = [_box(None, "heap", sum(branch.bytes for branch in top))]
    pending = [(0, top)]
    while pending:
        parent, branches = pending.pop()
        for branch in branches[:_MOST_CHILDREN]:
            boxes.append(_box(parent, owner_name(branch.steps), branch.bytes, branch))
            pending.append((len(boxes) - 1, branch.children))
        if rest := branches[_MOST_CHILDREN:]:
            name = figures.plural(len(rest), "smaller owner")
            boxes.append(_box(parent, name, sum(branch.bytes for branch in rest)))
    return boxes


def _box(parent: int | None, name: str, size: int, branch: owners.Branch | None = None) -> Json:
    """A box shows its `figures`, which are short so that they fit, and its `facts` on hovering."""
    rate = owners.growth_of(branch) if branch else "-"
    contents = owners.contents(branch.owner) if branch and branch.owner else ""
    return {
        "parent": parent,
        "name": name,
        "bytes": size,
        "figures": [format_bytes(size), *([rate] if rate != "-" else [])],
        "facts": list(filter(None, (branch and branch.verdict, contents))),
        "tone": _tone(branch) if branch else "group",
    }


def _tone(branch: owners.Branch) -> str:
    if branch.path[0] == owners.LOST:
        return "lost"
    return "group" if branch.children else "growing" if branch.verdict == "growing" else "held"
