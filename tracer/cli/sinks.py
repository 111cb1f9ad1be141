"""The files and servers that a run keeps up to date."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from tracer.cli.options import Options
from tracer.cli.output import check_recording
from tracer.model import Snapshot

if TYPE_CHECKING:
    from tracer.store.writer import Writer


class _Export(Protocol):
    @property
    def problem(self) -> str | None: ...
    def add(self, snapshot: Snapshot) -> None: ...
    def close(self) -> None: ...


class Sinks:
    """Opened before the attach, so that a bad path or port costs the target nothing."""

    def __init__(self, options: Options, tell: Callable[[str], None]) -> None:
        self._tell = tell
        self._told: set[str] = set()
        self._exports: list[_Export] = []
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
        if options.textfile or options.listen:
            from tracer.views.exports.prometheus import Exporter

            self._exports.append(exporter := Exporter(options.textfile, options.listen))
            if options.listen:
                self._tell(f"serving metrics at {exporter.url}")
        if options.classad:
            from tracer.views.exports import classad, status_file

            self._exports.append(status_file.StatusFile(options.classad, classad.render))
        if options.output:
            from tracer.store.writer import Writer

            self._writer = Writer(options.output, overwrite=options.force)

    def _report_problems(self) -> None:
        problems = {sink.problem for sink in (*self._exports, self._writer) if sink and sink.problem}
        for problem in problems - self._told:
            self._tell(f"warning: {problem}")
        self._told = problems

    def add(self, snapshot: Snapshot) -> None:
        self._last = snapshot
        for export in self._exports:
            export.add(snapshot)
        if self._writer and not snapshot.ended:
            self._writer.add(snapshot)
        self._report_problems()

    def close(self) -> str | None:
        """Why the recording, if there is one, lacks the end of the run."""
        for export in self._exports:
            export.close()
        self._report_problems()
        self._exports.clear()
        if self._writer and self._last:
            self._writer.close(self._last)
        elif self._writer:
            self._writer.discard()
        writer, self._writer = self._writer, None
        return writer.problem if writer else None
