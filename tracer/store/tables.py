"""Puts samples and the latest snapshot into a recording, one transaction at a time."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from tracer.model import Frame, Site, Snapshot, Stack
from tracer.store.file import RecordingFile
from tracer.store.samples import Sample, as_json, surplus

MOST_SAMPLES = 600
MOST_SAMPLE_BYTES = 24_000_000
_MOST_PARAMETERS = 999  # of one statement, before SQLite 3.32

# sqlite3 would store these as blobs.
for _number in (np.bool_, np.int32, np.int64, np.uint32, np.uint64, np.float32):
    sqlite3.register_adapter(_number, _number.item)


class Tables:
    """Used by one thread at a time. After a failed write, the file and this object are as before it."""

    def __init__(self, file: RecordingFile) -> None:
        self._file = file
        self._frame_ids: dict[Frame, int] = {}
        self._stored_frames = 0
        self._stacks: dict[int, Stack] = {}

    def write(self, samples: Sequence[Sample], sites: Iterable[Site], latest: Snapshot) -> None:
        """`sites` covers the samples, and `latest` is what the last of them was taken from."""
        changed = [site for site in sites if self._stacks.get(site.id) is not site.stack]

        def change(database: sqlite3.Connection) -> None:
            _insert(database, "sites", map(self._site_row, changed))
            self._replace_latest(database, latest)
            new_frames = islice(self._frame_ids.items(), self._stored_frames, None)
            _insert(database, "frames", (_frame_row(number, frame) for frame, number in new_frames))
            _add_samples(database, samples)

        try:
            self._file.commit(change)
        except Exception:
            while len(self._frame_ids) > self._stored_frames:  # One of them may be what cannot be stored.
                self._frame_ids.popitem()
            raise
        self._stored_frames = len(self._frame_ids)
        self._stacks.update((site.id, site.stack) for site in changed)

    def _site_row(self, site: Site) -> tuple[Any, ...]:
        stack = site.stack
        frames = self._frame_list(stack.frames)
        return site.id, stack.kind, stack.allocator, frames, stack.complete, stack.lead, site.pid

    def _frame_list(self, frames: Sequence[Frame]) -> str:
        ids = self._frame_ids
        return _id_list([ids.setdefault(frame, len(ids)) for frame in frames])

    def _replace_latest(self, database: sqlite3.Connection, latest: Snapshot) -> None:
        database.execute("DELETE FROM totals")
        database.execute("DELETE FROM findings")
        _insert(database, "totals", (_totals_row(rank, site) for rank, site in enumerate(latest.sites)))
        _insert(
            database,
            "findings",
            (
                (rank, self._frame_list(found.frames), _id_list([s.id for s in found.sites]), *found[2:9])
                for rank, found in enumerate(latest.findings)
            ),
        )


def _add_samples(database: sqlite3.Connection, samples: Sequence[Sample]) -> None:
    stored = "SELECT seconds, length(sites) + ifnull(length(summary), 0) FROM samples ORDER BY seconds"
    sizes = dict(database.execute(stored)) | {sample.seconds: sample.size for sample in samples}
    for seconds in surplus(sizes, MOST_SAMPLES, MOST_SAMPLE_BYTES):
        database.execute("DELETE FROM samples WHERE seconds = ?", (seconds,))
        del sizes[seconds]
    _insert(database, "samples", (sample for sample in samples if sample.seconds in sizes))


def _insert(database: sqlite3.Connection, table: str, rows: Iterable[Sequence[Any]]) -> None:
    """Many rows a statement: executemany gives up the interpreter's lock for each one."""
    rows = iter(rows)
    for first in rows:
        batch = [first, *islice(rows, _MOST_PARAMETERS // len(first) - 1)]
        values = ",".join([f"({','.join('?' * len(first))})"] * len(batch))
        database.execute(f"REPLACE INTO {table} VALUES {values}", list(chain.from_iterable(batch)))


def _id_list(ids: list[int]) -> str:
    return f"[{','.join(map(str, ids))}]"


def _frame_row(number: int, frame: Frame) -> tuple[Any, ...]:
    offset = frame.offset
    if offset is not None and offset >= 1 << 63:  # SQLite's integers are signed
        offset -= 1 << 64
    return (number, frame.function, frame.module, offset, *frame[3:9])


def _totals_row(rank: int, site: Site) -> tuple[Any, ...]:
    reachability = site.reachability and json.dumps(as_json(site.reachability), default=int)
    refers_to = json.dumps(site.refers_to, default=int) if site.refers_to else None
    return (rank, site.id, *site[2:13], reachability, refers_to)
