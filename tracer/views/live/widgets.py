"""Widgets that cost little: only the lines on the screen are made, and only changed ones are sent."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import ClassVar

from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget
from textual.widgets import Input, Label

from tracer.views.live import look

_CONSOLE = Console(force_terminal=True)
MOVES: list[BindingType] = [
    Binding("up,k", "move(-1, 'line')"),
    Binding("down,j", "move(1, 'line')"),
    Binding("pageup", "move(-1, 'page')"),
    Binding("pagedown", "move(1, 'page')"),
    Binding("home,g", "move(-1, 'all')"),
    Binding("end,G", "move(1, 'all')"),
]


def wrap(text: Text, width: int) -> list[Text]:
    return list(text.wrap(_CONSOLE, max(1, width)))


class Canvas(Widget):
    """Shows the lines that `draw(width, height)` returns."""

    DEFAULT_CSS = "Canvas { height: 1fr; }"
    ALLOW_SELECT = False

    def __init__(self, draw: Callable[[int, int], Sequence[Text]]) -> None:
        super().__init__()
        self._draw = draw
        self._unicode = look.speaks_unicode()
        self._lines: Sequence[Text] = ()

    def redraw(self) -> None:
        width, height = self.size
        if not (width and height):
            return
        before, self._lines = self._lines, self._draw(width, height)[:height]
        for y, (old, new) in enumerate(zip_longest(before, self._lines)):
            if old != new or old.style != new.style:
                self.refresh(Region(0, y, width, 1))

    def on_resize(self) -> None:
        self.redraw()

    def render_line(self, y: int) -> Strip:
        line = self._lines[y] if y < len(self._lines) else Text()
        base = Style.parse(str(line.style))
        segments = [
            Segment(text if self._unicode else look.to_ascii(text), style if line.spans and style else base)
            for text, style, _ in line.render(_CONSOLE)
        ]
        return Strip(segments).adjust_cell_length(self.size.width, base)


class Cursor:
    """A position in a long list, and the window around it."""

    def __init__(self) -> None:
        self.index = 0
        self._top = 0
        self._count = 0
        self._height = 1

    def move(self, direction: int, by: str) -> None:
        step = {"line": 1, "page": self._height, "all": self._count}[by]
        self.index = max(0, min(self._count - 1, self.index + direction * step))

    def window(self, count: int, height: int) -> range:
        self._count, self._height = count, max(1, height)
        self.index = max(0, min(count - 1, self.index))
        self._top = max(0, min(self._top, self.index, count - height), self.index - self._height + 1)
        return range(self._top, min(count, self._top + height))


class Prompt(Horizontal):
    """A line to type in, at the bottom, shown only while it asks."""

    DEFAULT_CSS = """
    Prompt { height: 1; display: none; }
    Prompt Label { text-style: bold; padding-right: 1; }
    Prompt Input { width: 1fr; }
    Prompt Input > .input--cursor { color: ansi_default; background: ansi_default; text-style: reverse; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "cancel")]

    def __init__(self) -> None:
        super().__init__()
        self._label = Label()
        self._input = Input(compact=True, select_on_focus=False, disabled=True)
        self._input.cursor_blink = False
        self._answer: Callable[[str], None] = lambda text: None
        self._as_typed = False

    def compose(self) -> ComposeResult:
        yield self._label
        yield self._input

    def ask(self, question: str, value: str, answer: Callable[[str], None], as_typed: bool = False) -> None:
        """With `as_typed`, `answer` gets every change, and an empty text on Escape."""
        self._answer, self._as_typed = answer, as_typed
        self._label.update(question)
        self._input.value, self._input.disabled, self.display = value, False, True
        self._input.cursor_position = len(value)
        self.screen.set_focus(self._input)  # at once: the next key may be waiting already

    def _close(self) -> None:
        self.screen.set_focus(None)
        self._input.disabled, self.display = True, False

    def on_input_changed(self, event: Input.Changed) -> None:
        if self._as_typed and self.display:
            self._answer(event.value)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self._close()
        self._answer(event.value)

    def action_cancel(self) -> None:
        self._close()
        if self._as_typed:
            self._answer("")
