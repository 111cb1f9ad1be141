"""Records a run while it goes on."""

from __future__ import annotations

import math
import os
import sqlite3
import stat
import tempfile
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tracer.errors import LeaktopError
from tracer.model import Site, Snapshot, Source
from tracer.store.samples import Sample, past_samples, surplus, take_sample
from tracer.store.tables import MOST_SAMPLES, Tables

COMMIT_INTERVAL = 7.5  # with a snapshot a second and a slow disk, a kill still loses under 10 s
_SAMPLES_OF_A_SHORT_RUN = 60  # until samples are a commit apart
_SITES_A_SECOND = 500  # that samples between commits may cost
_MOST_WAITING = 64  # samples kept in memory while the file cannot be written
_MOST_WAITING_BYTES = 4_000_000


class CannotRecord(LeaktopError):
    remedy = "Choose a file in a directory that exists, that you may write to and that has room."


class Writer:
    """Writes on a thread of its own, so that a slow disk never holds up the caller.

    While writing fails, `problem` says why; samples wait in memory and are written when it works again.
    """

    def __init__(
        self, path: str | os.PathLike[str], overwrite: bool = False, past: Iterable[Sample] = ()
    ) -> None:
        self.path = Path(path).absolute()
        self.problem: str | None = None
        self._waiting = {sample.seconds: sample for sample in past}
        self._waiting_sites: dict[int, Site] = {}
        self._sampled = self._committed = -math.inf
        self._unsaved: Snapshot | None = None
        self._job: Future[None] | None = None
        self._thread = ThreadPoolExecutor(1, "recording")
        self._tables: Tables | None = None
        try:
            self._file = _create(self.path, overwrite)
        except OSError as error:
            raise CannotRecord(f"cannot create {path}: {error.strerror}") from None
        try:
            self._tables = Tables(self._file)
        except sqlite3.Error as error:
            self.discard()
            raise CannotRecord(f"cannot create {path}: {error}") from None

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
        if last := last or self._unsaved:
            self._record(last, commit=True)
            self._unsaved = None
        self._release()

    def discard(self) -> None:
        """Remove the file. One that was to be overwritten stays, if nothing has been recorded."""
        self._release()
        with suppress(OSError):
            self._file.unlink()

    def _release(self) -> None:
        self._thread.shutdown()
        if self._tables:
            self._tables.close()
            self._tables = None

    def _record(self, snapshot: Snapshot, commit: bool) -> None:
        self._sampled = snapshot.seconds
        self._waiting[snapshot.seconds] = take_sample(snapshot)
        self._waiting_sites.update({site.id: site for site in snapshot.sites})
        if commit and self._tables:
            self._committed = snapshot.seconds
            self._commit(self._tables, snapshot)

    def _commit(self, tables: Tables, snapshot: Snapshot) -> None:
        try:
            tables.write(list(self._waiting.values()), self._waiting_sites.values(), snapshot)
            if self._file != self.path:
                tables.move(self._file, self.path)
                self._file = self.path
        except (sqlite3.Error, OSError, UnicodeError, OverflowError) as error:
            self.problem = f"cannot write {self.path}: {error}"
            sizes = {seconds: sample.size for seconds, sample in self._waiting.items()}
            for seconds in surplus(sizes, _MOST_WAITING, _MOST_WAITING_BYTES):
                del self._waiting[seconds]
        else:
            self.problem = None
            self._waiting.clear()
            self._waiting_sites.clear()


def _create(path: Path, overwrite: bool) -> Path:
    """An empty private file: at `path`, or beside a file that is replaced once there is a sample."""
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        return path
    except FileExistsError:
        if not stat.S_ISREG(path.lstat().st_mode):
            raise CannotRecord(f"{path} exists and is not a regular file", "Choose another name.") from None
        if not overwrite:
            raise CannotRecord(
                f"{path} exists", "Choose another name, or add --force to replace it."
            ) from None
    descriptor, name = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    os.close(descriptor)
    return Path(name)


def save(source: Source, path: str | os.PathLike[str], overwrite: bool = False) -> None:
    """Write a run as it stands, with the history that its source has kept."""
    snapshot = source.latest()
    past = past_samples(source, snapshot, MOST_SAMPLES - 1)
    writer = Writer(path, overwrite, past)
    writer.close(snapshot)
    if writer.problem:
        writer.discard()
        raise CannotRecord(writer.problem)
