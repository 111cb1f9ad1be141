"""leaktop scan"""

from __future__ import annotations

import contextlib
import os
import sys
import time

import click

from tracer.blind_spots.scan import from_sentences
from tracer.cli.completion import complete_target
from tracer.cli.options import format_option, rows_option
from tracer.cli.output import print_text
from tracer.cli.signals import stop_on_signals
from tracer.cli.status import exit_on_leak

_CONTENT_BYTES = 64


class _Progress:
    """On standard error, once a scan has taken a second: in place on a terminal, else every ten seconds."""

    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._due = time.monotonic() + 1

    def show(self, share: float) -> None:
        if share == 1:
            self.clear()
        elif time.monotonic() >= self._due:
            self._due = time.monotonic() + (0.2 if self._terminal else 10)
            click.echo("\r" * self._terminal + f"scanning: {share:.0%}", err=True, nl=not self._terminal)

    def clear(self) -> None:
        if self._terminal:
            click.echo("\r\033[K", err=True, nl=False)


@click.command("scan", short_help="List what is lost already.")
@click.argument("target", shell_complete=complete_target)
@format_option("json")
@rows_option(15, "Groups in each table")
@click.option(
    "--contents", is_flag=True, help="Show the start of one block of each lost group. It may be secret."
)
@click.option("--swap-in", is_flag=True, help="Scan even if that brings much of the target back from swap.")
@click.option("--fail-on-leak", is_flag=True, help="Exit 3 if anything is lost, and 1 if that is not known.")
def command(
    target: str, format_name: str, rows: int, contents: bool, swap_in: bool, fail_on_leak: bool
) -> None:
    """List what is lost already, however long ago it was allocated.

    It reads glibc's heap while TARGET runs, and pauses it only to read registers. Nothing is traced.

    \b
    Example:
      sudo leaktop scan condor_schedd
    """
    from tracer.analysis.heap import scan_heap
    from tracer.errors import TargetGone
    from tracer.model import Target
    from tracer.target.lookup import select
    from tracer.target.modules import Modules
    from tracer.target.process import Process
    from tracer.views.document import write_json
    from tracer.views.scan import ScanReport, render_scan, scan_document

    stop, progress, began = stop_on_signals(), _Progress(), time.monotonic()
    with Process(select(target).processes[0]) as process:
        try:
            scan = scan_heap(process, Modules(process).loaded, progress.show, stop.is_set, swap_in=swap_in)
        finally:
            progress.clear()
        census, samples = scan.census, {}
        if census and contents:
            for group in census.lost:
                address = census.lost_examples[group.type, group.size]
                with contextlib.suppress(TargetGone):
                    samples[group] = process.read(address, min(group.size, _CONTENT_BYTES))
    report = ScanReport(
        Target(process.pid, process.command, os.uname().nodename),
        from_sentences(scan.blind_spots, scan.checked),
        census.live if census else None,
        census.lost if census and scan.checked else None,
        census.probable_bytes if census else 0,
        time.monotonic() - began,
        scan.passes,
        scan.longest_pause,
        samples,
    )
    if format_name == "json":
        write_json(scan_document(report), sys.stdout)
    else:
        print_text(render_scan(report, rows))
    if fail_on_leak:
        exit_on_leak(bool(report.lost), report.blind_spots)
