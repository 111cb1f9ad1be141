"""--arguments, which every command takes."""

from __future__ import annotations

import click

from tracer import command_line

_OPTION = click.Option(
    ["--arguments"],
    is_flag=True,
    expose_value=False,
    callback=lambda _context, _option, given: command_line.show_arguments() if given else None,
    help="Store and show whole command lines. They may hold passwords.",
)


def add_arguments_option(command: click.Command) -> click.Command:
    if _OPTION not in command.params:
        command.params.append(_OPTION)
    return command
