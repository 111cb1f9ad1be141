"""The report on one run."""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from tracer.model import Finding, Frame, Site, Snapshot, Source
from tracer.text import format_bytes, format_duration, printable
from tracer.views import conclusions, evidence, figures, losses, names, piled
from tracer.views.document import Json
from tracer.views.html import charts
from tracer.views.html.owners import owner_section, treemap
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
from tracer.views.references import rising_counts

# The page is for reading. It says how many it leaves to the JSON.
_MOST_FINDINGS = 30
_MOST_STACKS = 8
_MOST_SITES = 25
_MOST_LOSSES = 15
_MOST_MODULES = 10
_CARD_WIDTH, _CELL_WIDTH = 90, 70  # characters of callers that fit in a finding, and in the table


def render_html(source: Source) -> str:
    snapshot = source.latest()
    found = conclusions.suspects(snapshot)
    body = [
        *_opening(snapshot, found),
        *(_finding(number, finding) for number, finding in enumerate(found[:_MOST_FINDINGS], 1)),
        *left_out(len(found) - _MOST_FINDINGS, "finding"),
        *bullets(*piled.account(snapshot), "facts"),
        *bullets(*losses.one_offs(losses.lost_once(snapshot, found), _MOST_LOSSES), "facts"),
        *bullets(*losses.lost_earlier(snapshot, _MOST_LOSSES), "facts"),
        *bullets(*rising_counts(snapshot.heap), "facts"),
        *(owner_section(snapshot.heap) if snapshot.heap else ()),
        *chart_sections(),
        *_sites(snapshot),
        *_run(snapshot, found),
    ]
    data: Json = {"timelines": [charts.timeline(source)], "flame": charts.flame([snapshot])}
    data["treemap"] = snapshot.heap and treemap(snapshot.heap)
    return render_page(f"leaktop: {conclusions.command_of(snapshot.target)}", body, data)


def _opening(snapshot: Snapshot, found: list[Finding]) -> list[Element]:
    return [
        tag("p", f"leaktop · {conclusions.title(snapshot)}", class_="faint"),
        tag("h1", conclusions.headline(snapshot, found)),
        *([tag("p", " ".join(sentences))] if (sentences := piled.piled_up(snapshot)) else []),
        *(tag("p", sentence) for sentence in conclusions.outlook(snapshot, found)),
        *bullets("Blind spots", [printable(spot.text) for spot in snapshot.blind_spots], "warning"),
    ]


def _stack(site: Site, marked: Sequence[Frame] = ()) -> Element:
    stack = site.stack
    last = "" if stack.complete else names.CUT_SHORT
    return frame_list(stack.frames, stack.lead, printable(stack.allocator), last, marked)


def _finding(number: int, finding: Finding) -> Element:
    name = tag("code", names.finding_name(finding))
    rate = tag("span", figures.typeset(figures.growth_with_error(finding)), class_="rate")
    card = tag(
        "section",
        tag("h3", f"{number}. ", badge(finding.verdict), " ", name, rate),
        class_=f"card {finding.verdict}",
    )
    card.append(tag("p", figures.typeset(evidence.account(finding))))
    for index, site in enumerate(evidence.in_order_of_fixing(finding.sites)[:_MOST_STACKS]):
        chain = tag("code", names.call_chain(names.own_frames(site.stack), _CARD_WIDTH))
        how = tag("span", f" {evidence.how_lost(site)}", class_="faint")
        summary = tag("summary", f"{figures.growth_of(site)} ", chain, how)
        card.append(details := tag("details", summary, _stack(site, finding.frames[:1])))
        if (number, index) == (1, 0):
            details.set("open", "")
    card.extend(left_out(len(finding.sites) - _MOST_STACKS, "stack"))
    return card


def _sites(snapshot: Snapshot) -> list[Element]:
    rows: list[list[Element | str]] = [
        [
            badge(site.verdict),
            "" if site.stack.kind == "fd" else format_bytes(site.live_bytes),
            "" if site.exact else "±" + figures.relative_error(site.bytes_error, site.live_bytes),
            f"{site.live_blocks:,}",
            figures.growth_in_table(site),
            "" if site.age is None else format_duration(site.age),
            tag(
                "details",
                tag("summary", tag("code", names.call_chain(names.own_frames(site.stack), _CELL_WIDTH))),
                _stack(site),
            ),
        ]
        for site in snapshot.sites[:_MOST_SITES]
    ]
    return [
        tag("h2", "Sites"),
        table(("Verdict", "Live", "", "Blocks", "Growth", "Age", "Function and callers"), rows, "sites"),
        *left_out(len(snapshot.sites) - _MOST_SITES, "site"),
    ]


def _run(snapshot: Snapshot, found: list[Finding]) -> list[Element]:
    return [
        tag("h2", "About this run"),
        *bullets("Run", conclusions.run_facts(snapshot), "facts"),
        *bullets("Growth by module", conclusions.growth_by_module(snapshot, _MOST_MODULES), "facts"),
        *bullets("Suppressed", conclusions.suppressions(snapshot), "facts"),
        *bullets("Build ids", conclusions.build_ids(found[:_MOST_FINDINGS]), "facts"),
    ]
