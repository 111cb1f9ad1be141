"""What the picker lists."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Choice(NamedTuple):
    pid: int
    command: str
    memory_bytes: int | None
    bytes_per_second: float | None = None
    verdict: str = ""
    parent: int | None = None


class Menu(NamedTuple):
    choices: Sequence[Choice]
    heading: Sequence[str] = ("Choose a process to trace",)
