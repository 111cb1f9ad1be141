"""A comparison of two runs, as text and as JSON."""

from __future__ import annotations

from collections import Counter

from tracer.comparison import CHANGES, Comparison, Difference, Run, Side
from tracer.model import LEAKING, Kind
from tracer.owner_paths import bare_steps
from tracer.text import format_bytes, format_duration, printable
from tracer.views import conclusions, figures, names, owner_changes
from tracer.views.document import (
    SCHEMA,
    Json,
    blind_spots_document,
    finite,
    frame_document,
    target_document,
)
from tracer.views.filters import describe_filters, filters_document
from tracer.views.layout import bulleted, paragraphs, section, wrapped

_FRAMES = 6  # enough to know a stack by; `report` has the rest
_OWNERS = 12  # half a screen
_ID_DIGITS = 12  # of a build id; the JSON has them all


def render_diff(comparison: Comparison) -> str:
    runs = (("OLD", comparison.old), ("NEW", comparison.new))
    return paragraphs(
        [line for name, run in runs for line in _describe_run(name, run)],
        _headline(comparison),
        *map(_difference, comparison.differences),
        _owners(comparison),
        section("Builds that differ", builds(comparison)),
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


def holdings(side: Side, kind: Kind) -> str:
    held = figures.plural(side.live_blocks, "descriptor") if kind == "fd" else format_bytes(side.live_bytes)
    if side.owner_bytes is None:
        return f"holds {held}"
    owners = f"its owner holds {format_bytes(side.owner_bytes)}"
    return f"holds {held}, and {owners}" if side.site_ids else owners


def calls_of(side: Side) -> str:
    """Such as `2% of 1,500 calls leak`."""
    if side.calls is None:
        return ""
    calls = figures.plural(side.calls, "call")
    return calls if side.leaked_share is None else f"{100 * side.leaked_share:.3g}% of {calls} leak"


def builds(comparison: Comparison) -> list[str]:
    lines = []
    for build in comparison.builds:
        old, new = build.old_build_id[:_ID_DIGITS], build.new_build_id[:_ID_DIGITS]
        lines.append(printable(f"{names.module_name(build.new_module)}: {old} in OLD, {new} in NEW"))
    return lines


def without_findings(comparison: Comparison) -> str:
    """A single scan has no rates, and must not pass for a run that found nothing."""
    single = [
        name
        for name, run in (("OLD", comparison.old), ("NEW", comparison.new))
        if run.engine == "scan" and not (run.heap and run.heap.scans > 1)
    ]
    if not single:
        owners = comparison.new.heap.owners if comparison.new.heap else ()
        rising = sum(owner.verdict == "undecided" and (owner.bytes_per_second or 0) > 0 for owner in owners)
        doubt = f", but NEW leaves {figures.plural(rising, 'rising owner')} undecided" if rising else ""
        return f"Neither run found a leak{doubt}."
    subject = "Each is" if len(single) == 2 else f"{single[0]} is"
    return f"{subject} a single scan, which shows sizes but no growth."


def _describe_run(name: str, run: Run) -> list[str]:
    command = conclusions.command_of(run.target)
    filters = describe_filters(run.filters)
    return [
        f"{name}  {printable(run.path)}: {command}, {format_duration(run.seconds)}",
        *(f"     {line}" for line in filters),
    ]


def _headline(comparison: Comparison) -> list[str]:
    if found := tally(comparison):
        return [f"Leaks: {found}."]
    if comparison.new.engine == "scan":
        return [without_findings(comparison)]
    return [without_findings(comparison), *wrapped(f"Of NEW: {conclusions.sensitivity(comparison.new)}")]


def _owners(comparison: Comparison) -> list[str]:
    if not (summary := owner_changes.summary(comparison)):
        return []
    lines = wrapped(summary)
    if rows := owner_changes.rows(comparison, _OWNERS):
        for old, new, change, name, detail in [owner_changes.Row(*owner_changes.HEADINGS, ""), *rows]:
            lines.append(f"{old:>10} {new:>10} {change:>10}  {name}")
            lines += [f"{'':36}{detail}"] if detail else []
    return lines


def _difference(difference: Difference) -> list[str]:
    lines = [f"{difference.change.upper()}: {names.finding_name(difference.finding)}"]
    lines.append(f"  before  {_describe_side(difference.old, difference.kind)}")
    lines.append(f"  after   {_describe_side(difference.new, difference.kind)}")
    if difference.finding.owner and not names.is_named_by_owner(difference.finding):
        lines.append(f"  held by {names.owner_name(difference.finding.owner)}")
    if difference.note:
        lines += wrapped(printable(difference.note), "  ", "  ")
    for index, frame in enumerate(difference.frames):
        if index < _FRAMES or frame.language == "python":
            lines.append(f"    {names.frame_line(frame)}")
        elif lines[-1] != "    ...":
            lines.append("    ...")
    return lines


def _describe_side(side: Side, kind: Kind) -> str:
    calls = f"; {calls_of(side)}" if side.calls else ""
    if side.verdict is None:
        return f"holds nothing{calls}" if calls else "not seen"
    rate = f"{rate_of(side, kind)}, " if side.verdict in LEAKING else ""
    return f"{side.verdict}, {rate}{holdings(side, kind)}{calls}"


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
                "owner": difference.finding.owner and bare_steps(difference.finding.owner),
                "type": difference.finding.type,
                "frames": list(map(frame_document, difference.frames)),
            }
            for difference in comparison.differences
        ],
        "changed_builds": [build._asdict() for build in comparison.builds],
        **owner_changes.changes_document(comparison),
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
        "filters": filters_document(run.filters),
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
        "calls": side.calls,
        "leaked_share": finite(side.leaked_share),
    }
