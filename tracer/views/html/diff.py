"""The comparison of two runs."""

from __future__ import annotations

from xml.etree.ElementTree import Element

from tracer.comparison import Comparison, Difference, Side
from tracer.model import LEAKING, Kind, Source
from tracer.text import printable
from tracer.views import conclusions, figures, names, owner_changes
from tracer.views.diff import builds, calls_of, holdings, rate_of, tally, without_findings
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

# The page is for reading. It says how many it leaves to the JSON.
_MOST_DIFFERENCES = 100
_MOST_OWNERS = 50
_CHAIN_WIDTH = 100  # characters of callers that fit on a line of the page


def render_diff_html(comparison: Comparison, old: Source, new: Source) -> str:
    runs = (("Old", comparison.old, old), ("New", comparison.new, new))
    paths = f"{printable(comparison.old.path)} → {printable(comparison.new.path)}"
    spots = [f"{name}: {printable(spot.text)}" for name, run, _ in runs for spot in run.blind_spots]
    differences = comparison.differences
    # Those have no stacks to chart.
    are_only_scans = comparison.old.engine == comparison.new.engine == "scan"
    body = [
        tag("p", f"leaktop · {paths}", class_="faint"),
        tag("h1", _headline(comparison)),
        *(tag("p", tag("strong", f"{name}: "), _outcome(source)) for name, _, source in runs),
        *bullets("Blind spots", spots, "warning"),
        *map(_difference, differences[:_MOST_DIFFERENCES]),
        *left_out(len(differences) - _MOST_DIFFERENCES, "difference"),
        *_owners(comparison),
        tag("div", *chart_sections(), **({"hidden": ""} if are_only_scans else {})),
        tag("h2", "About these runs"),
        *bullets("Builds that differ", builds(comparison), "facts"),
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
    return f"{changes}." if changes else without_findings(comparison)


def _owners(comparison: Comparison) -> list[Element]:
    if not (summary := owner_changes.summary(comparison)):
        return []
    rows = [
        (
            row.old,
            row.new,
            row.change,
            tag("span", tag("code", row.name), " ", tag("span", row.detail, class_="faint")),
        )
        for row in owner_changes.rows(comparison, _MOST_OWNERS)
    ]
    headings = [heading.capitalize() for heading in owner_changes.HEADINGS]
    return [
        tag("h2", "Owners"),
        tag("p", summary),
        *([table(headings, rows, "owner-changes")] if rows else []),
    ]


def _outcome(source: Source) -> str:
    snapshot = source.latest()
    found = conclusions.suspects(snapshot)
    return " ".join(
        [conclusions.headline(snapshot, found), *([] if found else [conclusions.sensitivity(snapshot)])]
    )


def _side(name: str, side: Side, kind: Kind) -> list[Element | str]:
    if side.verdict is None:
        return [name, "held nothing" if side.calls else "not seen", "", "", calls_of(side)]
    rate = figures.typeset(rate_of(side, kind)) if side.verdict in LEAKING else ""
    return [name, badge(side.verdict), rate, holdings(side, kind), calls_of(side)]


def _difference(difference: Difference) -> Element:
    sides = (_side("Old", difference.old, difference.kind), _side("New", difference.new, difference.kind))
    owner = None if names.is_named_by_owner(difference.finding) else difference.finding.owner
    summary = tag("summary", tag("code", names.call_chain(difference.frames, _CHAIN_WIDTH)))
    return tag(
        "section",
        tag("h3", badge(difference.change), " ", tag("code", names.finding_name(difference.finding))),
        table((), sides, "sides"),
        *([tag("p", "Held by ", tag("code", names.owner_name(owner)))] if owner else []),
        *([tag("p", printable(difference.note))] if difference.note else []),
        *([tag("details", summary, frame_list(difference.frames))] if difference.frames else []),
        class_=f"card {difference.change}",
    )
