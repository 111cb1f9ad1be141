"""Plain text: the table of --batch, the closing summary and the report. Its own words are ASCII."""

from __future__ import annotations

import textwrap
import time
from collections.abc import Iterable, Sequence

from tracer.model import Finding, Site, Snapshot, Stack
from tracer.text import format_bytes, format_duration, printable
from tracer.views import conclusions, figures, names

_WIDTH = 78  # of sentences: what a mail and a small terminal take
_SUMMARY_FINDINGS = 3
_SUMMARY_FRAMES = 14


def render_table(snapshot: Snapshot, rows: int = 15) -> str:
    found = conclusions.suspects(snapshot)
    lines = [_title(snapshot), *_state(snapshot), conclusions.headline(snapshot, found)]
    lines += [f"blind spot: {printable(spot)}" for spot in snapshot.blind_spots]
    return "\n".join([*lines, *_table(snapshot.sites, rows)])


def render_summary(snapshot: Snapshot) -> str:
    """Short enough to paste into a mail."""
    found = conclusions.suspects(snapshot)
    shown = found[:_SUMMARY_FINDINGS]
    return _join(
        _opening(snapshot, found),
        *(_finding(number, finding, _SUMMARY_FRAMES) for number, finding in enumerate(shown, 1)),
        _others(found[len(shown) :]),
        *_closing(snapshot, shown),
    )


def render_report(snapshot: Snapshot) -> str:
    """The summary with every finding, whole stacks and the leading sites."""
    found = conclusions.suspects(snapshot)
    by_module = snapshot.growth.by_module if snapshot.growth else ()
    return _join(
        _opening(snapshot, found),
        *(_finding(number, finding, None) for number, finding in enumerate(found, 1)),
        _section(
            "Growth by module",
            (f"{figures.format_rate(rate):>12}  {names.module_name(path)}" for path, rate in by_module[:10]),
        ),
        _table(snapshot.sites, 30),
        *_closing(snapshot, found),
    )


def _join(*paragraphs: list[str]) -> str:
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _wrap(text: str, first: str = "", rest: str = "") -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _section(heading: str, lines: Iterable[str]) -> list[str]:
    body = [f"  {line}" for line in lines]
    return [f"{heading}:", *body] if body else []


def _title(snapshot: Snapshot) -> str:
    target = snapshot.target
    command = printable(target.command if len(target.command) <= 80 else target.command[:77] + "...")
    host = f" on {printable(target.host)}" if target.host else ""
    how = f"{format_duration(snapshot.seconds)} with the {printable(snapshot.engine)} engine"
    return f"{command} (pid {target.pid}{host}), {how}"


def _state(snapshot: Snapshot) -> list[str]:
    return [
        *([figures.describe_memory(snapshot.memory)] if snapshot.memory else []),
        *([figures.describe_growth(snapshot.growth)] if snapshot.growth else []),
        *([figures.describe_cost(snapshot.cost)] if snapshot.cost else []),
    ]


def _table(sites: Sequence[Site], rows: int) -> list[str]:
    layout = "{:<9} {:>8} {:>5} {:>7} {:>11} {:>7}  {}"
    lines = [layout.format("VERDICT", "LIVE", "+/-", "BLOCKS", "GROWTH", "AGE", "FUNCTION < CALLERS")]
    for site in sites[:rows]:
        kind = site.stack.kind
        tag = ("" if site.pid is None else f"[pid {site.pid}] ") + ("" if kind == "heap" else f"[{kind}] ")
        lines.append(
            layout.format(
                site.verdict,
                "-" if kind == "fd" else format_bytes(site.live_bytes),
                "" if site.exact else figures.relative_error(site.bytes_error, site.live_bytes),
                figures.format_count(site.live_blocks),
                figures.growth_of(site),
                "-" if site.age is None else format_duration(site.age),
                tag + names.call_chain(names.own_frames(site.stack), 66 - len(tag)),
            )
        )
    if rest := sites[rows:]:
        held = format_bytes(sum(site.live_bytes for site in rest))
        lines.append(f"and {figures.plural(len(rest), 'more site')} with {held}")
    return lines if sites else []


def _opening(snapshot: Snapshot, found: list[Finding]) -> list[str]:
    sentences = [conclusions.headline(snapshot, found), *conclusions.forecasts(snapshot, found)]
    if not found:
        sentences.append(conclusions.sensitivity(snapshot))
        if snapshot.scanned is not None and (lost := conclusions.lost_bytes(snapshot)):
            sentences.append(
                f"The scan found {format_bytes(lost)} lost at sites that are not seen to keep rising."
            )
    elif snapshot.scanned is None and any(finding.kind in ("heap", "file") for finding in found):
        sentences.append(
            "Reachability was not checked: --scan tells a leak from a cache that is still filling."
        )
    if snapshot.growth and snapshot.growth.advice:
        sentences.append(printable(snapshot.growth.advice))
    return [f"leaktop: {_title(snapshot)}", *(line for sentence in sentences for line in _wrap(sentence))]


def _finding(number: int, finding: Finding, frames: int | None) -> list[str]:
    lead = names.call_chain(finding.frames[:1], _WIDTH)
    module = finding.frames[0].module if finding.frames and finding.frames[0].function else None
    where = f" in {names.module_name(module)}" if module else ""
    stacks = f", from {len(finding.sites):,} stacks" if len(finding.sites) > 1 else ""
    lines = [f"{number}. {finding.verdict.upper()} {figures.growth_with_error(finding)}: {lead}{where}"]
    facts = [f"Holds {figures.held_by(finding)}{stacks}.", conclusions.meaning(finding)]
    lines += _wrap(" ".join([*facts, *conclusions.evidence(finding)]), "   ", "   ")
    if finding.sites:
        if stacks:
            lines.append("   Its leading stack:")
        lines += [f"     {line}" for line in _stack(finding.sites[0].stack, frames)]
    return lines


def _stack(stack: Stack, limit: int | None) -> list[str]:
    """With a limit, the runtime's frames give way first, and never a Python line."""
    lines, skipped = [printable(stack.allocator)], 0
    for index, frame in enumerate(stack.frames):
        wanted = limit is None or 0 <= index - stack.lead < limit
        if wanted or (frame.language == "python" and limit is not None and len(lines) < 2 * limit):
            if skipped:
                lines.append(f"... {figures.plural(skipped, 'frame')}")
            lines.append(names.frame_line(frame, short=limit is not None))
            skipped = 0
        else:
            skipped += 1
    if skipped:
        lines.append(f"... {figures.plural(skipped, 'more frame')}")
    return lines if stack.complete else [*lines, "(the stack could not be followed to the thread's start)"]


def _others(found: list[Finding]) -> list[str]:
    lines = [
        f"{finding.verdict:<7} {figures.growth_of(finding):>11}  {names.call_chain(finding.frames, 76)}"
        for finding in found[:5]
    ]
    if found[5:]:
        lines.append(f"and {len(found) - 5:,} more")
    return _section("Also rising", lines)


def _closing(snapshot: Snapshot, shown: list[Finding]) -> list[list[str]]:
    run = [f"started {time.strftime('%Y-%m-%d %H:%M:%S UTC', time.gmtime(snapshot.started))}"]
    if snapshot.ended:
        run[0] += f"; ended: {printable(snapshot.ended)}"
    run += [line for fact in _state(snapshot) for line in _wrap(fact, "", "  ")]
    run += _wrap(printable(", ".join(" ".join(pair) for pair in snapshot.target.versions)), "", "  ")
    spots = (line for spot in snapshot.blind_spots for line in _wrap(printable(spot), "- ", "  "))
    return [
        _section("Blind spots", spots),
        _section("Suppressed", conclusions.suppressions(snapshot)),
        _section("Run", run),
        _section("Build ids", ("  ".join(pair) for pair in conclusions.build_ids(shown).items())),
    ]
