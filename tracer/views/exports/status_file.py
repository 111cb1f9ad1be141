"""A small file that is kept up to date for another program to read."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tracer.errors import LeaktopError
from tracer.model import Snapshot

_INTERVAL = 5.0


class StatusFile:
    """Readable by all, and replaced whole, so a reader never sees half. `problem` says why it is stale."""

    def __init__(self, path: str | os.PathLike[str], render: Callable[[Snapshot], bytes]) -> None:
        self.problem: str | None = None
        self._path = Path(path).absolute()
        self._render = render
        self._latest: Snapshot | None = None
        self._written = -math.inf
        remedy = "Choose a file in a directory that exists and that you may write to."
        try:
            if self._path.is_symlink() or (self._path.exists() and not self._path.is_file()):
                raise LeaktopError(f"{path} exists and is not a regular file", remedy)
            tempfile.TemporaryFile(dir=self._path.parent).close()
        except OSError as error:
            raise LeaktopError(f"cannot write {path}: {error.strerror}", remedy) from None

    def add(self, snapshot: Snapshot) -> None:
        self._latest = snapshot
        if snapshot.seconds - self._written >= _INTERVAL:
            self._write(snapshot)

    def close(self) -> None:
        """The file stays, with the last figures and the news that the run has ended."""
        if self._latest:
            self._write(self._latest._replace(ended=self._latest.ended or "closed"))

    def _write(self, snapshot: Snapshot) -> None:
        self._written = snapshot.seconds
        partial = None
        try:
            descriptor, partial = tempfile.mkstemp(prefix=".leaktop-", dir=self._path.parent)
            with open(descriptor, "wb") as file:
                os.fchmod(descriptor, 0o644)
                file.write(self._render(snapshot))
            os.replace(partial, self._path)
        except OSError as error:
            self.problem = f"cannot write {self._path}: {error.strerror}"
            if partial:
                with suppress(OSError):
                    os.unlink(partial)
        else:
            self.problem = None
