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
from typing import NamedTuple

from tracer.errors import LeaktopError
from tracer.files.signature import HEADER_BYTES, JOURNAL_SUFFIX, SQLITE_MAGIC, is_recording
from tracer.store import limits, schema
from tracer.store.rows import Columns

_LOCK_PATIENCE = 30.0  # seconds to wait for a commit
_VALUE_TYPES: dict[str, set[type]] = {"INTEGER": {int}, "REAL": {float}, "TEXT": {str}, "BLOB": {bytes}}


class BadRecording(LeaktopError):
    remedy = "Give a file that `leaktop record TARGET -o FILE` wrote."


class DamagedRecording(BadRecording):
    remedy = "Copy it again from where it was recorded, with its -journal file if it has one."


class Contents(NamedTuple):
    """Each table of that name, in the order of its first column."""

    frames: Columns
    sites: Columns
    samples: Columns
    scans: Columns
    totals: Columns
    emptied: Columns
    findings: Columns


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Around code that trusts what was read from `path`."""
    try:
        yield
    except limits.TooLarge as error:
        raise BadRecording(f"{path} is too large to be a recording: {error}") from None
    except RecursionError:
        raise BadRecording(f"{path} is too large to be a recording: its JSON is nested too deeply") from None
    except MemoryError:
        raise BadRecording(
            f"there is not enough memory to read {path}", "Raise the limit, or free some."
        ) from None
    except (
        sqlite3.Error,
        zlib.error,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        OverflowError,
    ) as error:
        cause = f"it refers to a missing entry, {error}" if isinstance(error, KeyError) else error
        raise DamagedRecording(f"{path} is damaged: {cause}") from None


def load(path: Path) -> Contents:
    """The file is locked only while it is copied to memory, so a writer hardly waits."""
    try:
        _check_header(path)
        with decoding(path), closing(sqlite3.connect(":memory:")) as database:
            limits.require(path.stat().st_size, limits.MOST_FILE_BYTES, "bytes")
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


def _read_tables(database: sqlite3.Connection, path: Path) -> Contents:
    """Checks the copy in memory, brings it up to the present format, and reads it all."""
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > len(schema.MIGRATIONS):
        raise BadRecording(
            f"{path} is from a newer leaktop: it has format {version}, and this one reads up to "
            f"{len(schema.MIGRATIONS)}",
            "Upgrade leaktop.",
        )
    (size,) = database.execute(
        "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    ).fetchone()
    if size > path.stat().st_size:  # SQLite fills up a last page with zeros, and may not notice.
        raise ValueError("it is cut short")
    # A view in a table's place could compute for ever.
    for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'view'"):
        if name.lower() in Contents._fields:
            raise ValueError(f"{name} is not a table")
    (fault,) = database.execute("PRAGMA quick_check(1)").fetchone()
    if fault != "ok":
        raise ValueError(fault.splitlines()[-1])
    if version < len(schema.MIGRATIONS):
        schema.migrate(database, max(version, 0))
    return Contents(*(_read_table(database, table) for table in Contents._fields))


def _read_table(database: sqlite3.Connection, table: str) -> Columns:
    (count,) = database.execute(f"SELECT count(*) FROM {table}").fetchone()
    limits.require(count, limits.MOST_ROWS.get(table, limits.MOST_ROWS_OF_OTHER_TABLES), f"rows of {table}")
    types = dict(database.execute("SELECT name, type FROM pragma_table_info(?)", (table,)))
    rows = database.execute(f"SELECT * FROM {table} ORDER BY 1").fetchall()
    columns = dict(zip(types, zip(*rows))) if rows else dict.fromkeys(types, ())
    for name, values in columns.items():
        if set(map(type, values)) - {type(None)} - _VALUE_TYPES[types[name]]:
            raise ValueError(f"{table}.{name} holds a value that is not {types[name]}")
        if types[name] == "TEXT":
            longest = max(map(len, filter(None, values)), default=0)
            limits.require(longest, limits.MOST_TEXT_BYTES, f"characters in a value of {table}.{name}")
    return columns
