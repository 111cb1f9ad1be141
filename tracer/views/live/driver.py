"""Textual's terminal driver, made fit to sit on a production host for days."""

from __future__ import annotations

import codecs
import contextlib
import os
import select
import sys
import time

from textual._xterm_parser import XTermParser
from textual.drivers.linux_driver import LinuxDriver

_AFTER_A_KEY_SECONDS = 0.05  # a lone Escape is told from the start of a sequence by what does not follow
_IDLE_SECONDS = 0.5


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


class Driver(LinuxDriver):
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
        """Textual's wakes ten times a second, dies of a key that is not UTF-8, and spins at a hangup."""
        parser, decode = XTermParser(), codecs.getincrementaldecoder("utf-8")("ignore").decode
        typing_until = 0.0
        with contextlib.suppress(OSError, EOFError):
            while not self.exit_event.is_set():
                wait = _AFTER_A_KEY_SECONDS if time.monotonic() < typing_until else _IDLE_SECONDS
                text = ""
                if select.select([self.fileno], [], [], wait)[0]:
                    if not (data := os.read(self.fileno, 4096)):
                        raise EOFError
                    text, typing_until = decode(data), time.monotonic() + 1
                for event in (*(parser.feed(text) if text else ()), *parser.tick()):
                    self.process_message(event)
            return
        self._app.call_later(self._app.exit)
