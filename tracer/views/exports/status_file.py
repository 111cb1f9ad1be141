"""Small files that are kept up to date for another program to read."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from tracer.files import writing
from tracer.files.places import CannotWrite


def check(path: Path) -> None:
    """Refuse at the start a place that could never be written."""
    with writing.writing_to(path) as place:
        writing.require_regular_file(place, path)
    writing.check(path)


class StatusFiles:
    """Readable by all, and each replaced whole, so a reader never sees half."""

    def __init__(self) -> None:
        self.problems: set[str] = set()  # why some of the files could not be brought up to date
        self._written: set[Path] = set()

    def replace(self, contents: Mapping[Path, bytes]) -> None:
        """A file that was written before, and is not among these, is removed."""
        self.problems = set()
        for path in [*contents, *(self._written - contents.keys())]:
            try:
                with writing.writing_to(path) as place:  # A pipe put there since would stall the run.
                    writing.require_regular_file(place, path)
                    if path not in contents:
                        place.remove()
                if path in contents:
                    writing.write(path, contents[path], public=True)
            except CannotWrite as error:
                self.problems.add(str(error))
        self._written = set(contents)
