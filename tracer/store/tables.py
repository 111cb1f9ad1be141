"""Puts samples and the latest snapshot into a recording, one transaction at a time."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from tracer.model import Frame, Site, Snapshot, Stack
from tracer.store import schema
from tracer.store.samples import Sample, as_json, surplus

MOST_SAMPLES = 600
MOST_SAMPLE_BYTES = 24_000_000
_MOST_PARAMETERS = 999  # of one statement, before SQLite 3.32
_LOCK_PATIENCE = 2.0  # seconds to wait for a reader

# sqlite3 would store these as blobs.
for _number in (np.bool_, np.int32, np.int64, np.uint32, np.uint64, np.float32):
    sqlite3.register_adapter(_number, _number.item)


class Tables:
    """Used by one thread at a time. After a failed write, the file and this object are as before it."""

    def __init__(self, path: Path) -> None:
        self._database = _connect(path)
        self._frame_ids: dict[Frame, int] = {}
        self._stacks: dict[int, Stack] = {}
        self._sample_sizes: dict[float, int] = {}
        try:
            schema.migrate(self._database, 0)
        except sqlite3.Error:
            self._database.close()
            raise

    def close(self) -> None:
        self._database.close()

    def move(self, old: Path, new: Path) -> None:
        schema.journal_of(new).unlink(missing_ok=True)  # the replaced file's: it would be played into this
        old.replace(new)
        self._database.close()
        self._database = _connect(new)

    def write(self, samples: Sequence[Sample], sites: Iterable[Site], latest: Snapshot) -> None:
        """`sites` covers the samples, and `latest` is what the last of them was taken from."""
        known_frames = len(self._frame_ids)
        changed = [site for site in sites if self._stacks.get(site.id) is not site.stack]
        try:
            with self._database:
                self._database.execute("BEGIN IMMEDIATE")
                self._insert("sites", map(self._site_row, changed))
                self._replace_latest(latest)
                new_frames = islice(self._frame_ids.items(), known_frames, None)
                self._insert("frames", (_frame_row(number, frame) for frame, number in new_frames))
                sizes = self._add_samples(samples)
        except Exception:
            self._database.rollback()  # before Python 3.10, `with` does not if the commit fails
            while len(self._frame_ids) > known_frames:
                self._frame_ids.popitem()
            raise
        self._stacks.update((site.id, site.stack) for site in changed)
        self._sample_sizes = sizes

    def _site_row(self, site: Site) -> tuple[Any, ...]:
        stack = site.stack
        frames = self._frame_list(stack.frames)
        return site.id, stack.kind, stack.allocator, frames, stack.complete, stack.lead, site.pid

    def _frame_list(self, frames: Sequence[Frame]) -> str:
        ids = self._frame_ids
        return _id_list([ids.setdefault(frame, len(ids)) for frame in frames])

    def _replace_latest(self, latest: Snapshot) -> None:
        self._database.execute("DELETE FROM totals")
        self._database.execute("DELETE FROM findings")
        self._insert("totals", (_totals_row(rank, site) for rank, site in enumerate(latest.sites)))
        self._insert(
            "findings",
            (
                (rank, self._frame_list(found.frames), _id_list([s.id for s in found.sites]), *found[2:9])
                for rank, found in enumerate(latest.findings)
            ),
        )

    def _add_samples(self, samples: Sequence[Sample]) -> dict[float, int]:
        sizes = {**self._sample_sizes, **{sample.seconds: sample.size for sample in samples}}
        for seconds in surplus(sizes, MOST_SAMPLES, MOST_SAMPLE_BYTES):
            self._database.execute("DELETE FROM samples WHERE seconds = ?", (seconds,))
            del sizes[seconds]
        self._insert("samples", (sample for sample in samples if sample.seconds in sizes))
        return sizes

    def _insert(self, table: str, rows: Iterable[Sequence[Any]]) -> None:
        """Many rows a statement: executemany gives up the interpreter's lock for each one."""
        rows = iter(rows)
        for first in rows:
            batch = [first, *islice(rows, _MOST_PARAMETERS // len(first) - 1)]
            values = ",".join([f"({','.join('?' * len(first))})"] * len(batch))
            self._database.execute(f"REPLACE INTO {table} VALUES {values}", list(chain.from_iterable(batch)))


def _connect(path: Path) -> sqlite3.Connection:
    """With a rollback journal, not a write-ahead log, all is in the one file and readers write nothing."""
    database = sqlite3.connect(path, timeout=_LOCK_PATIENCE, isolation_level=None, check_same_thread=False)
    database.execute("PRAGMA cache_spill = OFF")  # so that the file changes only during the commit itself
    database.execute("PRAGMA secure_delete = OFF")
    return database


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
