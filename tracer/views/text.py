"""Plain text: the table of --batch, the closing summary and the report. Its own words are ASCII."""

from __future__ import annotations

from collections.abc import Sequence

from tracer.analysis.grouping import is_named_like_a_wrapper
from tracer.analysis.objects import is_reused
from tracer.model import Finding, Frame, Site, Snapshot, Stack
from tracer.symbols.runtimes import in_runtime
from tracer.text import format_bytes, format_duration, printable
from tracer.views import conclusions, evidence, figures, losses, names, owners, piled
from tracer.views.layout import WIDTH, bulleted, paragraphs, section, wrapped
from tracer.views.references import rising_counts

# A summary is to fit on a page of a mail. A report has room for more.
_SUMMARY_FINDINGS = 3
_SUMMARY_FRAMES = 12
_OTHER_FINDINGS = 5
# A finding is noise in a mail if its rate is within two errors of nothing, and under this share of the whole.
_NEGLIGIBLE_SHARE = 0.01
_SUMMARY_OWNERS, _REPORT_OWNERS = 5, 20
_SUMMARY_MODULES, _REPORT_MODULES = 3, 10
_BATCH_SITES, _REPORT_SITES = 15, 30
_OTHER_LOSSES = 5
_SITE_NAME_WIDTH, _FINDING_NAME_WIDTH = 66, 76  # callers are added to a name while they fit


def render_table(snapshot: Snapshot, rows: int = _BATCH_SITES) -> str:
    found = conclusions.suspects(snapshot)
    lines = [conclusions.title(snapshot), *conclusions.state(snapshot), conclusions.headline(snapshot, found)]
    lines += [f"blind spot: {printable(spot.text)}" for spot in snapshot.blind_spots]
    lines += [
        _in_one_line(finding) for finding in found if names.is_named_by_owner(finding) or not finding.sites
    ]
    return "\n".join([*lines, *_table(snapshot.sites, rows)])


def render_summary(snapshot: Snapshot, conclusion_last: bool = False) -> str:
    """Short enough to paste into a mail. On a terminal, only its last lines stay in sight."""
    found = conclusions.suspects(snapshot)
    whole = sum(finding.bytes_per_second for finding in found)
    clear = [finding for finding in found if not _is_noise(finding, whole)]
    shown = clear[:_SUMMARY_FINDINGS]
    title, *conclusion = _opening(snapshot, found)
    body = [
        *(_finding(number, finding, _SUMMARY_FRAMES) for number, finding in enumerate(shown, 1)),
        _others(clear[len(shown) :], len(found) - len(clear)),
        _owners(snapshot, _SUMMARY_OWNERS),
        section("Growth by module", conclusions.growth_by_module(snapshot, _SUMMARY_MODULES)),
        *_closing(snapshot, found, shown),
    ]
    if conclusion_last:
        headings = [_heading(number, finding) for number, finding in enumerate(shown, 1)]
        return paragraphs([title], *body, conclusion + headings)
    return paragraphs([title, *conclusion], *body)


def _is_noise(finding: Finding, whole_rate: float) -> bool:
    rate = finding.bytes_per_second
    return finding.kind != "fd" and rate < 2 * finding.rate_error and rate < _NEGLIGIBLE_SHARE * whole_rate


def render_report(snapshot: Snapshot) -> str:
    """The summary with every finding, whole stacks and the leading sites."""
    found = conclusions.suspects(snapshot)
    return paragraphs(
        _opening(snapshot, found),
        *(_finding(number, finding, None) for number, finding in enumerate(found, 1)),
        section(*piled.account(snapshot)),
        _owners(snapshot, _REPORT_OWNERS),
        section("Growth by module", conclusions.growth_by_module(snapshot, _REPORT_MODULES)),
        _table(snapshot.sites, _REPORT_SITES),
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
                tag + names.call_chain(names.own_frames(site.stack), _SITE_NAME_WIDTH - len(tag)),
            )
        )
    if rest := sites[rows:]:
        held = format_bytes(sum(site.live_bytes for site in rest))
        lines.append(f"and {figures.plural(len(rest), 'more site')} with {held}")
    return lines if sites else []


def _opening(snapshot: Snapshot, found: list[Finding]) -> list[str]:
    sentences = [
        conclusions.headline(snapshot, found),
        " ".join(piled.piled_up(snapshot)),
        *conclusions.outlook(snapshot, found),
    ]
    return [
        f"leaktop: {conclusions.title(snapshot)}",
        *(line for text in sentences for line in wrapped(text)),
    ]


def _subject(finding: Finding) -> str:
    """Its name, with the program's own function and the module of that."""
    name, code = names.finding_name(finding), finding.frames[0] if finding.frames else None
    is_unsure = all(map(is_reused, finding.sites)) and bool(finding.sites)  # its note says why
    if code and names.is_named_by_owner(finding):
        name += f", {'perhaps ' * is_unsure}filled by {names.frame_name(code)}"
    elif is_unsure:
        name = f"objects of {names.type_name(finding.type or 'dict')}, perhaps from {name}"
    if code and is_named_like_a_wrapper(code) and finding.frames[1:]:  # its caller is the news
        code = finding.frames[1]
        name += f" < {names.frame_name(code)}"
    module = code.module or code.file if code and code.function else None
    return f"{name} in {names.module_name(module)}" if module else name


def _in_one_line(finding: Finding) -> str:
    name = names.finding_name(finding, _FINDING_NAME_WIDTH)
    return f"{finding.verdict:<7} {figures.growth_of(finding):>11}  {name}"


def _heading(number: int, finding: Finding) -> str:
    return f"{number}. {finding.verdict.upper()} {figures.growth_with_error(finding)}: {_subject(finding)}"


def _finding(number: int, finding: Finding, frames: int | None) -> list[str]:
    lines = [_heading(number, finding), *wrapped(evidence.account(finding), "   ", "   ")]
    if not finding.sites:
        return lines
    site, *others = evidence.in_order_of_fixing(finding.sites)
    if others:
        is_direct = evidence.how_lost(site) == "lost directly"
        lines.append(
            "   The stack to fix, whose blocks are lost directly:" if is_direct else "   Its leading stack:"
        )
    lines += [f"     {line}" for line in (_allocation(site), *_stack(site.stack, frames))]
    if hanging := next((each for each in others if evidence.how_lost(each) == "lost indirectly"), None):
        label = "   Lost with them: "
        lines.append(label + names.call_chain(names.own_frames(hanging.stack), WIDTH - len(label)))
    return lines


def _allocation(site: Site) -> str:
    """The call, with the size that it asks for: that often tells which line of a function is meant."""
    allocator = printable(site.stack.allocator)
    if site.stack.kind in ("fd", "file") or site.live_blocks <= 0 or site.live_bytes <= 0:
        return allocator
    size, rest = divmod(site.live_bytes, site.live_blocks)
    return f"{allocator} of {size:,} B" + " on average" * bool(rest)


def _frame(frame: Frame, short: bool) -> str:
    """Beside a line comes the offset, since a reader's source may differ while the binary does not."""
    has_own_offset = frame.function and frame.file and frame.module and not frame.inlined
    return names.frame_line(frame, short) + (f"  {names.address(frame)}" if has_own_offset else "")


def _stack(stack: Stack, limit: int | None) -> list[str]:
    """With a limit, the runtime's frames give way first, but for the one called, and never a Python line."""
    frames = list(stack.frames)
    while (
        limit is not None and stack.complete and len(frames) > stack.lead + 1 and _starts_threads(frames[-1])
    ):
        frames.pop()
    lines: list[str] = []
    skipped = 0
    for index, frame in enumerate(frames):
        wanted = limit is None or -1 <= index - stack.lead < limit
        if wanted or (frame.language == "python" and limit is not None and len(lines) < 2 * limit):
            if skipped:
                lines.append(f"... {figures.plural(skipped, 'frame')}")
            lines.append(_frame(frame, short=limit is not None))
            skipped = 0
        else:
            skipped += 1
    if skipped:
        lines.append(f"... {figures.plural(skipped, 'more frame')}")
    return lines if stack.complete else [*lines, names.CUT_SHORT]


def _starts_threads(outermost: Frame) -> bool:
    """What lies beyond main is the same in every stack."""
    return outermost.function == "_start" or (outermost.language == "native" and in_runtime(outermost))


def _others(found: list[Finding], noise: int) -> list[str]:
    lines = list(map(_in_one_line, found[:_OTHER_FINDINGS]))
    if rest := found[_OTHER_FINDINGS:]:
        lines.append(f"and {len(rest):,} more")
    if noise:
        lines.append(f"{noise:,} more, too small and rough to list")
    return section("Also rising", lines)


def _closing(snapshot: Snapshot, found: list[Finding], shown: list[Finding]) -> list[list[str]]:
    # With nothing found, the opening has already said what could have been.
    facts = [
        *conclusions.run_facts(snapshot),
        *([conclusions.sensitivity(snapshot)] if found and snapshot.checked_processes is None else []),
    ]
    run = (line for fact in facts for line in wrapped(fact, "", "  "))
    return [
        section(*losses.one_offs(losses.lost_once(snapshot, found), _OTHER_LOSSES)),
        section(*losses.lost_earlier(snapshot, _OTHER_LOSSES)),
        section(*rising_counts(snapshot.heap)),
        section("Blind spots", bulleted(spot.text for spot in snapshot.blind_spots)),
        section("Suppressed", conclusions.suppressions(snapshot)),
        section("Run", run),
        section("Build ids", conclusions.build_ids(shown)),
    ]
