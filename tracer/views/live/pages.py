"""The pages that cover the rows: help, and all about the run."""

from __future__ import annotations

from rich.text import Text

from tracer.model import Snapshot
from tracer.text import printable
from tracer.views.live import look
from tracer.views.live.widgets import hanging
from tracer.views.text import render_summary

_KEYS = (
    ("↑ ↓ j k", "move; also PgUp, PgDn, Home, End"),
    ("1 to 5", "findings, stacks, modules, callers, owners; Tab goes to the next"),
    ("→ ←", "unfold or fold a row"),
    ("Enter", "whole stacks, history, sizes, ages, who holds the blocks"),
    ("o", "order by suspicion, live bytes, growth, blocks or age"),
    ("/", "filter by function, file, module, owner, verdict or kind; Esc clears"),
    ("b", "set or clear a baseline: show only the change from now on"),
    ("p Space", "pause the display; tracing goes on"),
    ("e", "expand or shorten names"),
    ("s", "scan: check whether anything still points to the blocks"),
    ("w", "write a recording of the run so far"),
    ("i", "the summary so far, with every blind spot"),
    ("q", "quit and print the summary; the target runs on"),
)
_VERDICTS = {
    "lost": "keeps rising, and nothing points to its blocks: a leak",
    "growing": "keeps rising; still referenced, or not scanned: maybe a cache",
    "steady": "not rising now",
    "undecided": "too little evidence yet",
}


def help_page(width: int) -> list[Text]:
    lines = [Text("Keys", "bold underline")]
    lines += [Text.assemble((f" {key:<10}", "bold"), meaning) for key, meaning in _KEYS]
    lines += [Text(), Text("Verdicts", "bold underline")]
    lines += [
        Text.assemble((f" {name:<10}", style), _VERDICTS[name]) for name, style in look.VERDICTS.items()
    ]
    lines += [
        Text(),
        Text("Stacks hold only what came after the attach; owners hold every age. ± marks an estimate."),
    ]
    return [part for line in lines for part in hanging(line, width)]


def summary_page(snapshot: Snapshot, width: int) -> list[Text]:
    """The blind spots come first here: the header sends its reader for them."""
    spots = [Text(f"! {printable(spot.text)}", look.WARNING) for spot in snapshot.blind_spots]
    summary = [Text(line) for line in render_summary(snapshot).splitlines()]
    return [part for line in (*spots, *summary) for part in hanging(line, width)]
