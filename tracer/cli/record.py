"""leaktop record"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

import click

from tracer.cli.completion import complete_target
from tracer.cli.options import Options, own_help, tracing_options
from tracer.cli.signals import stop_on_signals
from tracer.cli.tracing import trace
from tracer.cli.values import SIZE
from tracer.errors import LeaktopError, NoSuchTarget
from tracer.target.lookup import LASTING_SECONDS, Selection, select
from tracer.target.process import Identity
from tracer.target.table import Entry, age_of, reread
from tracer.target.tree import Tree, read_counters
from tracer.text import format_bytes, printable
from tracer.views.formats import FORMATS

_LOOK_AGAIN_SECONDS = 0.5


def _bytes_held(identity: Identity) -> int:
    counters = read_counters(identity)
    return counters.resident_bytes + counters.swap_bytes if counters else 0


def _lasting_members(tree: Tree, fits: Callable[[Entry], bool]) -> list[Identity]:
    lasting = (each.identity for each in tree.members() if age_of(each.identity) >= LASTING_SECONDS)
    return [entry.identity for entry in map(reread, lasting) if entry and fits(entry)]


def _await_size(selection: Selection, size: float, stop: threading.Event) -> Selection | None:
    """The processes that the target stands for, once one of them is that large. None if all have ended."""
    fits, tree = selection.fits, Tree(selection.processes)
    while not stop.is_set():
        running = [each for each in selection.processes if reread(each)]
        present = [*running, *(_lasting_members(tree, fits) if fits else ())]
        if not present:
            return None
        if large := [each for each in present if _bytes_held(each) >= size]:
            # A child that was not there at the look-up is traced at once only if it is the reason.
            return selection._replace(processes=tuple(dict.fromkeys([*running, *large])))
        time.sleep(_LOOK_AGAIN_SECONDS)
    return None


def _once_above(target: str, size: float) -> Selection:
    """A target that is given by name may be restarted meanwhile."""
    selection: Selection | None = select(target)
    stop = stop_on_signals()
    click.echo(f"waiting until {printable(target)} holds {format_bytes(size)}", err=True)
    while not stop.is_set():
        if selection and (large := _await_size(selection, size, stop)):
            return large
        if stop.is_set():
            break
        if selection and not selection.fits:
            raise LeaktopError(f"Process {target} ended before it was that large.", "Give a name.")
        time.sleep(_LOOK_AGAIN_SECONDS)
        try:
            selection = select(target)
        except NoSuchTarget:
            selection = None
    click.echo("stopped before the target was that large; nothing was recorded", err=True)
    raise click.exceptions.Exit


@own_help(format_name=f"Of the result that is printed at the end: {', '.join(FORMATS)}.")
@click.command("record", short_help="Trace without a view, for hours or weeks.")
@click.argument("target", shell_complete=complete_target)
@click.option("--when-above", type=SIZE, help="Wait, unattached, until resident memory and swap reach SIZE.")
@tracing_options
def command(target: str, when_above: float | None, **given: Any) -> None:
    """Trace without a view, for hours or weeks, into the file given by -o.

    `leaktop report` reads that file, during the run too. Ctrl-C or SIGTERM ends the run in order.

    \b
    Example:
      sudo leaktop record condor_schedd -o schedd.leaktop --duration 7d
    """
    options = Options(**given, interval=None)
    if not (options.output or options.textfile or options.listen or options.classad):
        raise click.UsageError("Give -o FILE to record into, or one of --textfile, --listen and --classad.")
    trace(lambda: _once_above(target, when_above) if when_above else select(target), options)
