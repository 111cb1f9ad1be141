"""Decides from a process's scans when the lines that make its Python objects are worth tracing."""

from __future__ import annotations

from tracer.growth import STEADY, judge
from tracer.series import History

# Tracing in vain costs only part of the budget, and proof would come too late for a short run. So it is
# enough that growth has not been ruled out, after so many rises.
_RISES = 3


class PythonHeap:
    def __init__(self) -> None:
        self._history = History()

    def seems_to_grow(self, seconds: float, small_object_bytes: int | None) -> bool:
        """Takes what one more scan has found in use in pymalloc's pools: None if there are none."""
        if small_object_bytes is None:
            return False
        history = self._history
        history.append(seconds, [small_object_bytes])
        judged = judge(history.seconds, history.levels)
        return bool(judged.verdict[0] != STEADY and judged.rises[0] >= _RISES)
