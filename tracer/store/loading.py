"""Reads a recording's rows into memory, and names the cause when it cannot."""

from __future__ import annotations

import shutil
import sqlite3
import stat
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from tracer.errors import LeaktopError
from tracer.files.signature import HEADER_BYTES, JOURNAL_SUFFIX, SQLITE_MAGIC, is_recording
from tracer.store import schema

_LOCK_PATIENCE = 30.0  # seconds to wait for a commit
_VALUE_TYPES: dict[str, set[type]] = {"INTEGER": {int}, "REAL": {float}, "TEXT": {str}, "BLOB": {bytes}}


class BadRecording(LeaktopError):
    remedy = "Give a file that `leaktop record TARGET -o FILE` wrote."


class DamagedRecording(BadRecording):
    remedy = "Copy it again from where it was recorded, with its -journal file if it has one."


class Rows(NamedTuple):
    """Each table of that name, in the order of its first column."""

    frames: list[Any]
    sites: list[Any]
    samples: list[Any]
    totals: list[Any]
    findings: list[Any]


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Around code that trusts what was read from `path`."""
    try:
        yield
    except (sqlite3.Error, zlib.error, ValueError, TypeError, LookupError, AttributeError) as error:
        cause = f"it refers to a missing entry, {error}" if isinstance(error, KeyError) else error
        raise DamagedRecording(f"{path} is damaged: {cause}") from None


def load(path: Path) -> Rows:
    """The file is locked only while it is copied to memory, so a writer hardly waits."""
    try:
        _check_header(path)
        with decoding(path), closing(sqlite3.connect(":memory:")) as database:
            try:
                _copy_into(database, path, "ro")
            except sqlite3.OperationalError as error:
                if "locked" in str(error):
                    raise BadRecording(f"{path} is locked", "End the program that holds it open.") from None
                _recover_into(database, path)
            return _read_tables(database, path)
    except PermissionError:
        remedy = f"Recordings are private to whoever made them. As root: chown $USER {path}"
        raise BadRecording(f"cannot read {path}: permission denied", remedy) from None
    except OSError as error:
        raise BadRecording(f"cannot read {path}: {error.strerror}") from None


def _check_header(path: Path) -> None:
    if not stat.S_ISREG(path.stat().st_mode):
        raise BadRecording(f"{path} is not a regular file")
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
    if not header:
        raise BadRecording(f"{path} is empty")
    if not SQLITE_MAGIC.startswith(header[: len(SQLITE_MAGIC)]):
        kind = {b"{": "JSON", b"\x1f": "compressed"}.get(header[:1], "not an SQLite file")
        raise BadRecording(f"{path} is not a recording: it is {kind}")
    if len(header) < HEADER_BYTES:
        raise DamagedRecording(f"{path} is damaged: it is cut short")
    if not is_recording(header):
        raise BadRecording(f"{path} is not a recording: it is another program's SQLite database")


def _recover_into(database: sqlite3.Connection, path: Path) -> None:
    """After a kill in mid-commit, SQLite must undo that commit, and a reader may not change the file."""
    with tempfile.TemporaryDirectory(prefix="leaktop-") as directory:
        copy = Path(directory, "recording")
        with suppress(FileNotFoundError, PermissionError):  # the checks tell whether it was needed
            shutil.copyfile(f"{path.resolve()}{JOURNAL_SUFFIX}", f"{copy}{JOURNAL_SUFFIX}")
        shutil.copyfile(path, copy)
        _copy_into(database, copy, "rw")


def _copy_into(database: sqlite3.Connection, path: Path, mode: str) -> None:
    address = f"{path.absolute().as_uri()}?mode={mode}"
    with closing(sqlite3.connect(address, timeout=_LOCK_PATIENCE, uri=True)) as file:
        file.execute("BEGIN")
        # This takes the lock or fails: backup() would never give up.
        file.execute("PRAGMA user_version").fetchone()
        file.backup(database)


def _read_tables(database: sqlite3.Connection, path: Path) -> Rows:
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > len(schema.MIGRATIONS):
        raise BadRecording(
            f"{path} is from a newer leaktop: it has format {version}, and this one reads up to "
            f"{len(schema.MIGRATIONS)}",
            "Upgrade leaktop.",
        )
    (fault,) = database.execute("PRAGMA quick_check(1)").fetchone()
    if fault != "ok":
        raise ValueError(fault.splitlines()[-1])
    if version < len(schema.MIGRATIONS):
        schema.migrate(database, max(version, 0))
    return Rows(*(_read_table(database, table) for table in Rows._fields))


def _read_table(database: sqlite3.Connection, table: str) -> list[Any]:
    rows = database.execute(f"SELECT * FROM {table} ORDER BY 1").fetchall()
    columns = database.execute(f"PRAGMA table_info({table})").fetchall()
    for (_, name, declared, *_), values in zip(columns, zip(*rows)):
        if set(map(type, values)) - {type(None)} - _VALUE_TYPES[declared]:
            raise ValueError(f"{table}.{name} holds a value that is not {declared}")
    return rows
