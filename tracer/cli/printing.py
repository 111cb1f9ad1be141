"""What a run prints while it goes on."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable

import click

from tracer.cli.output import print_text
from tracer.errors import LeaktopError
from tracer.model import Snapshot
from tracer.text import printable

_log = logging.getLogger(__name__)
_EARLY_SECONDS = 0.05  # a snapshot that comes a little early must not be passed over for a whole tick


class _Messages:
    """Standard error, held back while the live view has the terminal."""

    def __init__(self) -> None:
        self._held: list[str] | None = None

    def show(self, line: str) -> None:
        if self._held is not None:
            self._held.append(line)
            return
        with contextlib.suppress(OSError):  # the terminal may have been closed
            click.echo(printable(line), err=True)

    def hold(self) -> None:
        self._held = []

    def release(self) -> None:
        held, self._held = self._held or [], None
        for line in held:
            self.show(line)


messages = _Messages()


def tell(message: str) -> None:
    """Progress or a warning, for the user and for the log file."""
    _log.info("%s", message)
    messages.show(message)


def show_error(error: LeaktopError) -> None:
    """To be called while it is being handled."""
    _log.error("failed", exc_info=True)
    messages.show(f"leaktop: {error}")
    if error.remedy:
        messages.show(f"  {error.remedy}")


class Interval:
    """Picks one snapshot for each interval. After a delay, it does not catch up."""

    def __init__(self, seconds: float) -> None:
        self._seconds = self._due = seconds

    def takes(self, snapshot: Snapshot) -> bool:
        if snapshot.seconds < self._due - _EARLY_SECONDS:
            return False
        self._due = max(self._due + self._seconds, snapshot.seconds + self._seconds / 2)
        return True


class Tables:
    """Prints from its own thread, and skips tables while a slow reader blocks it, so the loop never waits."""

    def __init__(self, interval: float, on_closed: Callable[[], None]) -> None:
        self._interval = Interval(interval)
        self._on_closed = on_closed
        self._printer: threading.Thread | None = None

    def _print(self, snapshot: Snapshot) -> None:
        from tracer.views.text import render_table

        try:
            print_text(f"{render_table(snapshot)}\n")
        except (OSError, LeaktopError):
            _log.info("a table could not be printed", exc_info=True)
            self._on_closed()

    def add(self, snapshot: Snapshot) -> None:
        if not (self._printer and self._printer.is_alive()) and self._interval.takes(snapshot):
            self._printer = threading.Thread(target=self._print, args=(snapshot,))
            self._printer.start()

    def close(self) -> None:
        if self._printer:
            self._printer.join()
