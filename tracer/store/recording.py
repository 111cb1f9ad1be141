"""A recorded run, as a source for the views."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from tracer.model import Block, Finding, Frame, Kind, Reachability, Series, Site, Snapshot, Stack
from tracer.store.loading import BadRecording, Rows, decoding, load
from tracer.store.samples import VERDICTS, Sample, from_json, unpack_sites, unpack_summary


class Recording:
    """Held in memory: it does not follow a file that is still being written."""

    def __init__(self, path: Path, snapshot: Snapshot, samples: Sequence[Sample]) -> None:
        self._path = path
        self._snapshot = snapshot
        self._samples = samples

    def latest(self) -> Snapshot:
        return self._snapshot

    def showing(self, snapshot: Snapshot) -> Recording:
        """The same history, with a snapshot that was filtered or named anew."""
        return Recording(self._path, snapshot, self._samples)

    def history(self, site_id: int) -> Series:
        rows, values = self._histories
        held = values[rows[site_id]].tolist() if site_id in rows else [0.0] * len(self._samples)
        return Series(self._seconds, held)

    def resident_history(self) -> Series:
        known = [(s.seconds, s.resident_bytes) for s in self._samples if s.resident_bytes is not None]
        return Series([seconds for seconds, _ in known], [size for _, size in known])

    def blocks(self, site_id: int) -> Sequence[Block]:
        return ()

    @cached_property
    def _seconds(self) -> Sequence[float]:
        return tuple(sample.seconds for sample in self._samples)

    @cached_property
    def _histories(self) -> tuple[dict[int, int], NDArray[np.float64]]:
        sites = self._snapshot.sites
        with decoding(self._path):
            held, blocks = _over_time(self._samples, sites, "live_bytes", "live_blocks")
        descriptors = np.array([site.stack.kind == "fd" for site in sites], bool)
        held[:, descriptors] = blocks[:, descriptors]
        return {site.id: row for row, site in enumerate(sites)}, held.T


def open_recording(
    path: str | os.PathLike[str], since: float | datetime | None = None, until: float | datetime | None = None
) -> Recording:
    """A limit is a time of day, or seconds after the attach, or, if negative, seconds before the end."""
    path = Path(path)
    rows = load(path)
    if not rows.samples:
        raise BadRecording(f"{path} holds no sample", "If it is being recorded, try again in a moment.")
    with decoding(path):
        samples = [Sample(*row) for row in rows.samples]
        frames = {row[0]: _frame(*row[1:]) for row in rows.frames}
        stacks = {row[0]: (_stack(frames, *row[1:6]), row[6]) for row in rows.sites}
        snapshot = _last_snapshot(rows, frames, stacks)
    return Recording(path, snapshot, samples)


def _frame(function: str | None, module: str | None, offset: int | None, *rest: Any) -> Frame:
    file, line, language, inlined, build_id, symbol = rest
    offset = None if offset is None else offset % (1 << 64)
    return Frame(function, module, offset, file, line, language, bool(inlined), build_id, symbol)


def _stack(frames: dict[int, Frame], kind: Kind, allocator: str, ids: str, complete: int, lead: int) -> Stack:
    listed = _look_up(frames, ids)
    if not 0 <= lead <= len(listed):
        raise ValueError("a stack is led by a frame that it lacks")
    return Stack(_one_of(get_args(Kind), kind), allocator, listed, bool(complete), lead)


def _look_up(table: dict[int, Any], ids: str) -> tuple[Any, ...]:
    return tuple(map(table.__getitem__, json.loads(ids)))


def _one_of(words: Sequence[Any], word: str) -> Any:
    if word not in words:
        raise ValueError(f"{word!r} is not one of {', '.join(words)}")
    return word


def _last_snapshot(
    rows: Rows, frames: dict[int, Frame], stacks: dict[int, tuple[Stack, int | None]]
) -> Snapshot:
    sites = {}
    for _, number, *figures, reachability, refers_to in rows.totals:
        stack, pid = stacks[number]
        site = Site(number, stack, *figures)
        sites[number] = _with_rates(site)._replace(
            exact=bool(site.exact),
            bytes_error=site.bytes_error or 0.0,
            reachability=from_json(Reachability, json.loads(reachability)) if reachability else None,
            refers_to=tuple(map(tuple, json.loads(refers_to))) if refers_to else (),
            pid=pid,
        )
    findings = [
        _with_rates(Finding(_look_up(frames, code), _look_up(sites, members), *figures))
        for _, code, members, *figures in rows.findings
    ]
    return unpack_summary(rows.samples[-1][2])._replace(sites=list(sites.values()), findings=findings)


def _with_rates(judged: Any) -> Any:
    """SQLite stores NaN as NULL."""
    _one_of(VERDICTS, judged.verdict)
    names = ("bytes_per_second", "rate_error", "blocks_per_second")
    missing = {name: math.nan for name in names if getattr(judged, name) is None}
    return judged._replace(**missing) if missing else judged


def _over_time(samples: Sequence[Sample], sites: Sequence[Site], *names: str) -> list[NDArray[np.float64]]:
    """For each name, a row a sample and a column a site. A site that a sample lacks held nothing."""
    wanted = np.array([site.id for site in sites], np.int64)
    tables = [np.zeros((len(samples), len(sites))) for _ in names]
    for row, sample in enumerate(samples):
        ids, *columns = unpack_sites(sample.sites, "id", *names)
        if len(ids):
            places = np.minimum(np.searchsorted(ids, wanted), len(ids) - 1)
            present = ids[places] == wanted
            for table, values in zip(tables, columns):
                table[row] = values[places] * present
    return tables
