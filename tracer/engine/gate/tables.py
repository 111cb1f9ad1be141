"""The file that holds the gate's tables during a trace, and the journal of the slots' old values.

The target maps the file, but leaktop allocates every page of it first. The kernel charges a shared page to
whoever allocated it, so the tables count against leaktop's cgroup and not the target's.
"""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

from tracer.engine import layout
from tracer.engine.gate.mapping import TABLES_BYTES
from tracer.errors import EngineUnavailable
from tracer.target.maps import Mapping
from tracer.target.process import Process
from tracer.target.ptrace import Edit

_log = logging.getLogger(__name__)

# The journal follows the part that is mapped, so that a later leaktop can undo what a killed one has left.
_JOURNAL_ENTRY = struct.Struct("<QQ")  # an address, and what it held
_JOURNAL_BYTES = 1 << 20
_ALL_BUT_THE_SET = np.dtype(layout.GATE_TABLES.descr[:-1])


def _unpack_journal(descriptor: int, offset: int) -> dict[int, int]:
    data = os.pread(descriptor, _JOURNAL_BYTES, offset)
    return dict(_JOURNAL_ENTRY.iter_unpack(data[: len(data) - len(data) % _JOURNAL_ENTRY.size]))


def read_journal(process: Process, tables: Mapping) -> dict[int, int]:
    """Empty if it cannot be read. The slots then get what the loader would bind them to."""
    try:
        with open(process.mapped_file(tables), "rb", buffering=0) as file:
            return _unpack_journal(file.fileno(), tables.end - tables.start)
    except OSError as error:
        _log.info("the journal cannot be read: %s", error)
        return {}


def is_held(process: Process, tables: Mapping) -> bool:
    """Whether a leaktop is tracing with these tables, be it this process or the one that forked it."""
    with contextlib.suppress(FileNotFoundError), open(process.mapped_file(tables), "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class Tables:
    def __init__(self, process: Process, mapping: Mapping) -> None:
        """Takes the file that the target has just mapped, and fills it."""
        self.mapping = mapping
        self.journal: dict[int, int] = {}
        with contextlib.ExitStack() as unless_ready:
            try:
                self._file = unless_ready.enter_context(
                    open(process.mapped_file(mapping), "r+b", buffering=0)
                )
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.posix_fallocate(self._file.fileno(), 0, TABLES_BYTES)
            except OSError as error:
                raise EngineUnavailable(f"The gate's tables cannot be allocated: {error.strerror}.") from None
            # Reading them builds the target's page tables at leaktop's expense, and spares it the faults.
            process.read(mapping.start, TABLES_BYTES)
            unless_ready.pop_all()

    @property
    def path(self) -> str:
        """By which a helper can open the file for itself."""
        return f"/proc/{os.getpid()}/fd/{self._file.fileno()}"

    def close(self) -> None:
        """Lets go of the file, and so says that this leaktop will not switch the gate on again."""
        with self._file:  # a helper that is just being started has a copy, which would keep the lock
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def read(self) -> Any:
        """A copy of all but the set of addresses."""
        data = os.pread(self._file.fileno(), _ALL_BUT_THE_SET.itemsize, 0)
        return np.frombuffer(data.ljust(_ALL_BUT_THE_SET.itemsize, b"\0"), _ALL_BUT_THE_SET)[0]

    def _write(self, offset: int, data: bytes) -> None:
        try:
            os.pwrite(self._file.fileno(), data, offset)
        except OSError as error:
            raise EngineUnavailable(f"Cannot write to the gate's tables: {error.strerror}.") from None

    def write(self, field: str, data: bytes, offset: int = 0) -> None:
        self._write(layout.offset_of(layout.GATE_TABLES, field) + offset, data)

    def clear(self) -> None:
        """Only while the gate is off."""
        self._write(0, bytes(TABLES_BYTES))

    def note(self, edits: Iterable[Edit]) -> None:
        """To be called before the edits are made."""
        self.journal |= {edit.address: edit.old for edit in edits if edit.old is not None}
        newest = list(self.journal.items())[-(_JOURNAL_BYTES // _JOURNAL_ENTRY.size) :]
        self._write(TABLES_BYTES, b"".join(_JOURNAL_ENTRY.pack(*entry) for entry in newest))
