"""leaktop record"""

from __future__ import annotations

from typing import Any

import click

from tracer.cli.completion import complete_target
from tracer.cli.options import Options, own_help, tracing_options
from tracer.cli.tracing import trace
from tracer.cli.values import SIZE
from tracer.target.lookup import select
from tracer.views.formats import FORMATS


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
    if not when_above:
        trace(lambda: select(target), options)
        return
    from tracer.cli.waiting import Wait

    wait = Wait(target, when_above, options.follow)
    trace(wait.until_large, options, on_opened=wait.report_to)
