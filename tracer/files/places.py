"""Finds where a path leads, in a way that another user cannot redirect."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import NamedTuple

from tracer.errors import LeaktopError

_HIGHEST_ID = 2**32 - 2  # of a user or a group
_MOST_LINKS = 40  # as in the kernel
_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH


class CannotWrite(LeaktopError):
    remedy = "Choose a file in a directory that exists, that you may write to and that has room."


class Caller(NamedTuple):
    user: int
    group: int


def sudo_caller() -> Caller | None:
    """The user on whose behalf root runs."""
    user, group = os.environ.get("SUDO_UID", ""), os.environ.get("SUDO_GID", "")
    if os.geteuid() == 0 and all(text.isdecimal() and int(text) <= _HIGHEST_ID for text in (user, group)):
        return Caller(int(user), int(group))
    return None


def is_another_users(status: os.stat_result) -> bool:
    """Only root has to ask: anyone else can be misled into no more than they may do anyway."""
    caller = sudo_caller()
    return os.geteuid() == 0 and status.st_uid not in (0, caller.user if caller else 0)


class Place(NamedTuple):
    """A name in a directory that is held open, so that it stays the same one whatever is renamed."""

    directory: int
    name: str
    is_exposed: bool  # Another user could replace this file, or a directory on the way to it.

    def status(self) -> os.stat_result | None:
        """None if there is no such file. The only links left at a place are the kernel's, in /proc."""
        try:
            return os.stat(self.name, dir_fd=self.directory, follow_symlinks=_is_in_proc(self.directory))
        except FileNotFoundError:
            return None

    def open(self, flags: int, mode: int = 0o600) -> int:
        flags |= os.O_NOCTTY | (0 if _is_in_proc(self.directory) else os.O_NOFOLLOW)
        return os.open(self.name, flags, mode, dir_fd=self.directory)

    def remove(self) -> None:
        """Make sure that the name is free."""
        if self.status():
            os.unlink(self.name, dir_fd=self.directory)

    def beside(self, name: str) -> Place:
        return self._replace(name=name)

    def real_path(self) -> Path:
        """For a library that takes only paths. It is safe to use unless the place is exposed."""
        return Path(os.readlink(f"/proc/self/fd/{self.directory}"), self.name)

    def own_descriptor(self) -> int | None:
        """The descriptor that a name such as /dev/stdout or /dev/fd/63 stands for."""
        is_own = os.path.samestat(os.fstat(self.directory), os.stat("/proc/self/fd"))
        return int(self.name) if is_own and self.name.isdecimal() else None


@contextmanager
def locate(path: str | os.PathLike[str]) -> Iterator[Place]:
    """Walk the path one name at a time, as the kernel would, but look at the owner of each link first.

    Each step opens the next name relative to the last directory, without following it, and then examines what
    it has opened. So nothing can be swapped between the check and the use.
    """
    names = list(Path(path).absolute().parts)
    directory, is_exposed, links = os.open("/", os.O_PATH), False, 0
    try:
        while True:
            name = names.pop(0)
            is_exposed = is_exposed or _others_can_replace_entries(os.fstat(directory))
            if not _is_in_proc(directory) and (target := _trusted_link(directory, name, path)):
                if (links := links + 1) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                names[:0] = PurePath(target).parts or ["."]
            elif names:
                # A link such as /proc/PID/root leads somewhere else than its text says.
                is_kernels = _is_in_proc(directory)
                is_exposed = is_exposed or is_kernels
                flags = os.O_PATH | os.O_DIRECTORY | (0 if is_kernels else os.O_NOFOLLOW)
                parent, directory = directory, os.open(name, flags, dir_fd=directory)
                os.close(parent)
            else:
                break
        yield Place(directory, name, is_exposed)
    finally:
        os.close(directory)


def _trusted_link(directory: int, name: str, path: str | os.PathLike[str]) -> str | None:
    """Where the link of that name leads. None if it is not a link."""
    try:
        entry = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory)
    except FileNotFoundError:
        return None
    try:
        status = os.fstat(entry)
        if not stat.S_ISLNK(status.st_mode):
            return None
        if is_another_users(status):
            raise CannotWrite(
                f"cannot write {path}: the link {name} belongs to another user (uid {status.st_uid})",
                "As root, leaktop does not follow it. If you mean where it leads, give that path.",
            )
        return os.readlink("", dir_fd=entry)
    finally:
        os.close(entry)


def _others_can_replace_entries(directory: os.stat_result) -> bool:
    """In a sticky directory such as /tmp, others can add names but cannot take ours."""
    is_open_to_all = directory.st_mode & _WRITABLE_BY_OTHERS and not directory.st_mode & stat.S_ISVTX
    return is_another_users(directory) or (os.geteuid() == 0 and bool(is_open_to_all))


def _is_in_proc(directory: int) -> bool:
    return os.fstat(directory).st_dev == os.stat("/proc/self").st_dev
