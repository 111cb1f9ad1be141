"""Records a run while it goes on."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from tracer.files.places import CannotWrite
from tracer.model import Heap, Site, Snapshot, Source
from tracer.pace import Pace
from tracer.series import surplus
from tracer.store.file import RecordingFile
from tracer.store.samples import Sample, past_samples, take_sample
from tracer.store.scans import StoredScan, pack_scan
from tracer.store.tables import FEWEST_KEPT, MOST_SAMPLES, Tables

COMMIT_INTERVAL = 7.5  # with a snapshot a second and a slow disk, a kill still loses under 10 s
_SAMPLES_OF_A_SHORT_RUN = 60  # until samples are a commit apart
_MOST_WAITING = 64  # samples, and scans, kept in memory while the file cannot be written
_MOST_WAITING_BYTES = 4_000_000  # of each; beyond that they are thinned, as in the file


class Writer:
    """Writes on a thread of its own, so that a slow disk never holds up the caller.

    While writing fails, `problem` says why; samples wait in memory and are written when it works again.
    """

    def __init__(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        self._file = RecordingFile(path, overwrite)
        self._tables = Tables(self._file)
        self.problem: str | None = None
        self._waiting: dict[float, Sample] = {}
        self._waiting_scans: dict[float, StoredScan] = {}
        self._with_new_scans: list[Snapshot] = []  # Only the caller's thread touches this and the next.
        self._heap: Heap | None = None
        self._waiting_sites: dict[int, Site] = {}
        self._seconds, self._committed = 0.0, -math.inf  # of the run
        self._sampling = Pace(shortest=lambda age: age / _SAMPLES_OF_A_SHORT_RUN, clock=lambda: self._seconds)
        self._unsaved: Snapshot | None = None
        self._saved: Snapshot | None = None
        self._job: Future[None] | None = None
        self._thread = ThreadPoolExecutor(1, "recording")

    def add_past(self, source: Source, snapshot: Snapshot) -> None:
        """Begin with the history that led up to `snapshot`."""
        self._waiting = {each.seconds: each for each in past_samples(source, snapshot, MOST_SAMPLES - 1)}
        for heap in source.scans():
            if heap.seconds <= snapshot.seconds:
                self._waiting_scans[heap.seconds] = pack_scan(heap, snapshot.target.pid)

    def _note(self, snapshot: Snapshot) -> None:
        """Most snapshots are skipped, but no scan may be."""
        self._unsaved = snapshot
        if snapshot.heap and snapshot.heap != self._heap:
            self._heap = snapshot.heap
            self._with_new_scans = [*self._with_new_scans[1 - _MOST_WAITING :], snapshot]

    def _take_new_scans(self) -> list[Snapshot]:
        taken, self._with_new_scans = self._with_new_scans, []
        return taken

    def add(self, snapshot: Snapshot) -> None:
        """Takes a sample of it if one is due and the last write has ended, and commits now and then.

        A young run commits whenever its age has doubled, so that a short one soon has something on disk.
        """
        self._note(snapshot)
        if self._job and not self._job.done():
            return
        self.wait()
        commit = snapshot.seconds - self._committed >= min(COMMIT_INTERVAL, snapshot.seconds / 2)
        self._seconds = snapshot.seconds
        if commit or self._sampling.due:
            self._job = self._thread.submit(self._record, snapshot, self._take_new_scans(), commit)

    def wait(self) -> None:
        """Return once the writing that is under way has ended."""
        job, self._job = self._job, None
        if job:
            job.result()

    def close(self, last: Snapshot | None = None) -> None:
        """If `problem` is set afterwards, the file lacks the end of the run."""
        self.wait()
        last = last or self._unsaved
        if last and last is not self._saved:
            self._note(last)
            self._record(last, self._take_new_scans(), commit=True)
        self._thread.shutdown()
        self._file.close()

    def discard(self) -> None:
        """Remove the file. One that was to be overwritten stays, if nothing has been recorded."""
        self._thread.shutdown()
        self._file.discard()

    def _record(self, snapshot: Snapshot, with_new_scans: Iterable[Snapshot], commit: bool) -> None:
        for each in with_new_scans:
            if each.heap:
                self._waiting_scans[each.heap.seconds] = pack_scan(each.heap, each.target.pid, each.sites)
        with self._sampling.working():
            self._waiting[snapshot.seconds] = take_sample(snapshot)
            self._waiting_sites.update({site.id: site for site in snapshot.sites})
        if commit:
            self._committed = snapshot.seconds
            self._commit(snapshot)

    def _commit(self, snapshot: Snapshot) -> None:
        samples, scans = list(self._waiting.values()), list(self._waiting_scans.values())
        try:
            self._tables.write(samples, scans, self._waiting_sites.values(), snapshot)
        except CannotWrite as error:
            self.problem = str(error)
            for seconds in _too_many({sample.seconds: sample.size for sample in samples}):
                del self._waiting[seconds]
            for seconds in _too_many({scan.seconds: len(scan.result) for scan in scans}):
                del self._waiting_scans[seconds]
        else:
            self.problem, self._saved = None, snapshot
            self._waiting.clear()
            self._waiting_scans.clear()
            self._waiting_sites.clear()


def _too_many(sizes: dict[float, int]) -> Iterable[float]:
    return surplus(sizes, _MOST_WAITING, _MOST_WAITING_BYTES, FEWEST_KEPT)


def save(source: Source, path: str | os.PathLike[str], overwrite: bool = False) -> None:
    """Write a run as it stands, with the history that its source has kept."""
    snapshot = source.latest()
    writer = Writer(path, overwrite)
    writer.add_past(source, snapshot)
    writer.add(snapshot)
    writer.wait()
    if writer.problem:
        writer.discard()
        raise CannotWrite(writer.problem)
    writer.close()
