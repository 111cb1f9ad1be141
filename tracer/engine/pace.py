"""Spaces out work whose cost grows with the target."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

_SHARE_OF_A_CORE = 0.002


class Pace:
    def __init__(self) -> None:
        self._next = 0.0

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        began = time.thread_time()
        yield
        self._next = time.monotonic() + (time.thread_time() - began) / _SHARE_OF_A_CORE
