"""The signals that end a command in order, with its result."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable

# When each SIGINT or SIGTERM came. A SIGHUP ends a run too, but is nobody's wish: the terminal has gone.
interrupts: list[float] = []


def on_ending_signals(action: Callable[[], object]) -> None:
    def handle(number: int, _frame: object) -> None:
        if number != signal.SIGHUP:
            interrupts.append(time.monotonic())
        action()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, handle)


def stop_on_signals() -> threading.Event:
    stop = threading.Event()
    on_ending_signals(stop.set)
    return stop
