"""What `diff` found, as plain data for the views. Text in it must be escaped, as in the model."""

from __future__ import annotations

from typing import Literal, NamedTuple

from tracer.blind_spots import BlindSpot
from tracer.model import (
    Filters,
    Finding,
    Frame,
    Heap,
    Kind,
    Loss,
    Owner,
    OwnerPath,
    Suppressed,
    Target,
    Verdict,
)

# "unconfirmed": it leaks in OLD, and NEW cannot show whether it still does.
Change = Literal["new", "faster", "unchanged", "slower", "unconfirmed", "fixed"]
CHANGES: tuple[Change, ...] = ("new", "faster", "fixed", "slower", "unconfirmed", "unchanged")
REGRESSIONS: tuple[Change, ...] = ("new", "faster")


class Run(NamedTuple):
    path: str
    target: Target
    engine: str
    started: float
    seconds: float
    blind_spots: tuple[BlindSpot, ...] = ()
    smallest_leak: float | None = None
    suppressed: tuple[Suppressed, ...] = ()
    filters: Filters | None = None
    heap: Heap | None = None


class Side(NamedTuple):
    """One leak in one run."""

    verdict: Verdict | None  # None: no such stack held anything
    rate: float  # bytes a second; for descriptors, their number a second
    rate_error: float
    live_bytes: int
    live_blocks: int
    site_ids: tuple[int, ...]  # for Source.history
    calls: int | None = None  # how often its code allocated; None if it was not seen to
    leaked_share: float | None = None  # of those calls, where it leaks
    owner_bytes: int | None = None  # all that its owner holds, however old


class Difference(NamedTuple):
    change: Change
    finding: Finding  # that names it: NEW's if it leaks there, unless only OLD's has a stack
    old: Side
    new: Side
    note: str | None = None  # a sentence that qualifies the change

    @property
    def kind(self) -> Kind:
        return self.finding.kind

    @property
    def frames(self) -> tuple[Frame, ...]:
        return self.finding.frames


class ChangedBuild(NamedTuple):
    old_module: str
    old_build_id: str
    new_module: str
    new_build_id: str


class OwnerChange(NamedTuple):
    """One owner at the last scan of each run. None if it is absent, or counted with its parent."""

    old: Owner | None
    new: Owner | None

    @property
    def path(self) -> OwnerPath:
        owner = self.new or self.old
        return owner.path if owner else ()

    @property
    def change_bytes(self) -> int:
        return _bytes(self.new) - _bytes(self.old)


class LossChange(NamedTuple):
    """Likewise, the lost blocks of one type and size."""

    type: str | None
    size: int
    old: Loss | None
    new: Loss | None

    @property
    def change_bytes(self) -> int:
        return _bytes(self.new) - _bytes(self.old)


def _bytes(side: Owner | Loss | None) -> int:
    return side.bytes if side else 0


class Comparison(NamedTuple):
    old: Run
    new: Run
    differences: tuple[Difference, ...]  # in the order of CHANGES, then the largest first
    builds: tuple[ChangedBuild, ...] = ()
    # The largest change first; None unless both runs have a scan.
    owners: tuple[OwnerChange, ...] | None = None
    losses: tuple[LossChange, ...] | None = None  # likewise

    @property
    def regressed(self) -> bool:
        return any(difference.change in REGRESSIONS for difference in self.differences)
