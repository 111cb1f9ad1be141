"""leaktop scan"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tracer.cli.completion import complete_target
from tracer.cli.options import FILE, force_option, format_option, rows_option
from tracer.cli.output import check_recording, print_json, print_text
from tracer.cli.printing import tell
from tracer.cli.signals import stop_on_signals
from tracer.cli.status import exit_on_leak
from tracer.cli.values import DURATION
from tracer.errors import NoSuchTarget, TargetGone

if TYPE_CHECKING:
    from tracer.session.inspection import Inspection

# Seconds. A quick scan shows no progress. A terminal has it in place, and a log gets a line now and then.
_FIRST_PROGRESS, _TERMINAL_PROGRESS, _LOGGED_PROGRESS = 1.0, 0.2, 10.0
_CLEAR_LINE = "\r\033[K"
_CORE_START_BYTES = 32  # more than it takes to tell an ELF file's type


class _Progress:
    """On standard error."""

    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._due = time.monotonic() + _FIRST_PROGRESS

    def show(self, words: str) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + (_TERMINAL_PROGRESS if self._terminal else _LOGGED_PROGRESS)
            click.echo(_CLEAR_LINE * self._terminal + f"scanning: {words}", err=True, nl=not self._terminal)

    def clear(self) -> None:
        if self._terminal:
            click.echo(_CLEAR_LINE, err=True, nl=False)


def _is_a_core(target: str) -> bool:
    """A file that happens to have a process's name or pid, such as its program, does not hide the process."""
    from tracer.heap.memory.core_file import starts_like_a_core
    from tracer.target.lookup import select

    if not os.path.isfile(target):
        return False
    with contextlib.suppress(OSError), open(target, "rb") as file:
        if starts_like_a_core(file.read(_CORE_START_BYTES)):
            return True
    try:
        select(target)
    except NoSuchTarget:
        return True  # reading it will say what it is
    return False


def _open(
    target: str, is_core: bool, swap_in: bool, directories: Sequence[str], stack: contextlib.ExitStack
) -> list[Inspection]:
    from tracer.heap.memory.core import CoreMemory
    from tracer.session.inspection import of_core, of_process
    from tracer.target.lookup import select
    from tracer.target.process import Process

    if is_core:
        return [of_core(stack.enter_context(CoreMemory(target, directories)))]
    processes = (stack.enter_context(Process(each)) for each in select(target).processes)
    return [of_process(process, swap_in, is_awaited=True) for process in processes]


def _inspect(
    inspections: Sequence[Inspection],
    duration: float | None,
    contents: bool,
    output: Path | None,
    force: bool,
) -> None:
    from tracer.files.places import CannotWrite
    from tracer.session.inspection import rounds
    from tracer.store.writer import Writer

    stop, progress, began = stop_on_signals(), _Progress(), time.monotonic()

    def keep_going(share: float) -> bool:
        progress.show(f"{min((time.monotonic() - began) / duration, 1) if duration else share:.0%}")
        return not stop.is_set()

    writer = Writer(output, overwrite=force) if output else None
    try:
        for _ in rounds(inspections, duration, stop):
            for inspection in inspections:
                try:
                    if not inspection.is_gone:
                        inspection.scan(keep_going, contents)
                except TargetGone:
                    if inspection is inspections[0]:  # a server's other processes may end at any time
                        raise
                    tell(f"note: process {inspection.target.pid} ended before it could be scanned")
            if writer:
                writer.add(inspections[0].snapshot())
    except BaseException:
        if writer:
            writer.discard()
        raise
    finally:
        progress.clear()
    if writer:
        writer.close(
            inspections[0].snapshot()._replace(ended="interrupted" if stop.is_set() else "the scan was done")
        )
        if writer.problem:
            raise CannotWrite(writer.problem)


def _show(inspections: Sequence[Inspection], format_name: str, rows: int) -> None:
    from tracer.views.scan import render_scan, scan_document

    results = [(each.snapshot(), each.last) for each in inspections if each.last]
    if format_name == "json":
        main, *others = (scan_document(*result) for result in results)
        print_json(main | {"others": others})
    else:
        print_text("\n\n".join(render_scan(*result, rows) for result in results))


@click.command("scan", short_help="List what is lost already, and who holds the rest.")
@click.argument("target", metavar="TARGET|CORE", shell_complete=complete_target)
@click.option("-d", "--duration", type=DURATION, help="Scan again and again for so long, to see what grows.")
@format_option("json")
@rows_option(15, "Rows in each table")
@click.option("-o", "--output", type=FILE, help="Also write a recording, for `report` and `diff`.")
@force_option
@click.option(
    "--contents", is_flag=True, help="Show the start of one block of each lost group. It may be secret."
)
@click.option("--swap-in", is_flag=True, help="Scan even if that brings much of the target back from swap.")
@click.option(
    "--debug-dir",
    "directories",
    multiple=True,
    type=click.Path(exists=True),
    help="Find the program and libraries of a core here, by build id. May be repeated.",
)
@click.option(
    "--fail-on-leak", is_flag=True, help="Exit 3 if anything is lost or grows, and 1 if that is not known."
)
def command(
    target: str,
    duration: float | None,
    format_name: str,
    rows: int,
    output: Path | None,
    force: bool,
    contents: bool,
    swap_in: bool,
    directories: tuple[str, ...],
    fail_on_leak: bool,
) -> None:
    """List what is lost already, however long ago it was allocated, and who holds the rest.

    It reads the heap while TARGET runs, and pauses it only to read registers. Nothing is traced. A core file
    can take the place of a process, and needs no root.

    \b
    Example:
      sudo leaktop scan condor_schedd
      sudo leaktop scan condor_schedd --duration 1m
      leaktop scan core.4242
    """
    is_core = _is_a_core(target)
    if is_core and duration:
        raise click.UsageError(
            "A core shows one moment, so --duration does not apply. Compare two with `diff`."
        )
    check_recording(output, format_name, [target] if is_core else [])
    with contextlib.ExitStack() as stack:
        inspections = _open(target, is_core, swap_in, directories, stack)
        if output and len(inspections) > 1:
            pids = ", ".join(str(each.target.pid) for each in inspections)
            raise click.UsageError(
                f"-o records one process, and TARGET stands for several. Give one of: {pids}."
            )
        _inspect(inspections, duration, contents, output, force)
    _show(inspections, format_name, rows)
    if fail_on_leak:
        snapshots = [each.snapshot() for each in inspections if each.last]
        leaks = any(each.lost_earlier or each.findings for each in snapshots)
        exit_on_leak(leaks, [spot for each in snapshots for spot in each.blind_spots])
