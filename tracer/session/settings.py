"""What the user has asked of a run."""

from __future__ import annotations

from typing import NamedTuple

from tracer.engine.base import ALL_SIZES
from tracer.engine.choose import EngineChoice


class Settings(NamedTuple):
    engine: EngineChoice = "auto"
    budget_percent: float | None = None
    duration: float | None = None
    module: str | None = None
    scan: bool = False  # before the final result
    follow: bool = False
    sizes: tuple[int, int] = ALL_SIZES  # of the blocks to record, inclusive
    tick_seconds: float = 1.0
    counts_every_loss: bool = False  # in a check: also the one-offs of the system's own code
    lists_every_site: bool = False  # in a check: also what the command itself still holds at its end
    may_scan: bool = True  # at all; then it also does so by itself
