"""leaktop diff: compares two recordings."""

from __future__ import annotations

from pathlib import Path

import click

from tracer.cli.options import (
    FILE,
    debug_option,
    force_option,
    format_option,
    module_option,
    suppressions_option,
)
from tracer.cli.output import check_output, deliver
from tracer.cli.report import input_files, refined
from tracer.cli.status import exit_on_leak
from tracer.comparison import Comparison
from tracer.model import Source
from tracer.text import decode


@click.command("diff", short_help="Compare two recordings.")
@click.argument("old", type=FILE)
@click.argument("new", type=FILE)
@format_option("json", "html")
@module_option
@suppressions_option
@debug_option
@click.option("--fail-on-leak", is_flag=True, help="Exit 3 if NEW has a new or clearly faster leak.")
@click.option("-o", "--output", type=FILE, help="Write to this file.")
@force_option
def command(
    old: Path,
    new: Path,
    format_name: str,
    module: str | None,
    suppressions: tuple[Path, ...],
    debug_directories: tuple[str, ...],
    fail_on_leak: bool,
    output: Path | None,
    force: bool,
) -> None:
    """Compare two recordings: new, fixed, faster and slower leaks, and owners that changed size.

    The runs may differ in length, load and version. A leak is fixed only if NEW ran its code.

    \b
    Example:
      leaktop diff before.leaktop after.leaktop --fail-on-leak
    """
    from tracer.analysis.compare import compare
    from tracer.store.recording import open_recording

    check_output(output, input_files([old, new], suppressions, debug_directories, output), force)
    recordings = [open_recording(path).with_emptied_sites() for path in (old, new)]
    snapshots = refined([each.latest() for each in recordings], module, suppressions, debug_directories)
    before, after = (recording.showing(snapshot) for recording, snapshot in zip(recordings, snapshots))
    comparison = compare(decode(bytes(old)), before.latest(), decode(bytes(new)), after.latest())
    deliver(_render(comparison, format_name, before, after).encode(), output, force=force)
    if fail_on_leak:
        exit_on_leak(comparison.regressed, comparison.new.blind_spots)


def _render(comparison: Comparison, format_name: str, old: Source, new: Source) -> str:
    from tracer.views.diff import diff_document, render_diff
    from tracer.views.document import render_json

    if format_name == "html":
        from tracer.views.html import render_diff_html

        return render_diff_html(comparison, old, new)
    if format_name == "json":
        return render_json(diff_document(comparison))
    return f"{render_diff(comparison)}\n"
