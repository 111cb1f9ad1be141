"""The one test of growth: does a level keep rising?

It is asked of sites, owners, losses, descriptors, mappings and resident memory alike. It is a function of the
readings alone, so a range of a recording gets the answer that a live run would have given.

Spans of the recent past are tried: the whole history, its later half, and so on. Each is cut into windows,
and each window is reduced to its floor, its lowest reading, so that churn and the teeth of a sawtooth do not
show. A level keeps rising if, in some span,

1. it rose in each third, and has not all but stopped in the last;
2. it has passed its earlier highs, so that it is no queue that fills again; and
3. a bet against "it only wanders" has paid enough.

The payout of a fair bet is called an e-value. However often one looks, it reaches 1/p with a chance of at
most p. So the chance of a false alarm can be shared out among series and spans. The whole model is in
docs/internals/growth.md.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tracer.model import Evidence, Verdict
from tracer.series import MOST_READINGS, Floats

Flags = NDArray[np.bool_]
Indices = NDArray[np.intp]

VERDICTS: tuple[Verdict, ...] = ("lost", "growing", "undecided", "steady")  # the most suspicious first
LOST, GROWING, UNDECIDED, STEADY = range(len(VERDICTS))

# Seconds. A burst of work passes for growth in anything shorter, and a verdict is promised within 20.
SHORTEST_SPAN = 16.0
# The chance of a false alarm that all series share. Two bets are tried, on several spans, so it is set lower
# than the 1 in 100 that is promised.
FALSE_ALARMS = 1 / 400
# The steps between a span's floors. Fewer cannot win enough, and with more a window holds less of a rise.
_STEPS = 12
# The most that one step can multiply a bet by. A count that wanders at random gains exactly as much as it did
# before at most about one time in five.
_BEST_STEP = 5.0
# A span's last third must keep this share of its pace. Blocks that come at random seldom do worse.
_KEPT_PACE = 1 / 3
# A relative error that no longer span's rate is refused for, however exact a shorter span's is.
_PRECISE = 0.03


class Judgement(NamedTuple):
    """One entry for each series. The figures are those of the span that decided."""

    verdict: Indices  # into VERDICTS; never LOST, which takes a scan
    rate: Floats  # a second
    error: Floats  # of the rate: one standard deviation
    gain: Floats
    seconds: Floats
    rises: Floats  # from one reading to the next
    falls: Floats
    chance: Floats  # of a false alarm on evidence as strong

    def only(self, columns: Indices | Flags) -> Judgement:
        return Judgement._make(field[columns] for field in self)

    def put(self, columns: Indices | Flags, other: Judgement) -> None:
        for own, theirs in zip(self, other):
            own[columns] = theirs

    def evidence(self, column: int, witness: Literal["trace", "scans", "kernel"]) -> Evidence:
        gain, seconds, rises, falls, chance = (float(field[column]) for field in self[3:])
        return Evidence(witness, gain, seconds, round(rises), round(falls), chance)


def no_judgement(count: int) -> Judgement:
    figures = np.zeros((6, count))
    return Judgement._make([np.full(count, UNDECIDED), *figures, np.ones(count)])


def is_time_to_judge(age: float, waited: float) -> bool:
    """For a series that is read often. The older it is, the less one more reading adds."""
    return waited >= min(2 * age / MOST_READINGS, SHORTEST_SPAN / 2)


def ratio(top: Floats, bottom: Floats) -> Floats:
    """Zero where `bottom` is not positive."""
    quotient: Floats = top / np.where(bottom > 0, bottom, np.inf)
    return quotient


def rises_and_falls(levels: Floats) -> tuple[Indices, Indices]:
    """How often each column went up and down from one reading to the next."""
    changes = np.diff(levels, axis=0)
    return (changes > 0).sum(axis=0), (changes < 0).sum(axis=0)


def judge(
    seconds: Floats,
    levels: Floats,
    *,
    least: ArrayLike = 0,
    enough: ArrayLike = math.inf,
    shortest: float = SHORTEST_SPAN,
    false_alarms: float = FALSE_ALARMS,
    memory: float = math.inf,
    is_ratchet: bool = False,
) -> Judgement:
    """`levels` has a row for each of `seconds`, which rise, and a column for each series.

    A gain of `least` or less is no gain. `enough` is for series whose deaths are known to be next to none:
    it is the gain that takes too many births to be a few one-offs. Either may be one value for all.
    Earlier highs count against a span for `memory` times its length. A ratchet keeps the highest level
    that it has had, so it proves nothing by never falling.
    """
    count = levels.shape[1]
    judged = no_judgement(count)
    if len(seconds) < 2:
        return judged
    length = seconds[-1] - seconds[0]
    # Most series are no higher than they have been all through the later half, and are ruled out cheaply.
    later = min(_last_before(seconds, seconds[-1] - max(length, shortest) / 2), len(seconds) - 2)
    judged.gain[:], judged.seconds[:] = levels[-1] - levels[later], seconds[-1] - seconds[later]
    judged.rate[:] = judged.gain / judged.seconds
    # With no rise to measure, the rate is no better known than the level stands still.
    judged.error[:] = np.ptp(levels[later:], axis=0) / judged.seconds
    judged.verdict[:] = STEADY if length >= shortest / 2 and len(seconds) > 2 else UNDECIDED
    moving = np.flatnonzero(levels[-1] > levels[later:].min(axis=0))
    if not len(moving):
        return judged

    moved = levels if len(moving) == count else levels[:, moving]
    smallest, ample = (np.broadcast_to(each, count)[moving] for each in (least, enough))
    best = judged.only(moving)
    for number, start in enumerate(_spans(seconds, shortest)):
        if not (moved[-1] > moved[start:].min(axis=0) + smallest).any():
            continue
        span = _Span(seconds, moved, start, memory, is_ratchet)
        # A short span has many places in a long history, and each is another try.
        tries = len(moving) * length / span.length
        columns, found = span.judge(smallest, ample, tries, is_shortest=number == 0, quiet=shortest / 2)
        if not len(columns):
            continue
        is_proven = (found.chance <= false_alarms) & (span.length >= shortest)
        found.verdict[:] = np.where(is_proven, GROWING, UNDECIDED)
        better = _is_better(found, best.only(columns))
        best.put(columns[better], found.only(better))
    judged.put(moving, best)
    return judged


def drift(seconds: Floats, levels: Floats) -> Floats:
    """The slope of each column whose lows and highs both move one way from third to third; 0 for others.

    This is a measure, and no proof. It serves for a sawtooth of too few teeth for `judge`.
    """
    parts = np.array_split(np.arange(len(seconds)), min(len(seconds), 3))
    lows, highs = (np.array([end(levels[part], axis=0) for part in parts]) for end in (np.min, np.max))
    directions = np.sign(np.vstack([np.diff(lows, axis=0), np.diff(highs, axis=0)]))
    centred = seconds - seconds.mean()
    rates = centred @ levels / (centred @ centred)
    drifts: Floats = np.where(np.abs(directions.sum(axis=0)) == len(directions), rates, 0)
    return drifts


def hidden_rates(rates: Floats, errors: Floats, has_fallen: Flags) -> Floats:
    """How fast a steady rise could be, within series that have these figures and are not found growing.

    The bet on evenness pays once a rate is about as many errors as a span has steps. A jump hides nothing for
    long, so the part of an error that the rate itself accounts for counts only in a series that also falls.
    """
    noise = np.where(has_fallen, errors, np.maximum(errors - np.abs(rates), 0))
    hidden: Floats = np.where(noise > 0, np.maximum(rates, 0) + _STEPS * noise, 0)
    return hidden


def _is_better(longer: Judgement, shorter: Judgement) -> Flags:
    """Among spans that agree, the longer gives the rate, unless a jump or a change of pace has spoilt it."""
    is_precise = ratio(longer.error, longer.rate) <= 2 * ratio(shorter.error, shorter.rate) + _PRECISE
    agree = longer.verdict == shorter.verdict
    better: Flags = (longer.verdict < shorter.verdict) | (agree & (is_precise | (longer.verdict != GROWING)))
    return better


def _last_before(seconds: Floats, moment: float) -> int:
    return max(int(seconds.searchsorted(moment, "right")) - 1, 0)


def _spans(seconds: Floats, shortest: float) -> list[int]:
    """The first reading of each, from the shortest span to the whole history, doubling.

    One more leaves out just the first window of the whole, since a level often begins with a jump.
    """
    whole = seconds[-1] - seconds[0]
    lengths = [max(shortest, seconds[-1] - seconds[-2])]
    while lengths[-1] < whole:
        lengths.append(2 * lengths[-1])
    starts = {0, *(_last_before(seconds, seconds[-1] - length) for length in lengths)}
    after_the_first = int(seconds.searchsorted(seconds[0] + whole / (_STEPS + 1)))
    return sorted({*starts, min(after_the_first, max(starts))}, reverse=True)


def _windows(seconds: Floats, first: float, width: float, count: int) -> Indices:
    """The first reading of each window: the one nearest to where it should begin."""
    edges = first + width * np.arange(count)
    return np.unique(np.abs(seconds[:, None] - edges).argmin(axis=0))


def _floors(levels: Floats, windows: Indices) -> Floats:
    if levels.size <= np.getbufsize():  # beyond its buffer, reduceat is many times slower along this axis
        return np.minimum.reduceat(levels, windows).astype(float)
    bounds = [*windows.tolist(), len(levels)]
    return np.array([levels[start:end].min(axis=0) for start, end in zip(bounds, bounds[1:])], float)


def _greatest_fall(levels: Floats) -> Floats:
    fall: Floats = (np.maximum.accumulate(levels) - levels).max(axis=0)
    return fall


class _Span:
    """The readings from one of them to the last."""

    def __init__(self, seconds: Floats, levels: Floats, start: int, memory: float, is_ratchet: bool) -> None:
        self._seconds, self._levels, self._start, self._is_ratchet = seconds, levels, start, is_ratchet
        self.length = float(seconds[-1] - seconds[start])
        self._remembered = slice(_last_before(seconds, seconds[start] - memory * self.length), start + 1)
        self._width = self.length / (_STEPS + 1)
        inside = seconds[start:]
        few = len(inside) <= _STEPS + 1
        self._windows = (
            np.arange(len(inside)) if few else _windows(inside, inside[0], self._width, _STEPS + 1)
        )
        self._times = inside[self._windows]

    def judge(
        self, least: Floats, enough: Floats, tries: float, is_shortest: bool, quiet: float
    ) -> tuple[Indices, Judgement]:
        """The columns that may be rising, and their figures. `quiet` seconds with no rise clear one."""
        floors = _floors(self._levels[self._start :], self._windows)
        gain, rises = floors[-1] - floors[0], (floors[1:] > floors[:-1]).sum(axis=0)
        lately = _last_before(self._times, self._seconds[-1] - max(self.length / 3, quiet))
        # A single step is over once the shortest span has left it behind.
        is_repeated = rises > (0 if is_shortest else 1)
        columns = np.flatnonzero(is_repeated & (gain > least) & self._keeps_pace(floors, lately))
        if len(columns):
            floors = floors[:, columns]
            stands_out = gain[columns] > 2 * _greatest_fall(floors)
            is_new = stands_out & (floors[-1] > self._earlier_high(columns))
            columns, floors = columns[is_new], floors[:, is_new]
        if not len(columns):
            return columns, no_judgement(0)
        return columns, self._weigh(floors, self._levels[self._start :, columns], enough[columns], tries)

    def _earlier_high(self, columns: Indices) -> Floats | float:
        """The highest floor before the span, plus the greatest fall: what has wandered once will again.

        The windows are as wide as the span's own, so a brief spike does not count against a long rise.
        """
        if not self._start:
            return -math.inf
        before = self._seconds[self._remembered]
        numbers = (before - before[0]) // self._width
        windows = np.flatnonzero(np.diff(numbers, prepend=-1))
        floors = _floors(self._levels[self._remembered, columns], windows)
        high: Floats = floors.max(axis=0) + _greatest_fall(floors)
        return high

    def _weigh(self, floors: Floats, readings: Floats, enough: Floats, tries: float) -> Judgement:
        steps, widths = np.diff(floors, axis=0), np.diff(self._times)[:, None]
        gain, length = floors[-1] - floors[0], float(widths.sum())
        movement = (steps**2 / widths).sum(axis=0)
        evenness = np.minimum(gain**2 / (length * movement), 1)
        rises, falls = rises_and_falls(readings)
        only_births = readings[-1] - readings[0] >= enough
        won = _bet_on_evenness(evenness, len(steps))
        if not self._is_ratchet:
            won = np.maximum(won, _bet_on_rises(rises, falls, only_births))
        chance = np.where(self._goes_on(floors), np.minimum(tries * np.exp(-won), 1), 1)
        # A level keeps what it has gained by chance, so the error comes from the steps, not from a fitted
        # line.
        error = np.sqrt(movement * (1 - evenness) / max(len(steps) - 1, 1) / length)
        verdict, seconds = np.full(len(gain), UNDECIDED), np.full(len(gain), length)
        return Judgement(verdict, gain / length, error, gain, seconds, rises * 1.0, falls * 1.0, chance)

    def _keeps_pace(self, floors: Floats, since: int) -> Flags:
        """Whether the floors after this one have passed those before by enough of the span's gain."""
        times = self._times
        share = (times[-1] - times[since]) / (times[-1] - times[0])
        passed = floors[-1] - floors[: since + 1].max(axis=0)
        keeps_pace: Flags = passed > _KEPT_PACE * share * (floors[-1] - floors[0])
        return keeps_pace

    def _goes_on(self, floors: Floats) -> Flags:
        """Whether it rose in each third, and kept its pace in the last."""
        times = self._times
        thirds = _windows(times[:-1], times[0], (times[-1] - times[0]) / 3, 3)
        rose = (np.diff(floors[[*thirds, -1]], axis=0) > 0).all(axis=0)
        goes_on: Flags = rose & self._keeps_pace(floors, thirds[-1])
        return goes_on


def _bet_on_evenness(evenness: Floats, steps: int) -> Floats:
    """The logarithm of the payout of a bet that all steps are alike.

    `evenness` is the share of the level's movement that one constant rate explains: 1 for a straight line,
    and 1/steps for a single jump. The payout is the Bayes factor of Student's t-test, against a random walk
    of any step size. A level that returns to its mean does worse than such a walk, so the bet is safe against
    it too.
    """
    unexplained = 1 - evenness * (1 - _BEST_STEP**-2)
    won: Floats = -steps / 2 * np.log(unexplained) - math.log(_BEST_STEP)
    return won


def _bet_on_rises(rises: Indices, falls: Indices, only_births: Flags) -> Floats:
    """The logarithm of the payout of a bet that it never falls. This serves for single blocks and bursts.

    A level that wanders is as likely to fall as to rise, so each rise doubles the stake, and a fall loses it.
    Where it is known that nothing has died, a rise is no toss of a coin, and pays the most that a step can.
    """
    won: Floats = np.where(falls, 0, rises * np.log(np.where(only_births, _BEST_STEP, 2)))
    return won
