"""The page around a report. It is built as a tree, so that no text can become markup."""

from __future__ import annotations

import base64
import gzip
import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from tracer.built import built
from tracer.model import Frame
from tracer.views import figures, names
from tracer.views.document import Json

_LONGEST_LINE = 900  # mail may break a line of more than 998 characters


def tag(name: str, *children: Element | str, **attributes: str) -> Element:
    element = Element(name, {key.rstrip("_"): value for key, value in attributes.items()})
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def badge(word: str) -> Element:
    return tag("span", word, class_=f"badge {word}")


def table(headings: Sequence[str], rows: Iterable[Sequence[Element | str]], class_: str) -> Element:
    head = [tag("tr", *(tag("th", heading) for heading in headings))] if headings else []
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", *head, *body, class_=class_), class_="scroll")


def bullets(heading: str, items: Sequence[str], class_: str) -> list[Element]:
    listed = tag("ul", *(tag("li", item) for item in items))
    return [tag("div", tag("strong", heading), listed, class_=class_)] if items else []


def left_out(count: int, noun: str) -> list[Element]:
    words = f"And {figures.plural(count, f'more {noun}')}: --format json has all."
    return [tag("p", words, class_="faint")] if count > 0 else []


def frame_list(
    frames: Sequence[Frame], lead: int = 0, first: str = "", last: str = "", marked: Sequence[Frame] = ()
) -> Element:
    items = [tag("li", first, class_="faint")] if first else []
    for index, frame in enumerate(frames):
        place = tag("span", f" {names.frame_place(frame)} {names.frame_note(frame)}", class_="faint")
        role = "faint" if index < lead else "lead" if index == lead or frame in marked else ""
        items.append(
            tag("li", names.frame_name(frame), place, class_=role, title=names.frame_line(frame, False))
        )
    return tag("ol", *items, *([tag("li", last, class_="faint")] if last else []), class_="stack")


def chart_sections() -> list[Element]:
    """Where report.js draws."""
    search = tag("input", id="search", type="search", placeholder="Search functions and modules")
    controls = [
        tag("select", id="measure"),
        search,
        tag("button", "Reset zoom", id="reset"),
        tag("span", id="matched"),
    ]
    return [
        tag("h2", "Memory over time"),
        tag(
            "p",
            "The charts need JavaScript, in a browser from 2023 or later.",
            id="no-charts",
            class_="faint",
        ),
        tag("div", id="timelines"),
        tag("h2", "Flame graph"),
        tag("div", *controls, class_="controls"),
        tag("p", id="flame-note", class_="faint"),
        tag("div", id="flame"),
    ]


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def render_page(title: str, body: Sequence[Element], charts: Json) -> str:
    """One file that needs no network. Its policy lets only these two scripts run, by their hashes.

    The chart library and the data are packed, and report.js unpacks them.
    """
    here = Path(__file__).parent
    script = (here / "report.js").read_text("utf-8")
    plotly = built("plotly.js.gz").read_bytes()
    allowed = (
        f"'sha256-{_base64(hashlib.sha256(code).digest())}'"
        for code in (script.encode(), gzip.decompress(plotly))
    )
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src {' '.join(allowed)}"
    data = gzip.compress(json.dumps(charts, allow_nan=False, separators=(",", ":")).encode(), 6, mtime=0)
    licence = tag("pre", built("plotly.LICENSE.txt").read_text("utf-8"))
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", **{"http-equiv": "Content-Security-Policy", "content": policy}),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", (here / "report.css").read_text("utf-8")),
    )
    content = tag(
        "body",
        *body,
        tag("footer", tag("details", tag("summary", "Made by leaktop. Charts by plotly.js."), licence)),
        tag("script", _lines(_base64(data)), id="chart-data", type="application/gzip"),
        tag("script", _lines(_base64(plotly)), id="chart-library", type="application/gzip"),
        tag("script", script),
    )
    return f"<!DOCTYPE html>\n{tostring(tag('html', head, content, lang='en'), 'unicode', method='html')}\n"


def _lines(text: str) -> str:
    return "\n".join(text[start : start + _LONGEST_LINE] for start in range(0, len(text), _LONGEST_LINE))
