"""One leaktop to a target. The kernel drops the claim when its owner dies."""

from __future__ import annotations

import collections
import contextlib
import fcntl
import functools
import os
import struct
from collections.abc import Iterator

from tracer.errors import LeaktopError, NotPermitted

_LOCK_FILE = "/run/leaktop.lock"  # empty: each target is the byte at its pid
_FLOCK = struct.Struct("hhqqi4x")
_depths: collections.Counter[int] = collections.Counter()


class AlreadyTraced(LeaktopError):
    pass


@functools.cache
def _lock_file() -> int:
    """Opened once: closing it would drop every claim."""
    try:
        return os.open(_LOCK_FILE, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except PermissionError:
        raise NotPermitted("Tracing needs root.") from None
    except OSError as error:
        raise LeaktopError(f"Cannot open {_LOCK_FILE}: {error.strerror}.", "Make /run writable.") from None


def _refusal(pid: int) -> AlreadyTraced:
    query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, pid, 1, 0)
    owner = _FLOCK.unpack(fcntl.fcntl(_lock_file(), fcntl.F_GETLK, query))[4]
    if owner <= 0:
        return AlreadyTraced(
            f"Process {pid} is claimed by another leaktop, which has just ended or is in another container.",
            "Try again, or end that one.",
        )
    return AlreadyTraced(
        f"Process {pid} is already traced by another leaktop, process {owner}.",
        f"Use that one, or end it with `kill {owner}` (and `kill -CONT {owner}` if it is suspended).",
    )


@contextlib.contextmanager
def claim(pid: int) -> Iterator[None]:
    """Claims of one pid nest: the kernel knows only the process that holds a lock, and not how often."""
    try:
        fcntl.lockf(_lock_file(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, pid)
    except (BlockingIOError, PermissionError):
        raise _refusal(pid) from None
    _depths[pid] += 1
    try:
        yield
    finally:
        _depths[pid] -= 1
        if not _depths[pid]:
            del _depths[pid]
            fcntl.lockf(_lock_file(), fcntl.LOCK_UN, 1, pid)
