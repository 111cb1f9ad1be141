"""leaktop doctor"""

from __future__ import annotations

import sys

import click

from tracer.cli.completion import complete_target
from tracer.text import printable

_COLOURS = {"ok": "green", "limited": "yellow", "failed": "red"}
_STATE_WIDTH, _SUBJECT_WIDTH = 8, 11
_INDENT = " " * (_STATE_WIDTH + _SUBJECT_WIDTH + 2)  # a remedy stands under its finding


@click.command("doctor", short_help="Check what works on this host and target.")
@click.argument("target", required=False, shell_complete=complete_target)
def command(target: str | None) -> None:
    """Try what tracing needs on this host, and give the remedy for what does not work.

    With TARGET, also look at its allocator, sandbox and symbols. TARGET is only read, never stopped or
    changed. The exit status is 1 if tracing cannot work.

    \b
    Example:
      sudo leaktop doctor condor_schedd
    """
    from tracer.session.doctor import conclusion, examine
    from tracer.target.lookup import select

    checks = []
    for check in examine(() if target is None else select(target).processes):
        checks.append(check)
        state = click.style(f"{check.state:<{_STATE_WIDTH}}", fg=_COLOURS[check.state])
        click.echo(f"{state} {check.subject:<{_SUBJECT_WIDTH}} {printable(check.finding)}")
        if check.remedy:
            click.echo(_INDENT + printable(check.remedy))
    works, words = conclusion(checks)
    click.echo(f"\n{words}")
    sys.exit(0 if works else 1)
