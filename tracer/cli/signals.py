"""The signals that end a command in order, with its result."""

from __future__ import annotations

import functools
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

from tracer.target.process import stat_fields

_TERMINAL_FIELD = 4  # tty_nr, after the state, the parent, the group and the session

# When each SIGINT or SIGTERM came. A SIGHUP ends a run too, but is nobody's wish: the terminal has gone.
interrupts: list[float] = []


@functools.cache
def _is_under_nohup() -> bool:
    """Then the run is meant to outlast its terminal. Without a terminal, a SIGHUP can only be a request."""
    terminal = int(stat_fields(Path("/proc/self/stat").read_bytes())[_TERMINAL_FIELD])
    return bool(terminal) and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


def on_ending_signals(action: Callable[[], object]) -> None:
    def handle(number: int, _frame: object) -> None:
        if number != signal.SIGHUP:
            interrupts.append(time.monotonic())
        action()

    hangup = () if _is_under_nohup() else (signal.SIGHUP,)
    for number in (signal.SIGINT, signal.SIGTERM, *hangup):
        signal.signal(number, handle)


def stop_on_signals() -> threading.Event:
    stop = threading.Event()
    on_ending_signals(stop.set)
    return stop
