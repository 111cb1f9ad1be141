"""Which rows the view lists: its tabs, order, filter, baseline and unfolded groups."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, islice
from typing import NamedTuple

from tracer.model import Finding, Frame, Site, Snapshot, Verdict
from tracer.views import names
from tracer.views.figures import Holder, growth_in_table, sites_of

TABS = ("Findings", "Stacks", "Modules", "Callers")
ORDERS = ("suspicion", "live", "growth", "blocks", "age")
_SEVERITY: dict[Verdict, int] = {"lost": 0, "growing": 1, "undecided": 2, "steady": 3}
Key = tuple[Hashable, ...]


class Row(NamedTuple):
    key: Key  # the same from one snapshot to the next; it starts with its parent's
    holder: Holder
    label: str | None = None  # of a module or a caller; other rows show their frames
    indent: int = 0
    folds: bool = False


def age_of(holder: Holder) -> float | None:
    aged = [(site.age, site.live_blocks) for site in sites_of(holder) if site.age is not None]
    blocks = sum(count for _, count in aged)
    return sum(age * count for age, count in aged) / blocks if blocks else None


def _identity(frame: Frame) -> Hashable:
    return (frame.function or frame.offset, frame.module)


class Listing:
    def __init__(self) -> None:
        self.tab = TABS[0]
        self.order = ORDERS[0]
        self.filter = ""
        self.baseline: float | None = None  # the run's seconds when it was set
        self.unfolded: set[Key] = set()
        self._at_baseline: dict[int, tuple[int, int]] = {}
        # The rows are these, then the snapshot's sites from `_skipped` on, which are built only when read.
        self._items: list[Row | Site] = []
        self._sites: Sequence[Site] = ()
        self._skipped = 0

    def __len__(self) -> int:
        return len(self._items) + len(self._sites) - self._skipped

    def __getitem__(self, index: int) -> Row:
        beyond = index - len(self._items)
        item = self._items[index] if beyond < 0 else self._sites[self._skipped + beyond]
        return Row((item.id,), item) if isinstance(item, Site) else item

    def find(self, key: Key) -> int | None:
        for index, item in enumerate(chain(self._items, islice(self._sites, self._skipped, None))):
            if item.id == key[0] if isinstance(item, Site) else item.key == key:
                return index
        return None

    def unfold(self, row: Row) -> None:
        """In the caller tree, on to where its stacks part."""
        self.unfolded.add(key := row.key)
        if self.tab == "Callers":
            stacks = [names.own_frames(site.stack)[len(key) :] for site in sites_of(row.holder)]
            for callers in zip(*stacks):
                if len(identities := set(map(_identity, callers))) > 1:
                    break
                self.unfolded.add(key := (*key, *identities))

    def toggle_baseline(self, snapshot: Snapshot) -> None:
        self.baseline = snapshot.seconds if self.baseline is None else None
        sites = () if self.baseline is None else snapshot.sites
        self._at_baseline = {site.id: (site.live_bytes, site.live_blocks) for site in sites}

    def amounts(self, holder: Holder) -> tuple[int, int]:
        """Its bytes and blocks, less those at the baseline."""
        size, blocks = holder.live_bytes, holder.live_blocks
        for site in sites_of(holder) if self._at_baseline else ():
            old_size, old_blocks = self._at_baseline.get(site.id, (0, 0))
            size, blocks = size - old_size, blocks - old_blocks
        return size, blocks

    def update(self, snapshot: Snapshot) -> None:
        sites = self._matching(snapshot.sites)
        ranked = self.order == "suspicion"
        self._sites, self._skipped = (), 0
        if self.tab == "Stacks":
            self._items, self._sites = ([], sites) if ranked else (self._sorted(sites), ())
        elif self.tab == "Findings":
            rows = self._findings(snapshot, sites)
            covered = {site.id for row in rows for site in sites_of(row.holder)}
            if ranked and covered == {site.id for site in islice(sites, len(covered))}:
                self._items, self._sites, self._skipped = self._with_members(rows), sites, len(covered)
            else:
                self._items = self._with_members([*rows, *(site for site in sites if site.id not in covered)])
        elif self.tab == "Modules":
            self._items = self._with_members(self._modules(sites))
        else:
            self._items = list(self._callers(sites))

    def _matching(self, sites: Sequence[Site]) -> Sequence[Site]:
        if not (wanted := self.filter.casefold()):
            return sites

        @cache
        def matches(frame: Frame) -> bool:
            return (
                wanted
                in f"{names.frame_line(frame)}\n{frame.function or ''}\n{frame.module or ''}".casefold()
            )

        return [
            site
            for site in sites
            if wanted in (site.verdict, site.stack.kind, site.stack.allocator)
            or any(map(matches, site.stack.frames))
        ]

    def _sorted(self, items: Iterable[Row | Site]) -> list[Row | Site]:
        return list(items) if self.order == "suspicion" else sorted(items, key=self._magnitude, reverse=True)

    def _magnitude(self, item: Row | Site) -> tuple[float, ...]:
        holder = item if isinstance(item, Site) else item.holder
        if self.order == "growth":
            shown = growth_in_table(holder) != "-"  # noise goes last
            return (shown, holder.bytes_per_second, holder.blocks_per_second)
        if self.order == "age":
            return (age_of(holder) or 0,)
        return self.amounts(holder)[:: 1 if self.order == "live" else -1]

    def _findings(self, snapshot: Snapshot, sites: Sequence[Site]) -> list[Row]:
        shown = {site.id for site in sites} if self.filter else None
        members = ((finding, [site.id for site in finding.sites]) for finding in snapshot.findings)
        return [
            Row((min(ids),), finding, folds=len(ids) > 1)
            for finding, ids in members
            if ids and (shown is None or not shown.isdisjoint(ids))
        ]

    def _with_members(self, groups: Iterable[Row | Site]) -> list[Row | Site]:
        items: list[Row | Site] = []
        for item in self._sorted(groups):
            items.append(item)
            if isinstance(item, Row) and item.folds and item.key in self.unfolded:
                members = sites_of(item.holder)
                items += self._sorted(Row((*item.key, site.id), site, indent=1) for site in members)
        return items

    def _modules(self, sites: Sequence[Site]) -> Iterator[Row]:
        groups: dict[str | None, list[Site]] = defaultdict(list)
        for site in sites:
            frames, lead = site.stack.frames, site.stack.lead
            groups[(frames[lead].module or frames[lead].file) if lead < len(frames) else None].append(site)
        for path, members in groups.items():
            yield Row((path,), self._group(members, ()), names.module_name(path), folds=True)

    def _callers(self, sites: Sequence[Site]) -> Iterator[Row | Site]:
        """The functions that allocate and, where unfolded, who called them."""
        pending = self._level(sites, (), 0)[::-1]
        while pending:
            yield (row := pending.pop())
            if isinstance(row, Row) and row.folds and row.key in self.unfolded:
                pending += self._level(sites_of(row.holder), row.key, row.indent)[::-1]

    def _level(self, sites: Sequence[Site], parent: Key, indent: int) -> list[Row | Site]:
        depth = len(parent)
        groups: dict[Hashable, list[Site]] = defaultdict(list)
        for site in sites:
            stack = site.stack
            if stack.lead + depth < len(stack.frames):
                groups[_identity(stack.frames[stack.lead + depth])].append(site)
            elif not depth:
                groups[None].append(site)
        # An only caller stays in line with its callee, or deep stacks would leave the screen.
        indent += bool(depth) and (depth == 1 or len(groups) > 1)
        rows = []
        for identity, members in groups.items():
            frames = names.own_frames(members[0].stack)[: depth + 1]
            folds = any(site.stack.lead + depth + 1 < len(site.stack.frames) for site in members)
            label = ("< " if depth else "") + names.call_chain(frames[-1:], 0)
            rows.append(Row((*parent, identity), self._group(members, frames), label, indent, folds))
        return self._sorted(rows)

    def _group(self, sites: list[Site], frames: tuple[Frame, ...]) -> Finding:
        """Totals, with the gravest verdict among the sites."""
        in_bytes = [site for site in sites if site.stack.kind != "fd"]
        return Finding(
            frames,
            tuple(sites),
            "fd" if not in_bytes else in_bytes[0].stack.kind if len(sites) == 1 else "heap",
            min({site.verdict for site in sites}, key=_SEVERITY.__getitem__),
            sum(site.live_bytes for site in sites),
            sum(site.live_blocks for site in sites),
            sum(site.bytes_per_second for site in sites),
            math.hypot(*(site.rate_error for site in in_bytes or sites)),
            sum(site.blocks_per_second for site in sites),
        )
