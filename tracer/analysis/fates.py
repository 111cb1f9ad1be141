"""Sums up, site by site, what a scan found of the traced blocks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Optional

import numpy as np

from tracer.analysis.objects import may_be_reused
from tracer.engine.recording.totals import Blocks
from tracer.model import BlockGroup, OwnerPath, Reachability
from tracer.scan_result import Fate, Scan

_Shape = tuple[Optional[str], int]  # a type and a usable size
# A site is known to make blocks that stay if this share of its bytes cannot have been reused.
_FRESH_SHARE = 0.1


class _Tally:
    """Of one site. All is weighted."""

    def __init__(self) -> None:
        self.asked: Counter[int] = Counter()  # bytes, by fate
        self.usable = self.reused = 0  # the latter as asked for
        self.types: Counter[str] = Counter()
        self.owners: Counter[OwnerPath] = Counter()
        self.lost: Counter[_Shape] = Counter()  # blocks

    def reachability(self) -> Reachability:
        owners = tuple(self.owners.most_common())
        return Reachability(
            self.asked[Fate.DIRECTLY_LOST],
            self.asked[Fate.INDIRECTLY_LOST],
            sum(self.lost.values()),
            self.asked[Fate.HELD],
            holder=owners[0][0] if owners else (),
            type=self.types.most_common(1)[0][0] if self.types else None,
            usable_bytes=self.usable,
            owners=owners,
            lost_groups=tuple((*shape, blocks) for shape, blocks in self.lost.most_common()),
            is_reused=self.reused > (1 - _FRESH_SHARE) * sum(self.asked.values()),
        )


def by_site(scan: Scan, blocks: Blocks) -> dict[int, Reachability]:
    """`blocks` are those whose addresses the scan was given. One that did not outlast it has the weight 0."""
    if not (fates := scan.traced) or scan.owners is None:
        return {}
    known = (fates.fate != Fate.UNKNOWN) & (blocks.weight > 0)
    lost_size = np.where(fates.fate == Fate.HELD, 0, fates.size)
    keys = np.column_stack([blocks.site, fates.fate, fates.owner, fates.type, lost_size])[known]
    rows, row_of = np.unique(keys, axis=0, return_inverse=True)
    weight = blocks.weight[known].astype(float)
    sizes = (
        1,
        blocks.size[known],
        fates.size[known],
        (blocks.size * may_be_reused(scan, blocks.size))[known],
    )
    amounts = (weight * size for size in sizes)
    sums = (np.bincount(row_of.ravel(), each, len(rows)).astype(np.int64).tolist() for each in amounts)
    tallies: dict[int, _Tally] = defaultdict(_Tally)
    for (site, fate, owner, type_index, size), count, asked, usable, reused in zip(rows.tolist(), *sums):
        tally, name = tallies[site], fates.type_names[type_index]
        tally.asked[fate] += asked
        tally.usable += usable
        tally.reused += reused
        if name:
            tally.types[name] += asked
        if fate != Fate.HELD:
            tally.lost[name, size] += count
        elif owner >= 0:
            tally.owners[scan.owners[owner].path] += asked
    return {site: tally.reachability() for site, tally in tallies.items()}


def lost_earlier(scan: Scan, sites: Mapping[int, Reachability]) -> tuple[BlockGroup, ...]:
    """The lost blocks that the sites do not account for, each group with its likely origin.

    That is the site that loses the most blocks of the same type and size. A site that loses none is named
    only for a known type, as many sites make blocks of any one size.
    """
    traced: dict[_Shape, Counter[int]] = defaultdict(Counter)
    makers: dict[str | None, int] = {}
    for site, found in sorted(sites.items(), key=lambda item: -item[1].usable_bytes):
        if found.type:
            makers.setdefault(found.type, site)
        for name, size, blocks in found.lost_groups:
            traced[name, size][site] = blocks
    groups = []
    for group in scan.lost or ():
        losers = traced[group.type, group.size]
        if (left := group.blocks - sum(losers.values())) > 0:
            groups.append(
                group._replace(
                    blocks=left,
                    indirect_blocks=group.indirect_blocks * left // group.blocks,
                    probable_blocks=group.probable_blocks * left // group.blocks,
                    origin=losers.most_common(1)[0][0] if losers else makers.get(group.type),
                )
            )
    return tuple(sorted(groups, key=lambda group: -group.bytes))
