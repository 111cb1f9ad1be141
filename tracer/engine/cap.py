"""Adds up what tracing has cost the target in the last minute, and says how much more it may cost.

The accounts of `budget` ration what leaktop chooses to spend. The cap also holds what the target runs up by
itself, by passing the gate, and the debts of the accounts. It is a promise, so where a price is in doubt it
goes by the highest.
"""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

CAPPED_SECONDS = 60.0
USABLE_SHARE = 0.9  # of the cap. The rest is for errors in the prices, and for the moment it takes to react.
# A new run may spend at once what the target will have earned by the time of the first verdicts.
_ADVANCE_SECONDS = 15.0
_KEPT_FOR_A_BURST = 0.1  # of a quiet target's cap: enough for some million calls


class Sums(NamedTuple):
    """Over a stretch of time, in seconds."""

    seconds: float = 0.0
    own: float = 0.0  # CPU time that the target used for itself
    added: float = 0.0  # that tracing added, at the most
    passing: float = 0.0  # the part of that which calls paid for passing the gate

    def plus(self, other: Sums) -> Sums:
        return Sums._make(map(sum, zip(self, other)))

    def since(self, earlier: Sums) -> Sums:
        return Sums._make(now - then for now, then in zip(self, earlier))


class Cap:
    def __init__(self, percent: float | None, quiet_allowance: float) -> None:
        self.total = self.last_period = self.minute = Sums()
        self.percent, self._quiet_allowance = percent, quiet_allowance
        self._totals = deque([self.total])  # at the end of each period, from a minute ago

    def add(self, period: Sums) -> None:
        self.last_period = period
        self.total = self.total.plus(period)
        self._totals.append(self.total)
        while self._totals[1].seconds <= self.total.seconds - CAPPED_SECONDS:
            self._totals.popleft()
        self.minute = self.total.since(self._totals[0])

    def earned(self, sums: Sums) -> float:
        if self.percent is None:
            return math.inf
        return max(sums.own * self.percent / 100, sums.seconds * self._quiet_allowance)

    @property
    def limit(self) -> float:
        """The most that the last minute may have cost."""
        minute = self.minute
        advance = min(max(CAPPED_SECONDS - minute.seconds, 0), _ADVANCE_SECONDS)
        # In the first moments the pace of a target is no guide to its future.
        own = minute.own * (1 + advance / max(minute.seconds, 1))
        return USABLE_SHARE * self.earned(Sums(max(minute.seconds, CAPPED_SECONDS), own))

    @property
    def left(self) -> float:
        return self.limit - self.minute.added

    @property
    def spare(self) -> float:
        """What leaktop may choose to spend."""
        return self.left - _KEPT_FOR_A_BURST * CAPPED_SECONDS * self._quiet_allowance
