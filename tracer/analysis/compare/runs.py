"""A run, indexed so that what the other run has can be looked up in it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from tracer.analysis.compare.owners import match_owners
from tracer.analysis.compare.signatures import Builds, Signature, library_name, signature
from tracer.comparison import ChangedBuild
from tracer.model import Finding, Frame, Owner, OwnerPath, Site, Snapshot, Stack


class IndexedRun:
    def __init__(self, name: str, snapshot: Snapshot, frames: set[Frame], builds: Builds) -> None:
        self.name, self.snapshot, self.frames, self.builds = name, snapshot, frames, builds
        self.counterparts: dict[OwnerPath, Owner] = {}  # its owners, by their paths in the other run
        self._signatures: dict[Stack, Signature] = {}
        self.by_head: dict[Signature, list[Site]] = defaultdict(list)  # all that allocated
        self._by_function: dict[str, set[Signature]] = defaultdict(set)
        for site in _all_sites(snapshot):
            whole = self.signature(site.stack)
            self.by_head[whole.head()].append(site)
            for name in whole.names[:2]:  # A stack that resembles it begins with one of these.
                self._by_function[name].add(whole.head())

    def signature(self, stack: Stack) -> Signature:
        if stack not in self._signatures:
            self._signatures[stack] = signature(stack, self.builds)
        return self._signatures[stack]

    def sites_like(self, signatures: Iterable[Signature]) -> list[Site]:
        """The sites with the head of one of these or, failing that, with a similar one."""
        found: dict[int, Site] = {}
        for wanted in {each.head(): each for each in signatures}.values():
            sites = self.by_head.get(wanted.head()) or self.sites_from_any_script(wanted)
            sites = sites or self._sites_resembling(wanted)
            found.update((site.id, site) for site in sites)
        return list(found.values())

    def sites_from_any_script(self, wanted: Signature) -> list[Site]:
        """Those with its head, whichever Python function called that."""
        heads = self._by_function.get(wanted.names[0], ()) if wanted.names else ()
        alike = (head for head in heads if head._replace(script=wanted.script) == wanted.head())
        return [site for head in alike for site in self.by_head[head]]

    def _sites_resembling(self, wanted: Signature) -> list[Site]:
        heads = set().union(*(self._by_function.get(name, ()) for name in wanted.names[:2]))
        sites = (site for head in heads for site in self.by_head[head])
        return [site for site in sites if wanted.resembles(self.signature(site.stack))]

    def owner_like(self, path: OwnerPath | None) -> Owner | None:
        return self.counterparts.get(path) if path else None


def sites_of(findings: Iterable[Finding]) -> list[Site]:
    """A site may lose some blocks and hoard others, and so be in two findings."""
    return list({site.id: site for finding in findings for site in finding.sites}.values())


def _all_sites(snapshot: Snapshot) -> Sequence[Site]:
    return [*snapshot.sites, *(snapshot.emptied or ())]


def index_runs(old: Snapshot, new: Snapshot) -> tuple[IndexedRun, IndexedRun]:
    old_frames, new_frames = (
        {frame for site in _all_sites(run) for frame in site.stack.frames} for run in (old, new)
    )
    builds = _builds(old_frames, new_frames)
    before, after = IndexedRun("OLD", old, old_frames, builds), IndexedRun("NEW", new, new_frames, builds)
    for earlier, later in match_owners(old.heap, new.heap) if old.heap and new.heap else ():
        if earlier and later:
            before.counterparts[later.path], after.counterparts[earlier.path] = earlier, later
    return before, after


def _builds(old: set[Frame], new: set[Frame]) -> Builds:
    was_named, is_named = (
        {(frame.build_id, frame.offset): bool(frame.function) for frame in frames if not frame.inlined}
        for frames in (old, new)
    )
    common = {build for build, _ in was_named} & {build for build, _ in is_named}
    uneven = {place[0] for place in was_named.keys() & is_named.keys() if was_named[place] != is_named[place]}
    return Builds(set(filter(None, common)), set(filter(None, uneven)))


def changed_builds(old: IndexedRun, new: IndexedRun) -> tuple[ChangedBuild, ...]:
    """The modules on both runs' stacks that are not the same build."""
    before, after = (
        {
            library_name(frame.module): (frame.module, frame.build_id)
            for frame in sorted(run.frames, key=lambda frame: frame.module or "")
            if frame.module and frame.build_id and frame.build_id not in run.builds.common
        }
        for run in (old, new)
    )
    return tuple(ChangedBuild(*before[name], *after[name]) for name in sorted(before.keys() & after.keys()))
