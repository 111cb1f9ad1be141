"""Opens files as a process in another root sees them, whatever links its owner has laid."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from typing import BinaryIO

_MOST_LINKS = 40  # as the kernel allows in one path


class Root:
    """Walks paths by hand, since openat2(RESOLVE_IN_ROOT) is newer than EL8's kernel."""

    def __init__(self, path: str) -> None:
        self._directory = os.open(path, os.O_PATH | os.O_DIRECTORY)
        self._prefix = os.readlink(f"/proc/self/fd/{self._directory}").rstrip("/")

    def close(self) -> None:
        os.close(self._directory)

    def inside(self, path: str) -> str:
        """/proc/PID/maps gives a chrooted process's paths from outside."""
        return path[len(self._prefix) :] if path.startswith(self._prefix + "/") else path

    def open(self, path: str) -> BinaryIO:
        """Regular files only: a pipe would block, and a device may act on being opened.

        The path is followed one name at a time, with a handle on each directory on the way. `..` drops the
        last handle and an absolute link drops all but the first, so neither can lead out of the root.
        """
        with contextlib.ExitStack() as handles:
            trail, remaining, links = [self._directory], path.split("/"), 0
            while remaining:
                name = remaining.pop(0)
                if name == "..":
                    trail = trail[:-1] or trail
                if name in ("", ".", ".."):
                    continue
                handle = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=trail[-1])
                handles.callback(os.close, handle)
                if not stat.S_ISLNK(os.fstat(handle).st_mode):
                    trail.append(handle)
                    continue
                if (links := links + 1) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                target = os.readlink("", dir_fd=handle)
                remaining[:0] = target.split("/")
                if target.startswith("/"):
                    trail = trail[:1]
            status = os.fstat(trail[-1])
            if not stat.S_ISREG(status.st_mode) or not status.st_size:  # /proc/kmsg is regular, and blocks
                raise OSError(errno.EINVAL, "Not a regular file with contents")
            return open(f"/proc/self/fd/{trail[-1]}", "rb", buffering=0)
