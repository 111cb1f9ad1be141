"""Decides whether a total keeps rising. docs/verdicts.md gives the reasons for each rule.

A span of the recent past is cut into windows, and each window is reduced to its floor: what the site held
throughout it. Spans of every length are tried, so that fast, slow and late leaks each meet one that suits.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tracer.analysis.columns import Flags, Floats, Indices, ratio, widened
from tracer.analysis.history import Past
from tracer.analysis.promises import SHORTEST_SPAN

WINDOWS = 12
_FLOOR_SAMPLES = 11  # those of SAMPLES_NEEDED that lie between the first floor and the last
_SHORTEST_STALL = 5.0
_MEMORY = 16  # spans for which earlier highs and falls count against a site
_SIGMAS = 5.0  # thousands of sites are each tried at every tick
_EVENNESS = 3.5  # errors by which the rate of a noisy site must exceed zero
_ODDS = 5.0  # of _Frees.permanence, for a rise to count
_FEW_COLUMNS = 32
_TURNOVERS = 8.0  # mean lifetimes after which a site that frees all its blocks has levelled off


class Rise(NamedTuple):
    rising: Flags
    rate: Floats
    error: Floats
    block_rate: Floats
    gain: Floats  # over the span that the rate is from

    def widened(self, columns: int) -> Rise:
        return Rise._make(widened(field, columns).copy() for field in self)

    def put(self, columns: Indices, other: Rise, chosen: Indices | Flags | slice) -> None:
        for own, theirs in zip(self, other):
            own[columns] = theirs[chosen]


class _Span(NamedTuple):
    start: int  # a slot
    windows: Indices  # the first slot of each, counted from `start`


class _Frees(NamedTuple):
    lately: Flags  # there were some in the later half of a span
    permanence: Floats  # log odds that the rise is of blocks that stay, not of blocks that live long


class Scale(NamedTuple):
    """What a change of each total means."""

    samples_per_block: Floats
    chance: Floats  # how far it would wander, were its samples to come and go independently
    recycles: Flags  # it has freed blocks that had lasted, not only temporary ones

    def only(self, columns: Indices) -> Scale:
        return Scale(self.samples_per_block[columns], self.chance[columns], self.recycles[columns])


def no_rise(count: int) -> Rise:
    return Rise(np.zeros(count, bool), *np.zeros((4, count)))


def find_rise(past: Past, scale: Scale, was_rising: Flags, longest: float = np.inf) -> Rise:
    best = no_rise(len(was_rising))
    fell = past.low[1:] < past.high[:-1]
    last_fall = np.where(fell, past.last[1:, None], -np.inf).max(axis=0, initial=-np.inf)
    for span in _spans(past, longest):
        # Most sites are ruled out here, for far less than their windows would cost.
        begin = past.first[span.start]
        memory = begin - _MEMORY * (past.last[-1] - begin)
        never_fell = last_fall < memory
        before = past.high[past.last.searchsorted(memory) : span.start].max(axis=0, initial=0)
        floor = past.low[span.start + span.windows[-1] :].min(axis=0)
        start = past.low[span.start : span.start + span.windows[1]].min(axis=0)
        fresh = floor - np.maximum(start, before)  # to fill up again to an earlier level is what queues do
        hopeful = (fresh > np.where(never_fell, 0, _SIGMAS * scale.chance)) | (was_rising & (floor > start))
        columns = np.flatnonzero(hopeful)
        if not len(columns):
            continue
        some = past if hopeful.all() else past.only(columns)
        found = _judge(
            some, span, scale.only(columns), fresh[columns], never_fell[columns], was_rising[columns]
        )
        if not found.rising.any():
            continue
        # A longer span gives the better rate, unless a jump or a change of pace has spoilt it.
        spoilt = ratio(found.error, found.rate) > 2 * ratio(best.error, best.rate)[columns] + 0.02
        better = found.rising & ~(spoilt & best.rising[columns])
        best.put(columns[better], found, better)
    return best


def _spans(past: Past, longest: float) -> Iterator[_Span]:
    """Shortest first. They go up to the whole history, or to `longest` seconds."""
    now, length, previous = past.last[-1], SHORTEST_SPAN, -1
    while previous != 0 and length <= longest and now - past.first[0] >= SHORTEST_SPAN:
        start = max(int(past.first.searchsorted(now - length, "right")) - 1, 0)
        first = past.first[start:]
        edges = first[0] + (now - first[0]) * np.arange(WINDOWS) / WINDOWS
        nearest = np.abs(first[:, None] - edges).argmin(axis=0)
        windows = np.flatnonzero(np.bincount(nearest))
        if start != previous and len(windows) >= 4:
            yield _Span(start, windows)
        previous, length = start, length * 2


def _floors(rows: Floats, windows: Indices) -> Floats:
    if rows.shape[1] <= _FEW_COLUMNS:  # with more, reduceat is many times slower along the first axis
        return np.minimum.reduceat(rows, windows)
    bounds = [*windows.tolist(), len(rows)]
    return np.array([np.minimum.reduce(rows[start:end]) for start, end in zip(bounds, bounds[1:])])


def _judge(
    past: Past, span: _Span, scale: Scale, fresh: Floats, never_fell: Flags, was_rising: Flags
) -> Rise:
    start, windows = span
    times = past.first[start + windows]
    floors, blocks = _floors(past.low[start:], windows), _floors(past.blocks[start:], windows)
    steps = floors[1:] - floors[:-1]
    gain = floors[-1] - floors[0]
    last = len(steps)

    thirds = floors[[0, round(last / 3), round(2 * last / 3), last]]
    least_third, steps_up = (thirds[1:] - thirds[:-1]).min(axis=0), (steps > 0).sum(axis=0)
    throughout = (least_third > 0) & (steps_up >= min(4, last))
    if not (throughout | was_rising).any():
        return no_rise(len(gain))
    samples = (blocks[-1] - blocks[0]) * scale.samples_per_block * ratio(fresh, gain)
    swells = steps_up >= max(last, 8)  # one block that realloc extends
    clean = never_fell & ((samples > _FLOOR_SAMPLES - 0.5) | swells)
    noise = np.sqrt(2 * np.square(np.minimum(steps, 0)).sum(axis=0))
    wander = np.maximum(noise, scale.chance)
    rate, error, block_rate = _rate(times, floors, blocks)
    # Neither one step amid noise nor a few bursts will do.
    even = (least_third > 0.7 * wander) & (rate > _EVENNESS * error) & (last >= 7)
    beats_noise = even & (fresh > _SIGMAS * wander)

    half = len(times) // 2
    early_pace = (floors[half] - floors[0]) / (times[half] - times[0])
    slowing = (floors[-1] - floors[half]) / (times[-1] - times[half]) < 0.7 * early_pace
    begins = throughout & (clean | beats_noise)
    middle = floors[last // 2]
    goes_on = was_rising & (gain > 2 * noise) & (floors[-1] > middle) & (middle > floors[0])
    if np.where(goes_on, slowing, begins).any():  # or else its frees change nothing
        certainty = _certainty(floors, blocks, scale.chance)
        frees = _frees(past, span, np.minimum(scale.samples_per_block, certainty))
        begins &= ~(frees.lately & (scale.recycles | ~never_fell) & (slowing | (frees.permanence < _ODDS)))
        goes_on &= ~(slowing & (frees.permanence < -1))

    rising = begins | goes_on
    columns = np.flatnonzero(rising)
    if len(columns):
        since = start + windows[len(windows) // 4]
        rising[columns] = ~_stalled(past.last[since:], past.high[since:, columns], rate[columns])
    return Rise(rising, rate, error, block_rate, gain)


def _certainty(floors: Floats, blocks: Floats, chance: Floats) -> Floats:
    """Samples a block, had they all had the same weight."""
    return ratio(np.square(ratio(floors[-1], chance)), blocks[-1])


def _frees(past: Past, span: _Span, samples_per_block: Floats) -> _Frees:
    """A site that is nearing a plateau frees more the more it holds. Beside a leak, frees keep their pace."""
    widths, cut = np.diff(past.last[span.start :]), span.windows[len(span.windows) // 2]
    freed, blocks = past.freed[span.start + 1 :], past.blocks[span.start + 1 :]
    early, late = freed[:cut].sum(axis=0), freed[cut:].sum(axis=0)
    holding = blocks * widths[:, None]
    late_by_holding = ratio(holding[cut:].sum(axis=0), holding.sum(axis=0)).clip(0.01, 0.99)
    late_by_time = np.clip(widths[cut:].sum() / widths.sum(), 0.01, 0.99)
    permanence = samples_per_block * (
        early * np.log((1 - late_by_time) / (1 - late_by_holding))
        + late * np.log(late_by_time / late_by_holding)
    )
    hardly_any = late < 0.1 * (blocks[-1] - blocks[cut - 1])
    long_settled = (early + late) * widths.sum() > _TURNOVERS * holding.sum(axis=0)
    return _Frees(late > 0, np.where(hardly_any | long_settled, np.inf, permanence))


def _stalled(times: Floats, highs: Floats, rate: Floats) -> Flags:
    """It has lagged behind a third of its pace for much longer than in any pause that it made up for."""
    behind = times[:, None] - ratio(np.maximum.accumulate(highs) - highs[0], rate / 3)
    lag = behind - np.minimum.accumulate(behind)
    made_up = np.logical_or.accumulate(lag[::-1] <= 0)[::-1]
    stalled: Flags = lag[-1] > _SHORTEST_STALL + 3 * (lag * made_up).max(axis=0)
    return stalled


def _rate(times: Floats, floors: Floats, blocks: Floats) -> tuple[Floats, Floats, Floats]:
    """The slope from end to end. Totals wander, so its error comes from the steps, not from a fit."""
    steps, widths = floors[1:] - floors[:-1], (times[1:] - times[:-1])[:, None]
    length = times[-1] - times[0]
    rate = (floors[-1] - floors[0]) / length
    scatter = np.square(steps - rate * widths).sum(axis=0) / (1 - np.square(widths / length).sum())
    block_gain = blocks[-1] - blocks[0]
    rounding = np.square(ratio(floors[-1] - floors[0], block_gain)) / 6
    return rate, np.sqrt(scatter + rounding) / length, block_gain / length
