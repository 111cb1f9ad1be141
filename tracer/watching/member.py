"""One watched process: what is known of it, and when it is worth another look."""

from __future__ import annotations

import contextlib
import math
import operator
import zlib

from tracer.analysis.account import SMALLEST_GROWTH, Counts
from tracer.analysis.forecast import forecasts_at
from tracer.errors import LeaktopError
from tracer.growth import SHORTEST_SPAN
from tracer.model import Finding, Forecast, Memory, Snapshot, Verdict
from tracer.standing import Standing, State
from tracer.target.limits import growth_rooms
from tracer.target.memory import read_memory
from tracer.target.process import Process, count_entries
from tracer.target.table import read_file
from tracer.target.tree import Counters, read_counters
from tracer.text import format_duration
from tracer.views.exports.common import process_name
from tracer.views.figures import HOUR, format_rate
from tracer.watching.case import Case, strength
from tracer.watching.roster import Admission
from tracer.watching.trends import Levels, Trend

# Each look that finds nothing new makes the wait for the next this many times as long, up to a week.
_BACK_OFF, _MOST_BACK_OFFS, _LONGEST_WAIT = 4, 8, 7 * 86400.0
_SURGE = 2  # growth this many times as fast as at the last look has another cause
# The address space is news of its own only if it grows this many times as fast as the memory in use.
_UNTOUCHED_FACTOR = 2
# A limit is near if it is reached within so many patiences and seconds, which a wait and an investigation
# would take. It must also be no further off than so many times as long as the rise has lasted.
_NEAR_PATIENCES, _NEAR_SECONDS, _FARTHEST_FORECAST = 2, 120.0, 30
_ALARM_SECONDS = 2 * SHORTEST_SPAN  # for which a process that may be nearing a limit is read closely
# Limits seldom change, and those of a process that keeps growing are read anew at each judgement.
_STALE_LIMITS_SECONDS = 3600.0
# If less than this share of its hoards' rate is still measured, they have filled up or been emptied.
_CONFIRMING_SHARE = 0.5


def _image_of(pid: int) -> int:
    """The auxiliary vector holds addresses that each exec draws anew."""
    return zlib.crc32(read_file(pid, "auxv"))


class Member:
    def __init__(self, admission: Admission, patience: float) -> None:
        self._patience, self._horizon = patience, _NEAR_PATIENCES * patience + _NEAR_SECONDS
        entry, self.job, self.may_touch, self.is_expected = admission
        self.identity, self.command, self.image = entry.identity, entry.command(), _image_of(entry.pid)
        self.name = process_name(self.command)
        self.counters: Counters | None = None
        self.levels = Levels()
        self.has_just_gained = False
        self._read_at = self.alarmed_until = -math.inf
        self.seconds_left = math.inf  # until a limit, at the pace that caused the alarm
        self.trend = Trend()  # over the patience, or longer
        self.short_trend = Trend()  # over any span that the test of growth allows; judged only while alarmed
        self.limits: Memory | None = None
        self.limits_read_at = -math.inf
        self.case: Case | None = None  # whose result stands
        self.last_look: Case | None = None  # which may have failed
        self.alerts: set[str] = set()  # the kinds that were sent
        self.next_trim, self.trim_gap = 0.0, 0.0
        self.ended_at: float | None = None

    def __str__(self) -> str:
        return f"{self.name} (pid {self.identity.pid}{f', {self.job}' if self.job else ''})"

    def read(self, now: float) -> bool:
        """False if it has ended, or has become another program."""
        if not (counters := read_counters(self.identity)):
            return False
        is_renamed = self.counters is not None and counters.name != self.counters.name
        if (is_renamed or self.last_look) and _image_of(self.identity.pid) != self.image:
            return False
        descriptors = self.levels.descriptors
        with contextlib.suppress(OSError):
            descriptors = count_entries(f"/proc/{self.identity.pid}/fd") or descriptors
        levels = Levels(counters.anonymous_bytes + counters.swap_bytes, counters.virtual_bytes, descriptors)
        self.has_just_gained = self.counters is not None and any(map(operator.gt, levels, self.levels))
        if self.has_just_gained and now > self._read_at:
            self._note_pace(
                Levels._make((new - old) / (now - self._read_at) for new, old in zip(levels, self.levels)),
                now,
            )
        self.counters, self.levels, self._read_at = counters, levels, now
        return True

    def _note_pace(self, rates: Levels, now: float) -> None:
        """From two readings, so it is no verdict. It only says which processes to read more often."""
        if now - self.limits_read_at >= _STALE_LIMITS_SECONDS:
            self.read_limits(now)
        soonest = min((each.seconds for each in self._forecasts_at(rates)), default=math.inf)
        if soonest < self._horizon:
            self.alarmed_until, self.seconds_left = now + _ALARM_SECONDS, soonest

    def read_limits(self, now: float) -> None:
        self.limits_read_at = now
        with contextlib.suppress(LeaktopError, OSError), Process(self.identity, from_outside=True) as process:
            self.limits = read_memory(process)._replace(rooms=tuple(growth_rooms(process)))

    @property
    def growth(self) -> Trend:
        """The long trend, unless only the short one sees growth."""
        has_just_begun = self.short_trend.verdict == "growing" and self.trend.verdict != "growing"
        return self.short_trend if has_just_begun else self.trend

    @property
    def forecasts(self) -> tuple[Forecast, ...]:
        return self._forecasts_at(self.growth.rising)

    def _forecasts_at(self, rates: Levels) -> tuple[Forecast, ...]:
        own, virtual, descriptors = rates
        if not self.limits or self.ended_at is not None or max(rates) <= 0:
            return ()
        # What a process has touched, it has mapped as data. Of the rest that is not known from here.
        return forecasts_at(self.limits, Counts(own, max(own, virtual), own, 0, descriptors))

    def near_limit(self) -> Forecast | None:
        horizon = min(self._horizon, _FARTHEST_FORECAST * self.growth.seconds)
        return next((each for each in self.forecasts if each.seconds < horizon), None)

    @property
    def grows_unseen_by_scans(self) -> bool:
        """In descriptors, or in memory that it does not touch."""
        own, virtual, descriptors = self.growth.rising
        return descriptors > 0 or virtual > _UNTOUCHED_FACTOR * own

    def describe_growth(self) -> str:
        """It completes "because ..."."""
        trend = self.growth
        own, virtual, descriptors = trend.rising
        rates = [
            *([f"its memory by {format_rate(own)}"] if own else []),
            *([f"its address space by {format_rate(virtual)}"] if virtual > _UNTOUCHED_FACTOR * own else []),
            *([f"its descriptors by {descriptors * HOUR:+,.0f}/h"] if descriptors else []),
        ]
        if not rates:
            return "it has leaked before"
        words = f"it has grown for {format_duration(trend.seconds)}: {', '.join(rates)}"
        if near := self.near_limit():
            words += f"; it reaches its limit ({near.limit}) in about {format_duration(near.seconds)}"
        return words

    def wants_a_look(self, now: float) -> bool:
        """Whether it should be investigated now.

        The first look comes as soon as it grows. Later ones come more and more rarely while they find nothing
        new. That wait is skipped if the growth has surged, or if there is no stack yet and either a limit has
        come near or the last look was cut short.
        """
        is_urgent, last, patience = self.near_limit() is not None, self.last_look, self._patience
        grows = is_urgent or self.trend.verdict == "growing"
        if not last:
            return grows
        waited, back_off = now - last.updated, _BACK_OFF ** min(last.repeats, _MOST_BACK_OFFS)
        if not any(each.frames for each in self._findings):
            if is_urgent and not last.is_urgent:
                return True
            if grows and last.is_cut_short and waited >= SHORTEST_SPAN * (back_off - 1):
                return True
        rate = self.growth.rising.own_bytes
        if grows and waited >= patience and rate > _SURGE * last.measured_rate + SMALLEST_GROWTH / patience:
            return True
        # A leak is looked at again even if the process is still, or its rate would stand for ever.
        leaks = any(finding.verdict == "lost" for finding in self._findings)
        wait = max(patience, last.updated - last.began) * _BACK_OFF * back_off
        return (grows or leaks) and waited >= min(wait, max(_LONGEST_WAIT, patience))

    def take(self, case: Case) -> None:
        """One that has ended. If it was not seen through, it does not replace a result that proves more."""
        self.last_look, shown = case, self.case
        is_whole = not case.failure and not case.is_cut_short
        if case.result and (is_whole or not shown or strength(case.result) >= strength(shown.result)):
            self.case = case

    @property
    def _findings(self) -> list[Finding]:
        return self.case.findings if self.case else []

    def _valid_result(self, is_current: bool) -> Snapshot | None:
        """A proven leak stands until the next look. A hoard stands while the growth bears it out."""
        result = self.case.result if self.case else None
        if not result or is_current or self.ended_at is not None:
            return result
        lost = [finding for finding in result.findings if finding.verdict == "lost"]
        own, virtual, descriptors = self.growth.rising
        left = max(own, virtual) - sum(finding.bytes_per_second for finding in lost)
        claimed = sum(each.bytes_per_second for each in result.findings if each.verdict == "growing")
        holds = left > 0 and left >= _CONFIRMING_SHARE * claimed
        findings = [
            each
            for each in result.findings
            if each.verdict == "lost" or (descriptors > 0 if each.kind == "fd" else holds)
        ]
        heap = result.heap
        if heap and not holds:
            heap = heap._replace(owners=tuple(owner._replace(verdict="undecided") for owner in heap.owners))
        return result._replace(findings=findings, heap=heap)

    @property
    def verdict(self) -> Verdict:
        """Without the cost of a whole standing."""
        return "lost" if any(each.verdict == "lost" for each in self._findings) else self.trend.verdict

    def standing(self, now: float, unix_now: float, is_investigated: bool) -> Standing:
        is_current = is_investigated and self.case is not None and not self.case.is_finished
        result, counters = self._valid_result(is_current), self.counters
        until = now if self.ended_at is None else self.ended_at
        state: State = (
            "ended" if self.ended_at is not None else "investigating" if is_investigated else "watching"
        )
        memory = None
        if counters:
            memory = (self.limits or Memory(0, 0, 0, 0))._replace(
                virtual_bytes=counters.virtual_bytes,
                resident_bytes=counters.resident_bytes,
                anonymous_bytes=counters.anonymous_bytes,
                swap_bytes=counters.swap_bytes,
                descriptors=int(self.levels.descriptors),
            )
        return Standing(
            self.name,
            self.identity.pid,
            state,
            unix_now - (now - until),
            result.findings[0].verdict if result and result.findings else self.trend.verdict,
            memory,
            self.growth.own_rate,
            self.forecasts if self.trend.verdict == "growing" or self.last_look or is_investigated else (),
            result,
            until - self.case.updated if self.case else 0.0,
            job=self.job,
        )
