"""What the picker lists. Importing this does not load Textual."""

from __future__ import annotations

from typing import NamedTuple


class Choice(NamedTuple):
    pid: int
    command: str
    memory_bytes: int | None
    bytes_per_second: float | None = None
    depth: int = 0  # in a process tree
    note: str = ""
