"""Python objects whose reference counts keep rising above the pointers that lead to them."""

from __future__ import annotations

from tracer.model import Heap, Surplus
from tracer.text import printable
from tracer.views.figures import HOUR

_SHOWN = 5  # the JSON has them all


def rising(heap: Heap | None) -> list[Surplus]:
    return [each for each in heap.surpluses if each.verdict == "growing"] if heap else []


def rising_counts(heap: Heap | None) -> tuple[str, list[str]]:
    """A heading, and a line for each of the first few."""
    lines = [
        f"{printable(each.what)}: {each.references:,} references more than pointers, "
        f"+{HOUR * (each.per_second or 0):,.0f} an hour"
        for each in rising(heap)[:_SHOWN]
    ]
    return "Reference counts that keep rising (an extension forgets to release them)", lines
