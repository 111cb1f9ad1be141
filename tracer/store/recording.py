"""A recorded run, as a source for the views."""

from __future__ import annotations

import os
from array import array
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Union

import numpy as np
from numpy.typing import NDArray

from tracer.blind_spots import filters
from tracer.errors import LeaktopError
from tracer.model import Block, Series, Snapshot
from tracer.store.decode import Decoder
from tracer.store.loading import BadRecording, decoding, load
from tracer.store.samples import Sample, unpack_sites, unpack_summary
from tracer.text import format_duration

# A time of day, or seconds after the attach or, if negative, before the end.
Moment = Union[datetime, float]


class Recording:
    """Held in memory: it does not follow a file that is still being written."""

    def __init__(self, path: Path, snapshot: Snapshot, samples: Sequence[Sample]) -> None:
        self._path = path
        self._snapshot = snapshot
        self._samples = samples
        self._seconds = tuple(sample.seconds for sample in samples)

    def latest(self) -> Snapshot:
        return self._snapshot

    def showing(self, snapshot: Snapshot) -> Recording:
        """The same history, with a snapshot that was filtered or named anew."""
        return Recording(self._path, snapshot, self._samples)

    def history(self, site_id: int) -> Series:
        rows, held = self._histories
        return Series(self._seconds, array("d", held[rows.get(site_id, -1)].tobytes()))

    def resident_history(self) -> Series:
        known = [(s.seconds, s.resident_bytes) for s in self._samples if s.resident_bytes is not None]
        return Series([seconds for seconds, _ in known], [size for _, size in known])

    def blocks(self, site_id: int) -> Sequence[Block]:
        return ()

    @cached_property
    def _histories(self) -> tuple[dict[int, int], NDArray[np.float64]]:
        """A row for each of the snapshot's sites and a last one of zeros; a column for each sample."""
        sites = self._snapshot.sites
        wanted = np.array([site.id for site in sites], np.int64)
        counted = np.array([site.stack.kind == "fd" for site in sites], bool)
        held = np.zeros((len(self._samples), len(sites) + 1))
        with decoding(self._path):
            for row, sample in zip(held, self._samples):
                ids, sizes, blocks = unpack_sites(sample.sites, "id", "live_bytes", "live_blocks")
                if len(ids):
                    at = np.minimum(np.searchsorted(ids, wanted), len(ids) - 1)
                    row[:-1] = np.where(counted, blocks[at], sizes[at]) * (ids[at] == wanted)
        return {site.id: row for row, site in enumerate(sites)}, held.T


def open_recording(
    path: str | os.PathLike[str], since: Moment | None = None, until: Moment | None = None
) -> Recording:
    """With a limit, rates and verdicts are judged again from the samples in range."""
    path = Path(path)
    rows = load(path)
    if not rows.samples:
        raise BadRecording(f"{path} holds no sample", "If it is being recorded, try again in a moment.")
    with decoding(path):
        samples = [Sample(*row) for row in rows.samples]
        decoder = Decoder(rows)
        snapshot = decoder.last_snapshot()
        chosen = _in_range(samples, snapshot, since, until)
        if len(chosen) == len(samples):
            return Recording(path, snapshot, samples)
        if chosen[-1] is not samples[-1]:
            snapshot = _earlier(chosen[-1], decoder, snapshot)
    return _judged(Recording(path, snapshot, chosen), chosen[0].seconds)


def _in_range(
    samples: list[Sample], last: Snapshot, since: Moment | None, until: Moment | None
) -> list[Sample]:
    def seconds(moment: Moment) -> float:
        if isinstance(moment, datetime):
            return moment.timestamp() - last.started
        return moment if moment >= 0 else last.seconds + moment

    start = 0 if since is None else seconds(since)
    end = last.seconds if until is None else seconds(until)
    chosen = [sample for sample in samples if start <= sample.seconds <= end]
    if len(chosen) < min(2, len(samples)):
        began, ended = (datetime.fromtimestamp(last.started + offset) for offset in (0, last.seconds))
        raise LeaktopError(
            f"the recording has {'only one sample' if chosen else 'no sample'} in that range",
            f"Widen it. The run took {format_duration(last.seconds)}, from {began:%F %T} to {ended:%F %T}.",
        )
    return chosen


def _earlier(sample: Sample, decoder: Decoder, last: Snapshot) -> Snapshot:
    if sample.summary is None:
        raise LeaktopError(
            "a file saved from the live view has whole figures only for its end",
            "Leave out --until. A file from `leaktop record` or `leaktop top -o` takes any range.",
        )
    snapshot = unpack_summary(sample.summary)
    sites = decoder.sites_of(sample)
    if snapshot.scanned != last.scanned:  # only the last scan's results are kept
        return snapshot._replace(sites=sites, scanned=None)
    scans = {site.id: site.reachability for site in last.sites}
    return snapshot._replace(sites=[site._replace(reachability=scans.get(site.id)) for site in sites])


def _judged(recording: Recording, start: float) -> Recording:
    from tracer.analysis.findings import rates_by_module
    from tracer.analysis.replay import judge_range

    snapshot = recording.latest()
    sites, findings = judge_range(snapshot.sites, recording.history, start, snapshot.seconds)
    limits = filters.TIME_RANGE(start=format_duration(start), end=format_duration(snapshot.seconds))
    return recording.showing(
        snapshot._replace(
            sites=sites,
            findings=findings,
            blind_spots=(*snapshot.blind_spots, limits),
            growth=snapshot.growth
            and snapshot.growth._replace(by_module=rates_by_module(sites), advice=None),
            smallest_leak=None,
        )
    )
