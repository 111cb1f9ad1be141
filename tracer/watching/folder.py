"""The folder of `watch`: a recording, a summary and a case for each investigation, within a stated size."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import re
import stat
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from tracer.errors import LeaktopError
from tracer.files import writing
from tracer.files.places import CannotWrite, sudo_caller
from tracer.store import codec
from tracer.text import file_word
from tracer.watching.case import Case, read_case

_log = logging.getLogger(__name__)

SUMMARY, CASE, SCANS, TRACE = ".txt", ".case", "-scans.leaktop", ".leaktop"
TRENDS = "watch.trends"
# Nothing else is counted or removed. The names sort by age.
_OF_A_CASE = re.compile(r"(\d{8}T\d{6}Z-\w+-\d+)(\.txt|\.case|(-scans)?\.leaktop(-journal)?)")
_DRAFT = re.compile(r"\.leaktop-[0-9a-f]{16}")
_ABANDONED_SECONDS = 3600  # a draft is written in one go, so an older one is a killed worker's
_LARGEST_OWN_FILE = 256 << 20  # far more than the trends take; a stray file must not fill the memory
_BLOCK_BYTES = 512  # the unit of st_blocks


def new_case_name(process_name: str, pid: int) -> str:
    return f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{file_word(process_name)}-{pid}"


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    def file(self, name: str, suffix: str = "") -> Path:
        return self.path / f"{name}{suffix}"

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes it if need be. Two services would remove each other's files, so only one gets it."""
        with writing.writing_to(self.path) as place:
            if not (status := place.status()):
                os.mkdir(place.name, 0o700, dir_fd=place.directory)
            elif not stat.S_ISDIR(status.st_mode):
                raise CannotWrite(f"{self.path} is not a folder", "Give -o a folder, or a new name for one.")
            descriptor = place.open(os.O_RDONLY | os.O_DIRECTORY)
        try:
            if not status and (caller := sudo_caller()):
                with contextlib.suppress(OSError):  # NFS may not let root give it away
                    os.fchown(descriptor, caller.user, caller.group)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                remedy = "Give each its own folder. One can take several targets."
                raise LeaktopError(f"Another `leaktop watch` uses {self.path}.", remedy) from None
            writing.check(self.file(TRENDS))
            yield
        finally:
            os.close(descriptor)

    def read(self, name: str) -> bytes:
        """Empty if there is no such file."""
        with (
            contextlib.suppress(CannotWrite),
            writing.writing_to(self.file(name)) as place,
            open(place.open(os.O_RDONLY | os.O_NONBLOCK), "rb") as file,
        ):
            return file.read(_LARGEST_OWN_FILE) or b""
        return b""

    def remove(self, name: str) -> None:
        with contextlib.suppress(CannotWrite), writing.writing_to(self.file(TRENDS)) as place:
            os.unlink(name, dir_fd=place.directory)

    def store(self, case: Case) -> None:
        writing.write(self.file(case.name, CASE), codec.dumps(case).encode())

    def load(self, name: str) -> Case | None:
        try:
            case = read_case(self.read(name + CASE))
        except (ValueError, TypeError, AttributeError, KeyError) as error:
            _log.info("%s%s is no case: %s", name, CASE, type(error).__name__)
            return None
        return case if case.name == name and case.recording in (None, name + SCANS, name + TRACE) else None

    def cases(self) -> Iterator[Case]:
        """The oldest first."""
        return filter(None, map(self.load, sorted(self._sizes().keys() - {TRENDS})))

    def _sizes(self) -> dict[str, dict[str, int]]:
        """Of each file, by the name of its case."""
        sizes: dict[str, dict[str, int]] = defaultdict(dict)
        with contextlib.suppress(OSError), os.scandir(self.path) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=False)
                    if (match := _OF_A_CASE.fullmatch(entry.name)) or entry.name == TRENDS:
                        size = max(status.st_size, _BLOCK_BYTES * status.st_blocks)
                        sizes[match[1] if match else TRENDS][entry.name] = size
                    elif _DRAFT.fullmatch(entry.name) and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                        self.remove(entry.name)
        return sizes

    def prune(self, most_bytes: float, valued: Collection[str], current: str | None = None) -> bool:
        """Removes the oldest cases, the `valued` last and never the `current`. Says whether it fits."""
        sizes = self._sizes()
        total = sum(sum(files.values()) for files in sizes.values())
        for name in sorted(sizes.keys() - {TRENDS, current}, key=lambda name: (name in valued, name)):
            if total <= most_bytes:
                break
            _log.info("removing %s to make room", name)
            for file_name, size in sizes[name].items():
                self.remove(file_name)
                total -= size
        return total <= most_bytes
