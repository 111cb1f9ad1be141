"""Plain text: the table of --batch, the closing summary and the report. Its own words are ASCII."""

from __future__ import annotations

from collections.abc import Sequence

from tracer.model import Finding, Site, Snapshot, Stack
from tracer.text import format_bytes, format_duration, printable
from tracer.views import conclusions, evidence, figures, losses, names, owners
from tracer.views.layout import WIDTH, bulleted, paragraphs, section, wrapped

_SUMMARY_FINDINGS = 3
_SUMMARY_FRAMES = 14
_SUMMARY_OWNERS, _REPORT_OWNERS = 5, 20


def render_table(snapshot: Snapshot, rows: int = 15) -> str:
    found = conclusions.suspects(snapshot)
    lines = [conclusions.title(snapshot), *conclusions.state(snapshot), conclusions.headline(snapshot, found)]
    lines += [f"blind spot: {printable(spot.text)}" for spot in snapshot.blind_spots]
    lines += [
        _in_one_line(finding) for finding in found if names.is_named_by_owner(finding) or not finding.sites
    ]
    return "\n".join([*lines, *_table(snapshot.sites, rows)])


def render_summary(snapshot: Snapshot) -> str:
    """Short enough to paste into a mail."""
    found = conclusions.suspects(snapshot)
    shown = found[:_SUMMARY_FINDINGS]
    return paragraphs(
        _opening(snapshot, found),
        *(_finding(number, finding, _SUMMARY_FRAMES) for number, finding in enumerate(shown, 1)),
        _others(found[len(shown) :]),
        _owners(snapshot, _SUMMARY_OWNERS),
        section("Growth by module", conclusions.growth_by_module(snapshot, 3)),
        *_closing(snapshot, found, shown),
    )


def render_report(snapshot: Snapshot) -> str:
    """The summary with every finding, whole stacks and the leading sites."""
    found = conclusions.suspects(snapshot)
    return paragraphs(
        _opening(snapshot, found),
        *(_finding(number, finding, None) for number, finding in enumerate(found, 1)),
        _owners(snapshot, _REPORT_OWNERS),
        section("Growth by module", conclusions.growth_by_module(snapshot, 10)),
        _table(snapshot.sites, 30),
        *_closing(snapshot, found, found),
    )


def _owners(snapshot: Snapshot, rows: int) -> list[str]:
    if not (heap := snapshot.heap):
        return []
    return section(
        f"Who holds the heap ({owners.describe_heap(heap)})", owners.owner_table(heap.owners, rows)
    )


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
                figures.growth_in_table(site),
                "-" if site.age is None else format_duration(site.age),
                tag + names.call_chain(names.own_frames(site.stack), 66 - len(tag)),
            )
        )
    if rest := sites[rows:]:
        held = format_bytes(sum(site.live_bytes for site in rest))
        lines.append(f"and {figures.plural(len(rest), 'more site')} with {held}")
    return lines if sites else []


def _opening(snapshot: Snapshot, found: list[Finding]) -> list[str]:
    sentences = [conclusions.headline(snapshot, found), *conclusions.outlook(snapshot, found)]
    return [
        f"leaktop: {conclusions.title(snapshot)}",
        *(line for text in sentences for line in wrapped(text)),
    ]


def _subject(finding: Finding) -> str:
    """Its name, with the program's own function and the module of that."""
    name, code = names.finding_name(finding), finding.frames[0] if finding.frames else None
    if code and names.is_named_by_owner(finding):
        name += f", filled by {names.frame_name(code)}"
    module = code.module or code.file if code and code.function else None
    return f"{name} in {names.module_name(module)}" if module else name


def _in_one_line(finding: Finding) -> str:
    return f"{finding.verdict:<7} {figures.growth_of(finding):>11}  {names.finding_name(finding, 76)}"


def _finding(number: int, finding: Finding, frames: int | None) -> list[str]:
    lines = [f"{number}. {finding.verdict.upper()} {figures.growth_with_error(finding)}: {_subject(finding)}"]
    lines += wrapped(evidence.account(finding), "   ", "   ")
    if finding.sites:
        lines += _introduction(finding.sites)
        lines += [f"     {line}" for line in _stack(finding.sites[0].stack, frames)]
    return lines


def _introduction(sites: Sequence[Site]) -> list[str]:
    if len(sites) == 1:
        return []
    direct = next((site for site in sites if evidence.how_lost(site) == "lost directly"), None)
    if not direct or evidence.how_lost(sites[0]) != "lost indirectly":
        return ["   Its leading stack:"]
    chain = names.call_chain(names.own_frames(direct.stack), WIDTH - 18)
    return [f"   Lost directly: {chain}", "   Its leading stack, which is lost indirectly:"]


def _stack(stack: Stack, limit: int | None) -> list[str]:
    """With a limit, the runtime's frames give way first, but for the one called, and never a Python line."""
    lines, skipped = [printable(stack.allocator)], 0
    for index, frame in enumerate(stack.frames):
        wanted = limit is None or -1 <= index - stack.lead < limit
        if wanted or (frame.language == "python" and limit is not None and len(lines) < 2 * limit):
            if skipped:
                lines.append(f"... {figures.plural(skipped, 'frame')}")
            lines.append(names.frame_line(frame, short=limit is not None))
            skipped = 0
        else:
            skipped += 1
    if skipped:
        lines.append(f"... {figures.plural(skipped, 'more frame')}")
    return lines if stack.complete else [*lines, names.CUT_SHORT]


def _others(found: list[Finding]) -> list[str]:
    lines = list(map(_in_one_line, found[:5]))
    if found[5:]:
        lines.append(f"and {len(found) - 5:,} more")
    return section("Also rising", lines)


def _closing(snapshot: Snapshot, found: list[Finding], shown: list[Finding]) -> list[list[str]]:
    run = (line for fact in conclusions.run_facts(snapshot) for line in wrapped(fact, "", "  "))
    return [
        section(*losses.one_offs(losses.lost_once(snapshot, found), 5)),
        section(*losses.lost_earlier(snapshot, 5)),
        section("Blind spots", bulleted(spot.text for spot in snapshot.blind_spots)),
        section("Suppressed", conclusions.suppressions(snapshot)),
        section("Run", run),
        section("Build ids", conclusions.build_ids(shown)),
    ]
