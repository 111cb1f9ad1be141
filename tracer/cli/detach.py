"""leaktop detach"""

from __future__ import annotations

import click

from tracer.cli.completion import complete_target
from tracer.cli.tracing import require_root
from tracer.errors import LeaktopError, NoSuchTarget, TargetGone
from tracer.target.lookup import select
from tracer.target.process import Identity, Process


def _detach_from(identity: Identity) -> str:
    from tracer.engine.base import Subject
    from tracer.engine.claim import claim
    from tracer.engine.exports import ExportsCache
    from tracer.engine.gate.children import detach_children
    from tracer.engine.gate.detach import detach_gate
    from tracer.target.modules import Modules

    with Process(identity) as process, claim(process.pid):
        result = detach_gate(Subject(process, Modules(process), ExportsCache()))
    if result.slots or result.tables:
        return "\n".join([f"detached: {result}", *detach_children(identity, result.tables)])
    return f"nothing to undo: checked that no slot of process {process.pid} points at a gate"


@click.command("detach")
@click.argument("target", shell_complete=complete_target)
def command(target: str) -> None:
    """Undo what a killed leaktop left in place.

    What it left is harmless, but costs a few nanoseconds for each allocation, and 4 MiB of address
    space. Children that were forked during that trace are detached too.

    \b
    Example:
      sudo leaktop detach condor_schedd
    """
    require_root()
    processes = select(target, most=None).processes
    failures = []
    for identity in processes:  # a failure with one is no reason to leave the others hooked
        try:
            click.echo(_detach_from(identity), err=True)
        except LeaktopError as error:
            if len(processes) == 1 or not isinstance(error, (NoSuchTarget, TargetGone)):
                failures.append(error)
    if failures:
        raise LeaktopError(" ".join(map(str, failures)), failures[0].remedy) if failures[1:] else failures[0]
