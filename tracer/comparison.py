"""What `diff` found, as plain data for the views. Text in it must be escaped, as in the model."""

from __future__ import annotations

from typing import Literal, NamedTuple

from tracer.blind_spots import BlindSpot
from tracer.model import Frame, Kind, Suppressed, Target, Verdict

# "unconfirmed": it leaks in OLD, and NEW cannot show whether it still does.
Change = Literal["new", "faster", "unchanged", "slower", "unconfirmed", "fixed"]
CHANGES: tuple[Change, ...] = ("new", "faster", "fixed", "slower", "unconfirmed", "unchanged")
REGRESSIONS: tuple[Change, ...] = ("new", "faster")


class Run(NamedTuple):
    path: str
    target: Target
    started: float
    seconds: float
    blind_spots: tuple[BlindSpot, ...] = ()
    smallest_leak: float | None = None
    suppressed: tuple[Suppressed, ...] = ()


class Side(NamedTuple):
    """One leak in one run."""

    verdict: Verdict | None  # None: no such stack held anything
    rate: float  # bytes a second; for descriptors, their number a second
    rate_error: float
    live_bytes: int
    live_blocks: int
    site_ids: tuple[int, ...]  # for Source.history


class Difference(NamedTuple):
    change: Change
    kind: Kind
    frames: tuple[Frame, ...]  # the shared code, from NEW if it leaks there
    old: Side
    new: Side
    note: str | None = None  # a sentence that qualifies the change


class Comparison(NamedTuple):
    old: Run
    new: Run
    differences: tuple[Difference, ...]  # in the order of CHANGES, then the largest first

    @property
    def regressed(self) -> bool:
        return any(difference.change in REGRESSIONS for difference in self.differences)
