"""Draws what is above the rows: the target, the cost, the conclusion and the blind spots."""

from __future__ import annotations

from rich.text import Text

from tracer.model import Cost, Growth, Snapshot
from tracer.text import format_bytes, format_duration, printable
from tracer.views import conclusions, figures, losses, piled
from tracer.views.layout import short_command, with_job
from tracer.views.live import look
from tracer.views.live.trends import Trends, floor_of
from tracer.views.live.widgets import wrap

# The rows matter most, so each part gets one line for so many of the screen's: of 24, 2, 3 and 1.
_LINES_A_NOTE, _LINES_AN_ADVICE, _LINES_A_BLIND_SPOT = 11, 8, 15
# The parts of the change in memory get a second line on a screen that is this high, and narrower than this.
_HIGH, _WIDE = 20, 120
_NARROWEST_WITH_COST = 64  # narrower, the cost would crowd out the target's name
_SHORT_TREND, _LONG_TREND, _NARROWEST_WITH_LONG_TREND = 8, 20, 110


class Header:
    """Reads the sites once a snapshot, not at every key."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._found = conclusions.suspects(snapshot)
        self._headline = conclusions.headline(snapshot, self._found)

    def lines(self, trends: Trends, width: int, height: int) -> list[Text]:
        snapshot, found = self._snapshot, self._found
        lines = [self._title(width), *self._memory(trends, width, 1 + (height >= _HIGH and width < _WIDE))]
        lines += wrap(Text(self._headline, look.VERDICTS[found[0].verdict] if found else "bold"), width)[:2]
        notes = conclusions.forecasts(snapshot, found)
        if sentences := piled.piled_up(snapshot):
            whole = " ".join(sentences)
            notes.insert(0, whole if len(whole) <= width else sentences[0])
        elif snapshot.lost_earlier:
            notes.insert(0, f"{losses.lost_earlier(snapshot, 0)[0]} (key i).")
        lines += [Text(note) for note in notes[: height // _LINES_A_NOTE]]
        if snapshot.growth and snapshot.growth.advice:
            lines += wrap(Text(printable(snapshot.growth.advice)), width)[: height // _LINES_AN_ADVICE]
        lines += self._blind_spots(width, max(1, height // _LINES_A_BLIND_SPOT))
        for line in lines:
            line.truncate(width, overflow="ellipsis")
        return lines

    def _title(self, width: int) -> Text:
        snapshot = self._snapshot
        target = snapshot.target
        command = short_command(target.command)
        left = Text.assemble(
            (f"{target.pid} ", "dim"), (with_job(printable(command[:width]), target.job), "bold")
        )
        right = Text(f"{format_duration(snapshot.seconds)} · {printable(snapshot.engine)}")
        if snapshot.cost and width >= _NARROWEST_WITH_COST:
            right.append(" · ").append_text(_cost(snapshot.cost))
        return look.spread(left, right, width)

    def _memory(self, trends: Trends, width: int, growth_lines: int) -> list[Text]:
        memory, growth = self._snapshot.memory, self._snapshot.growth
        lines = []
        if memory:
            history = trends.resident(_SHORT_TREND if width < _NARROWEST_WITH_LONG_TREND else _LONG_TREND)
            floor = floor_of(history)
            line = Text.assemble("resident ", (format_bytes(memory.resident_bytes), "bold"), " ")
            line.append(look.sparkline(value - floor for value in history), "dim")
            lines.append(line.append(" " + figures.describe_memory(memory).partition(", ")[2]))
        if growth:
            lines += _growth(growth, width, growth_lines)
        return lines

    def _blind_spots(self, width: int, most: int) -> list[Text]:
        spots = self._snapshot.blind_spots
        lines = [Text(f"! blind spot: {printable(spot.sentence)}", look.WARNING) for spot in spots[:most]]
        if len(spots) > most or any(line.cell_len > width for line in lines):
            more = f"+{len(spots) - most} more, " if len(spots) > most else ""
            lines[-1] = look.spread(lines[-1], Text(f"({more}key i)", look.WARNING), width)
            lines[-1].style = look.WARNING
        return lines


def _cost(cost: Cost) -> Text:
    share, budget = figures.cost_percent(cost), cost.budget_percent
    limit = "no budget" if budget is None else f"budget {budget:g}%"
    if cost.percent_to_see_all:
        limit += f", saw {cost.seen_share:.0%}"
    if share is None:
        return Text(f"cost {100 * cost.added:.2f}% of a core ({limit})")
    over = budget is not None and round(share, 1) > budget
    return Text(f"cost {share:.1f}% ({'over ' if over else ''}{limit})", look.WARNING if over else "")


def _growth(growth: Growth, width: int, height: int) -> list[Text]:
    """The largest parts, as far as they fit whole; the others are summed."""
    line = Text.assemble("change ", (figures.format_change(growth.resident_bytes), "bold"), " = sites ")
    line.append(figures.format_change(growth.explained_bytes))
    if 0 <= growth.explained_bytes <= growth.resident_bytes > 0:
        line.append(f" ({100 * growth.explained_bytes / growth.resident_bytes:.0f}%)")
    parts = sorted((part for part in growth.rest if part[1]), key=lambda part: -abs(part[1]))
    for named in range(len(parts), -1, -1):
        rest = [("rest", sum(count for _, count in parts[named:]))] if parts[named:] else []
        lines = [line.copy()]
        for name, count in (*parts[:named], *rest):
            words = f"{printable(name)} {figures.format_change(count)}"
            if lines[-1].append(",").cell_len + len(words) + 2 > width:
                lines.append(Text(" "))
            lines[-1].append(f" {words}")
        if len(lines) <= height:
            break
    return [*lines, Text()][:height]  # the rows should not jump as parts come and go
