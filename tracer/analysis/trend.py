"""Gives every site that has held something a verdict and a rate."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tracer.analysis.columns import Flags, Floats, Indices, ratio, widened
from tracer.analysis.families import DEPTHS, Families
from tracer.analysis.history import History
from tracer.analysis.promises import SAMPLES_NEEDED, SHORTEST_SPAN
from tracer.analysis.records import Records
from tracer.analysis.rise import Rise, Scale, find_rise, no_rise
from tracer.model import Verdict

VERDICTS: tuple[Verdict, ...] = ("lost", "growing", "undecided", "steady")  # the most suspicious first
LOST, GROWING, UNDECIDED, STEADY = range(4)
_BATCH = 4096  # columns judged at once, which bounds the scratch memory
_INTERVAL = 3.0  # seconds between searches for a rise, which are dear; young runs have more
_THOROUGH_INTERVAL = 15.0  # at most; the searches between look only for what has begun to rise
_START_UP = 2.5


class Evidence(NamedTuple):
    """The present state, a column a site."""

    value: Floats  # bytes, or descriptors
    blocks: Floats
    samples: Floats
    age: Floats  # summed over the blocks
    variance: Floats  # the sum of the squares of what each sample stands for
    trusted: Flags  # its frees are seen
    held_value: Floats  # this and the next two are from the last scan, and zero without one
    lost_value: Floats
    lost_blocks: Floats


class Judgement(NamedTuple):
    verdict: Indices  # into VERDICTS
    rate: Floats
    error: Floats
    block_rate: Floats


class Trend:
    def __init__(self) -> None:
        self.history = History()
        self.records = Records()
        self.families = Families()
        self._now = self._tick = 0.0
        self._variance: Floats = np.zeros(0)
        self._grain: Floats = np.zeros(0)
        self._births: Floats = np.zeros((2, 0))  # the number of live blocks, and the sum of their birthdays
        self._recycles = np.zeros(0, bool)
        self._own = self._spread = no_rise(0)
        self._searched = self._searched_thoroughly = -np.inf

    def append(self, seconds: float, value: Floats, blocks: Floats, freed: Floats) -> None:
        """`freed` counts the blocks freed since the previous call."""
        self.history.append(seconds, value, blocks, freed)
        self.records.update(self._now, seconds, value, blocks, widened(self._grain, len(value)))
        self._now, self._tick = seconds, seconds - self._now

    def judge(self, now: Evidence) -> Judgement:
        samples_per_block = ratio(now.samples, now.blocks)
        self._grain = ratio(now.value, now.samples) - ratio(now.value, now.blocks)
        self._note_recycling(now)
        # Heavy samples that are gone still shaped the floors that they were in.
        fading = 0.5 ** (self._tick / SHORTEST_SPAN)
        self._variance = np.maximum(now.variance, fading * widened(self._variance, len(now.value)))
        soon = self._now + self._tick / 2
        thorough = soon - self._searched_thoroughly >= min(
            max(self._now / 100, _INTERVAL), _THOROUGH_INTERVAL
        )
        if thorough or soon - self._searched >= min(_INTERVAL, self._now / SHORTEST_SPAN):
            self._own = self._own_rise(now, samples_per_block, thorough)
            self._searched = self._now
        rise = self._own.widened(len(now.value))
        rise.rising[~now.trusted | (now.value <= 0)] = False
        self._add_doubling(rise, now)
        if thorough:
            self._spread, self._searched_thoroughly = self._family_rise(now, ~rise.rising), self._now
        self._add_spread(rise, now)
        lost = self._lost(rise, now, samples_per_block)

        records = self.records
        one_off = (records.count <= 1) & (now.lost_blocks > 0)
        verdict = np.where(records.at_rest(self._now) | one_off, STEADY, UNDECIDED)
        verdict[rise.rising] = GROWING
        verdict[lost] = LOST
        rate, error = self._plain_rate(now, verdict)
        return Judgement(
            verdict,
            np.where(rise.rising, rise.rate, rate),
            np.where(rise.rising, rise.error, error),
            np.where(rise.rising, rise.block_rate, rate * ratio(now.blocks, now.value)),
        )

    def _note_recycling(self, now: Evidence) -> None:
        """The blocks are younger than if all of the last tick's had stayed, so one of those was freed."""
        blocks, birthdays = widened(self._births, len(now.value))
        shortfall = blocks * self._now - birthdays - now.age
        a_sample_for_a_tick = ratio(now.blocks, now.samples) * self._tick
        self._recycles = widened(self._recycles, len(now.value)) | (shortfall > a_sample_for_a_tick)
        self._births = np.array([now.blocks, now.blocks * self._now - now.age])

    def _own_rise(self, now: Evidence, samples_per_block: Floats, thorough: bool) -> Rise:
        rise = no_rise(len(now.value)) if thorough else self._own.widened(len(now.value))
        longest = np.inf if thorough or self._now < 4 * SHORTEST_SPAN else 2 * SHORTEST_SPAN
        was_rising = widened(self._own.rising, len(now.value))
        scale = Scale(samples_per_block, np.sqrt(self._variance), self._recycles)
        enough = (now.samples >= SAMPLES_NEEDED * 2 / 3) | (self.records.count >= SAMPLES_NEEDED * 2 / 3)
        candidates = np.flatnonzero(now.trusted & enough & (now.value > 0) & ~rise.rising)
        for start in range(0, len(candidates), _BATCH):
            columns = candidates[start : start + _BATCH]
            found = find_rise(self.history.past(columns), scale.only(columns), was_rising[columns], longest)
            rise.put(columns, found, slice(None))
        return rise

    def _add_doubling(self, rise: Rise, now: Evidence) -> None:
        doubling = self.records.doubling(self._now) & now.trusted & ~rise.rising
        if doubling.any():
            rise.rising[doubling] = True
            rise.rate[doubling] = self.records.doubling_rate()[doubling]
            rise.error[doubling] = rise.rate[doubling] / 4  # its contents cannot be seen, only its moves
            rise.gain[doubling] = now.value[doubling]

    def _add_spread(self, rise: Rise, now: Evidence) -> None:
        if len(columns := self._spread.rising.nonzero()[0]):
            joins = columns[(~rise.rising & now.trusted & (now.value > 0))[columns]]
            rise.put(joins, self._spread, joins)

    def _family_rise(self, now: Evidence, unexplained: Flags) -> Rise:
        """Judge the sum of the sites that are too thin to judge alone, and share its rate among them."""
        rise = no_rise(len(now.value))
        was_rising = widened(self._spread.rising, len(now.value))
        # Members that hold nothing count too: a sum of those that happen to hold something always rises.
        thin = now.trusted & unexplained & (now.samples < 2 * SAMPLES_NEEDED)
        holding, lately = now.value > 0, self.records.last_time > self._now / 2
        for level in range(len(DEPTHS)):
            members = thin & ~rise.rising
            members &= self.families.totals(level, now.samples * members) >= SAMPLES_NEEDED
            members &= self.families.totals(level, members & holding) >= 2
            members &= self.families.totals(level, members & lately) > 0
            for columns, starts in self.families.batches(level, members, _BATCH):
                past = self.history.past(columns)
                value, blocks, variance = (
                    np.add.reduceat(field[columns], starts) for field in (now.value, now.blocks, now.variance)
                )
                # Members differ in weight, and a sum is only as certain as its heaviest samples.
                # One-offs trickle in from many stacks too, so a family needs twice the samples.
                recycles = np.logical_or.reduceat(self._recycles[columns], starts)
                scale = Scale(ratio(ratio(value**2, variance), blocks) / 2, np.sqrt(variance), recycles)
                found = find_rise(
                    past.summed(starts), scale, np.logical_or.reduceat(was_rising[columns], starts)
                )
                if not found.rising.any():
                    continue
                family = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(columns)))
                kept = past.low[-2:].min(axis=0) - past.low[0]
                kept = np.where(found.rising[family], np.maximum(kept, 0), 0)
                share = ratio(kept, np.add.reduceat(kept, starts)[family])
                rise.rising[columns] = kept > 0
                rise.rate[columns] = found.rate[family] * share
                rise.error[columns] = found.error[family] * np.sqrt(share)
                rise.block_rate[columns] = found.block_rate[family] * share
                rise.gain[columns] = found.gain[family] * share
        return rise

    def _lost(self, rise: Rise, now: Evidence, samples_per_block: Floats) -> Flags:
        """A scan is proof enough for a site that lost blocks repeatedly, however short or fitful its rise."""
        candidate = now.trusted & (now.lost_blocks > 0) & (now.value > 0)
        if not candidate.any():
            return candidate
        records = self.records
        patience = np.maximum(
            10 * (records.last_time - records.first_time), np.where(records.last_time > _START_UP, 60, 10)
        )
        recent = candidate & (rise.rising | (self._now - records.last_time <= patience))
        samples = now.lost_blocks * samples_per_block * recent
        repeatedly = (now.lost_blocks >= 3) & (samples > 1.5)
        # A few lost blocks do not explain the rise of a site that holds on to the rest.
        explains = ~rise.rising | (now.lost_value >= 0.1 * rise.gain) | (now.lost_value >= now.held_value)
        lost = recent & explains & repeatedly
        together = self.families.totals(0, samples) >= SAMPLES_NEEDED
        beside_one = self.families.totals(len(DEPTHS) - 1, lost) > 0
        flags: Flags = lost | (recent & explains & (together | beside_one))
        return flags

    def _time_spent_losing(self, lost: Flags) -> Floats:
        """A family's routes take turns, so they share one period. One or two rises do not show a pace."""
        records = self.records
        rises, last, minus_first = (
            self.families.greatest(0, np.where(lost, field, -np.inf))
            for field in (records.count, records.last_time, -records.began)
        )
        return np.where(rises >= 3, last, self._now) + minus_first

    def _plain_rate(self, now: Evidence, verdict: Indices) -> tuple[Floats, Floats]:
        """Without a rise to measure: the recent slope of a steady site, else the mean since it began."""
        then, earlier = self.history.values_since(self._now - SHORTEST_SPAN / 2, len(now.value))
        steady, records = verdict == STEADY, self.records
        change = np.where(steady, now.value.astype(earlier.dtype) - earlier, now.value)
        seconds = np.where(steady, self._now - then, self._now - records.began)
        if (lost := verdict == LOST).any():
            seconds[lost] = self._time_spent_losing(lost)[lost]
        steps = np.where(steady, 1, np.maximum(records.count, 1))
        return ratio(change, seconds), ratio(np.abs(change) / np.sqrt(steps), seconds)
