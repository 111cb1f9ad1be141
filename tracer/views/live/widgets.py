"""Widgets that cost little: only the lines on the screen are made, and only changed ones are sent."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest

from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.binding import Binding, BindingType
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from tracer.views.live import look

_CONSOLE = Console(force_terminal=True)


def keys(*bindings: tuple[str, str]) -> list[BindingType]:
    """With priority, Textual acts on each key at once, and so in their order."""
    return [Binding(names, action, priority=True) for names, action in bindings]


MOVES = keys(
    ("up,k", "move(-1, 'line')"),
    ("down,j", "move(1, 'line')"),
    ("pageup", "move(-1, 'page')"),
    ("pagedown", "move(1, 'page')"),
    ("home,g", "move(-1, 'all')"),
    ("end,G", "move(1, 'all')"),
)


def wrap(text: Text, width: int) -> list[Text]:
    return list(text.wrap(_CONSOLE, max(1, width)))


def hanging(line: Text, width: int) -> list[Text]:
    """What does not fit is indented further, so that it cannot pass for another frame."""
    if line.cell_len <= width:
        return [line]
    indent = " " * min(len(line) - len(line.plain.lstrip()) + 2, width // 2)
    first, *rest = wrap(line, width - len(indent))
    return [first, *(Text.assemble(indent, part) for part in rest)]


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
