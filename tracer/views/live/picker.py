"""Lets the user choose a process to attach to."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

from rich.text import Text
from textual.binding import BindingType

from tracer.errors import LeaktopError
from tracer.pace import Pace
from tracer.text import format_bytes, printable
from tracer.views.choice import Choice, Menu
from tracer.views.figures import format_rate
from tracer.views.layout import short_command, with_job
from tracer.views.live import look
from tracer.views.live.prompt import Prompt
from tracer.views.live.terminal import TerminalApp
from tracer.views.live.widgets import MOVES, Cursor, keys, wrap

_SHARE_OF_A_CORE = 0.1  # a long list is read less often
_DEEPEST_INDENT = 10  # deeper, the command would leave the screen


def pick(menu: Callable[[], Menu], interval: float = 2.0, tree: bool = False) -> Choice | None:
    """The chosen process, or None. `menu` is called again at every interval, from another thread."""
    picker = Picker(menu, interval, tree)
    chosen = picker.take_terminal()
    if picker.failure:
        raise picker.failure
    return chosen


def _nested(choices: Sequence[Choice]) -> Iterator[tuple[Choice, int]]:
    """Each under its parent, with its depth."""
    pids = {choice.pid for choice in choices}
    children: dict[int | None, list[Choice]] = {}
    for choice in reversed(choices):
        children.setdefault(choice.parent if choice.parent in pids else None, []).append(choice)
    waiting = [(root, 0) for root in children.pop(None, ())]
    while waiting:
        choice, depth = waiting.pop()
        yield choice, depth
        waiting += [(child, depth + 1) for child in children.pop(choice.pid, ())]


class Picker(TerminalApp[Choice]):
    BINDINGS: ClassVar[list[BindingType]] = MOVES + keys(
        ("enter,a", "attach"),
        ("t", "nest"),
        ("slash", "filter"),
        ("escape", "escape"),
    )

    def __init__(self, menu: Callable[[], Menu], interval: float, tree: bool) -> None:
        super().__init__()
        self.failure: LeaktopError | None = None
        self._read_menu = menu
        self._interval = interval
        self._tree = tree
        self._nest = self._moved = False
        self._menu = menu()
        self._shown = [(choice, 0) for choice in self._menu.choices]
        self._filter = ""
        self._cursor = Cursor()

    def on_mount(self) -> None:
        self.run_worker(self._keep_listing())

    async def _keep_listing(self) -> None:
        pace = Pace(_SHARE_OF_A_CORE)

        def read() -> Menu:
            with pace.working():
                return self._read_menu()

        while True:
            await asyncio.sleep(self._interval)
            if pace.due:
                try:
                    self._menu = await asyncio.to_thread(read)
                except LeaktopError as error:
                    self.failure = error
                    return self.exit()
                self._relist()

    def _selected(self) -> Choice | None:
        return self._shown[self._cursor.index][0] if self._cursor.index < len(self._shown) else None

    def _relist(self) -> None:
        """The cursor stays with its process, so that Enter attaches to what the user chose."""
        chosen, wanted, choices = self._selected(), self._filter.casefold(), self._menu.choices
        rows = _nested(choices) if self._nest else ((choice, 0) for choice in choices)
        self._shown = [
            (row, depth)
            for row, depth in rows
            if wanted in f"{row.pid} {row.command} {row.verdict} {row.job or ''}".casefold()
        ]
        if not self._moved and choices and choices[0].verdict == "growing":
            chosen = choices[0]  # the heading names it
        places = {row.identity: index for index, (row, _) in enumerate(self._shown)}
        self._cursor.index = places.get(chosen.identity, 0) if chosen else 0
        self._canvas.redraw()

    def draw(self, width: int, height: int) -> list[Text]:
        layout = "{0:>8} {1:>9} " + ("{2:>11} {3:<9} " if self._tree else "") + " {4}"
        first, *others = map(printable, self._menu.heading)
        memory = "PRIVATE" if self._tree else "RESIDENT"
        lines = [
            *wrap(Text(first, "bold"), width),
            *(Text(line) for line in others),
            Text(layout.format("PID", memory, "GROWTH", "VERDICT", "COMMAND"), "bold underline"),
        ]
        for index in self._cursor.window(len(self._shown), height - len(lines) - 1):
            row, depth = self._shown[index]
            memory = "?" if row.memory_bytes is None else format_bytes(row.memory_bytes)
            rate = "-" if row.bytes_per_second is None else format_rate(row.bytes_per_second)
            command = "  " * min(depth, _DEEPEST_INDENT) + with_job(
                printable(short_command(row.command)[:width]), row.job
            )
            style = look.VERDICTS["growing"] if row.verdict == "growing" else ""
            line = Text(layout.format(row.pid, memory, rate, row.verdict, command))
            line.truncate(width, overflow="ellipsis")
            line.style = "bold reverse" if index == self._cursor.index else style
            lines.append(line)
        if not self._shown:
            lines.append(Text("No process matches."))
        nest = [("t", "ranking" if self._nest else "tree")] * self._tree
        hints = look.key_hints(
            width, ("Enter", "attach"), ("↑↓", "move"), ("/", "filter"), *nest, ("q", "quit")
        )
        state = f" filter: {printable(self._filter)} " if self._filter else ""
        position = f" {min(self._cursor.index + 1, len(self._shown)):,}/{len(self._shown):,}"
        footer = look.spread(hints, Text.assemble((state, "bold reverse"), (position, "dim")), width)
        return [*(lines + [Text()] * height)[: height - 1], footer]

    def action_nest(self) -> None:
        self._nest = self._tree and not self._nest
        self._relist()

    def action_move(self, direction: int, by: str) -> None:
        self._moved = True
        self._cursor.move(direction, by)
        self._canvas.redraw()

    def action_attach(self) -> None:
        if chosen := self._selected():
            self.exit(chosen)

    def action_filter(self) -> None:
        self.ask(Prompt("Filter:", self._filter, self._set_filter, as_typed=True))

    def _set_filter(self, text: str) -> None:
        self._filter = text
        self._relist()

    def action_escape(self) -> None:
        if self._filter:
            self._set_filter("")
        else:
            self.exit()
