"""Lets the user choose a process to attach to."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from tracer.errors import LeaktopError
from tracer.text import format_bytes, printable
from tracer.views.figures import format_rate
from tracer.views.live import look
from tracer.views.live.choice import Choice
from tracer.views.live.terminal import TerminalApp
from tracer.views.live.widgets import MOVES, Canvas, Cursor, Prompt

Rows = Callable[[], Sequence[Choice]]


def pick(
    rows: Rows,
    title: str = "Choose a process to trace",
    interval: float = 2.0,
    memory_heading: str = "RESIDENT",
) -> int | None:
    """The chosen pid, or None. `rows` is called again at every interval, from another thread."""
    picker = Picker(rows, title, interval, memory_heading)
    pid = picker.take_terminal()
    if picker.failure:
        raise picker.failure
    return pid


class Picker(TerminalApp[int]):
    BINDINGS: ClassVar[list[BindingType]] = [
        *MOVES,
        Binding("enter,a", "attach"),
        Binding("slash", "filter", priority=True),
        Binding("escape", "escape"),
    ]

    def __init__(self, rows: Rows, title: str, interval: float, memory_heading: str) -> None:
        super().__init__()
        self.failure: LeaktopError | None = None
        self._rows = rows
        self._title = title
        self._interval = interval
        self._memory_heading = memory_heading
        self._all = self._shown = rows()
        self._filter = ""
        self._cursor = Cursor()
        self._canvas = Canvas(self._draw)
        self._prompt = Prompt()

    def compose(self) -> ComposeResult:
        yield self._canvas
        yield self._prompt

    def on_mount(self) -> None:
        self.run_worker(self._keep_listing())

    async def _keep_listing(self) -> None:
        while True:
            await asyncio.sleep(self._interval)
            try:
                self._all = await asyncio.to_thread(self._rows)
            except LeaktopError as error:
                self.failure = error
                return self.exit()
            self._relist()

    def _selected(self) -> int | None:
        return self._shown[self._cursor.index].pid if self._cursor.index < len(self._shown) else None

    def _relist(self) -> None:
        """The cursor stays with its process, so that Enter attaches to what the user chose."""
        pid, wanted = self._selected(), self._filter.casefold()
        self._shown = [row for row in self._all if wanted in f"{row.pid} {row.command} {row.note}".casefold()]
        self._cursor.index = next((index for index, row in enumerate(self._shown) if row.pid == pid), 0)
        self._canvas.redraw()

    def _draw(self, width: int, height: int) -> list[Text]:
        rates = any(row.bytes_per_second is not None for row in self._shown)
        layout = "{0:>8} {1:>9} " + ("{2:>11} " if rates else "") + " {3}"
        lines = [
            look.spread(
                Text(printable(self._title), "bold"), Text(f"{len(self._shown):,} listed", "dim"), width
            ),
            Text(layout.format("PID", self._memory_heading, "GROWTH", "COMMAND"), "bold underline"),
        ]
        for index in self._cursor.window(len(self._shown), height - 3):
            row = self._shown[index]
            memory = "?" if row.memory_bytes is None else format_bytes(row.memory_bytes)
            rate = "" if row.bytes_per_second is None else format_rate(row.bytes_per_second)
            command = "  " * min(row.depth, 10) + printable(row.command[:width])
            line = look.spread(
                Text(layout.format(row.pid, memory, rate, command)), Text(printable(row.note), "bold"), width
            )
            lines.append(Text(line.plain, "bold reverse") if index == self._cursor.index else line)
        if not self._shown:
            lines.append(Text("No process matches."))
        hints = look.key_hints(width, ("Enter", "attach"), ("↑↓", "move"), ("/", "filter"), ("q", "quit"))
        if self._filter:
            hints.append(f" filter: {printable(self._filter)} ", "bold reverse")
        return [*(lines + [Text()] * height)[: height - 1], hints]

    def action_move(self, direction: int, by: str) -> None:
        self._cursor.move(direction, by)
        self._canvas.redraw()

    def action_attach(self) -> None:
        if (pid := self._selected()) is not None:
            self.exit(pid)

    def action_filter(self) -> None:
        self._prompt.ask("Filter:", self._filter, self._set_filter, as_typed=True)

    def _set_filter(self, text: str) -> None:
        self._filter = text
        self._relist()

    def action_escape(self) -> None:
        if self._filter:
            self._set_filter("")
        else:
            self.exit()
