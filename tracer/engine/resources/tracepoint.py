"""Keeps the tracepoint on system calls attached while it is wanted and can be afforded.

Places that only churn are thinned. If that is not enough, or the host's other processes pay too much, it is
attached for a part of each second, and what is seen then stands for the whole.
"""

from __future__ import annotations

import math
import random
import time
from collections.abc import Mapping

import numpy as np

from tracer.engine.budget import Budget
from tracer.engine.guard import Guard
from tracer.engine.recording.system_call_probe import BUCKETS, SystemCallProbe
from tracer.errors import EngineUnavailable

_CHURN_SHARE = 1 / 4  # of the account's rate, for samples that are released again and so show no leak
_UNBUDGETED = 0.05  # of a core, for the same, in a run with no budget
_CYCLE_SECONDS = 1.0  # from one attachment to the next, when it cannot stay
_CYCLE_JITTER = 0.4  # of a cycle, so as not to fall into step with the target
_CATCH_UP_SECONDS = 5.0  # a debt is paid off over this time, and no longer a gap is made up for
_SMOOTHING_SECONDS = 2.0  # rates are averaged over two cycles
_FEWEST_SAMPLES = 5  # a second, for each place, so that one that begins to leak soon shows
_SHORTEST_TIME, _SHORTEST_ATTACHMENT = 1e-6, 1e-4  # seconds, so that no rate divides by zero


class Tracepoint:
    def __init__(self, probe: SystemCallProbe, budget: Budget) -> None:
        self.weight = 1.0  # of what is seen now
        self.largest_weight = 1.0
        self.since = math.inf  # when it was last attached
        self.problem = probe.refusal or ""
        self._probe, self._budget, self._account = probe, budget, budget.system_calls
        self._guard: Guard | None = None
        self._leaving: list[Guard] = []
        self._billed_at = self._thinned_at = self._began = time.monotonic()
        self._deadline = math.inf
        self._covered_until = self._rest_until = self._began  # what was seen stands for the time until then
        self._spent = self._spent_at_start = probe.spent_seconds
        self._spent_by_others = probe.seconds_of_others
        self._recent_rate = 0.0  # of spending
        self._past_cost, self._past_length = 0.0, 1.0  # of the times that it was attached; they fade
        self._churn = np.zeros(BUCKETS)  # releases a second

    @property
    def attached(self) -> bool:
        return self._guard is not None

    @property
    def has_given_up(self) -> bool:
        """Its helper has taken it away, and `steer` has yet to notice."""
        return bool(self._guard and self._guard.gave_up())

    def _bill(self, now: float) -> None:
        total = self._probe.spent_seconds
        spent, elapsed = total - self._spent, max(now - self._billed_at, _SHORTEST_TIME)
        self._account.spend(spent)
        faded = -math.expm1(-elapsed / _SMOOTHING_SECONDS)
        self._recent_rate += (spent / elapsed - self._recent_rate) * faded
        self._billed_at, self._spent = now, total
        before, self._spent_by_others = self._spent_by_others, self._probe.seconds_of_others
        self._budget.others.spend(self._spent_by_others - before)

    def _allow(self, seconds: float) -> None:
        self._probe.limit_spending(self._spent + max(seconds, 0) if self._account.is_limited else math.inf)
        others = self._budget.others
        # While they are in debt, the deadline bounds what they pay.
        is_bounded = not others.is_limited or (self.weight > 1 and not others.in_credit)
        self._probe.limit_others(math.inf if is_bounded else self._spent_by_others + max(others.credit, 0))

    def _attach(self, now: float) -> None:
        """Attaches it for good if that can be afforded, and otherwise for one part in `weight` of a cycle.

        The weight is what it has cost while attached, over what the budget allows, and more while in debt.
        """
        while self._leaving:  # two at once would report each call twice
            self._leaving.pop().close()
        account = self._account
        if account.is_limited:
            debt = max(-account.credit, 0) / (account.rate * _CATCH_UP_SECONDS)
            self.weight = max(self._past_cost / self._past_length / account.rate * (1 + debt), 1.0)
        if not self._budget.others.in_credit:
            self.weight = max(self.weight, 1 / self._budget.others_time_in_debt)
        # For a part of a cycle, the deadline ends it. The limit is in case the target has got much busier.
        self._allow(max(account.credit if self.weight == 1 else 0, 2 * account.rate * _CYCLE_SECONDS))
        try:
            self._guard = self._probe.attach()
        except EngineUnavailable as error:
            self.problem = str(error)
            return
        ready = time.monotonic()  # on a busy host, long after the first call
        self._began, self._deadline = min(ready, self._probe.progress().first_call_at or ready), math.inf
        if self.weight > 1:
            self._deadline = max(self._began + _CYCLE_SECONDS / self.weight, ready)
            self._probe.run_out_at(self._deadline)
        self.largest_weight = max(self.largest_weight, self.weight)
        self.since, self._spent_at_start = now, self._spent
        self._covered_until = max(self._covered_until, now - _CATCH_UP_SECONDS)

    def _detach(self, now: float, guard: Guard) -> float:
        """Learns the cost from this attachment, plans the rest after it, and says until when it saw releases.

        An attachment of weight w stands for w times its length, so the next one is due after that time.
        """
        ran_out, gone = self._probe.progress().ran_out_at, self.has_given_up
        self._probe.report_only_releases()  # whatever came in its last moments might never be seen to go
        guard.release()
        self._leaving.append(guard)
        self._guard = None
        length = max(min(ran_out or now, self._deadline) - self._began, _SHORTEST_ATTACHMENT)
        cost = self._spent - self._spent_at_start
        if self.weight > 1:
            self._covered_until += length * self.weight
            self._rest_until = self._covered_until + random.uniform(-1, 1) * _CYCLE_JITTER * _CYCLE_SECONDS
            self._past_cost, self._past_length = self._past_cost / 2 + cost, self._past_length / 2 + length
        else:
            self._covered_until = ran_out or now
            rate = max(cost / length, self._recent_rate) if ran_out else 0.0
            self._past_length = _CYCLE_SECONDS / max(rate / self._account.rate, 1)
            self._past_cost = rate * self._past_length
        # A busy target that has just lost the CPU has not grown any older meanwhile.
        return self._probe.progress().last_change_at if gone or ran_out or self.weight > 1 else now

    def steer(self, wanted: bool) -> float | None:
        """If it has just come off: until when releases were seen."""
        now, guard = time.monotonic(), self._guard
        if not guard and not wanted:
            if now > self._rest_until:
                self._past_cost, self._covered_until = 0.0, now
            return None
        self._bill(now)
        if not guard:
            if now >= self._rest_until and not self.problem:
                self._attach(now)
            return None
        if not wanted or self._probe.progress().ran_out_at or now > self._deadline or self.has_given_up:
            return self._detach(now, guard)
        if self.weight == 1:
            self._allow(self._account.credit)
        return None

    def thin(self, releases: Mapping[int, int]) -> None:
        """Take in how many of each bucket's descriptors and mappings were released meanwhile.

        The samples that can be afforded are shared evenly among the places that churn.
        """
        elapsed, self._thinned_at = self._billed_at - self._thinned_at, self._billed_at
        self._churn *= math.exp(-elapsed / _SMOOTHING_SECONDS)
        self._churn[list(releases)] += np.array(list(releases.values())) / _SMOOTHING_SECONDS
        seconds = self._account.rate * _CHURN_SHARE if self._account.is_limited else _UNBUDGETED
        samples = seconds / (2 * self._probe.sample_seconds)  # the release costs about as much again
        places = max(int((self._churn > _FEWEST_SAMPLES).sum()), 1)
        self._probe.thin(self._churn / (max(samples / places, _FEWEST_SAMPLES) * self.weight))

    def close(self) -> None:
        for guard in filter(None, (self._guard, *self._leaving)):
            guard.close()
        self._guard, self._leaving = None, []
