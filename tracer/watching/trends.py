"""Keeps the kernel's counts of many processes over time, and asks the test of growth about them.

All processes share one history, with a few columns each, so a reading and a judgement are a handful of array
operations however many there are. A newcomer's past is filled with its first reading, and a process that was
not read this time repeats its last. Neither can pass for growth.
"""

from __future__ import annotations

import io
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from tracer.analysis.account import SMALLEST_GROWTH
from tracer.growth import GROWING, VERDICTS, judge
from tracer.model import Verdict
from tracer.series import History
from tracer.target.process import Identity


class Levels(NamedTuple):
    own_bytes: float = 0  # resident or swapped, and backed by no file
    virtual_bytes: float = 0
    descriptors: float = 0


_WIDTH = len(Levels._fields)  # columns for each process
# Address space comes in steps of a thread's stack, and a few more connections are no trend.
_LEAST_GAINS = Levels(SMALLEST_GROWTH, 16 << 20, 8)
# A false alarm costs only an investigation, which then tells the truth. So about one in this many seconds is
# allowed on a host, and a leak that begins after a month is noticed as soon as one on the first day.
_SECONDS_PER_FALSE_ALARM = 20 * 86400
# The test takes that as the number to allow in its whole history, which is kept within these bounds.
_FEWEST_FALSE_ALARMS, _MOST_FALSE_ALARMS = 0.01, 0.5
# Earlier highs count against a rise for this many times its length: half an hour's rise is set against a day.
_MEMORY = 48


class Trend(NamedTuple):
    verdict: Verdict = "undecided"
    own_rate: float | None = None  # bytes a second, whether or not it keeps rising
    rising: Levels = Levels()  # the rate of each count that keeps rising, and 0 for the others
    seconds: float = 0.0  # for how long those were seen to


STILL = Trend("steady", 0.0)


class Trends:
    def __init__(self) -> None:
        self._history = History(np.float32)  # exact to a page for up to 64 GB
        self._row = np.zeros(0)  # the latest reading
        self._slots: dict[Identity, int] = {}  # each is _WIDTH columns
        self._free: list[int] = []  # slots of processes that have gone
        self.since: dict[Identity, float] = {}  # when each was first read

    def __contains__(self, identity: Identity) -> bool:
        return identity in self._slots

    def forget(self, identity: Identity) -> None:
        if (slot := self._slots.pop(identity, None)) is not None:
            self._free.append(slot)
            del self.since[identity]

    def add(self, seconds: float, readings: Mapping[Identity, Levels]) -> None:
        newcomers = [identity for identity in readings if identity not in self._slots]
        for identity in newcomers:
            self._slots[identity] = self._free.pop() if self._free else len(self._slots)
            self.since[identity] = seconds
        missing = _WIDTH * (len(self._slots) + len(self._free)) - len(self._row)
        if missing:
            self._row = np.pad(self._row, (0, missing))
        if readings:
            self._row.reshape(-1, _WIDTH)[[self._slots[each] for each in readings]] = list(readings.values())
        self._history.append(seconds, self._row)
        for identity in newcomers:
            columns = slice(_WIDTH * self._slots[identity], _WIDTH * (self._slots[identity] + 1))
            self._history.levels[:, columns] = self._row[columns]

    def judge(self, shortest: float, only: Iterable[Identity] | None = None) -> dict[Identity, Trend]:
        """Of those that have gained anything. A rise must have lasted for `shortest` seconds.

        Only the columns that stand clearly above their lowest level go to the test of growth. A process grows
        if any of its counts does, and otherwise has the verdict of its own bytes.
        """
        seconds, levels = self._history.seconds, self._history.levels
        if len(seconds) < 2 or not self._slots:
            return {}
        slots = self._slots if only is None else {each: self._slots[each] for each in only if each in self}
        columns = (_WIDTH * np.array([*slots.values()], int)[:, None] + np.arange(_WIDTH)).ravel()
        least = np.tile(_LEAST_GAINS, len(self._row) // _WIDTH)
        if len(columns):
            columns = columns[(levels[-1] - levels.min(axis=0) > least)[columns]]
        if not len(columns):
            return {}
        allowed = (seconds[-1] - seconds[0]) / _SECONDS_PER_FALSE_ALARM
        judged = judge(
            seconds,
            levels[:, columns],
            least=least[columns],
            shortest=shortest,
            false_alarms=min(max(allowed, _FEWEST_FALSE_ALARMS), _MOST_FALSE_ALARMS),
            memory=_MEMORY,
        )
        identities = {slot: identity for identity, slot in slots.items()}
        trends: dict[Identity, Trend] = {}
        figures = (columns, judged.verdict, judged.rate, judged.seconds)
        for column, verdict, rate, span in zip(*(each.tolist() for each in figures)):
            identity, count = identities[column // _WIDTH], Levels._fields[column % _WIDTH]
            trend, watched = trends.get(identity, STILL), seconds[-1] - self.since[identity]
            if count == "own_bytes":
                trend = trend._replace(verdict=VERDICTS[verdict], own_rate=rate)
            if verdict == GROWING:
                rising = trend.rising._replace(**{count: rate})
                trend = Trend("growing", trend.own_rate, rising, max(trend.seconds, min(span, watched)))
            trends[identity] = trend if watched >= shortest else Trend()
        return trends

    def saved(self, boot: str) -> bytes:
        processes = [(*identity, slot, self.since[identity]) for identity, slot in self._slots.items()]
        history, buffer = self._history, io.BytesIO()
        np.savez_compressed(
            buffer, boot=boot, seconds=history.seconds, levels=history.levels, processes=np.array(processes)
        )
        return buffer.getvalue()

    @staticmethod
    def restored(content: bytes, boot: str) -> Trends:
        """Empty if it is of another boot, whose clock and pids mean nothing now."""
        trends = Trends()
        with np.load(io.BytesIO(content)) as arrays:
            if str(arrays["boot"]) != boot:
                return trends
            for seconds, row in zip(arrays["seconds"].tolist(), arrays["levels"]):
                trends._history.append(seconds, row)
                trends._row = row.copy()
            for pid, start_ticks, slot, since in arrays["processes"].tolist():
                identity = Identity(int(pid), int(start_ticks))
                trends._slots[identity], trends.since[identity] = int(slot), since
        trends._free = sorted(set(range(len(trends._row) // _WIDTH)) - set(trends._slots.values()))
        return trends
