"""leaktop diff: compares two recordings."""

from __future__ import annotations

import io
import sys
from pathlib import Path

import click

from tracer.cli.output import deliver
from tracer.cli.values import LEAK_FOUND
from tracer.comparison import Comparison
from tracer.model import Source
from tracer.text import decode

_FILE = click.Path(dir_okay=False, readable=False, path_type=Path)


@click.command("diff")
@click.argument("old", type=_FILE)
@click.argument("new", type=_FILE)
@click.option(
    "--format", "layout", type=click.Choice(["text", "json", "html"]), default="text", help="Default: text."
)
@click.option("--module", metavar="TEXT", help="Only stacks through a module whose name contains TEXT.")
@click.option(
    "--suppressions", type=_FILE, multiple=True, help="Hide what a LeakSanitizer or valgrind file names."
)
@click.option("--fail-on-leak", is_flag=True, help="Exit 3 if NEW has a new or clearly faster leak.")
@click.option("-o", "--output", type=_FILE, help="Write to this file.")
def command(
    old: Path,
    new: Path,
    layout: str,
    module: str | None,
    suppressions: tuple[Path, ...],
    fail_on_leak: bool,
    output: Path | None,
) -> None:
    """Compare two recordings: new, fixed, faster and slower leaks.

    Rates are compared, so the runs may differ in length. Stacks are matched by name, so they may be of
    different versions.

    \b
    Example:
      leaktop diff before.leaktop after.leaktop --fail-on-leak
    """
    from tracer.analysis.compare import compare
    from tracer.analysis.suppressions import load
    from tracer.store.recording import open_recording
    from tracer.store.refine import through_module

    rules = load(suppressions)
    recordings = [open_recording(path) for path in (old, new)]
    snapshots = [recording.latest() for recording in recordings]
    before, after = (rules.apply(through_module(each, module) if module else each) for each in snapshots)
    comparison = compare(decode(bytes(old)), before, decode(bytes(new)), after)
    deliver(_render(comparison, layout, *recordings).encode(), output)
    if fail_on_leak and comparison.regressed:
        sys.exit(LEAK_FOUND)


def _render(comparison: Comparison, layout: str, old: Source, new: Source) -> str:
    from tracer.views.diff import diff_document, render_diff
    from tracer.views.document import write_json

    if layout == "html":
        from tracer.views.html import render_diff_html

        return render_diff_html(comparison, old, new)
    if layout == "json":
        write_json(diff_document(comparison), stream := io.StringIO())
        return stream.getvalue()
    return f"{render_diff(comparison)}\n"
