"""Changes to a recorded snapshot that a reader may ask for."""

from __future__ import annotations

from collections.abc import Sequence

from tracer.analysis.findings import with_sites
from tracer.blind_spots import BlindSpot, filters, names
from tracer.model import Snapshot


def renamed(snapshot: Snapshot, debug_directories: Sequence[str]) -> Snapshot:
    """With the names and lines that this machine's debug files add."""
    from tracer.symbols.rename import rename

    renaming = rename({frame for site in snapshot.sites for frame in site.stack.frames}, debug_directories)
    sites = [site._replace(stack=renaming.stack(site.stack)) for site in snapshot.sites]
    spots = list(renaming.blind_spots)
    if sites == list(snapshot.sites):
        spots.append(names.DEBUG_DIR_UNUSED(directories=", ".join(debug_directories)))
    return _with_spots(with_sites(snapshot, sites), spots)


def through_module(snapshot: Snapshot, text: str) -> Snapshot:
    sites = [site for site in snapshot.sites if site.stack.passes_through(text)]
    return _with_spots(
        with_sites(snapshot, sites, keep_siteless=False),
        [] if sites else [filters.MODULE_FILTER_EMPTY(text=text)],
    )


def _with_spots(snapshot: Snapshot, blind_spots: list[BlindSpot]) -> Snapshot:
    return snapshot._replace(blind_spots=tuple(dict.fromkeys([*snapshot.blind_spots, *blind_spots])))
