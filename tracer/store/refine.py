"""Changes to recorded snapshots that a reader may ask for.

`diff` passes both of its runs at once, since a debug file or a filter that fits only one of them is no
mistake.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence

from tracer.analysis.findings import with_sites
from tracer.blind_spots import BlindSpot, filters, names
from tracer.model import Filters, Frame, Site, Snapshot


def _all_sites(snapshot: Snapshot) -> list[Site]:
    return [*snapshot.sites, *(snapshot.emptied or ())]


def renamed(snapshots: Sequence[Snapshot], debug_directories: Sequence[str]) -> list[Snapshot]:
    """With the names and lines that this machine's debug files add."""
    from tracer.symbols.rename import rename

    frames = {frame for each in snapshots for site in _all_sites(each) for frame in site.stack.frames}
    renaming = rename(frames, debug_directories)

    def named(sites: Iterable[Site]) -> list[Site]:
        return [site._replace(stack=renaming.stack(site.stack)) for site in sites]

    spots = [*renaming.blind_spots, *_other_builds(frames, renaming.offered, debug_directories)]
    if not spots and all(named(each.sites) == list(each.sites) for each in snapshots):
        spots.append(names.DEBUG_DIR_UNUSED(directories=", ".join(debug_directories)))
    return [
        _with(with_sites(each, named(each.sites)), each.emptied and named(each.emptied), spots)
        for each in snapshots
    ]


def _other_builds(
    frames: Iterable[Frame], offered: Mapping[str | None, Sequence[str]], places: Sequence[str]
) -> list[BlindSpot]:
    """Files that do not fit, though their name or being given alone says that they were meant to."""
    recorded = {frame.build_id: os.path.basename(frame.module or "") for frame in frames if frame.build_id}
    lacking = {frame.build_id for frame in frames if frame.build_id and not frame.line} - offered.keys()
    given_alone = set(map(os.path.abspath, places))
    strangers = [(path, build) for build, paths in offered.items() if build not in recorded for path in paths]
    spots = []
    for path, build_id in strangers:
        meant = {each for each in lacking if recorded[each] == os.path.basename(path).removesuffix(".debug")}
        if not meant and path in given_alone:
            meant = lacking
        if meant:
            wanted = ", ".join(sorted(f"{each} for {recorded[each]}" for each in meant))
            found = build_id or "missing"
            spots.append(names.DEBUG_FILE_OF_ANOTHER_BUILD(file=path, offered=found, recorded=wanted))
    return spots


def through_module(snapshots: Sequence[Snapshot], text: str) -> list[Snapshot]:
    def passing(sites: Iterable[Site]) -> list[Site]:
        return [site for site in sites if site.stack.passes_through(text)]

    is_known = any(passing(_all_sites(each)) for each in snapshots)
    spots = [] if is_known else [filters.MODULE_FILTER_EMPTY(text=text)]
    return [
        _with(
            with_sites(each, passing(each.sites), keep_siteless=False),
            each.emptied and passing(each.emptied),
            spots,
        )
        for each in snapshots
    ]


def noting(snapshot: Snapshot, added: Filters) -> Snapshot:
    """With the reader's filters beside those of the recording."""
    if not any(added):
        return snapshot
    both = zip(snapshot.filters or Filters(), added)
    return snapshot._replace(filters=Filters(*(tuple(dict.fromkeys(old + new)) for old, new in both)))


def _with(snapshot: Snapshot, emptied: Sequence[Site] | None, blind_spots: Sequence[BlindSpot]) -> Snapshot:
    spots = tuple(dict.fromkeys([*snapshot.blind_spots, *blind_spots]))
    return snapshot._replace(emptied=emptied, blind_spots=spots)
