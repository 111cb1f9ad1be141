"""The file of a recording that is being written: how commits reach it, whoever else is at it.

A recording can be 30 MB and is committed every few seconds for weeks, so a commit normally changes the file
in place, under SQLite's journal. But SQLite cannot commit while a reader has the file locked, and a reader
may keep it for ever. Then the commit is made in a copy, which takes the file's name; the reader keeps the old
one. The first commit goes the same way, so a file that is to be replaced stays until there is something
better.

SQLite opens files by their paths. Where another user could redirect those, it never gets to see them: the
database is kept in a private directory, and the file is replaced by a copy of it after each commit.
"""

from __future__ import annotations

import os
import shutil
import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO

from tracer.files.places import CannotWrite, Place
from tracer.files.signature import JOURNAL_SUFFIX
from tracer.files.writing import Draft, require_regular_file, writing_to
from tracer.store import schema

Change = Callable[[sqlite3.Connection], None]
_LOCK_PATIENCE = 0.5  # seconds; `report` needs far less to copy the largest recording
_PRIVATE_PARENT = "/var/tmp"  # TMPDIR may be another user's, and /tmp is often memory.


class RecordingFile:
    """Used by one thread at a time. A commit that fails raises CannotWrite, and leaves the file as it was."""

    def __init__(self, path: str | os.PathLike[str], force: bool = False) -> None:
        self.path = Path(path)
        self._may_replace = force
        self._private: tempfile.TemporaryDirectory[str] | None = None
        self._content: BinaryIO | None = None  # the file that we last gave the name to
        try:
            with writing_to(path) as place:
                self._create(place, path)
        except BaseException:
            self.close()
            raise

    def _create(self, place: Place, path: str | os.PathLike[str]) -> None:
        require_regular_file(place, path)
        exists = place.status() is not None
        if exists and not self._may_replace:
            raise CannotWrite(f"{path} exists", "Choose another name, or add --force to replace it.")
        if exists:
            with Draft(place):  # to learn now whether the directory can be written to
                return
        # Of two runs that want the name at the same moment, only one may get it.
        self._content = open(place.open(os.O_RDONLY | os.O_CREAT | os.O_EXCL), "rb", 0)  # noqa: SIM115
        try:
            self.commit(lambda _: None)
        except BaseException:
            place.remove()
            raise

    def commit(self, change: Change) -> None:
        """`change` may be called twice, and must do the same each time."""
        try:
            with writing_to(self.path) as place:
                if self._private or place.is_exposed:
                    self._commit_privately(place, change)
                elif not self._commit_in_place(place, change):
                    self._replace(place, self._content, change)
        except (sqlite3.Error, UnicodeError, OverflowError) as error:
            raise CannotWrite(f"cannot write {self.path}: {error}") from None

    def _has_the_name(self, place: Place) -> bool:
        status = place.status()
        return bool(status and self._content and os.path.samestat(status, os.fstat(self._content.fileno())))

    def _commit_privately(self, place: Place, change: Change) -> None:
        if not self._private:
            self._private = tempfile.TemporaryDirectory(prefix="leaktop-", dir=_PRIVATE_PARENT)
        database = Path(self._private.name, "recording")
        if not database.exists():
            with database.with_suffix(".part").open("wb") as copy:
                _copy(self._content, copy)
            database.with_suffix(".part").rename(database)
        _transact(database, change, journal_mode="MEMORY")
        with database.open("rb") as content:
            self._replace(place, content)

    def _commit_in_place(self, place: Place, change: Change) -> bool:
        """False if someone is in the way."""
        if not self._has_the_name(place) or not os.path.getsize(place.real_path()):
            return False
        journal = _journal(place)
        try:  # In a directory such as /tmp, SQLite would otherwise use a journal that anyone put there.
            os.close(journal.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            status = journal.status()
            if not status or status.st_uid != os.stat(place.real_path()).st_uid:
                return False  # If it is ours, a failed commit left it, and SQLite needs it to undo that.
        try:
            _transact(place.real_path(), change)
        except sqlite3.OperationalError as error:
            if "locked" in str(error):
                return False
            raise
        finally:
            if (left := journal.status()) and not left.st_size:
                journal.remove()
        return True

    def _replace(self, place: Place, content: BinaryIO | None, change: Change | None = None) -> None:
        """If the file was moved or deleted meanwhile, this brings it back."""
        if place.status() and not self._has_the_name(place) and not self._may_replace:
            raise CannotWrite(
                f"cannot write {self.path}: another file has taken its place", "Move that away."
            )
        with Draft(place) as draft:
            _copy(content, draft.file)
            if change:
                _transact(draft.place.real_path(), change, journal_mode="MEMORY")
            _journal(place).remove()  # It is the old file's, and would be played into the new one.
            draft.publish()
            if self._content:
                self._content.close()
            self._content = open(os.dup(draft.file.fileno()), "rb", buffering=0)  # noqa: SIM115
        self._may_replace = False

    def discard(self) -> None:
        """Remove the file. One that was to be replaced stays, if nothing has been committed."""
        with suppress(CannotWrite), writing_to(self.path) as place:  # There is nothing left to remove.
            if self._has_the_name(place):
                place.remove()
        self.close()

    def close(self) -> None:
        if self._content:
            self._content.close()
        if self._private:
            self._private.cleanup()
        self._content = self._private = None


def _copy(source: BinaryIO | None, destination: BinaryIO) -> None:
    if source:
        source.seek(0)
        shutil.copyfileobj(source, destination)
        destination.flush()


def _journal(place: Place) -> Place:
    return place.beside(place.name + JOURNAL_SUFFIX)


def _transact(path: Path, change: Change, journal_mode: str = "DELETE") -> None:
    """With a rollback journal, not a write-ahead log, all is in the one file and readers write nothing."""
    address = f"{path.as_uri()}?mode=rw"
    with closing(sqlite3.connect(address, _LOCK_PATIENCE, isolation_level=None, uri=True)) as database:
        database.execute(f"PRAGMA journal_mode = {journal_mode}")
        database.execute("PRAGMA cache_spill = OFF")  # so that the file changes only during the commit itself
        database.execute("PRAGMA secure_delete = OFF")
        if not database.execute("PRAGMA user_version").fetchone()[0]:
            schema.migrate(database, 0)
        database.execute("BEGIN IMMEDIATE")
        change(database)
        database.execute("COMMIT")  # Without it, closing undoes the change.
