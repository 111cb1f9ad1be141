"""leaktop report: read a recording."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import click

from tracer.cli.moments import MOMENT
from tracer.cli.options import (
    FILE,
    debug_option,
    filters_of,
    force_option,
    module_option,
    suppressions_option,
)
from tracer.cli.output import check_output, deliver
from tracer.cli.printing import tell
from tracer.cli.status import exit_on_leak, has_leak
from tracer.cli.tracing import has_terminal
from tracer.model import Snapshot
from tracer.views import formats

_ELF_MAGIC = b"\x7fELF"
_SUPPRESSION_FORMATS = {"lsan-suppressions": "lsan", "valgrind-suppressions": "valgrind"}


@click.command("report", short_help="Read a recording, or export it.")
@click.argument("file", type=click.Path(readable=False, path_type=Path))
@click.option(
    "--format",
    "format_name",
    type=click.Choice([*formats.FORMATS, *_SUPPRESSION_FORMATS]),
    default="text",
    metavar="NAME",
    help=f"One of {', '.join([*formats.FORMATS, *_SUPPRESSION_FORMATS])}.",
)
@click.option("-o", "--output", type=FILE, help="Write to this file.")
@force_option
@click.option("-i", "--interactive", is_flag=True, help="Browse the recording as in the live view.")
@click.option(
    "--since", type=MOMENT, help="Judge from here: 2h after the attach, -2h before the end, or a date."
)
@click.option("--until", type=MOMENT, help="Judge up to here, and show what was held then.")
@module_option
@suppressions_option
@debug_option
@click.option("--fail-on-leak", is_flag=True, help="Exit 3 on a leak, or 1 if one could be hidden.")
def command(
    file: Path,
    format_name: str,
    output: Path | None,
    force: bool,
    interactive: bool,
    since: datetime | float | None,
    until: datetime | float | None,
    module: str | None,
    suppressions: tuple[Path, ...],
    debug_directories: tuple[str, ...],
    fail_on_leak: bool,
) -> None:
    """Read a recording, even one that is still being written. Needs no root.

    \b
    Example:
      leaktop report schedd.leaktop --since -1d
      leaktop report schedd.leaktop --interactive
      leaktop report schedd.leaktop --format html -o schedd.html
    """
    from tracer.store.recording import open_recording

    if interactive and (output or format_name != "text"):
        raise click.UsageError("--interactive takes neither --format nor -o.")
    if interactive and not has_terminal():
        raise click.UsageError("--interactive needs a terminal.")
    if format_name in formats.BINARY and not output and sys.stdout.isatty():
        raise click.UsageError(f"{format_name} is binary; add -o FILE.")
    check_output(output, input_files([file], suppressions, debug_directories, output), force)
    recording = open_recording(file, since, until)
    (snapshot,) = refined([recording.latest()], module, suppressions, debug_directories)
    if snapshot.ended is None and until is None:
        tell("note: the run had not ended: it was saved with key w, still goes on, or leaktop was killed")
    if interactive:
        from tracer.views.live.app import show

        show(recording.showing(snapshot))
    elif format_name in _SUPPRESSION_FORMATS:
        from tracer.analysis.suppressions import write

        deliver(write(snapshot, _SUPPRESSION_FORMATS[format_name]).encode(), output, force=force)
    else:
        content = formats.render(format_name, recording.showing(snapshot))
        deliver(content, output, public=format_name in formats.FOR_COLLECTORS, force=force)
    if format_name in (*formats.WITHOUT_BLIND_SPOTS, *_SUPPRESSION_FORMATS):
        for spot in snapshot.blind_spots:
            tell(f"blind spot: {spot.text}")
    if fail_on_leak:
        exit_on_leak(has_leak(snapshot), snapshot.blind_spots)


def input_files(
    recordings: Sequence[Path], suppressions: Sequence[Path], debug_places: Sequence[str], output: Path | None
) -> list[Path]:
    """Which debug files are read is not known yet, so any ELF file among them counts."""
    files = [*recordings, *suppressions]
    if output and os.path.isfile(output) and os.access(output, os.R_OK):
        is_among_them = any(output.resolve().is_relative_to(Path(place).resolve()) for place in debug_places)
        with output.open("rb") as file:
            if is_among_them and file.read(len(_ELF_MAGIC)) == _ELF_MAGIC:
                files.append(output)
    return files


def refined(
    snapshots: Sequence[Snapshot],
    module: str | None,
    suppressions: Sequence[Path],
    debug_directories: Sequence[str],
) -> list[Snapshot]:
    """Names come first, since suppressions match them."""
    from tracer.analysis.suppressions import load
    from tracer.store import refine

    rules = load(suppressions)
    if debug_directories:
        snapshots = refine.renamed(snapshots, debug_directories)
    if module:
        snapshots = refine.through_module(snapshots, module)
    return [refine.noting(rules.apply(each), filters_of(module, suppressions)) for each in snapshots]
