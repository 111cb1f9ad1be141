"""What the view and the picker share: a terminal that is restored however they end."""

from __future__ import annotations

import asyncio
import gc
import signal
from typing import ClassVar, TypeVar

from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import BindingType

from tracer.views.live.driver import Driver
from tracer.views.live.prompt import Prompt
from tracer.views.live.widgets import Canvas, keys

Result = TypeVar("Result")
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class TerminalApp(App[Result]):
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = None
    CSS = "Screen { overflow: hidden; }"
    BINDINGS: ClassVar[list[BindingType]] = keys(
        ("q", "quit"),
        ("ctrl+c", "quit"),
        ("ctrl+z", "suspend_process"),
        ("ctrl+l", "repaint"),
    )

    def __init__(self) -> None:
        # The terminal's own colours suit its background, whether that is light or dark.
        super().__init__(driver_class=Driver, ansi_color=True)
        self.theme = "ansi-dark"
        self._canvas = Canvas(self._lines)
        self._prompt: Prompt | None = None
        self._unhandled: list[signal.Signals] = []

    def compose(self) -> ComposeResult:
        yield self._canvas

    def draw(self, width: int, height: int) -> list[Text]:
        """The whole screen. A prompt covers its last line."""
        raise NotImplementedError

    def _lines(self, width: int, height: int) -> list[Text]:
        lines = self.draw(width, height)
        return [*lines[:-1], self._prompt.line(width)] if self._prompt else lines

    def ask(self, prompt: Prompt) -> None:
        self._prompt = prompt
        self._canvas.redraw()

    async def on_event(self, event: events.Event) -> None:
        if self._prompt and isinstance(event, events.Key) and event.key not in ("ctrl+c", "ctrl+z"):
            stays = self._prompt.press(event.key, event.character)
        elif self._prompt and isinstance(event, events.Paste):
            stays = self._prompt.press("paste", event.text)
        else:
            return await super().on_event(event)
        if not stays:
            self._prompt = None
        return self._canvas.redraw()

    def action_repaint(self) -> None:
        self.screen.refresh(layout=True)

    def on_load(self) -> None:
        """A signal that the caller does not handle would end the process with the terminal still raw."""
        loop = asyncio.get_running_loop()
        for number in self._unhandled:
            signal.signal(number, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(self.exit))

    def take_terminal(self) -> Result | None:
        """Run until the user leaves. The mouse stays the terminal's, for copying a stack."""
        handlers = {number: signal.getsignal(number) for number in (signal.SIGTSTP, signal.SIGCONT, *_ENDING)}
        defaults = (signal.SIG_DFL, signal.default_int_handler)
        self._unhandled = [number for number in _ENDING if handlers[number] in defaults]
        gc.collect()
        gc.freeze()  # or each full collection would walk all of Textual again
        try:
            return self.run(mouse=False)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
