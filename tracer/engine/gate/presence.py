"""Decides when the gate must leave the target, and when it comes back.

Every call pays for passing the gate, recorded or not. In a program that does little but allocate, that alone
exceeds the budget, and the only remedy is to give the slots their old values. Scans then watch for growth.
The gate comes back when they find something whose stack is not known, or when the target has grown calmer.
"""

from __future__ import annotations

import math

from tracer.engine.cap import CAPPED_SECONDS, USABLE_SHARE, Cap, Sums

# Shares of the budget that passing may take.
_DEAR = 0.7  # above this, the gate cannot stay for good: samples and stops need the rest
_CHEAP = 0.35  # below this, it is sure to be able to
_MAIN_COST = 0.4  # of the cap. If passing has taken less, it is the samples that must give way.

# A gate that cannot stay leaves early, so that the minute has funds for when it is wanted: one that is twice
# too dear spends half of the cap on passing. But it stays for long enough that a scan can see its samples,
# and spends at least this share.
_SHORTEST_STAY_SECONDS, _FIRST_SPENDING = 2.0, 0.25
_REACTION_SECONDS = 0.2  # from one upkeep to the next

# The rest doubles with each departure, since the gate that is sent away again and again achieves nothing.
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 2.0, 64.0
_LASTING_STAY_SECONDS = 600.0  # after which earlier departures are forgotten
# So many rests pass before it comes back for a hunt, and before it just looks whether the work has changed.
_RESTS_TO_HUNT, _RESTS_TO_LOOK = 2, 30
_USEFUL_STAY_SECONDS = 1.0  # for some samples, and a scan of a small heap
_NEARLY_ALL = 0.8  # of the cap


class Presence:
    """Its clock is that of the cap, and so advances when the budget is settled."""

    def __init__(self, cap: Cap) -> None:
        self.is_in = True
        self.departures = 0
        self._cap = cap
        self._changed = cap.total  # when it last came or left
        self._stay = Sums()  # the last that has ended, or the end of it
        self._stays = Sums()  # all of those
        self._seconds_out = 0.0  # before the last change
        self._rest = _FIRST_REST_SECONDS / 2

    @property
    def _since_change(self) -> Sums:
        """Or in the last minute, if that is shorter."""
        since = self._cap.total.since(self._changed)
        return since if since.seconds < CAPPED_SECONDS else self._cap.minute

    @property
    def seconds(self) -> float:
        """Since it last came or left."""
        return self._cap.total.seconds - self._changed.seconds

    @property
    def share_in(self) -> float:
        """Of the run."""
        out = self._seconds_out + (0 if self.is_in else self.seconds)
        return 1 - out / self._cap.total.seconds if out else 1.0

    @property
    def is_dear(self) -> bool:
        """Whether it is in, and at this rate cannot stay."""
        stay = self._since_change
        return self.is_in and stay.passing > _DEAR * self._cap.earned(stay)

    @property
    def percent_to_stay(self) -> int:
        """A budget that would have let it stay."""
        needed = 100 * self._stays.passing / max(self._stays.own, 1e-9) / _DEAR
        return math.ceil(needed / USABLE_SHARE)

    def must_leave(self, is_wanted: bool) -> bool:
        cap, stay, last = self._cap, self._since_change, self._cap.last_period
        # A burst that is over costs no more, and what the gate has recorded is worth keeping.
        if not self.is_in or last.passing <= _DEAR * cap.earned(last):
            return False
        by_work = cap.earned(Sums(own=stay.own))
        if stay.passing <= _DEAR * by_work:
            return False  # its calls are paid for by the work that makes them
        if cap.left < _REACTION_SECONDS * last.added / last.seconds:
            return cap.minute.passing > _MAIN_COST * cap.limit
        if is_wanted or not self.is_dear or self.seconds < _SHORTEST_STAY_SECONDS:
            return False
        # Its samples can cost as much as the passing, where many sites keep their blocks.
        if stay.added > _NEARLY_ALL * cap.limit:
            return True
        return stay.passing > max(_DEAR * cap.earned(stay) / stay.passing, _FIRST_SPENDING) * cap.limit

    def may_come_back(self, is_wanted: bool) -> bool:
        cap, stay, last = self._cap, self._stay, self._cap.last_period
        if self.is_in or self.seconds < self._rest:
            return False
        if is_wanted and self.seconds >= _RESTS_TO_HUNT * self._rest:
            # After a stay that did not find the stack, the next must be longer.
            length = _USEFUL_STAY_SECONDS * self._rest / _FIRST_REST_SECONDS
            return cap.left >= min(length * stay.added / stay.seconds, _NEARLY_ALL * cap.limit)
        is_calmer = stay.passing * last.own <= _CHEAP * cap.earned(last) * stay.own
        return cap.left >= cap.limit / 2 and (is_calmer or self.seconds >= _RESTS_TO_LOOK * self._rest)

    def leave(self) -> None:
        is_first = self.seconds >= _LASTING_STAY_SECONDS
        self._rest = _FIRST_REST_SECONDS if is_first else min(2 * self._rest, _LONGEST_REST_SECONDS)
        self._stay, self._changed = self._since_change, self._cap.total
        self._stays = self._stays.plus(self._stay)
        self.is_in, self.departures = False, self.departures + 1

    def come_back(self) -> None:
        self._seconds_out += self.seconds
        self.is_in, self._changed = True, self._cap.total
