"""A comparison of two runs, as text and as JSON."""

from __future__ import annotations

import math
import textwrap
from collections import Counter

from tracer.comparison import CHANGES, Comparison, Difference, Run, Side
from tracer.model import LEAKING, Kind
from tracer.text import format_bytes, format_duration, printable
from tracer.views import conclusions, figures, names
from tracer.views.document import SCHEMA, Json, frame_document, target_document

_FRAMES = 6


def render_diff(comparison: Comparison) -> str:
    runs = (("OLD", comparison.old), ("NEW", comparison.new))
    paragraphs = [[_describe_run(name, run) for name, run in runs], _headline(comparison)]
    paragraphs += map(_difference, comparison.differences)
    for name, run in runs:
        hidden = [f"{rule.rule}: {format_bytes(rule.live_bytes)}" for rule in run.suppressed]
        for title, items in (
            (f"Blind spots of {name}:", run.blind_spots),
            (f"Suppressed in {name}:", hidden),
        ):
            if items:
                paragraphs.append([title, *(f"  - {printable(item)}" for item in items)])
    return "\n\n".join(map("\n".join, paragraphs))


def _describe_run(name: str, run: Run) -> str:
    return f"{name}  {printable(run.path)}: {printable(run.target.command)}, {format_duration(run.seconds)}"


def _headline(comparison: Comparison) -> list[str]:
    counts = Counter(difference.change for difference in comparison.differences)
    found = ", ".join(f"{counts[change]:,} {change}" for change in CHANGES if counts[change])
    lines = [f"Leaks: {found}." if found else "Neither run found a leak."]
    if counts["fixed"] or not found:
        lines += textwrap.wrap(f"Of NEW: {conclusions.sensitivity(comparison.new)}", 78)
        lines.append("A leak shows only if its code runs: give both runs the same load.")
    return lines


def _difference(difference: Difference) -> list[str]:
    lines = [f"{difference.change.upper()}: {names.call_chain(difference.frames[:1], 100)}"]
    lines.append(f"  before  {_describe_side(difference.old, difference.kind)}")
    lines.append(f"  after   {_describe_side(difference.new, difference.kind)}")
    if difference.note:
        lines.append(f"  {difference.note}")
    for index, frame in enumerate(difference.frames):
        if index < _FRAMES or frame.language == "python":
            lines.append(f"    {names.frame_line(frame)}")
        elif lines[-1] != "    ...":
            lines.append("    ...")
    return lines


def _describe_side(side: Side, kind: Kind) -> str:
    if side.verdict is None:
        return "holds nothing"
    held = figures.plural(side.live_blocks, "descriptor") if kind == "fd" else format_bytes(side.live_bytes)
    if side.verdict not in LEAKING:
        return f"{side.verdict}, holds {held}"
    rate = f"{side.rate * figures.HOUR:+,.0f} fd/h" if kind == "fd" else figures.format_rate(side.rate)
    return f"{side.verdict}, {rate} (+/-{figures.relative_error(side.rate_error, side.rate)}), holds {held}"


def diff_document(comparison: Comparison) -> Json:
    return {
        "schema": SCHEMA,
        "old": _run_document(comparison.old),
        "new": _run_document(comparison.new),
        "regressed": comparison.regressed,
        "differences": [
            {
                "change": difference.change,
                "kind": difference.kind,
                "old": _side_document(difference.old, difference.kind),
                "new": _side_document(difference.new, difference.kind),
                "note": difference.note,
                "frames": list(map(frame_document, difference.frames)),
            }
            for difference in comparison.differences
        ],
    }


def _run_document(run: Run) -> Json:
    return {
        "path": run.path,
        "target": target_document(run.target),
        "started": run.started,
        "seconds": run.seconds,
        "blind_spots": list(run.blind_spots),
        "smallest_leak_bytes_per_second": _finite(run.smallest_leak),
        "suppressed": [rule._asdict() for rule in run.suppressed],
    }


def _side_document(side: Side, kind: Kind) -> Json:
    rate = "blocks_per_second" if kind == "fd" else "bytes_per_second"
    return {
        "verdict": side.verdict,
        rate: _finite(side.rate),
        f"{rate}_error": _finite(side.rate_error),
        "live_bytes": side.live_bytes,
        "live_blocks": side.live_blocks,
        "site_ids": list(side.site_ids),
    }


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
