"""The comparison of two runs."""

from __future__ import annotations

from collections import Counter
from xml.etree.ElementTree import Element

from tracer.comparison import CHANGES, Comparison, Difference, Side
from tracer.model import Kind, Source
from tracer.text import format_bytes, printable
from tracer.views import conclusions, figures, names
from tracer.views.html import charts
from tracer.views.html.page import badge, bullets, chart_sections, frame_list, render_page, table, tag

_MOST_DIFFERENCES = 100


def render_diff_html(comparison: Comparison, old: Source, new: Source) -> str:
    runs = (("Old", comparison.old, old), ("New", comparison.new, new))
    paths = f"{printable(comparison.old.path)} → {printable(comparison.new.path)}"
    spots = [f"{name}: {printable(spot)}" for name, run, _ in runs for spot in run.blind_spots]
    differences = comparison.differences
    body = [
        tag("p", f"leaktop · {paths}", class_="faint"),
        tag("h1", _headline(comparison)),
        *(tag("p", tag("strong", f"{name}: "), _outcome(source)) for name, _, source in runs),
        *bullets("Blind spots", spots, "warning"),
        *map(_difference, differences[:_MOST_DIFFERENCES]),
    ]
    if rest := differences[_MOST_DIFFERENCES:]:
        body.append(tag("p", f"And {len(rest):,} more: --format json has all.", class_="faint"))
    body += [*chart_sections(), tag("h2", "About these runs")]
    for name, _, source in runs:
        body += bullets(
            name, [conclusions.title(source.latest()), *conclusions.run_facts(source.latest())], "facts"
        )
    data = {
        "timelines": [charts.timeline(source, name) for name, _, source in runs],
        "flame": charts.flame([old.latest(), new.latest()]),
    }
    return render_page(f"leaktop: {paths}", body, data)


def _headline(comparison: Comparison) -> str:
    counts = Counter(difference.change for difference in comparison.differences)
    changes = ", ".join(f"{counts[change]:,} {change}" for change in CHANGES if counts[change])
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
    rate = figures.format_descriptor_rate(side.rate) if kind == "fd" else figures.format_rate(side.rate)
    if side.rate and side.rate_error:
        rate += f" ±{figures.relative_error(side.rate_error, side.rate)}"
    held = figures.plural(side.live_blocks, "descriptor") if kind == "fd" else format_bytes(side.live_bytes)
    return [name, badge(side.verdict), rate, f"holds {held}"]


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
