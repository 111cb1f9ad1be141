"""Which rows the view lists: its tabs, order, filter, baseline and unfolded groups."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, islice
from typing import NamedTuple

from tracer.model import Finding, Frame, OwnerPath, Site, Snapshot
from tracer.views import names, owners
from tracer.views.figures import Holder, gravest, growth_in_table, sites_of

TABS = ("Findings", "Stacks", "Modules", "Callers", "Owners")
ORDERS = ("suspicion", "live", "growth", "blocks", "age")
Key = tuple[Hashable, ...]


class Row(NamedTuple):
    key: Key  # the same from one snapshot to the next; it starts with its parent's
    holder: Holder
    label: str | None = None  # of a module or a caller; other rows show their frames
    indent: int = 0
    folds: bool = False
    branch: owners.Branch | None = None  # of an owner. Its `holder` has the owner's figures, and no sites.
    feeders: tuple[Site, ...] = ()  # the traced stacks whose blocks that owner holds, the largest first


def identity(holder: Holder) -> Hashable:
    """The same from one snapshot to the next."""
    if isinstance(holder, Site):
        return holder.id
    if holder.sites:
        return min(site.id for site in holder.sites)
    return holder.pid, holder.owner or holder.verdict


def _figures_of(branch: owners.Branch) -> Finding:
    rate, error = branch.bytes_per_second or 0, branch.rate_error
    figures = Finding((), (), "heap", branch.verdict, branch.bytes, branch.blocks, rate, error, 0)
    return figures._replace(owner=branch.path, evidence=branch.owner and branch.owner.evidence)


def _feeders(sites: Iterable[Site]) -> dict[OwnerPath, list[Site]]:
    by_owner: dict[OwnerPath, list[Site]] = defaultdict(list)
    for site in sites:
        if site.reachability and site.reachability.holder:
            by_owner[site.reachability.holder].append(site)
    return by_owner


def age_of(holder: Holder) -> float | None:
    aged = [(site.age, site.live_blocks) for site in sites_of(holder) if site.age is not None]
    blocks = sum(count for _, count in aged)
    return sum(age * count for age, count in aged) / blocks if blocks else None


def _frame_identity(frame: Frame) -> Hashable:
    return (frame.function or frame.offset, frame.module)


class Listing:
    def __init__(self) -> None:
        self.tab = TABS[0]
        self.order = ORDERS[0]
        self.filter = ""
        self.baseline: float | None = None  # the run's seconds when it was set
        self.unfolded: set[Key] = set()
        self._at_baseline: dict[Hashable, tuple[int, int]] = {}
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
        """In the tree of callers, on to where its stacks part."""
        self.unfolded.add(key := row.key)
        if self.tab == "Callers":
            stacks = [names.own_frames(site.stack)[len(key) :] for site in sites_of(row.holder)]
            for callers in zip(*stacks):
                if len(identities := set(map(_frame_identity, callers))) > 1:
                    break
                self.unfolded.add(key := (*key, *identities))

    def toggle_baseline(self, snapshot: Snapshot) -> None:
        self.baseline = snapshot.seconds if self.baseline is None else None
        holders: list[Holder] = []
        if self.baseline is not None:
            tree = owners.tree(snapshot.heap) if snapshot.heap else ()
            holders += [_figures_of(branch) for top in tree for branch in top.walk()]
            holders += [*(finding for finding in snapshot.findings if not finding.sites), *snapshot.sites]
        self._at_baseline = {identity(each): (each.live_bytes, each.live_blocks) for each in holders}

    def amounts(self, holder: Holder) -> tuple[int, int]:
        """Its bytes and blocks, less those at the baseline."""
        size, blocks = holder.live_bytes, holder.live_blocks
        parts: Sequence[Holder] = sites_of(holder) or (holder,)
        for part in parts if self._at_baseline else ():
            old_size, old_blocks = self._at_baseline.get(identity(part), (0, 0))
            size, blocks = size - old_size, blocks - old_blocks
        return size, blocks

    def update(self, snapshot: Snapshot) -> None:
        """A snapshot may have 100,000 sites, which come ranked. In that order, they need not be read."""
        self._sites, self._skipped = (), 0
        if self.tab == "Owners":
            tree = owners.tree(snapshot.heap) if snapshot.heap else ()
            self._items = list(self._owners(tree, (), _feeders(snapshot.sites) if tree else {}))
            return
        sites = self._matching(snapshot.sites)
        ranked = self.order == "suspicion"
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

        def matches(finding: Finding) -> bool:
            if shown is None or any(site.id in shown for site in finding.sites):
                return True
            return self._has_words(finding.verdict, names.finding_name(finding), finding.type)

        findings = filter(matches, snapshot.findings)
        return [Row((identity(each),), each, folds=len(each.sites) > 1) for each in findings]

    def _has_words(self, verdict: str, *texts: str | None) -> bool:
        wanted = self.filter.casefold()
        return wanted == verdict or any(wanted in text.casefold() for text in texts if text)

    def _owners(
        self, branches: Iterable[owners.Branch], parent: Key, feeders: dict[OwnerPath, list[Site]]
    ) -> Iterator[Row]:
        """With a filter, the tree is unfolded down to whatever matches."""
        rows = []
        for branch in filter(self._leads_to_a_match, branches):
            sites = feeders.get(branch.owner.path, []) if branch.owner else []
            largest = tuple(sorted(sites, key=lambda site: -site.live_bytes))
            key, label = (*parent, branch.path), names.owner_name(branch.steps)
            rows.append(
                Row(key, _figures_of(branch), label, len(parent), bool(branch.children), branch, largest)
            )
        for row in self._sorted(rows):
            assert isinstance(row, Row) and row.branch
            yield row
            if row.folds and (self.filter or row.key in self.unfolded):
                yield from self._owners(row.branch.children, row.key, feeders)

    def _leads_to_a_match(self, branch: owners.Branch) -> bool:
        return not self.filter or any(
            self._has_words(leaf.verdict, *leaf.path, owners.contents(leaf.owner))
            for leaf in branch.walk()
            if leaf.owner
        )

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
        """One level of the tree of callers: these sites, grouped by their next frame outwards."""
        depth = len(parent)
        groups: dict[Hashable, list[Site]] = defaultdict(list)
        for site in sites:
            stack = site.stack
            if stack.lead + depth < len(stack.frames):
                groups[_frame_identity(stack.frames[stack.lead + depth])].append(site)
            elif not depth:
                groups[None].append(site)
        # An only caller stays in line with its callee, or deep stacks would leave the screen.
        indent += bool(depth) and (depth == 1 or len(groups) > 1)
        rows = []
        for caller, members in groups.items():
            frames = names.own_frames(members[0].stack)[: depth + 1]
            folds = any(site.stack.lead + depth + 1 < len(site.stack.frames) for site in members)
            label = ("< " if depth else "") + names.call_chain(frames[-1:], 0)
            rows.append(Row((*parent, caller), self._group(members, frames), label, indent, folds))
        return self._sorted(rows)

    def _group(self, sites: list[Site], frames: tuple[Frame, ...]) -> Finding:
        """Totals, with the gravest verdict among the sites."""
        in_bytes = [site for site in sites if site.stack.kind != "fd"]
        return Finding(
            frames,
            tuple(sites),
            "fd" if not in_bytes else in_bytes[0].stack.kind if len(sites) == 1 else "heap",
            gravest(site.verdict for site in sites),
            sum(site.live_bytes for site in sites),
            sum(site.live_blocks for site in sites),
            sum(site.bytes_per_second for site in sites),
            math.hypot(*(site.rate_error for site in in_bytes or sites)),
            sum(site.blocks_per_second for site in sites),
        )
