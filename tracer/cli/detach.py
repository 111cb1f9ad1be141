"""leaktop detach"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import click

from tracer.cli.completion import complete_target
from tracer.cli.tracing import require_root
from tracer.errors import LeaktopError, NoSuchTarget, TargetGone
from tracer.target.lookup import select
from tracer.target.process import Identity, Process
from tracer.target.tree import Tree


def _hooked_descendants(ancestors: Sequence[Identity]) -> list[Identity]:
    """Under --follow each has tables of its own, so the parent's do not lead to it."""
    others = (each.identity for each in Tree(ancestors).members() if each.identity not in ancestors)
    return [each for each in others if _has_tables(each)]


def _has_tables(identity: Identity) -> bool:
    from tracer.engine.gate.mapping import find_tables

    with contextlib.suppress(LeaktopError, PermissionError), Process(identity, from_outside=True) as process:
        return bool(find_tables(process))
    return False


def _detach_from(identity: Identity) -> str:
    from tracer.session.detaching import detach

    if undone := detach(identity):
        return "detached: " + "\n".join(undone)
    return f"nothing to undo: checked that no slot of process {identity.pid} points at a gate"


@click.command("detach")
@click.argument("target", shell_complete=complete_target)
def command(target: str) -> None:
    """Undo what a killed leaktop left in place.

    What it left is harmless, but costs a few nanoseconds for each allocation, and 4 MiB of address
    space. Its descendants are detached too, unless another leaktop is tracing them.

    \b
    Example:
      sudo leaktop detach condor_schedd
    """
    from tracer.engine.claim import AlreadyTraced

    require_root()
    processes = select(target, most=None).processes
    failures = []
    for identity in processes:  # a failure with one is no reason to leave the others hooked
        try:
            click.echo(_detach_from(identity), err=True)
        except LeaktopError as error:
            if len(processes) == 1 or not isinstance(error, (NoSuchTarget, TargetGone)):
                failures.append(error)
    for identity in _hooked_descendants(processes):
        try:
            click.echo(f"descendant {identity.pid}: {_detach_from(identity)}", err=True)
        except (NoSuchTarget, TargetGone, AlreadyTraced) as error:
            click.echo(f"descendant {identity.pid} is left alone: {error}", err=True)
        except LeaktopError as error:
            failures.append(error)
    if failures:
        raise LeaktopError(" ".join(map(str, failures)), failures[0].remedy) if failures[1:] else failures[0]
