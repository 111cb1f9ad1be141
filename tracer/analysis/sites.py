"""What the trace alone says of each site. A scan may overrule it: see `conclusion.py`.

A site's total is gross. It starts from nothing at the attach, and the frees of older blocks are not seen, so
even a full cache rises for as long as its blocks live. How long that is shows in the blocks that it frees.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tracer.analysis.families import DEPTHS, Families
from tracer.analysis.promises import SAMPLES_NEEDED
from tracer.growth import GROWING, UNDECIDED, Flags, Indices, Judgement, judge, ratio
from tracer.series import Floats

# Mean lifetimes after which a site that frees all its blocks has levelled off.
_LIFETIMES_TO_FILL = 8
# A site has freed next to nothing if its freed blocks had less than this share of all its blocks' time.
_NEXT_TO_NOTHING = 0.02
_BATCH = 4096  # columns summed at once, which bounds the scratch memory


class Lives(NamedTuple):
    """What is known of the blocks of each site, beside their total."""

    samples: Floats  # that are outstanding
    freed_blocks: Floats
    freed_seconds: Floats  # the lifetimes of those, summed
    held_seconds: Floats  # the ages of the live blocks, summed

    def summed(self, columns: Indices, starts: Indices) -> Lives:
        return Lives._make(np.add.reduceat(field[columns], starts) for field in self)

    def may_be_filling(self, seconds: float) -> Flags:
        """Whether it frees blocks that live so long that its total cannot have levelled off yet."""
        frees = self.freed_seconds > _NEXT_TO_NOTHING * (self.freed_seconds + self.held_seconds)
        filling: Flags = frees & (_LIFETIMES_TO_FILL * ratio(self.freed_seconds, self.freed_blocks) > seconds)
        return filling


def judge_sites(
    seconds: Floats, levels: Floats, lives: Lives, trusted: Flags, families: Families
) -> Judgement:
    """`trusted` marks the sites whose frees are seen."""
    sample = ratio(levels[-1], lives.samples)
    # The first of the samples may come before the first reading.
    judged = judge(seconds, levels, enough=(SAMPLES_NEEDED - 1) * sample)
    _withhold(judged, ~trusted | lives.may_be_filling(seconds[-1]))
    for depth in range(len(DEPTHS)):
        _judge_families(
            seconds, levels, lives, judged, _thin_families(depth, lives, trusted, judged, families)
        )
    return judged


def _withhold(judged: Judgement, doubtful: Flags) -> None:
    withheld = doubtful & (judged.verdict == GROWING)
    judged.verdict[withheld], judged.chance[withheld] = UNDECIDED, 1


def _thin_families(
    depth: int, lives: Lives, trusted: Flags, judged: Judgement, families: Families
) -> list[tuple[Indices, Indices]]:
    """A leak that is spread over many stacks leaves too few blocks in each. These are worth adding up."""
    # Members that hold nothing count too: a sum of those that happen to hold something always rises.
    members = trusted & (judged.verdict != GROWING) & (lives.samples < 2 * SAMPLES_NEEDED)
    if np.count_nonzero(risen := members & (judged.gain > 0)) < 2:
        return []
    members &= families.totals(depth, risen) >= 2
    members &= families.totals(depth, lives.samples * members) >= SAMPLES_NEEDED
    return list(families.batches(depth, members, _BATCH))


def _judge_families(
    seconds: Floats, levels: Floats, lives: Lives, judged: Judgement, batches: list[tuple[Indices, Indices]]
) -> None:
    """Judge each family's sum, and share its rate among the members by what they gained."""
    for columns, starts in batches:
        members, together = levels[:, columns], lives.summed(columns, starts)
        sums = np.add.reduceat(members, starts, axis=1, dtype=float)
        found = judge(seconds, sums, least=SAMPLES_NEEDED * ratio(sums[-1], together.samples) / 2)
        _withhold(found, together.may_be_filling(seconds[-1]))
        family = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(columns)))
        found = found.only(family)
        gained = np.where(
            found.verdict == GROWING, np.maximum(gain_over(seconds, members, found.seconds), 0), 0
        )
        share = ratio(gained, np.add.reduceat(gained, starts)[family])
        found = found._replace(rate=found.rate * share, error=found.error * np.sqrt(share))
        judged.put(columns[gained > 0], found.only(gained > 0))


def gain_over(seconds: Floats, levels: Floats, spans: Floats) -> Floats:
    """What each column has gained in its own span, between the nearest readings."""
    rows = np.minimum(seconds.searchsorted(seconds[-1] - spans), max(len(seconds) - 2, 0))
    gain: Floats = (levels[-1] - levels[rows, np.arange(levels.shape[1])]).astype(float)
    return gain


def slope_over(seconds: Floats, levels: Floats, spans: Floats) -> Floats:
    rows = np.minimum(seconds.searchsorted(seconds[-1] - spans), max(len(seconds) - 2, 0))
    return ratio(gain_over(seconds, levels, spans), seconds[-1] - seconds[rows])
