"""Decides from a process's scans when the lines that make its Python objects are worth tracing."""

from __future__ import annotations

from collections.abc import Collection

from tracer.growth import STEADY, judge
from tracer.model import LEAKING, Heap, Loss, Owner
from tracer.series import History

# Tracing in vain costs only part of the budget, and proof would come too late for a short run. So it is
# enough that growth has not been ruled out, after so many rises.
_RISES_OF_THE_SUM = 3
# There are hundreds of owners and losses, so one of them would rise thrice by chance. It must never fall.
_RISES_OF_A_PART = 5


def _seems_to_rise(part: Owner | Loss) -> bool:
    if part.verdict != "undecided" or not part.evidence:
        return part.verdict in LEAKING
    return part.evidence.rises >= _RISES_OF_A_PART and not part.evidence.falls


class PythonHeap:
    def __init__(self) -> None:
        self._history = History()

    def seems_to_grow(
        self, heap: Heap, small_object_bytes: int | None, python_types: Collection[str]
    ) -> bool:
        """Takes one more scan, judged, and what it has found in use in pymalloc's pools, if there are any.

        Garbage that waits for the collector makes that sum swing by more than a slow leak adds. So it also
        counts if one owner or one loss of Python's objects rises.
        """
        if small_object_bytes is None:
            return False
        history = self._history
        history.append(heap.seconds, [small_object_bytes])
        judged = judge(history.seconds, history.levels)
        owners = (owner for owner in heap.owners if any(each.type in python_types for each in owner.types))
        losses = (loss for loss in heap.losses if loss.type in python_types)
        return (
            bool(judged.verdict[0] != STEADY and judged.rises[0] >= _RISES_OF_THE_SUM)
            or any(map(_seems_to_rise, owners))
            or any(map(_seems_to_rise, losses))
        )
