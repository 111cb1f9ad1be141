"""Chooses where downloaded debug files are kept. Under `sudo -E`, the usual place is another user's."""

from __future__ import annotations

import contextlib
import os
import pwd
import stat
from collections.abc import Iterator
from pathlib import Path


def _places() -> Iterator[Path]:
    """In elfutils' order, and then in the home of the user that leaktop runs as."""
    if path := os.environ.get("DEBUGINFOD_CACHE_PATH"):
        yield Path(path)
    if path := os.environ.get("XDG_CACHE_HOME"):
        yield Path(path, "debuginfod_client")
    if path := os.environ.get("HOME"):
        yield Path(path, ".cache", "debuginfod_client")
    with contextlib.suppress(KeyError):
        yield Path(pwd.getpwuid(os.geteuid()).pw_dir, ".cache", "debuginfod_client")


def _claim(place: Path) -> bool:
    """Makes the directory, unless another user could write to it or replace it."""
    for directory in (*reversed(place.parents), place):
        if not os.path.lexists(directory):
            directory.mkdir(0o700)
        status = directory.lstat()
        like_tmp = directory != place and status.st_mode & stat.S_ISVTX
        if status.st_uid not in (0, os.geteuid()) or (status.st_mode & 0o022 and not like_tmp):
            return False
    return True


def private_cache() -> Path | None:
    os.umask(0o077)
    for place in _places():
        with contextlib.suppress(OSError):
            if _claim(resolved := Path(os.path.realpath(place))):
                return resolved
    return None
