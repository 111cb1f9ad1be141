"""The first stage: reads /proc, and knows which processes grow. It touches none.

A sweep reads every process, and comes as often as its share of a core allows: every two seconds for a dozen,
and every minute or so for a thousand. Those that have just gained are also read in between, so that a fast
leak in a crowd is seen about as soon as on its own. The few whose last step would soon take them to a limit
are alarmed: they are read and judged every few seconds, without regard to the patience.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable

from tracer.growth import SHORTEST_SPAN, VERDICTS
from tracer.model import LEAKING
from tracer.pace import Pace
from tracer.standing import Board, Standing
from tracer.target.process import Identity
from tracer.views.exports.standings import with_firsts_of_names
from tracer.watching.member import Member
from tracer.watching.roster import Roster
from tracer.watching.trends import STILL, Trend, Trends

# Shares of a core. With those of the service they stay within the 0.2% that is promised.
_SWEEP_SHARE, _RISING_SHARE, _JUDGING_SHARE = 0.0005, 0.0002, 0.0002
# An alarm is rare and brief, and may cost more. Its gap still gives the test of growth eight readings within
# the shortest span. If more processes than this are alarmed, those nearest to their limits are read.
_ALARMED_SHARE, _LONGEST_ALARMED_GAP, _MOST_ALARMED = 0.001, 2.0, 10
_SHORTEST_GAP = 1.0  # seconds; this fills the windows of the shortest span
_SHORTEST_SWEEP_GAP = 2 * _SHORTEST_GAP  # so that a reading in between fits
_GAP_PER_PROCESS = 0.12  # seconds; reading one takes about 50 microseconds, which this keeps within the share
_SWEEPS_PER_PATIENCE = 4  # at least, unless there are too many processes for that
_LONGEST_GAP = 120.0  # well within the five minutes after which Prometheus takes figures for stale
_READINGS_PER_PATIENCE, _JUDGEMENTS_PER_PATIENCE = 15, 6  # at least, of a process that has just gained
_LIMITS_SECONDS = 600.0  # between two readings of the limits of a process that does not grow
MOST_LISTED = 50  # processes with series and an ad of their own
# For how long a process that has ended is still listed, unless another takes its name.
_ENDED_DAEMON_SECONDS, _ENDED_SUSPECT_SECONDS = 86400.0, 3600.0
_UNKNOWN = Trend()


class Census:
    def __init__(self, roster: Roster, trends: Trends, patience: float, clock: Callable[[], float]) -> None:
        self.members: dict[Identity, Member] = {}
        self.trends, self._roster, self._patience, self._clock = trends, roster, patience, clock
        self._ended: list[Member] = []  # daemons and suspects, which stay listed for a while
        self._rising: list[Member] = []  # those that are also read between sweeps
        self._alarmed: list[Member] = []
        self._reading_alarmed = Pace(_ALARMED_SHARE, _SHORTEST_GAP, _LONGEST_ALARMED_GAP, clock)
        self._sweeping = Pace(_SWEEP_SHARE, _SHORTEST_SWEEP_GAP, self.longest_gap, clock)
        self._reading_rising = Pace(
            _RISING_SHARE, _SHORTEST_GAP, max(patience / _READINGS_PER_PATIENCE, 1), clock
        )
        self._judging = Pace(
            _JUDGING_SHARE, _SHORTEST_GAP, max(patience / _JUDGEMENTS_PER_PATIENCE, 1), clock
        )

    def longest_gap(self, _age: float) -> float:
        """Of work on all of them. A short patience with few processes calls for quick answers."""
        wanted = max(self._patience / _SWEEPS_PER_PATIENCE, _GAP_PER_PROCESS * len(self.members))
        return min(max(wanted, _SHORTEST_SWEEP_GAP), _LONGEST_GAP)

    @property
    def seconds_until_due(self) -> float:
        paces = [self._sweeping]
        if self._rising:
            paces.append(self._reading_rising)
        if self._alarmed:
            paces.append(self._reading_alarmed)
        return min(self._roster.seconds_until_search, *(pace.seconds_until_due for pace in paces))

    def attend(self) -> tuple[list[Member], list[Member], bool]:
        """Gives those that have come, those that have gone, and whether the trends are new."""
        come: list[Member] = []
        gone: list[Member] = []
        if self._roster.search_when_due() or self._sweeping.due:
            come, gone = self._sweep()
        elif self._rising and self._reading_rising.due:
            with self._reading_rising.working():
                gone = self._read(self._rising)
        if any(each.is_expected for each in gone):  # so that the roster begins to look for its successor
            self._sweeping.hurry(within=_SHORTEST_GAP)
        if is_judged := self._judging.due:
            with self._judging.working():
                self._judge()
        if self._reading_alarmed.due and (
            self._alarmed or any(each.alarmed_until > self._clock() for each in self._rising)
        ):
            with self._reading_alarmed.working():
                gone += self._attend_the_alarmed()
            is_judged = is_judged or any(each.short_trend.verdict == "growing" for each in self._alarmed)
        return [each for each in come if each.ended_at is None], gone, is_judged

    def _sweep(self) -> tuple[list[Member], list[Member]]:
        with self._sweeping.working():
            come, gone = self._admit()
            gone += self._read(self.members.values())
            self._rising = [
                each
                for each in self.members.values()
                if each.has_just_gained or each.trend.verdict == "growing" or each in self._alarmed
            ]
        if 2 * len(come) > len(self.members):  # meeting a crowd costs many sweeps, but only once
            self._sweeping.hurry(within=_SHORTEST_SWEEP_GAP)
        return come, gone

    def _attend_the_alarmed(self) -> list[Member]:
        now, before = self._clock(), self._alarmed
        alarmed = (each for each in self._rising if each.alarmed_until > now and each.ended_at is None)
        self._alarmed = sorted(alarmed, key=lambda each: each.seconds_left)[:_MOST_ALARMED]
        gone = self._read(self._alarmed)
        short_trends = self.trends.judge(SHORTEST_SPAN, [each.identity for each in self._alarmed])
        for member in {*before, *self._alarmed}:
            if member.ended_at is None:
                member.short_trend = short_trends.get(member.identity, _UNKNOWN)
                if member.short_trend.verdict == "growing":
                    member.read_limits(now)
        return gone

    def _admit(self) -> tuple[list[Member], list[Member]]:
        admitted = self._roster.refresh()
        gone = [self._retire(each) for each in list(self.members.values()) if each.identity not in admitted]
        come = [
            Member(admission, self._patience)
            for identity, admission in admitted.items()
            if identity not in self.members
        ]
        self.members.update((each.identity, each) for each in come)
        for identity in self.trends.since.keys() - admitted.keys():  # it ended while no service ran
            self.trends.forget(identity)
        return come, gone

    def _read(self, members: Iterable[Member]) -> list[Member]:
        readings, gone, now = {}, [], self._clock()
        for member in [each for each in members if each.ended_at is None]:
            if member.read(now):
                readings[member.identity] = member.levels
            else:
                gone.append(self._retire(member))
        self.trends.add(now, readings)
        return gone

    def _retire(self, member: Member) -> Member:
        member.ended_at = self._clock()
        del self.members[member.identity]
        self.trends.forget(member.identity)
        self._roster.forget(member.identity)
        if member.counters and (member.is_expected or member.verdict in LEAKING):
            self._ended = [member, *self._ended[: MOST_LISTED - 1]]
        return member

    def start_afresh(self, member: Member) -> None:
        """After a trim its earlier size must not hide new growth."""
        self.trends.forget(member.identity)

    def _judge(self) -> None:
        now, since = self._clock(), self.trends.since
        trends = self.trends.judge(self._patience)
        for identity, member in self.members.items():
            is_old_enough = now - since.get(identity, now) >= self._patience
            member.trend = trends.get(identity, STILL) if is_old_enough else _UNKNOWN
            if member.trend.verdict == "growing":
                member.read_limits(now)

    def board(self, investigated: Identity | None) -> Board:
        """Suspects come first, then daemons, then the oldest of each name, and then jobs."""
        now, unix_now = self._clock(), time.time()
        by_age = sorted(
            self.members.values(),
            key=lambda each: (not each.is_expected, each.identity.start_ticks, each.identity.pid),
        )
        oldest: dict[str, Member] = {}
        for member in by_age:
            if member.may_touch and not member.job:
                oldest.setdefault(member.name, member)
        self._ended = [each for each in self._ended if self._is_still_listed(each, now, oldest)]
        everyone = sorted(
            [*by_age, *self._ended],
            key=lambda each: (
                VERDICTS.index(each.verdict) if each.verdict in LEAKING else len(VERDICTS),
                not each.is_expected,
                oldest.get(each.name) is not each,
                not each.job,
            ),
        )
        standings = []
        for member in everyone[:MOST_LISTED]:
            if member.ended_at is None and now - member.limits_read_at >= _LIMITS_SECONDS:
                member.read_limits(now)
            is_first = oldest.get(member.name) is member or (member.is_expected and member.name not in oldest)
            standing = member.standing(now, unix_now, member.identity == investigated)
            standings.append(standing._replace(is_first_of_name=is_first))
        names = {each.name for each in standings}
        standings += [
            Standing(name, None, "absent", unix_now) for name in self._roster.absent if name not in names
        ]
        counts = Counter(each.verdict for each in by_age)
        return Board(with_firsts_of_names(standings), counts=tuple((each, counts[each]) for each in VERDICTS))

    @staticmethod
    def _is_still_listed(member: Member, now: float, running: dict[str, Member]) -> bool:
        assert member.ended_at is not None
        if member.is_expected:
            heir = running.get(member.name)
            is_replaced = heir is not None and heir.identity.start_ticks >= member.identity.start_ticks
            return not is_replaced and now - member.ended_at < _ENDED_DAEMON_SECONDS
        return now - member.ended_at < _ENDED_SUSPECT_SECONDS
