"""The comparison of two runs."""

from __future__ import annotations

from xml.etree.ElementTree import Element

from tracer.comparison import Comparison, Difference, Side
from tracer.model import LEAKING, Kind, Source
from tracer.text import printable
from tracer.views import conclusions, figures, names
from tracer.views.diff import held_by, rate_of, tally
from tracer.views.html import charts
from tracer.views.html.page import (
    badge,
    bullets,
    chart_sections,
    frame_list,
    left_out,
    render_page,
    table,
    tag,
)

_MOST_DIFFERENCES = 100


def render_diff_html(comparison: Comparison, old: Source, new: Source) -> str:
    runs = (("Old", comparison.old, old), ("New", comparison.new, new))
    paths = f"{printable(comparison.old.path)} → {printable(comparison.new.path)}"
    spots = [f"{name}: {printable(spot.text)}" for name, run, _ in runs for spot in run.blind_spots]
    differences = comparison.differences
    body = [
        tag("p", f"leaktop · {paths}", class_="faint"),
        tag("h1", _headline(comparison)),
        *(tag("p", tag("strong", f"{name}: "), _outcome(source)) for name, _, source in runs),
        *bullets("Blind spots", spots, "warning"),
        *map(_difference, differences[:_MOST_DIFFERENCES]),
        *left_out(len(differences) - _MOST_DIFFERENCES, "difference"),
        *chart_sections(),
        tag("h2", "About these runs"),
    ]
    for name, run, source in runs:
        snapshot = source.latest()
        body += bullets(name, [conclusions.title(snapshot), *conclusions.run_facts(snapshot)], "facts")
        body += bullets(f"Suppressed in the {name.lower()} run", conclusions.suppressions(run), "facts")
    data = {
        "timelines": [charts.timeline(source, name) for name, _, source in runs],
        "flame": charts.flame([old.latest(), new.latest()]),
    }
    return render_page(f"leaktop: {paths}", body, data)


def _headline(comparison: Comparison) -> str:
    changes = tally(comparison)
    return f"{changes}." if changes else "Neither run has a finding to compare."


def _outcome(source: Source) -> str:
    snapshot = source.latest()
    found = conclusions.suspects(snapshot)
    return " ".join(
        [conclusions.headline(snapshot, found), *([] if found else [conclusions.sensitivity(snapshot)])]
    )


def _side(name: str, side: Side, kind: Kind) -> list[Element | str]:
    if side.verdict is None:
        return [name, "held nothing", "", ""]
    rate = figures.typeset(rate_of(side, kind)) if side.verdict in LEAKING else ""
    return [name, badge(side.verdict), rate, f"holds {held_by(side, kind)}"]


def _difference(difference: Difference) -> Element:
    sides = (_side("Old", difference.old, difference.kind), _side("New", difference.new, difference.kind))
    return tag(
        "section",
        tag("h3", badge(difference.change), " ", tag("code", names.call_chain(difference.frames, 0))),
        table((), sides, "sides"),
        *([tag("p", printable(difference.note))] if difference.note else []),
        tag(
            "details",
            tag("summary", tag("code", names.call_chain(difference.frames, 100))),
            frame_list(difference.frames),
        ),
        class_=f"card {difference.change}",
    )
