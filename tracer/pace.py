"""Spaces out work whose cost grows with the target."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator


class Pace:
    def __init__(
        self, share_of_a_core: float = 0.002, shortest: float = 0, longest: float = math.inf
    ) -> None:
        self._share, self._shortest, self._longest = share_of_a_core, shortest, longest
        self._next = 0.0

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    def hurry(self) -> None:
        self._next = 0.0

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        began = time.thread_time()
        yield
        wait = (time.thread_time() - began) / self._share
        self._next = time.monotonic() + min(max(wait, self._shortest), self._longest)
