"""The result of `leaktop trim`, as text and as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tracer.text import format_bytes, printable
from tracer.views.document import SCHEMA, Json


class TrimReport(NamedTuple):
    pid: int
    name: str
    expected_bytes: int | None  # None if the heap could not be read
    before_bytes: int  # anonymous memory, resident or swapped
    after_bytes: int
    seconds: float

    @property
    def returned_bytes(self) -> int:
        """Less what the process has taken meanwhile."""
        return max(0, self.before_bytes - self.after_bytes)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.{int(seconds < 0.01)}f} ms"


def expectation(pid: int, size: int, seconds: float) -> str:
    return f"process {pid} can return about {format_bytes(size)}, which may take {_milliseconds(seconds)}"


def render_trim(reports: Sequence[TrimReport]) -> str:
    return "\n".join(
        f"{printable(each.name)} (pid {each.pid}) returned {format_bytes(each.returned_bytes)} in "
        f"{_milliseconds(each.seconds)}: its own memory went from {format_bytes(each.before_bytes)} to "
        f"{format_bytes(each.after_bytes)}."
        for each in reports
    )


def trim_document(reports: Sequence[TrimReport]) -> Json:
    processes = [each._asdict() | {"returned_bytes": each.returned_bytes} for each in reports]
    return {"schema": SCHEMA, "processes": processes}
