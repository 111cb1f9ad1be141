"""Draws the rows."""

from __future__ import annotations

from rich.text import Text

from tracer.model import LEAKING, Finding, Site
from tracer.text import format_bytes
from tracer.views import figures, names, owners
from tracer.views.live import look
from tracer.views.live.rows import TABS, Listing, Row, age_of
from tracer.views.live.trends import Trends, floor_of

_SUBJECTS = {"Modules": "MODULE", "Callers": "FUNCTION", "Owners": "OWNER"}
_SHORTEST_CALLERS = 12  # less of a name says nothing
# On a narrow screen the function needs the room more than the trend or the age does.
_TREND_CELLS = ((110, 12), (72, 6))  # from which width the trend has how many
_NARROWEST_WITH_AGE = 100
_DEEPEST_INDENT = 8


def _trend_width(width: int) -> int:
    return next((cells for least, cells in _TREND_CELLS if width >= least), 0)


def _shows_age(listing: Listing, width: int) -> bool:
    return width >= _NARROWEST_WITH_AGE or listing.order == "age"


def short_age(seconds: float | None) -> str:
    """In three characters."""
    if seconds is None:
        return "-"
    for unit, length in (("s", 1), ("m", 60), ("h", 3600)):
        if seconds < 99.5 * length:
            return f"{seconds / length:.0f}{unit}"
    return f"{seconds / 86400:.0f}d"


def tabs(listing: Listing, position: int, width: int) -> Text:
    left = Text()
    for number, tab in enumerate(TABS, 1):
        left.append(f" {number} {tab} ", "bold reverse" if tab == listing.tab else "")
    right = f"by {listing.order} · {min(position + 1, len(listing)):,}/{len(listing):,}"
    return look.spread(left, Text(right, "dim"), width)


def headings(listing: Listing, width: int) -> Text:
    live = "LIVE" if listing.baseline is None else "CHANGE"
    trend = f"{'TREND':<{_trend_width(width)}} " if _trend_width(width) else ""
    subject = _SUBJECTS.get(listing.tab, "FUNCTION < CALLERS")
    age = "AGE " * _shows_age(listing, width)
    line = f"{'VERDICT':<9}{live:>8}{'':<4} {'BLOCKS':>6} {'GROWTH':>11} {age}{trend} {subject}"
    text = Text(line, "bold underline")
    text.highlight_words(
        [{"suspicion": "VERDICT", "live": live}.get(listing.order, listing.order.upper())], "reverse"
    )
    return text


def _error(holder: figures.Holder) -> str:
    if (error := figures.bytes_error_of(holder)) is None or not holder.live_bytes:
        return ""
    share = figures.relative_error(error, holder.live_bytes)
    return "±" + (share if len(share) <= 3 else "big")


def row_line(row: Row, listing: Listing, trends: Trends, width: int, selected: bool, short: bool) -> Text:
    holder = row.holder
    size, blocks = listing.amounts(holder)
    changes = listing.baseline is not None
    live = (
        "-" if figures.kind_of(holder) == "fd" else (figures.format_change if changes else format_bytes)(size)
    )
    count = ("+" if changes and blocks > 0 else "") + figures.format_count(blocks)
    # Only a rate that is evidence of something stands out.
    rising = look.VERDICTS[holder.verdict] if holder.verdict in LEAKING else "dim"
    if figures.is_unexplained(holder):
        count = "-"
    line = Text.assemble(
        (f"{holder.verdict:<9}", look.VERDICTS[holder.verdict]),
        f"{live:>8}",
        (f"{'±' if changes and _error(holder) else _error(holder):<4}", "dim"),
        f"{count:>7}",
        (f"{figures.growth_in_table(holder):>12}", rising),
        f" {short_age(age_of(holder)):>3} " if _shows_age(listing, width) else " ",
    )
    trend_start = len(line)
    if cells := _trend_width(width):
        levels = trends.of(holder, cells)
        floor = floor_of(levels, holder)
        line.append(look.sparkline(level - floor for level in levels) + " ", rising)
    marker = ("▾" if row.key in listing.unfolded else "▸") if row.folds else " "
    line.append(" " * min(row.indent, _DEEPEST_INDENT) + marker)
    line.append_text(_subject(row, width - len(line), short))
    if not selected:
        return line
    bar = Text(line.plain, "bold reverse")
    if holder.verdict in LEAKING:
        bar.stylize(rising, 0, len("undecided"))
    bar.stylize(f"{rising} not reverse", trend_start, trend_start + cells)  # reversed, a rise reads as a fall
    return bar


def _named(name: str, remark: str, row: Row, width: int) -> Text:
    subject = Text.assemble((look.elide(name, width), "bold" if row.holder.verdict in LEAKING else ""))
    if len(subject) + min(len(remark), _SHORTEST_CALLERS) <= width:
        subject.append(remark, "dim")
    subject.truncate(max(1, width), overflow="ellipsis")
    return subject


def _subject(row: Row, width: int, short: bool) -> Text:
    holder = row.holder
    if row.branch:
        name = names.owner_name(row.branch.steps, short)
        return _named(name, f"  {owners.contents(row.branch.owner)}" if row.branch.owner else "", row, width)
    if isinstance(holder, Finding) and (names.is_named_by_owner(holder) or not holder.sites):
        filler = f", filled by {names.call_chain(holder.frames, width)}" if holder.frames else ""
        return _named(names.finding_name(holder), filler, row, width)
    if row.label is not None:
        arrow = "< " * row.label.startswith("< ")
        return Text(arrow + look.elide(row.label.removeprefix(arrow), width - len(arrow)))
    frames = names.own_frames(holder.stack) if isinstance(holder, Site) else holder.frames
    kind = figures.kind_of(holder)
    tag = "" if kind == "heap" else f"[{kind}] "
    lead = names.frame_label(frames[0], short) if frames else "[no stack]"
    callers = "".join(f" < {names.frame_name(frame)}" for frame in frames[1 : 2 + width // 8])
    stacks = f" ({len(holder.sites):,} stacks)" if row.folds and not isinstance(holder, Site) else ""
    subject = Text.assemble(
        tag,
        (look.elide(lead, width - len(tag)) if short else lead, "bold" if holder.verdict in LEAKING else ""),
    )
    if len(subject) + len(stacks) <= width:
        subject.append(stacks, "dim")
        if len(subject) + min(len(callers), _SHORTEST_CALLERS) <= width:
            subject.append(callers, "dim")
    subject.truncate(max(1, width), overflow="ellipsis")
    return subject
