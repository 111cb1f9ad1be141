"""A comparison of two runs, as text and as JSON."""

from __future__ import annotations

from collections import Counter

from tracer.comparison import CHANGES, Comparison, Difference, Run, Side
from tracer.model import LEAKING, Kind
from tracer.text import format_bytes, format_duration, printable
from tracer.views import conclusions, figures, names
from tracer.views.document import SCHEMA, Json, blind_spots_document, finite, frame_document, target_document
from tracer.views.layout import bulleted, paragraphs, section, wrapped

_FRAMES = 6


def render_diff(comparison: Comparison) -> str:
    runs = (("OLD", comparison.old), ("NEW", comparison.new))
    return paragraphs(
        [_describe_run(name, run) for name, run in runs],
        _headline(comparison),
        *map(_difference, comparison.differences),
        *(
            section(f"Blind spots of {name}", bulleted(spot.text for spot in run.blind_spots))
            for name, run in runs
        ),
        *(section(f"Suppressed in {name}", conclusions.suppressions(run)) for name, run in runs),
    )


def tally(comparison: Comparison) -> str:
    """Such as `1 fixed, 2 unchanged`."""
    counts = Counter(difference.change for difference in comparison.differences)
    return ", ".join(f"{counts[change]:,} {change}" for change in CHANGES if counts[change])


def rate_of(side: Side, kind: Kind) -> str:
    rate = figures.format_descriptor_rate(side.rate) if kind == "fd" else figures.format_rate(side.rate)
    return figures.with_error(rate, side.rate, side.rate_error)


def held_by(side: Side, kind: Kind) -> str:
    return figures.plural(side.live_blocks, "descriptor") if kind == "fd" else format_bytes(side.live_bytes)


def _describe_run(name: str, run: Run) -> str:
    command = conclusions.command_of(run.target)
    return f"{name}  {printable(run.path)}: {command}, {format_duration(run.seconds)}"


def _headline(comparison: Comparison) -> list[str]:
    found = tally(comparison)
    lines = [f"Leaks: {found}." if found else "Neither run found a leak."]
    if not found or any(difference.change == "fixed" for difference in comparison.differences):
        lines += wrapped(f"Of NEW: {conclusions.sensitivity(comparison.new)}")
        lines.append("A leak shows only if its code runs: give both runs the same load.")
    return lines


def _difference(difference: Difference) -> list[str]:
    lines = [f"{difference.change.upper()}: {names.call_chain(difference.frames[:1], 100)}"]
    lines.append(f"  before  {_describe_side(difference.old, difference.kind)}")
    lines.append(f"  after   {_describe_side(difference.new, difference.kind)}")
    if difference.note:
        lines += wrapped(printable(difference.note), "  ", "  ")
    for index, frame in enumerate(difference.frames):
        if index < _FRAMES or frame.language == "python":
            lines.append(f"    {names.frame_line(frame)}")
        elif lines[-1] != "    ...":
            lines.append("    ...")
    return lines


def _describe_side(side: Side, kind: Kind) -> str:
    if side.verdict is None:
        return "holds nothing"
    rate = f"{rate_of(side, kind)}, " if side.verdict in LEAKING else ""
    return f"{side.verdict}, {rate}holds {held_by(side, kind)}"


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
        **blind_spots_document(run.blind_spots),
        "smallest_leak_bytes_per_second": finite(run.smallest_leak),
        "suppressed": [rule._asdict() for rule in run.suppressed],
    }


def _side_document(side: Side, kind: Kind) -> Json:
    rate = "blocks_per_second" if kind == "fd" else "bytes_per_second"
    return {
        "verdict": side.verdict,
        rate: finite(side.rate),
        f"{rate}_error": finite(side.rate_error),
        "live_bytes": side.live_bytes,
        "live_blocks": side.live_blocks,
        "site_ids": list(side.site_ids),
    }
