"""Writes a file whole or not at all: into a draft beside it, which then takes its name."""

from __future__ import annotations

import errno
import logging
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from tracer.files.places import CannotWrite, Place, is_another_users, locate, sudo_caller
from tracer.files.signature import HEADER_BYTES, is_recording

_log = logging.getLogger(__name__)
_PRIVATE, _PUBLIC = 0o600, 0o644


class Draft:
    """A new file beside `place`. Unless it is published, it is gone again at the end of the `with`.

    It is private, and belongs to the user who called sudo. A public one is for a collector, and stays root's.
    """

    def __init__(self, place: Place, public: bool = False) -> None:
        self._final, self._is_public = place, public
        # The dot and the missing extension keep a collector from reading half a file.
        self.place = place.beside(f".leaktop-{os.urandom(8).hex()}")
        self.file = open(self.place.open(os.O_RDWR | os.O_CREAT | os.O_EXCL), "r+b")  # noqa: SIM115
        hand_over(self.file.fileno(), public)

    def __enter__(self) -> Draft:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.place.remove()
        finally:
            self.file.close()

    def publish(self) -> None:
        self.file.flush()
        # A power cut could leave the name on an empty file. Metrics may risk that: they are written again in
        # seconds, by the thread that tends the target, which must not wait for a disk.
        if not self._is_public:
            os.fsync(self.file.fileno())
        directory = self.place.directory
        os.replace(self.place.name, self._final.name, src_dir_fd=directory, dst_dir_fd=directory)


def hand_over(descriptor: int, public: bool = False) -> None:
    """Give a new file its mode and its owner."""
    try:
        os.fchmod(descriptor, _PUBLIC if public else _PRIVATE)
        if not public and (caller := sudo_caller()):
            os.fchown(descriptor, caller.user, caller.group)
    except OSError as error:  # FAT has no owners, and NFS may not let root give a file away.
        _log.warning("cannot set the mode or the owner of a new file: %s", error.strerror)


@contextmanager
def writing_to(path: str | os.PathLike[str]) -> Iterator[Place]:
    """The place of `path`. An error of the system inside the `with` becomes a message about that file."""
    try:
        with locate(path) as place:
            yield place
    except BrokenPipeError:
        raise  # The reader has seen enough, which needs no message.
    except OSError as error:
        raise CannotWrite(f"cannot write {path}: {error.strerror}") from None


def check(path: str | os.PathLike[str], force: bool = False) -> None:
    """Refuse now what `write` would refuse at the end."""
    with writing_to(path) as place:
        if not _is_stream(place, path):
            _spare_a_recording(place, path, force)
            with Draft(place):
                pass


def write(path: str | os.PathLike[str], content: bytes, public: bool = False, force: bool = False) -> None:
    """Only with `force` does it replace a recording. A device or a pipe is written to as it is."""
    with writing_to(path) as place:
        if _is_stream(place, path):
            with _open_stream(place) as stream:
                stream.write(content)
            return
        _spare_a_recording(place, path, force)
        with Draft(place, public) as draft:
            draft.file.write(content)
            draft.publish()


def open_log(path: str | os.PathLike[str], start_of_a_log: re.Pattern[bytes]) -> BinaryIO:
    """A log must be readable while it grows, so it is the one kind of file that is added to in place."""
    with writing_to(path) as place:
        if _is_stream(place, path):
            return _open_stream(place)
        _spare_a_recording(place, path, force=False)
        if not place.status():
            hand_over(descriptor := place.open(os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL))
            return open(descriptor, "ab")
        with open(place.open(os.O_RDWR | os.O_APPEND), "rb") as file:
            status = os.fstat(file.fileno())
            if is_another_users(status) or status.st_nlink > 1:
                raise CannotWrite(
                    f"{path} is another user's file, or has a second name", "Choose a new file."
                )
            if status.st_size and not start_of_a_log.match(file.read(HEADER_BYTES)):
                raise CannotWrite(f"{path} exists, and is not a log of leaktop's", "Choose another name.")
            return open(os.dup(file.fileno()), "ab")


def require_regular_file(place: Place, path: str | os.PathLike[str]) -> None:
    """For output that is written again and again, which a device or a pipe cannot take."""
    if _is_stream(place, path):
        raise CannotWrite(f"{path} exists and is not a regular file", "Choose another name.")


def _is_stream(place: Place, path: str | os.PathLike[str]) -> bool:
    status = place.status()
    if status is None:
        return False
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    if place.own_descriptor() is not None:
        return True
    is_shared_directory = os.fstat(place.directory).st_mode & stat.S_IWOTH
    if stat.S_ISFIFO(status.st_mode) and is_shared_directory and is_another_users(status):
        raise CannotWrite(
            f"{path} is a pipe that another user made in a shared place", "Choose another name."
        )
    return not stat.S_ISREG(status.st_mode)


def _open_stream(place: Place) -> BinaryIO:
    """A descriptor of our own is used as it is, so that `-o /dev/stdout >> log` adds to the log."""
    own = place.own_descriptor()
    if own is not None:
        return open(os.dup(own), "wb")
    descriptor = place.open(os.O_WRONLY)
    if stat.S_ISREG(os.fstat(descriptor).st_mode):  # Someone has swapped it since we looked.
        os.close(descriptor)
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
    return open(descriptor, "wb")


def _spare_a_recording(place: Place, path: str | os.PathLike[str], force: bool) -> None:
    if force or not place.status():
        return
    with open(place.open(os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        if is_recording(file.read(HEADER_BYTES) or b""):
            raise CannotWrite(
                f"{path} is a recording, and writing there would destroy it",
                "Choose another name. Only -o with --force replaces a recording.",
            )
