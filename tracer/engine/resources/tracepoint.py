"""Keeps the tracepoint on system calls attached while it is wanted and can be afforded.

Places that only churn are thinned. If that is not enough, it is attached for a part of each second,
and what is seen then stands for the whole.
"""

from __future__ import annotations

import math
import random
import time
from collections.abc import Mapping

import numpy as np

from tracer.engine import layout
from tracer.engine.budget import QUIET_ALLOWANCE, Budget
from tracer.engine.guard import ANY_PROCESS, Guard, Probe
from tracer.engine.recording.recorder import NO_LIMIT, SYSTEM_CALL_PROGRAM, Recorder
from tracer.engine.recording.system_calls import BY_NUMBER
from tracer.errors import EngineUnavailable

_CALL_NANOSECONDS = 80  # by scripts/bench/kinds.py
_SHARE_AT_LEAST = 1 / 8  # of the budget; it may also have what the heap leaves
_CHURN_SHARE = 1 / 4  # of that, for samples that are released again
_UNBUDGETED = 0.05  # of a core, for the same, in a run with no budget
_BURST_SECONDS = 0.01  # of CPU time that even a quiet target can save up, for each percent of the budget
_SAVED_SECONDS = 5.0
_CYCLE_SECONDS = 1.0
_SMOOTHING_SECONDS = 2.0
_FEWEST_SAMPLES = 5  # a second, for each place


class Tracepoint:
    def __init__(self, recorder: Recorder, budget: Budget) -> None:
        self.weight = 1.0  # of what is seen now
        self.heaviest = 1.0
        self.since = math.inf  # when it was last attached
        self.problem = "" if recorder.sees_system_calls else "The kernel refused the program that does it."
        self._recorder, self._budget = recorder, budget
        self._guard: Guard | None = None
        self._leaving: list[Guard] = []
        self._at = self._began = self._covered_until = self._rest_until = time.monotonic()
        self._thinned_at = self._at
        self._spent = self._spent_at_start = self._recent = 0.0  # the last is a rate
        self._burst = _BURST_SECONDS * (budget.percent or 0)
        self._credit, self._earning = self._burst, QUIET_ALLOWANCE
        self._past_cost, self._past_length = 0.0, 1.0  # of the times that it was attached; they fade
        self._churn = np.zeros(layout.CALL_BUCKETS)  # releases a second
        recorder.watch["call_nanoseconds"] = _CALL_NANOSECONDS
        for number, call in BY_NUMBER.items():
            recorder.watch["effects"][number] = layout.EFFECTS.index(call.effect)

    @property
    def attached(self) -> bool:
        return self._guard is not None

    @property
    def has_given_up(self) -> bool:
        """Its helper has taken it away, and `steer` has yet to notice."""
        return bool(self._guard and self._guard.gave_up())

    def _settle(self, now: float) -> None:
        total = int(self._recorder.tallies["system_calls"]["hits"]) / 1e9
        spent, elapsed = total - self._spent, max(now - self._at, 1e-6)
        self._budget.beside += spent
        self._recent += (spent / elapsed - self._recent) * -math.expm1(-elapsed / _SMOOTHING_SECONDS)
        if cost := self._budget.cost():
            allowed = max(cost.target * (cost.budget_percent or 0) / 100, QUIET_ALLOWANCE)
            self._earning = max(allowed - max(cost.added - self._recent, 0), allowed * _SHARE_AT_LEAST)
        most = max(self._earning * _SAVED_SECONDS, self._burst)
        self._credit = min(self._credit + self._earning * elapsed - spent, most)
        self._at, self._spent = now, total

    def _allow(self, seconds: float) -> None:
        limit = NO_LIMIT if self._budget.percent is None else int((self._spent + max(seconds, 0)) * 1e9)
        self._recorder.tallies["system_calls"]["limit"] = limit

    def _attach(self, now: float) -> None:
        while self._leaving:  # two at once would report each call twice
            self._leaving.pop().close()
        if self._budget.percent is not None:
            debt = max(-self._credit, 0) / (self._earning * _SAVED_SECONDS)
            self.weight = max(self._past_cost / self._past_length / self._earning * (1 + debt), 1.0)
        self._allow(max(self._credit if self.weight == 1 else 0, 2 * self._earning * _CYCLE_SECONDS))
        watch = self._recorder.watch
        watch["deadline"], watch["first_call_at"], watch["spent_at"] = NO_LIMIT, 0, 0
        try:
            probe = Probe(SYSTEM_CALL_PROGRAM, "sys_exit", kind="tracepoint")
            self._guard = Guard(self._recorder.bpf, [probe], ANY_PROCESS, "system_calls")
        except EngineUnavailable as error:
            self.problem = str(error)
            return
        ready = time.monotonic()  # on a busy host, long after the first call
        self._began = min(ready, int(watch["first_call_at"]) / 1e9 or ready)
        if self.weight > 1:
            watch["deadline"] = int(max(self._began + _CYCLE_SECONDS / self.weight, ready) * 1e9)
        self.heaviest = max(self.heaviest, self.weight)
        self.since, self._spent_at_start = now, self._spent
        self._covered_until = max(self._covered_until, now - _SAVED_SECONDS)

    def _detach(self, now: float, guard: Guard) -> float:
        watch = self._recorder.watch
        ran_out, gone = int(watch["spent_at"]) / 1e9, self.has_given_up
        watch["spent_at"] = 1  # whatever came in its last moments might never be seen to go
        guard.release()
        self._leaving.append(guard)
        self._guard = None
        length = max(min(ran_out or now, int(watch["deadline"]) / 1e9) - self._began, 1e-4)
        cost = self._spent - self._spent_at_start
        if self.weight > 1:
            self._covered_until += length * self.weight
            # The pause varies, so as not to fall into step with the target.
            self._rest_until = self._covered_until + random.uniform(-0.4, 0.4) * _CYCLE_SECONDS
            self._past_cost, self._past_length = self._past_cost / 2 + cost, self._past_length / 2 + length
        else:
            self._covered_until = ran_out or now
            rate = max(cost / length, self._recent) if ran_out else 0.0
            self._past_length = _CYCLE_SECONDS / max(rate / self._earning, 1)
            self._past_cost = rate * self._past_length
        # A busy target that has just lost the CPU has not grown any older meanwhile.
        return int(watch["last_change_at"]) / 1e9 if gone or ran_out or self.weight > 1 else now

    def steer(self, wanted: bool) -> float | None:
        """If it has just come off: until when releases were seen."""
        now, guard = time.monotonic(), self._guard
        if not guard and not wanted:
            if now > self._rest_until:
                self._past_cost, self._covered_until = 0.0, now
            return None
        self._settle(now)
        if not guard:
            if now >= self._rest_until and not self.problem:
                self._attach(now)
            return None
        watch = self._recorder.watch
        if not wanted or watch["spent_at"] or now * 1e9 > int(watch["deadline"]) or self.has_given_up:
            return self._detach(now, guard)
        if self.weight == 1:
            self._allow(self._credit)
        return None

    def thin(self, releases: Mapping[int, int]) -> None:
        """Take in how many of each bucket's descriptors and mappings were released meanwhile."""
        elapsed, self._thinned_at = self._at - self._thinned_at, self._at
        watch, fade = self._recorder.watch, math.exp(-elapsed / _SMOOTHING_SECONDS)
        self._churn *= fade
        self._churn[list(releases)] += np.array(list(releases.values())) / _SMOOTHING_SECONDS
        sample = 2 * (int(watch["sample_nanoseconds"]) + 1000) / (int(watch["samples"]) + 1) / 1e9
        seconds = _UNBUDGETED if self._budget.percent is None else self._earning * _CHURN_SHARE
        places = max(int((self._churn > _FEWEST_SAMPLES).sum()), 1)
        each = max(seconds / sample / places, _FEWEST_SAMPLES) * self.weight
        watch["shifts"] = np.ceil(np.log2(np.maximum(self._churn / each, 1)))
        watch["deaths"] = 0

    def close(self) -> None:
        for guard in filter(None, (self._guard, *self._leaving)):
            guard.close()
        self._guard, self._leaving = None, []
