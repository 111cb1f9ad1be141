"""Draws one row in full: its evidence, history, sizes, ages and stack."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from rich.text import Text

from tracer.model import Block, Finding, Frame, Site, Source, Stack
from tracer.text import format_bytes, format_duration, printable
from tracer.views import evidence, figures, names, owners
from tracer.views.live import look
from tracer.views.live.rows import Row
from tracer.views.live.trends import Trends, floor_of, leading_sites
from tracer.views.live.widgets import hanging, wrap

_TWO_COLUMNS = 110  # from this width, the preview has the stack beside the facts
_DIVIDER = " │ "
_PREVIEW_CHART_LINES, _PAGE_CHART_LINES = 6, 4
_NARROWEST_CHART, _WIDEST_CHART, _AXIS_WIDTH = 20, 100, 8
_MOST_SIZES = 6  # they fill a line
_MOST_STACKS = 20  # on a page of details; reading the blocks of more would hold up the view
_GRAVEST = "The verdict is the gravest among them."
_AGES = ((10, "under 10 s"), (60, "to 1 min"), (600, "to 10 min"), (3600, "to 1 h"), (86400, "to a day"))


class Detail(NamedTuple):
    row: Row
    trends: Trends
    short: bool  # names

    def preview(self, width: int, height: int) -> list[Text]:
        """What fits under the rows."""
        stack = sites[0].stack if (sites := sites_behind(self.row)) else None
        room = height - 1
        if width < _TWO_COLUMNS:
            facts = _cut(self._facts(width), max(room // 2, room - 2) if stack else room, width)
            chain = wrap(self._chain(stack), width) if stack else []
            return [self._rule(width), *_cut(facts + chain, room, width)]
        half = width * 2 // 5
        left = self._facts(half)
        left = _cut(left + self._history(half, min(_PREVIEW_CHART_LINES, room - len(left) - 1)), room, half)
        right = self._stack(stack, width - half - len(_DIVIDER), room) if stack else self._types()
        right = _cut(right, room, width - half - len(_DIVIDER))
        for line in left:
            line.truncate(half, pad=True)
        pairs = zip_longest(left, right)
        return [
            self._rule(width),
            *(Text.assemble(a or " " * half, (_DIVIDER, "dim"), b or "") for a, b in pairs),
        ]

    def page(self, width: int, blocks: Sequence[Block]) -> list[Text]:
        lines = [
            self._rule(width),
            *self._facts(width),
            Text(),
            *self._history(min(width, _WIDEST_CHART), _PAGE_CHART_LINES),
        ]
        for fact in _sizes_and_ages(blocks):
            lines += wrap(fact, width)
        lines += self._types()
        sites = sites_behind(self.row)
        is_one_of_many = len(sites) > 1 or self.row.branch
        for number, site in enumerate(sites[:_MOST_STACKS], 1):
            lines += [Text(), *([_stack_heading(number, len(sites), site)] if is_one_of_many else [])]
            lines += self._stack(site.stack, width, None)
        if len(sites) > _MOST_STACKS and not self.row.branch:
            lines += [Text(), Text("Unfold the row (→) to see its other stacks.")]
        return lines

    def _rule(self, width: int) -> Text:
        holder = self.row.holder
        frames = names.own_frames(holder.stack) if isinstance(holder, Site) else holder.frames
        title, place = self.row.label or "[no stack]", ""
        if self.row.branch:
            title = names.owner_name(self.row.branch.path, self.short)
        elif isinstance(holder, Finding) and (names.is_named_by_owner(holder) or not holder.sites):
            title = names.finding_name(holder)
        elif frames:
            frame = frames[-1 if self.row.label else 0]
            title = names.frame_name(frame)
            place = names.frame_place(frame)
            if frame.file and frame.module:
                place += f" in {names.module_name(frame.module)}"
        line = Text.assemble(("── ", "dim"), (title, "bold"), f" {place} " if place else " ")
        return line.append("─" * (width - line.cell_len), "dim")

    def _facts(self, width: int) -> list[Text]:
        holder = self.row.holder
        count = len(figures.sites_of(holder))
        stacks = f" from {count:,} stacks" if count > 1 else ""
        amounts = f"{figures.growth_with_error(holder)}, {figures.held_by(holder)}{stacks}"
        if branch := self.row.branch:
            amounts = figures.held_by(holder) if owners.growth_of(branch) == "-" else amounts
            sentences = _about_owner(branch)
        elif self.row.label is not None and count > 1:
            sentences = [_GRAVEST, *evidence.facts(holder)]
        else:
            sentences = [*evidence.piled(holder), evidence.meaning(holder), *evidence.facts(holder)]
        facts = Text.assemble(
            (holder.verdict, look.VERDICTS[holder.verdict]),
            f" {figures.typeset(amounts)}. ",
            " ".join([*sentences, *evidence.grounds(holder)]),
        )
        return wrap(facts, width)

    def _types(self) -> list[Text]:
        owner = self.row.branch.owner if self.row.branch else None
        return [
            Text(f"{format_bytes(size):>8} in {figures.plural(blocks, 'block')}: {self._type_name(name)}")
            for name, size, blocks in (owner.types if owner else ())
        ]

    def _type_name(self, name: str | None) -> str:
        return names.type_name(name, self.short) if name else "no known type"

    def _history(self, width: int, height: int) -> list[Text]:
        holder = self.row.holder
        if height < 1 or width < _NARROWEST_CHART:
            return []
        values = self.trends.of(holder, width - _AXIS_WIDTH)
        floor = floor_of(values, holder)
        in_words = figures.format_count if figures.kind_of(holder) == "fd" else format_bytes
        axis = [in_words(max(values)), *[""] * (height - 2), in_words(floor) if floor else "0"]
        values = [value - floor for value in values]
        style = look.VERDICTS[holder.verdict].replace("bold ", "") or "dim"
        lines = [
            Text.assemble((f"{mark:>{_AXIS_WIDTH - 1}} ", "dim"), (bars, style))
            for mark, bars in zip(axis, look.chart(values, height))
        ]
        drawn = len(leading_sites(holder))
        part = f" of its {drawn} leading stacks" if drawn < len(figures.sites_of(holder)) else ""
        part = " of all resident memory" if figures.is_unexplained(holder) else part
        return [
            *lines,
            Text(f"{'':{_AXIS_WIDTH}}the last {format_duration(self.trends.span())}{part}", "dim"),
        ]

    def _named(self) -> tuple[Frame, ...]:
        """The frame that names the row, if that is a group."""
        return () if isinstance(holder := self.row.holder, Site) else holder.frames[:1]

    def _emphasis(self, frame: Frame, stack: Stack) -> str:
        return "bold" if frame in (*names.own_frames(stack)[:1], *self._named()) else ""

    def _chain(self, stack: Stack) -> Text:
        """It has few lines, so it starts one frame below the one that names the row."""
        depth = next((stack.frames.index(frame) for frame in self._named() if frame in stack.frames), 0)
        first = max(stack.lead, depth - 1)
        chain = Text.assemble((printable(stack.allocator) + " < …" * bool(first), "dim"))
        for frame in stack.frames[first:]:
            chain.append(" < ", "dim").append(
                names.frame_label(frame, self.short), self._emphasis(frame, stack)
            )
        return chain if stack.complete else chain.append(" < (incomplete)", "dim")

    def _stack(self, stack: Stack, width: int, room: int | None) -> list[Text]:
        lines = [Text(printable(stack.allocator), "dim")]
        first = stack.lead if room is not None and stack.lead > 2 else 0
        if first:
            lines.append(Text(f"… {first} frames of the runtime", "dim"))
        for index, frame in list(enumerate(stack.frames))[first : room and first + room]:
            style = "dim" if index < stack.lead else self._emphasis(frame, stack)
            place = f"  {names.frame_place(frame, self.short)} {names.frame_note(frame)}".rstrip()
            line = Text.assemble((names.frame_name(frame, self.short), style), (place, "dim"))
            if room and self.short:
                line.truncate(width, overflow="ellipsis")
            lines += hanging(line, width)
        if not stack.complete:
            lines.append(Text(names.CUT_SHORT, "dim"))
        return lines


def sites_behind(row: Row) -> Sequence[Site]:
    return figures.sites_of(row.holder) or row.feeders


def _about_owner(branch: owners.Branch) -> list[str]:
    if not branch.owner:
        return [f"It has {len(branch.children):,} parts: unfold it (→).", _GRAVEST]
    if branch.path[0] == owners.LOST:
        return ["Nothing points to these blocks."]
    contents = owners.contents(branch.owner)
    sentences = [f"Contents: {contents}."] if contents else []
    return sentences + ["Its growth is known from the next scan on."] * (branch.bytes_per_second is None)


def read_blocks(row: Row, source: Source) -> list[Block]:
    """Those of a row's stacks, unless there are so many that a part would mislead."""
    sites = figures.sites_of(row.holder)
    return [block for site in sites for block in source.blocks(site.id)] if len(sites) <= _MOST_STACKS else []


def _cut(lines: list[Text], room: int, width: int) -> list[Text]:
    if len(lines) > room:
        lines[room - 1].truncate(width - 2)
        lines[room - 1].rstrip()
        lines[room - 1].append(" …", "dim")
    return lines[:room]


def _stack_heading(number: int, count: int, site: Site) -> Text:
    amounts = figures.typeset(f"{figures.held_by(site)}, {figures.growth_of(site)}")
    words = ", ".join(filter(None, (amounts, evidence.how_lost(site))))
    return Text(f"Stack {number} of {count:,}: {words}", "underline")


def _sizes_and_ages(blocks: Sequence[Block]) -> list[Text]:
    sizes: Counter[int] = Counter()
    ages: Counter[str] = Counter()
    for block in sorted(blocks, key=lambda block: block.age):
        sizes[block.size] += block.weight
        ages[next((name for limit, name in _AGES if block.age < limit), "older")] += block.weight
    by_size = [f"{count:,} of {size:,} B" for size, count in sizes.most_common(_MOST_SIZES) if size]
    if len(sizes) > _MOST_SIZES:
        by_size.append(f"others from {format_bytes(min(sizes))} to {format_bytes(max(sizes))}")
    by_age = [f"{count:,} {name}" for name, count in ages.items()]
    parts = (("Sizes: ", by_size), ("Ages:  ", by_age))
    return [Text.assemble((heading, "bold"), ", ".join(items)) for heading, items in parts if items]
