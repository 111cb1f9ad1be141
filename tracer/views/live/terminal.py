"""What the view and the picker share: a terminal that is restored however they end."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from typing import ClassVar, TypeVar

from textual.app import App
from textual.binding import Binding, BindingType
from textual.drivers.linux_driver import LinuxDriver

Result = TypeVar("Result")


class _Output:
    """Textual's writer dies with the terminal, and its full queue would then block the exit."""

    def write(self, text: str) -> None:
        data = text.encode("utf-8", "replace")
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(self.fileno(), data) :]

    def flush(self) -> None:
        pass

    def fileno(self) -> int:
        return (sys.__stdout__ or sys.stdout).fileno()


class _Driver(LinuxDriver):
    def start_application_mode(self) -> None:
        self._file = _Output()  # type: ignore[assignment]
        super().start_application_mode()  # type: ignore[no-untyped-call]

    def _get_terminal_size(self) -> tuple[int, int]:
        """Textual would believe an exported COLUMNS, even after a resize."""
        with contextlib.suppress(OSError):
            columns, lines = os.get_terminal_size(_Output().fileno())
            return columns or 80, lines or 24
        return 80, 24

    def _sigcont_application(self, *_: object) -> None:
        if self._must_signal_resume:  # after a plain SIGSTOP, resuming would start a second reader
            super()._sigcont_application()

    def run_input_thread(self) -> None:
        while True:
            try:
                return super().run_input_thread()
            except UnicodeDecodeError:  # a key of a terminal that does not speak UTF-8
                continue
            except OSError:
                self._app.call_later(self._app.exit)
                return None


class TerminalApp(App[Result]):
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = None
    CSS = "Screen { overflow: hidden; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q", "quit"),
        Binding("ctrl+c", "quit", priority=True),
        Binding("ctrl+z", "suspend_process", priority=True),
        Binding("ctrl+l", "repaint"),
    ]

    def __init__(self) -> None:
        # The terminal's own colours suit its background, whether that is light or dark.
        super().__init__(driver_class=_Driver, ansi_color=True)
        self.theme = "ansi-dark"

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """While a prompt is open, keys are text."""
        return self.focused is None or action in ("quit", "suspend_process")

    def action_repaint(self) -> None:
        self.screen.refresh(layout=True)

    def take_terminal(self) -> Result | None:
        """Run until the user leaves. The mouse stays the terminal's, for copying a stack."""
        handlers = {number: signal.getsignal(number) for number in (signal.SIGTSTP, signal.SIGCONT)}
        try:
            return self.run(mouse=False)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
