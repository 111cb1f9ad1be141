"""Puts samples, scans and the latest snapshot into a recording, one transaction at a time."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from operator import attrgetter

from tracer.model import Finding, Frame, Site, Snapshot, Stack
from tracer.series import surplus
from tracer.store.file import RecordingFile
from tracer.store.rows import columns_of, insert
from tracer.store.samples import Sample
from tracer.store.scans import StoredScan

# A chart of the whole run has a point for about every second pixel, and the file can still be mailed.
MOST_SAMPLES, MOST_SAMPLE_BYTES = 600, 24_000_000
# Any third of a run still has the dozen scans that a verdict needs.
MOST_SCANS, MOST_SCAN_BYTES = 120, 6_000_000
FEWEST_KEPT = 32  # of either, whatever their size


class Tables:
    """Used by one thread at a time. After a failed write, the file and this object are as before it."""

    def __init__(self, file: RecordingFile) -> None:
        self._file = file
        self._frame_ids: dict[Frame, int] = {}
        self._stored_frames = 0
        self._stacks: dict[int, Stack] = {}

    def write(
        self, samples: Sequence[Sample], scans: Sequence[StoredScan], sites: Iterable[Site], latest: Snapshot
    ) -> None:
        """`sites` covers the samples, and `latest` is what the last of them was taken from."""
        changed = [
            site for site in chain(sites, latest.emptied or ()) if self._stacks.get(site.id) is not site.stack
        ]

        def change(database: sqlite3.Connection) -> None:
            self._add_stacks(database, changed)
            self._replace_latest(database, latest)
            self._add_frames(database)
            _add_samples(database, samples)
            _add_scans(database, scans, latest)

        try:
            self._file.commit(change)
        except Exception:
            while len(self._frame_ids) > self._stored_frames:  # One of them may be what cannot be stored.
                self._frame_ids.popitem()
            raise
        self._stored_frames = len(self._frame_ids)
        self._stacks.update((site.id, site.stack) for site in changed)

    def _frame_list(self, frames: Sequence[Frame]) -> str:
        ids = self._frame_ids
        return _id_list(ids.setdefault(frame, len(ids)) for frame in frames)

    def _add_stacks(self, database: sqlite3.Connection, sites: Sequence[Site]) -> None:
        columns = columns_of(Stack, [site.stack for site in sites], but=["frames"])
        columns["id"] = [site.id for site in sites]
        columns["pid"] = [site.pid for site in sites]
        columns["frames"] = [self._frame_list(site.stack.frames) for site in sites]
        insert(database, "sites", columns)

    def _add_frames(self, database: sqlite3.Connection) -> None:
        frames = list(islice(self._frame_ids, self._stored_frames, None))
        columns = columns_of(Frame, frames)
        columns["id"] = range(self._stored_frames, len(self._frame_ids))
        columns["offset"] = [_signed(frame.offset) for frame in frames]
        insert(database, "frames", columns)

    def _replace_latest(self, database: sqlite3.Connection, latest: Snapshot) -> None:
        for table in ("totals", "findings", "emptied"):
            database.execute(f"DELETE FROM {table}")
        sites, findings, emptied = list(latest.sites), list(latest.findings), latest.emptied or ()

        columns = columns_of(Site, sites, but=["id", "stack", "pid", "peak"])
        columns["rank"] = range(len(sites))
        columns["site"] = [site.id for site in sites]
        insert(database, "totals", columns)

        columns = columns_of(Finding, findings, but=["frames", "sites"])
        columns["rank"] = range(len(findings))
        columns["frames"] = [self._frame_list(finding.frames) for finding in findings]
        columns["sites"] = [_id_list(site.id for site in finding.sites) for finding in findings]
        insert(database, "findings", columns)

        columns = {
            name: list(map(attrgetter(name), emptied)) for name in ("allocated_blocks", "exact", "peak")
        }
        insert(database, "emptied", {"site": [site.id for site in emptied], **columns})


def _add_samples(database: sqlite3.Connection, samples: Sequence[Sample]) -> None:
    stored = database.execute("SELECT seconds, length(sites) + ifnull(length(summary), 0) FROM samples")
    sizes = dict(stored) | {sample.seconds: sample.size for sample in samples}
    dropped = surplus(dict(sorted(sizes.items())), MOST_SAMPLES, MOST_SAMPLE_BYTES, FEWEST_KEPT)
    _exchange(database, "samples", samples, set(dropped))


def _add_scans(database: sqlite3.Connection, scans: Sequence[StoredScan], latest: Snapshot) -> None:
    stored = database.execute("SELECT seconds, length(result) FROM scans")
    sizes = dict(stored) | {scan.seconds: len(scan.result) for scan in scans}
    dropped = set(surplus(dict(sorted(sizes.items())), MOST_SCANS, MOST_SCAN_BYTES, FEWEST_KEPT))
    _exchange(database, "scans", scans, dropped - {latest.heap.seconds} if latest.heap else dropped)


def _exchange(
    database: sqlite3.Connection, table: str, new: Sequence[Sample | StoredScan], dropped: set[float]
) -> None:
    """The old rows go first, so that the new ones can take their room."""
    database.executemany(f"DELETE FROM {table} WHERE seconds = ?", [(seconds,) for seconds in dropped])
    if kept := [row for row in new if row.seconds not in dropped]:
        insert(database, table, dict(zip(kept[0]._fields, zip(*kept))))


def _id_list(ids: Iterable[int]) -> str:
    return f"[{','.join(map(str, ids))}]"


def _signed(offset: int | None) -> int | None:
    """SQLite has no unsigned integers."""
    return offset - (1 << 64) if offset is not None and offset >= 1 << 63 else offset
