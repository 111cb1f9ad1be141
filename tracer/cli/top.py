"""leaktop top"""

from __future__ import annotations

from typing import Any

import click

from tracer.cli.completion import complete_target
from tracer.cli.options import Options, tracing_options, view_options
from tracer.cli.tracing import has_live_view, require_root, trace
from tracer.target.jobs import job_of
from tracer.target.lookup import Selection, candidates, select
from tracer.target.process import Identity
from tracer.text import format_bytes, printable

_SUGGESTED = 8  # processes, in the message for a missing TARGET


def _choose(options: Options) -> Identity | None:
    if not has_live_view(options):
        rows = [
            f"{each.pid:>8} {format_bytes(each.resident_bytes):>8}  {each.name()}"
            for each in candidates(_SUGGESTED)
        ]
        raise click.UsageError("\n".join(["Give a TARGET, such as one of these:", *map(printable, rows)]))
    require_root()
    from tracer.views.choice import Choice, Menu
    from tracer.views.live.picker import pick

    def menu() -> Menu:
        return Menu(
            [
                Choice(
                    each.pid,
                    each.command(),
                    each.resident_bytes,
                    start_ticks=each.identity.start_ticks,
                    job=job_of(each.identity),
                )
                for each in candidates()
            ]
        )

    chosen = pick(menu)
    return Identity(*chosen.identity) if chosen else None


@click.command("top", short_help="Show live which stacks of a process hold unfreed memory.")
@click.argument("target", required=False, shell_complete=complete_target)
@view_options
@tracing_options
def command(target: str | None, **given: Any) -> None:
    """Attach to a running process, and show live which stacks hold unfreed memory.

    TARGET is a pid, a process name, a systemd unit, job:123.0, slot:slot1_2 or container:ID. Without it,
    choose from a list.

    \b
    Example:
      sudo leaktop top condor_schedd
      sudo leaktop top 4242 --duration 10m --scan --format json
    """
    options = Options(**given)
    if target is not None:
        trace(lambda: select(target), options)
    elif chosen := _choose(options):
        trace(lambda: Selection((chosen,)), options)
