"""Compares the scans of one heap, and gives each owner and each loss its net rate and its verdict.

The scans are laid out as a table, with a row for each scan and a column for each owner or loss. The one test
of growth then judges each column.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from tracer.analysis.account import EVEN_WARM_UP_BYTES, SMALLEST_GROWTH
from tracer.analysis.owner_levels import OwnerLevels, owner_levels
from tracer.growth import (
    GROWING,
    SHORTEST_SPAN,
    STEADY,
    UNDECIDED,
    VERDICTS,
    Indices,
    Judgement,
    drift,
    judge,
    ratio,
    rises_and_falls,
)
from tracer.model import UNPLACED, Evidence, Heap, Loss, Owner, Surplus
from tracer.series import Floats, surplus

LOST_REPEATEDLY = 3  # blocks. One or two may be lost once, as even `sort` does.
# malloc hands out a free chunk whole if it is only this much too large. So a cache that keeps its number of
# blocks can still creep by this many usable bytes for each of them.
_SLACK_BYTES = 16
# Stale pointers can add up to this share to a container whose own count stands still.
_STRAY_SHARE = 0.02
_DRIFT_SHARE = 1 / 3  # of its whole range, by which noise seldom drifts
# The scans that are kept: several for each window of a span, unless they have very many owners and losses.
_MOST_SCANS, _MOST_ROWS, _FEWEST_SCANS = 48, 100_000, 16

_Item = TypeVar("_Item", Owner, Loss)


class Scans:
    """The scans of a run, thinned with age."""

    def __init__(self) -> None:
        self.kept: tuple[Heap, ...] = ()  # oldest first; replaced, never changed, so any thread may read it

    def add(self, heap: Heap) -> Heap:
        """Gives it back with its rates and verdicts."""
        earlier = [each for each in self.kept if each.seconds < heap.seconds]
        heaps = [*earlier, judge_scans([*earlier, heap])]
        sizes = {each.seconds: len(each.owners) + len(each.losses) for each in heaps}
        dropped = surplus(sizes, _MOST_SCANS, _MOST_ROWS, _FEWEST_SCANS)
        self.kept = tuple(each for each in heaps if each.seconds not in dropped)
        return heaps[-1]


def judge_scans(heaps: Sequence[Heap]) -> Heap:
    """The last of these, judged by them all. Only their sizes are read, not any verdict that they have."""
    last = heaps[-1]
    if len(heaps) == 1:
        return last._replace(
            owners=tuple(_unjudged(owner) for owner in last.owners),
            losses=tuple(_unjudged(loss) for loss in last.losses),
            verdict="undecided",
            bytes_per_second=None,
            scans=1,
        )
    seconds = np.array([heap.seconds for heap in heaps])
    in_use = [[heap.live_bytes - sum(owner.spare_bytes for owner in heap.owners)] for heap in heaps]
    whole = judge(seconds, np.array(in_use, float))
    return last._replace(
        owners=_judge_owners(seconds, heaps),
        losses=_judge_losses(seconds, heaps),
        surpluses=_judge_surpluses(seconds, heaps),
        verdict=VERDICTS[whole.verdict[0]],
        bytes_per_second=float(whole.rate[0]),
        scans=len(heaps),
    )


def _unjudged(item: _Item) -> _Item:
    return item._replace(verdict="undecided", bytes_per_second=None, rate_error=0.0, evidence=None)


def _judge_owners(seconds: Floats, heaps: Sequence[Heap]) -> tuple[Owner, ...]:
    owners, (levels, first_rows) = heaps[-1].owners, owner_levels(seconds, heaps)
    judged = _judge_levels(seconds, levels)
    _follow_newcomers(seconds, levels, first_rows, judged)
    judged.verdict[[owner.path == UNPLACED for owner in owners]] = UNDECIDED
    evidence = _evidence(seconds, levels.bytes, judged)
    return tuple(_judged(owner, judged, column, evidence[column]) for column, owner in enumerate(owners))


def _judge_levels(seconds: Floats, levels: OwnerLevels) -> Judgement:
    """An owner grows if its bytes keep rising, or its elements do, or the pages that it has touched."""
    by_blocks, by_elements = judge(seconds, levels.blocks), judge(seconds, levels.elements)
    slack = np.where(by_blocks.verdict == STEADY, _SLACK_BYTES * levels.blocks[-1], 0)
    strays = np.minimum(_STRAY_SHARE * levels.bytes[-1], EVEN_WARM_UP_BYTES) * (by_elements.verdict == STEADY)
    judged = judge(seconds, levels.bytes, least=np.maximum(slack, strays))
    _follow_elements(levels, judged, by_elements)
    _follow_pools(seconds, levels, judged)
    _follow_bursts(seconds, levels.bytes, judged)
    _doubt_sawteeth(seconds, levels.bytes, judged)
    return judged


def _follow_newcomers(seconds: Floats, levels: OwnerLevels, first_rows: Indices, judged: Judgement) -> None:
    """The time before an owner was first seen must not water its rate down, once there is enough after."""
    is_new = (first_rows > 0) & (judged.verdict != STEADY)
    is_new &= seconds[-1] - seconds[first_rows] >= SHORTEST_SPAN
    for row in np.unique(first_rows[is_new]).tolist():
        columns = np.flatnonzero(is_new & (first_rows == row))
        since = _judge_levels(seconds[row:], OwnerLevels._make(each[row:, columns] for each in levels))
        faster = since.rate > judged.rate[columns]
        judged.rate[columns[faster]], judged.error[columns[faster]] = since.rate[faster], since.error[faster]


def _follow_elements(levels: OwnerLevels, judged: Judgement, counted: Judgement) -> None:
    """A container's own count rises evenly, though its bytes jump as a table doubles or a scan errs.

    But one step of its bytes does not show that elements take any: they may only fill room that it has.
    """
    has_risen_again = rises_and_falls(levels.bytes)[0] > 1
    jumps = (judged.verdict != GROWING) | (judged.error * counted.rate > 2 * counted.error * judged.rate)
    for column in np.flatnonzero((counted.verdict == GROWING) & jumps & has_risen_again).tolist():
        # Each pair of scans says what an element takes, and most pairs have no such jump.
        elements, sizes = levels.elements[:, column], levels.bytes[:, column]
        more, larger = elements[:, None] - elements, sizes[:, None] - sizes
        if (each := float(np.median(ratio(larger, more)[more > 0]))) > 0:
            judged.put(np.array([column]), counted.only(np.array([column])))
            for figure in (judged.rate, judged.error, judged.gain):
                figure[column] *= each


def _follow_bursts(seconds: Floats, levels: Floats, judged: Judgement) -> None:
    """Windows cut bursts anywhere. From one burst to the next, the rate of regular ones is well known."""
    rises, falls = rises_and_falls(levels)
    is_stepwise = (judged.verdict == UNDECIDED) & (falls == 0) & (rises > LOST_REPEATEDLY)
    for column in np.flatnonzero(is_stepwise).tolist():
        rows = np.flatnonzero(np.diff(levels[:, column]) > 0) + 1
        gaps, steps = np.diff((seconds[rows - 1] + seconds[rows]) / 2), np.diff(levels[rows, column])
        rate = steps.sum() / gaps.sum()
        error = np.std(steps - rate * gaps, ddof=1) * np.sqrt(len(steps)) / gaps.sum()
        if error < judged.error[column] and seconds[-1] - seconds[rows[-1]] <= gaps.max():
            judged.rate[column], judged.error[column] = rate, error


def _follow_pools(seconds: Floats, levels: OwnerLevels, judged: Judgement) -> None:
    """An owner that touches new pages far more often than it takes new blocks is judged by its pages."""
    pools = np.flatnonzero(rises_and_falls(levels.touched)[0] > 2 * rises_and_falls(levels.bytes)[0])
    if len(pools):
        filling = judge(seconds, levels.touched[:, pools], least=EVEN_WARM_UP_BYTES)
        is_news = filling.verdict <= np.minimum(judged.verdict[pools], UNDECIDED)
        judged.put(pools[is_news], filling.only(is_news))


def _doubt_sawteeth(seconds: Floats, levels: Floats, judged: Judgement) -> None:
    """An owner that is swept now and then is not steady if the sweeps leave more and more behind.

    The test needs a sweep in each of its windows. Until the run is that long, the owner is undecided.
    """
    rates = drift(seconds, levels)
    gains = rates * (seconds[-1] - seconds[0])
    rises = (gains > np.maximum(_DRIFT_SHARE * np.ptp(levels, axis=0), SMALLEST_GROWTH)) & (
        judged.verdict == STEADY
    )
    rises &= rises_and_falls(levels)[1] > 1
    judged.verdict[rises], judged.rate[rises] = UNDECIDED, rates[rises]


def _judge_losses(seconds: Floats, heaps: Sequence[Heap]) -> tuple[Loss, ...]:
    """A leak may lose blocks of many sizes, and few of each. So their sum is judged too."""
    losses = heaps[-1].losses
    column_of = {(loss.type, loss.size): column for column, loss in enumerate(losses)}
    levels = np.zeros((len(heaps), len(losses)))
    for row, heap in enumerate(heaps):
        for loss in heap.losses:
            if (column := column_of.get((loss.type, loss.size))) is not None:
                levels[row, column] = loss.bytes
    # Nothing can free a lost block, so a few of them are enough.
    judged = judge(seconds, levels, enough=LOST_REPEATEDLY * np.array([loss.size for loss in losses]))
    blocks = [[sum(loss.blocks for loss in heap.losses)] for heap in heaps]
    together = judge(seconds, np.array(blocks, float), enough=LOST_REPEATEDLY)
    if together.verdict[0] == GROWING:
        first = int(np.abs(seconds[-1] - together.seconds[0] - seconds).argmin())
        gain, span = levels[-1] - levels[first], seconds[-1] - seconds[first]
        rises, falls = rises_and_falls(levels[first:])
        rate, ones = gain / span, np.ones(len(losses))
        error = rate / np.sqrt(np.maximum(rises, 1))
        shared = Judgement(
            np.full(len(losses), GROWING), rate, error, gain, span * ones, rises * ones, falls * ones,
            together.chance[0] * ones,
        )  # fmt: skip
        takes_part = (gain > 0) & (judged.verdict != GROWING)
        judged.put(takes_part, shared.only(takes_part))
    evidence = _evidence(seconds, levels, judged)
    rated = (_judged(loss, judged, column, evidence[column]) for column, loss in enumerate(losses))
    return tuple(loss._replace(verdict="lost") if loss.verdict == "growing" else loss for loss in rated)


def _judge_surpluses(seconds: Floats, heaps: Sequence[Heap]) -> tuple[Surplus, ...]:
    """A scan that does not list an object has only found its surplus small, so it is passed over."""
    scans = [{each.address: each.references for each in heap.surpluses} for heap in heaps]
    surpluses = []
    for each in heaps[-1].surpluses:
        rows = [row for row, scan in enumerate(scans) if each.address in scan]
        judged = judge(seconds[rows], np.array([[scans[row][each.address]] for row in rows], float))
        surpluses.append(each._replace(verdict=VERDICTS[judged.verdict[0]], per_second=float(judged.rate[0])))
    return tuple(surpluses)


def _evidence(seconds: Floats, levels: Floats, judged: Judgement) -> list[Evidence]:
    """For what is not growing no span decided, so all the scans are summed up."""
    gains, length = (levels[-1] - levels[0]).tolist(), float(seconds[-1] - seconds[0])
    rises, falls = (each.tolist() for each in rises_and_falls(levels))
    return [
        judged.evidence(column, "scans")
        if verdict == GROWING
        else Evidence("scans", gains[column], length, rises[column], falls[column], 1.0)
        for column, verdict in enumerate(judged.verdict.tolist())
    ]


def _judged(item: _Item, judged: Judgement, column: int, evidence: Evidence) -> _Item:
    return item._replace(
        verdict=VERDICTS[judged.verdict[column]],
        bytes_per_second=float(judged.rate[column]),
        rate_error=float(judged.error[column]),
        evidence=evidence,
    )
