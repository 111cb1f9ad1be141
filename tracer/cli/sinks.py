"""The files and servers that a run keeps up to date."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from tracer.cli.options import Options
from tracer.cli.output import check_recording
from tracer.model import Snapshot
from tracer.standing import Board

if TYPE_CHECKING:
    from tracer.store.writer import Writer
    from tracer.views.exports.collectors import Collectors


class Sinks:
    """Opened before the attach, so that a bad path or port costs the target nothing."""

    def __init__(self, options: Options, tell: Callable[[str], None]) -> None:
        self._tell = tell
        self._told: set[str] = set()
        self._collectors: Collectors | None = None
        self._writer: Writer | None = None
        self._last: Snapshot | None = None
        try:
            self._open(options)
        except BaseException:
            self.close()
            raise

    def _open(self, options: Options) -> None:
        status_files = {"--textfile": options.textfile, "--classad": options.classad}
        inputs = [*options.suppressions, *map(Path, options.other_inputs)]
        check_recording(options.output, options.format_name, inputs, status_files)
        if options.textfile or options.listen or options.classad:
            from tracer.views.exports.collectors import Collectors

            self._collectors = Collectors(options.textfile, options.listen, options.classad)
            if options.listen:
                self._tell(f"serving metrics at {self._collectors.url}")
        if options.output:
            from tracer.store.writer import Writer

            self._writer = Writer(options.output, overwrite=options.force)

    def _report_problems(self) -> None:
        problems = set(self._collectors.problems if self._collectors else ())
        if self._writer and self._writer.problem:
            problems.add(self._writer.problem)
        for problem in problems - self._told:
            self._tell(f"warning: {problem}")
        self._told = problems

    def show_waiting(self, board: Board) -> None:
        if self._collectors:
            self._collectors.offer(lambda: board)
        self._report_problems()

    def add(self, snapshot: Snapshot) -> None:
        is_first, self._last, now = self._last is None, snapshot, time.time()
        if self._collectors:
            from tracer.views.exports.standings import board_of

            self._collectors.offer(lambda: board_of(snapshot, now), at_once=is_first)
        if self._writer and not snapshot.ended:
            self._writer.add(snapshot)
        self._report_problems()

    def close(self) -> str | None:
        """Why the recording, if there is one, lacks the end of the run."""
        if self._collectors:
            self._collectors.close()
        self._report_problems()
        self._collectors = None
        if self._writer and self._last:
            self._writer.close(self._last)
        elif self._writer:
            self._writer.discard()
        writer, self._writer = self._writer, None
        return writer.problem if writer else None
