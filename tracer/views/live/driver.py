"""Textual's terminal driver, made fit to sit on a production host for days."""

from __future__ import annotations

import codecs
import contextlib
import copy
import os
import select
import sys
from concurrent.futures import Future, ThreadPoolExecutor

from textual.drivers.linux_driver import LinuxDriver

_EXIT_SECONDS = 0.1  # how soon the relay notices that the view is closing; Textual's reader takes as long
_READ_BYTES = 4096  # what a terminal buffers
_USUAL_COLUMNS, _USUAL_LINES = 80, 24  # for a terminal that does not know its size, as on a serial line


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
            return columns or _USUAL_COLUMNS, lines or _USUAL_LINES
        return _USUAL_COLUMNS, _USUAL_LINES

    def _sigcont_application(self, *_: object) -> None:
        if self._must_signal_resume:  # after a plain SIGSTOP, resuming would start a second reader
            super()._sigcont_application()

    def run_input_thread(self) -> None:
        """Textual's reader dies of a key that is not UTF-8, and spins once the terminal has hung up.

        So it reads from a pipe instead, and this thread passes on to it what the terminal sends.
        """
        reading, writing = os.pipe()
        on_the_pipe = copy.copy(self)
        on_the_pipe.fileno = reading
        on_the_pipe.process_message = self.process_message  # type: ignore[method-assign]
        try:
            with ThreadPoolExecutor(1, "keys") as pool:
                reader = pool.submit(LinuxDriver.run_input_thread, on_the_pipe)
                with contextlib.suppress(OSError):
                    self._relay(writing, reader)
                if not self.exit_event.is_set():
                    self._app.call_later(self._app.exit)
            reader.result()
        finally:
            os.close(reading)
            os.close(writing)

    def _relay(self, pipe: int, reader: Future[None]) -> None:
        """Until the view closes, the terminal hangs up or the reader fails."""
        decode = codecs.getincrementaldecoder("utf-8")("ignore").decode
        while not (self.exit_event.is_set() or reader.done()):
            if select.select([self.fileno], [], [], _EXIT_SECONDS)[0]:
                if not (data := os.read(self.fileno, _READ_BYTES)):
                    return
                os.write(pipe, decode(data).encode())
