"""Makes findings of lost blocks.

A scan is the proof, so little trend is asked for. A site is lost if the scans see blocks like its own being
lost, or if it has lost several itself. What the scans see being lost and no site accounts for is a finding
too.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Optional

import numpy as np

from tracer.analysis.claims import Claim, Witnesses
from tracer.analysis.findings import MINOR_SHARE, finding_of, samples_of
from tracer.analysis.objects import with_their_contents
from tracer.analysis.promises import SAMPLES_NEEDED
from tracer.analysis.scans import LOST_REPEATEDLY
from tracer.engine.recording.totals import Quarry
from tracer.growth import SHORTEST_SPAN
from tracer.model import Finding, Loss, Reachability, Site

# A leak pauses with its load. It is over only when the run has lasted this many times as long as it had when
# the leak last rose, which soon clears what was lost at the start.
_PATIENCE = 10
# Two measures of one rate agree if they are this close. A scan misses about as many lost blocks, which stale
# pointers still hold.
_AGREEMENT = 0.25
_MOST_SIZES = 4  # that a finding names

BY_ELIMINATION = (
    "No sample caught one of these blocks. This is the only code that was seen to make blocks of their size; "
    "the leak may come through other callers of it."
)
ONLY_PROBABLE = "These losses are only probable: a stale pointer or an unreadable root may yet hold them."

_Shape = tuple[Optional[str], int]  # a type and a usable size


class _Loser(NamedTuple):
    """A site with lost blocks."""

    site: Site
    found: Reachability
    gain: float  # of its total, in bytes
    began: float  # the last moment before it first rose
    last_rise: float
    rises: int
    pause: float  # the mean of those between its rises

    @property
    def lost_share(self) -> float:
        lost = self.found.direct_bytes + self.found.indirect_bytes
        share = lost / max(lost + self.found.held_bytes, 1)
        return 1 if share >= 1 - _AGREEMENT else share

    @property
    def lost_samples(self) -> float:
        return self.found.lost_blocks * samples_of(self.site) / max(self.site.live_blocks, 1)


def claim_losses(witnesses: Witnesses) -> list[Claim]:
    losses = {(loss.type, loss.size): loss for loss in witnesses.heap.losses} if witnesses.heap else {}
    losers = {loser.site.id: loser for loser in _losers(witnesses, losses)}
    parts = with_their_contents(witnesses.by_code([loser.site for loser in losers.values()]))
    bugs = [[losers[site.id] for site in part] for part in parts]
    by_all = _lost_blocks(list(losers.values()))
    bugs = [bug for bug in bugs if _is_a_leak(bug, losses, by_all)]
    traced = _lost_blocks([loser for bug in bugs for loser in bug])
    # Samples may have caught only a part of a leak. The rest then needs no more evidence than that part does.
    is_partial = any(not loser.site.exact for bug in bugs for loser in bug)
    untraced = [
        loss
        for shape, loss in losses.items()
        if shape not in traced and (loss.verdict == "lost" or (is_partial and _has_begun_to_rise(loss)))
    ]
    # What only hangs from other lost blocks is part of the leak that loses those.
    is_one_leak = is_partial and len(bugs) == 1 and all(map(_is_indirect, untraced))
    hanging, untraced = (untraced, []) if is_one_leak else ([], untraced)
    claims = [_claim(bug, losses, traced, hanging, witnesses.seconds) for bug in bugs]
    if sum(loss.evidence.rises for loss in untraced if loss.evidence) >= LOST_REPEATEDLY:
        finding = _without_sites(untraced)
        # Beside a leak with sites, these are most likely its rarer parts, which no sample has caught yet.
        if finding.bytes_per_second > MINOR_SHARE * sum(claim.finding.bytes_per_second for claim in claims):
            claims.append(_by_elimination(finding, witnesses))
    return claims


def quarry_of(
    findings: Sequence[Finding], losses: Sequence[Loss], traced: Iterable[Reachability]
) -> Quarry | None:
    """The blocks of the first finding that scans see and whose stack is not known.

    Or else those of `losses` that have begun to rise, and that no site is known to make. A verdict takes many
    scans, and a gate that stayed out until then would miss a leak that comes in a burst.
    """
    for finding in findings:
        if not finding.sites and not finding.is_unexplained and finding.blocks_per_second > 0:
            # Of an owner's blocks only the mean size is known.
            mean = round(finding.bytes_per_second / finding.blocks_per_second)
            return Quarry(finding.sizes or (mean // 2, mean, 2 * mean), finding.blocks_per_second)
    if not (rising := list(filter(_has_begun_to_rise, losses))):
        return None  # as at most refreshes, which need not go through every site
    known = {(name, size) for found in traced for name, size, _ in found.lost_groups}
    unknown = [loss for loss in rising if (loss.type, loss.size) not in known]
    return Quarry(_sizes(unknown), _blocks_per_second(unknown)) if unknown else None


def _blocks_per_second(losses: Sequence[Loss]) -> float:
    return sum((loss.bytes_per_second or 0) / loss.size for loss in losses)


def _by_elimination(finding: Finding, witnesses: Witnesses) -> Claim:
    """Gives a finding without sites those that alone make blocks of its size, if they are all one bug."""
    makers = witnesses.makers.get(finding.sizes[0], ())
    if not makers or not finding.evidence or len(witnesses.by_code(makers)) > 1:
        return Claim(finding, {})
    share, seconds = 1 / len(makers), finding.evidence.seconds
    size, blocks = (
        round(share * seconds * rate) for rate in (finding.bytes_per_second, finding.blocks_per_second)
    )
    sites = [
        Site(site.id, site.stack, size, blocks, exact=False, verdict="lost", evidence=finding.evidence)
        for site in makers
    ]
    named = finding._replace(
        frames=finding_of(sites).frames,
        sites=tuple(sites),
        note=" ".join(filter(None, (BY_ELIMINATION, finding.note))),
    )
    return Claim(named, dict.fromkeys((site.id for site in sites), share))


def _is_seen_rising(found: Reachability, losses: Mapping[_Shape, Loss]) -> bool:
    """Whether blocks like its lost ones went on being lost, in more than one step."""
    alike = (losses.get((name, size)) for name, size, _ in found.lost_groups)
    return any(
        loss and loss.verdict == "lost" and loss.evidence and loss.evidence.rises > 1 for loss in alike
    )


def _losers(witnesses: Witnesses, losses: Mapping[_Shape, Loss]) -> Iterator[_Loser]:
    """The sites that have lost blocks, and may be doing so still."""
    start, length = witnesses.start, witnesses.seconds - witnesses.start
    for site in witnesses.sites:
        if not (found := site.reachability) or not found.lost_blocks:
            continue
        seconds, levels = map(np.asarray, witnesses.history(site.id))
        highs = np.flatnonzero(np.diff(np.maximum.accumulate(levels)) > 0)
        if not len(highs) or levels[-1] <= levels[0]:
            continue
        began, last_rise = float(seconds[highs[0]]), float(seconds[highs[-1] + 1])
        pauses = seconds[highs[1:]] - seconds[highs[:-1] + 1]
        pause = float(pauses.sum() / max(np.count_nonzero(pauses), 1))
        loser = _Loser(site, found, float(levels[-1] - levels[0]), began, last_rise, len(highs), pause)
        is_recent = length <= max(SHORTEST_SPAN, _PATIENCE * (last_rise - start))
        # It may have gone on unseen, while the scans are still making up their mind.
        alike = filter(None, (losses.get((name, size)) for name, size, _ in found.lost_groups))
        is_recent |= any(map(_has_begun_to_rise, alike))
        # A few lost blocks do not explain the rise of a site that holds on to the rest.
        explains = loser.lost_share >= MINOR_SHARE or site.verdict != "growing"
        if (is_recent and explains) or _is_seen_rising(found, losses):
            yield loser


def _is_a_leak(bug: Sequence[_Loser], losses: Mapping[_Shape, Loss], by_all: Counter[_Shape]) -> bool:
    """One sample may be a one-off, unless the scans see more like it that other code does not account for."""
    own = _lost_blocks(bug)
    its_losses = {
        shape: losses[shape] for shape in own.keys() & losses if own[shape] >= MINOR_SHARE * by_all[shape]
    }
    return sum(loser.lost_samples for loser in bug) >= SAMPLES_NEEDED or any(
        (loser.found.lost_blocks >= LOST_REPEATEDLY and round(loser.lost_samples) > 1)
        or _is_seen_rising(loser.found, its_losses)
        for loser in bug
    )


def _lost_blocks(losers: Sequence[_Loser]) -> Counter[_Shape]:
    blocks: Counter[_Shape] = Counter()
    for loser in losers:
        for name, size, count in loser.found.lost_groups:
            blocks[name, size] += count
    return blocks


def _by_the_trace(bug: Sequence[_Loser], now: float) -> list[Site]:
    """The sites, with the rates at which they lose blocks.

    One bug may be reached by several stacks, of which only one runs at a time. Measure its rate over all of
    them, and without any pause since. One or two rises do not show when it paused. Each burst has a pause
    of its own, so four bursts stand for four pauses, though only three lie between them.
    """
    busiest = max(bug, key=lambda loser: loser.rises)
    end = max(loser.last_rise for loser in bug) + busiest.pause if busiest.rises > 2 else now
    length = max(end - min(loser.began for loser in bug), 1e-9)
    sites = []
    for loser in bug:
        site, rate, error = loser.site, loser.site.bytes_per_second, loser.site.rate_error
        if site.verdict != "growing":
            rate, error = loser.gain / length, loser.gain / length / math.sqrt(loser.rises)
        elif busiest.rises < SAMPLES_NEEDED:  # with so few steps, a slope depends on where its span is cut
            rate = loser.gain / length
        rate, error = rate * loser.lost_share, error * loser.lost_share
        blocks = rate * site.live_blocks / max(site.live_bytes, 1)
        sites.append(
            site._replace(verdict="lost", bytes_per_second=rate, rate_error=error, blocks_per_second=blocks)
        )
    return sites


def _claim(
    bug: Sequence[_Loser],
    losses: Mapping[_Shape, Loss],
    traced: Counter[_Shape],
    hanging: Sequence[Loss],
    now: float,
) -> Claim:
    """The trace and the scans each give a rate. `hanging` are parts of the bug that no sample has caught.

    The trace's stands if it recorded every block and the scans agree, or if most of its lost bytes are of
    kinds that the scans have not seen rise. Otherwise the scans' does: they count every block.
    """
    sites = _by_the_trace(bug, now)
    finding = finding_of(sites)
    shares = {site.id: site.bytes_per_second / (finding.bytes_per_second or 1) for site in sites}
    # Blocks of one type and size are divided among the bugs that are seen to lose them.
    own = _lost_blocks(bug)
    parts = [(losses[shape], blocks / traced[shape]) for shape, blocks in own.items() if shape in losses]
    parts += [(loss, 1.0) for loss in hanging]
    finding = finding._replace(
        sizes=_sizes([loss for loss, _ in parts]),
        note=_doubt([loss for loss, _ in parts]) or finding.note,
        piled_bytes=round(sum(loss.bytes * share for loss, share in parts)) if parts else None,
    )
    # A trace with gaps is no measure of the rate, so then the scans need no verdict of their own.
    is_sampled = not all(loser.site.exact for loser in bug)
    rising = [
        (loss, share) for loss, share in parts if loss.verdict == "lost" or (is_sampled and _rises(loss))
    ]
    if 2 * sum(loss.size * own[loss.type, loss.size] for loss, _ in rising) <= sum(
        size * blocks for (_, size), blocks in own.items()
    ):
        return Claim(finding, shares)

    found = [loser.found for loser in bug]
    asked = sum(each.direct_bytes + each.indirect_bytes + each.held_bytes for each in found)
    asked_share = asked / max(sum(each.usable_bytes for each in found), 1)
    rate = asked_share * sum((loss.bytes_per_second or 0) * share for loss, share in rising)
    error = asked_share * sum(loss.rate_error * share for loss, share in rising)
    is_exact = all(loser.site.exact and loser.lost_share == 1 for loser in bug)
    agrees = abs(rate - finding.bytes_per_second) <= _AGREEMENT * max(rate, finding.bytes_per_second)
    if is_exact and agrees:
        return Claim(finding, shares)
    return Claim(
        finding._replace(
            bytes_per_second=rate,
            rate_error=error,
            blocks_per_second=sum((loss.bytes_per_second or 0) / loss.size * share for loss, share in rising),
            evidence=max(rising, key=lambda part: (part[0].bytes_per_second or 0) * part[1])[0].evidence,
        ),
        shares,
    )


def _rises(loss: Loss) -> bool:
    return bool(loss.evidence and loss.evidence.rises > 1 and (loss.bytes_per_second or 0) > 0)


def _has_begun_to_rise(loss: Loss) -> bool:
    return loss.verdict == "undecided" and _rises(loss)


def _is_indirect(loss: Loss) -> bool:
    return loss.indirect_blocks >= (1 - MINOR_SHARE) * loss.blocks


def _doubt(losses: Sequence[Loss]) -> str | None:
    probable = sum(loss.probable_blocks * loss.size for loss in losses)
    return ONLY_PROBABLE if 2 * probable > sum(loss.bytes for loss in losses) else None


def _sizes(losses: Sequence[Loss]) -> tuple[int, ...]:
    largest_first = sorted(losses, key=lambda loss: -loss.bytes)
    return tuple(dict.fromkeys(loss.size for loss in largest_first))[:_MOST_SIZES]


def _without_sites(losses: Sequence[Loss]) -> Finding:
    fastest = max(losses, key=lambda loss: loss.bytes_per_second or 0)
    return Finding(
        frames=(),
        sites=(),
        kind="file" if fastest.type == "FILE" else "heap",
        verdict="lost",
        live_bytes=sum(loss.bytes for loss in losses),
        live_blocks=sum(loss.blocks for loss in losses),
        bytes_per_second=sum(loss.bytes_per_second or 0 for loss in losses),
        rate_error=math.hypot(*(loss.rate_error for loss in losses)),
        blocks_per_second=_blocks_per_second(losses),
        type=fastest.type,
        sizes=_sizes(losses),
        piled_bytes=sum(loss.bytes for loss in losses),
        evidence=fastest.evidence,
        note=_doubt(losses),
    )
