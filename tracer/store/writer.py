"""Records a run while it goes on."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from tracer.files.places import CannotWrite
from tracer.model import Site, Snapshot, Source
from tracer.store.file import RecordingFile
from tracer.store.samples import Sample, past_samples, surplus, take_sample
from tracer.store.tables import MOST_SAMPLES, Tables

COMMIT_INTERVAL = 7.5  # with a snapshot a second and a slow disk, a kill still loses under 10 s
_SAMPLES_OF_A_SHORT_RUN = 60  # until samples are a commit apart
_SITES_A_SECOND = 500  # that samples between commits may cost
_MOST_WAITING = 64  # samples kept in memory while the file cannot be written
_MOST_WAITING_BYTES = 4_000_000


class Writer:
    """Writes on a thread of its own, so that a slow disk never holds up the caller.

    While writing fails, `problem` says why; samples wait in memory and are written when it works again.
    """

    def __init__(
        self, path: str | os.PathLike[str], overwrite: bool = False, past: Iterable[Sample] = ()
    ) -> None:
        self._file = RecordingFile(path, overwrite)
        self._tables = Tables(self._file)
        self.problem: str | None = None
        self._waiting = {sample.seconds: sample for sample in past}
        self._waiting_sites: dict[int, Site] = {}
        self._sampled = self._committed = -math.inf
        self._unsaved: Snapshot | None = None
        self._saved: Snapshot | None = None
        self._job: Future[None] | None = None
        self._thread = ThreadPoolExecutor(1, "recording")

    def add(self, snapshot: Snapshot) -> None:
        self._unsaved = snapshot
        if self._job and not self._job.done():
            return
        self.wait()
        commit = snapshot.seconds - self._committed >= min(COMMIT_INTERVAL, snapshot.seconds / 2)
        spacing = max(snapshot.seconds / _SAMPLES_OF_A_SHORT_RUN, len(snapshot.sites) / _SITES_A_SECOND)
        if commit or snapshot.seconds - self._sampled >= spacing:
            self._job = self._thread.submit(self._record, snapshot, commit)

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
            self._record(last, commit=True)
        self._thread.shutdown()
        self._file.close()

    def discard(self) -> None:
        """Remove the file. One that was to be overwritten stays, if nothing has been recorded."""
        self._thread.shutdown()
        self._file.discard()

    def _record(self, snapshot: Snapshot, commit: bool) -> None:
        self._sampled = snapshot.seconds
        self._waiting[snapshot.seconds] = take_sample(snapshot)
        self._waiting_sites.update({site.id: site for site in snapshot.sites})
        if commit:
            self._committed = snapshot.seconds
            self._commit(snapshot)

    def _commit(self, snapshot: Snapshot) -> None:
        try:
            self._tables.write(list(self._waiting.values()), self._waiting_sites.values(), snapshot)
        except CannotWrite as error:
            self.problem = str(error)
            sizes = {seconds: sample.size for seconds, sample in self._waiting.items()}
            for seconds in surplus(sizes, _MOST_WAITING, _MOST_WAITING_BYTES):
                del self._waiting[seconds]
        else:
            self.problem, self._saved = None, snapshot
            self._waiting.clear()
            self._waiting_sites.clear()


def save(source: Source, path: str | os.PathLike[str], overwrite: bool = False) -> None:
    """Write a run as it stands, with the history that its source has kept."""
    snapshot = source.latest()
    past = past_samples(source, snapshot, MOST_SAMPLES - 1)
    writer = Writer(path, overwrite, past)
    writer.add(snapshot)
    writer.wait()
    if writer.problem:
        writer.discard()
        raise CannotWrite(writer.problem)
    writer.close()
