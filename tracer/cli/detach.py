"""leaktop detach"""

from __future__ import annotations

import click

from tracer.cli.completion import complete_target
from tracer.cli.tracing import require_root
from tracer.target.lookup import find_pid


@click.command("detach")
@click.argument("target", shell_complete=complete_target)
def command(target: str) -> None:
    """Undo what a killed leaktop left in place.

    What it left is harmless, but costs a few nanoseconds for each allocation.

    \b
    Example:
      sudo leaktop detach condor_schedd
    """
    from tracer.engine.base import Subject
    from tracer.engine.claim import claim
    from tracer.engine.exports import ExportsCache
    from tracer.engine.gate.detach import detach_gate
    from tracer.target.modules import Modules
    from tracer.target.process import Process

    require_root()
    with Process(find_pid(target)) as process, claim(process.pid):
        result = detach_gate(Subject(process, Modules(process), ExportsCache()))
    if result.slots:
        click.echo(f"detached: {result}", err=True)
    else:
        click.echo(
            f"nothing to undo: checked that no slot of process {process.pid} points at a gate", err=True
        )
