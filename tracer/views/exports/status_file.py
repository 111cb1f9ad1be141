"""A small file that is kept up to date for another program to read."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from pathlib import Path

from tracer.files import writing
from tracer.files.places import CannotWrite
from tracer.model import Snapshot

_INTERVAL = 5.0


class StatusFile:
    """Readable by all, and replaced whole, so a reader never sees half. `problem` says why it is stale."""

    def __init__(self, path: str | os.PathLike[str], render: Callable[[Snapshot], bytes]) -> None:
        self.problem: str | None = None
        self._path = Path(path)
        self._render = render
        self._latest: Snapshot | None = None
        self._written = -math.inf
        with writing.writing_to(path) as place:
            writing.require_regular_file(place, path)
        writing.check(path)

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
        try:
            with writing.writing_to(self._path) as place:  # A pipe put there since would stall the run.
                writing.require_regular_file(place, self._path)
            writing.write(self._path, self._render(snapshot), public=True)
        except CannotWrite as error:
            self.problem = str(error)
        else:
            self.problem = None
