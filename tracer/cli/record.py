"""leaktop record"""

from __future__ import annotations

import time
from typing import Any

import click

from tracer.cli.completion import complete_target
from tracer.cli.options import Options, tracing_options
from tracer.cli.signals import stop_on_signals
from tracer.cli.tracing import trace
from tracer.cli.values import SIZE
from tracer.errors import LeaktopError, NoSuchTarget, TargetGone
from tracer.target.lookup import find_pid
from tracer.target.memory import read_memory
from tracer.target.process import Process
from tracer.text import format_bytes, printable


def _is_above(pid: int, size: float) -> bool:
    with Process(pid) as process:
        memory = read_memory(process)
    return memory.resident_bytes + memory.swap_bytes >= size


def _once_above(target: str, size: float) -> int:
    """A target that is given by name may be restarted meanwhile."""
    pid, stop = find_pid(target), stop_on_signals()
    click.echo(f"waiting until {printable(target)} holds {format_bytes(size)}", err=True)
    while not stop.is_set():
        try:
            if _is_above(pid := pid or find_pid(target), size):
                return pid
        except (NoSuchTarget, TargetGone):
            if target.isdigit():
                raise LeaktopError(
                    f"Process {target} ended before it was that large.", "Give a name."
                ) from None
            pid = 0
        time.sleep(0.5)
    click.echo("stopped before the target was that large; nothing was recorded", err=True)
    raise click.exceptions.Exit


@click.command("record", short_help="Trace without a view, for hours or weeks.")
@click.argument("target", shell_complete=complete_target)
@click.option("--when-above", type=SIZE, help="Wait, unattached, until resident memory and swap reach SIZE.")
@tracing_options
def command(target: str, when_above: float | None, **given: Any) -> None:
    """Trace without a view, for hours or weeks, into the file given by -o.

    \b
    Example:
      sudo leaktop record condor_schedd -o schedd.leaktop --duration 7d
    """
    options = Options(**given, interval=None)
    if not (options.output or options.textfile or options.listen or options.classad):
        raise click.UsageError("Give -o FILE to record into, or one of --textfile, --listen and --classad.")
    trace(lambda: _once_above(target, when_above) if when_above else find_pid(target), options)
