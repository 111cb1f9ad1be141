"""What the picker lists."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tracer.model import Job


class Choice(NamedTuple):
    pid: int
    command: str
    memory_bytes: int | None
    bytes_per_second: float | None = None
    verdict: str = ""
    parent: int | None = None
    start_ticks: int = 0  # tells it from a later process with its pid
    job: Job | None = None

    @property
    def identity(self) -> tuple[int, int]:
        return self.pid, self.start_ticks


class Menu(NamedTuple):
    choices: Sequence[Choice]
    heading: Sequence[str] = ("Choose a process to trace",)
