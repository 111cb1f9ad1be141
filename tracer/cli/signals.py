"""The signals that end a command in order, with its result."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable


def on_ending_signals(action: Callable[[], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: action())


def stop_on_signals() -> threading.Event:
    stop = threading.Event()
    on_ending_signals(stop.set)
    return stop
