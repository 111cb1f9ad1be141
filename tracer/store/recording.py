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
from tracer.model import Block, Heap, Series, Snapshot
from tracer.store import limits
from tracer.store.decode import Decoder
from tracer.store.loading import BadRecording, decoding, load
from tracer.store.samples import Sample, unpack_sites, unpack_summary
from tracer.store.scans import StoredScan
from tracer.text import format_duration

# A time of day, or seconds after the attach or, if negative, before the end.
Moment = Union[datetime, float]


class Recording:
    """Held in memory: it does not follow a file that is still being written."""

    def __init__(
        self,
        path: Path,
        decoder: Decoder,
        snapshot: Snapshot,
        samples: Sequence[Sample],
        scans: Sequence[StoredScan],
    ) -> None:
        self._path, self._decoder = path, decoder
        self._snapshot = snapshot
        self._samples, self._scans = samples, scans
        self._seconds = tuple(sample.seconds for sample in samples)

    def latest(self) -> Snapshot:
        return self._snapshot

    def showing(self, snapshot: Snapshot) -> Recording:
        """The same history, with a snapshot that was filtered or named anew."""
        return Recording(self._path, self._decoder, snapshot, self._samples, self._scans)

    def with_emptied_sites(self) -> Recording:
        """They are read only on request, as there may be many and only `diff` needs them."""
        with decoding(self._path):
            return self.showing(self._snapshot._replace(emptied=self._decoder.emptied()))

    def history(self, site_id: int) -> Series:
        rows, held = self._histories
        return Series(self._seconds, array("d", held[rows.get(site_id, -1)].tobytes()))

    def resident_history(self) -> Series:
        known = [(s.seconds, s.resident_bytes) for s in self._samples if s.resident_bytes is not None]
        return Series([seconds for seconds, _ in known], [size for _, size in known])

    def blocks(self, site_id: int) -> Sequence[Block]:
        return ()

    def scans(self) -> Sequence[Heap]:
        return self._heaps

    @cached_property
    def _heaps(self) -> tuple[Heap, ...]:
        heaps, rows = [], 0
        with decoding(self._path):
            for scan in self._scans:
                heaps.append(heap := scan.heap())
                rows += len(heap.owners) + len(heap.losses)
                limits.require(rows, limits.MOST_ROWS_OF_ALL_SCANS, "owners and losses in its scans")
        return tuple(heaps)

    @cached_property
    def _histories(self) -> tuple[dict[int, int], NDArray[np.float64]]:
        """A row for each of the snapshot's sites and a last one of zeros; a column for each sample.

        A sample lists its sites by id, so a binary search finds the wanted ones. The others held nothing.
        """
        sites = self._snapshot.sites
        wanted = np.array([site.id for site in sites], np.int64)
        is_descriptor = np.array([site.stack.kind == "fd" for site in sites], bool)
        with decoding(self._path):
            limits.require(len(self._samples) * len(sites), limits.MOST_HISTORY_VALUES, "values of history")
            held = np.zeros((len(self._samples), len(sites) + 1))
            for row, sample in zip(held, self._samples):
                names = ("id", "live_bytes", "live_blocks")
                ids, sizes, blocks = unpack_sites(sample.sites, self._decoder.site_count, names).values()
                if len(ids):
                    at = np.minimum(np.searchsorted(ids, wanted), len(ids) - 1)
                    row[:-1] = np.where(is_descriptor, blocks[at], sizes[at]) * (ids[at] == wanted)
        return {site.id: row for row, site in enumerate(sites)}, held.T


def open_recording(
    path: str | os.PathLike[str], since: Moment | None = None, until: Moment | None = None
) -> Recording:
    """With a limit, rates and verdicts are judged again from the samples in range."""
    path = Path(path)
    contents = load(path)
    with decoding(path):
        decoder = Decoder(contents)
        if not decoder.samples:
            raise BadRecording(f"{path} holds no sample", "If it is being recorded, try again in a moment.")
        snapshot = decoder.last_snapshot()
        chosen = _in_range(decoder.samples, snapshot, since, until)
        if chosen[-1] is not decoder.samples[-1]:
            snapshot = _earlier(chosen[-1], decoder, snapshot)
        scans = _scans_until(snapshot, decoder)
    if len(chosen) == len(decoder.samples):
        return Recording(path, decoder, snapshot, chosen, scans)
    start = chosen[0].seconds
    if start > decoder.samples[0].seconds:  # The last two scans stay in any case: they say who grows.
        scans = [scan for scan in scans[:-2] if scan.seconds >= start] + scans[-2:]
    return _judged(Recording(path, decoder, snapshot, chosen, scans), chosen, path)


def _scans_until(snapshot: Snapshot, decoder: Decoder) -> list[StoredScan]:
    last = snapshot.heap.seconds if snapshot.heap else snapshot.seconds
    return [scan for scan in decoder.scans if scan.pid == snapshot.target.pid and scan.seconds <= last]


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
    """The snapshot as it was at that sample, with the scan that was the latest then."""
    if sample.summary is None:
        raise LeaktopError(
            "a file saved from the live view has whole figures only for its end",
            "Leave out --until. A file from `leaktop record` or `leaktop top -o` takes any range.",
        )
    summary = unpack_summary(sample.summary)
    snapshot, sites = summary.snapshot, decoder.sites_of(sample)
    checked = {}
    if summary.heap_seconds is not None and (scans := _scans_until(snapshot, decoder)):
        # The sample's own scan may have been thinned out. Then the one before it stands in.
        scan = min(scans, key=lambda each: abs(each.seconds - (summary.heap_seconds or 0)))
        if scan.seconds != summary.heap_seconds:
            snapshot = snapshot._replace(scanned=scan.seconds)
        snapshot, checked = snapshot._replace(heap=scan.heap()), scan.reachability()
    elif snapshot.scanned == last.scanned:
        checked = {site.id: site.reachability for site in last.sites if site.reachability}
    else:  # Format 1 keeps only what the last scan found.
        snapshot = snapshot._replace(scanned=None)
    return snapshot._replace(sites=[site._replace(reachability=checked.get(site.id)) for site in sites])


def _judged(recording: Recording, samples: Sequence[Sample], path: Path) -> Recording:
    from tracer.analysis.replay import judge_range

    with decoding(path):
        summaries = [unpack_summary(sample.summary).snapshot for sample in samples if sample.summary]
    memories = [(each.seconds, each.memory) for each in summaries if each.memory]
    start = samples[0].seconds
    snapshot = judge_range(recording.latest(), recording.history, start, recording.scans(), memories)
    covered = filters.TIME_RANGE(start=format_duration(start), end=format_duration(snapshot.seconds))
    return recording.showing(snapshot._replace(blind_spots=(*snapshot.blind_spots, covered)))
