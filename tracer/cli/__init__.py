"""The command line: one module a command, each loaded only when it is used."""

from __future__ import annotations

import ctypes
import gc
import importlib
import logging
import os
import sys

import click
from click.shell_completion import CompletionItem

from tracer import __version__
from tracer.cli.arguments import add_arguments_option
from tracer.cli.completion import complete_target
from tracer.cli.log import add_log_options, split_log_options
from tracer.cli.mistyped import refuse_a_mistyped_command
from tracer.cli.output import discard_unwritable_output
from tracer.cli.printing import show_error
from tracer.errors import LeaktopError

_log = logging.getLogger(__name__)

COMMANDS = (
    "top",
    "run",
    "record",
    "watch",
    "report",
    "diff",
    "scan",
    "mem",
    "trim",
    "memleak",
    "detach",
    "doctor",
    "demo",
)
_OBJECTS_A_COLLECTION = 10_000  # at Python's usual 700, collections take a sixth of the start
_M_ARENA_MAX = -8  # of <malloc.h>


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"tracer.cli.{cmd_name}").command
        return add_log_options(add_arguments_option(command))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Moves the log options behind the command, and takes anything that names no command for `top`."""
        own = (*COMMANDS, "-h", "--help", "--version")
        log_options, rest = split_log_options(args)
        if rest and rest[0] in COMMANDS:
            args = [rest[0], *log_options, *rest[1:]]
        elif (args[0] not in own) if args else not ctx.resilient_parsing:
            if rest and not ctx.resilient_parsing:
                refuse_a_mistyped_command(rest, own)
            args = ["top", *args]
        return super().parse_args(ctx, args)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        targets = complete_target(ctx, None, incomplete) if incomplete else []
        return super().shell_complete(ctx, incomplete) + [CompletionItem(word) for word in targets]


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="leaktop")
def leaktop() -> None:
    """Show which call stacks of a running process hold unfreed memory, and whether that is a leak.

    TARGET is a pid, a process name, a systemd unit, job:123.0, slot:slot1_2 or container:ID.
    `leaktop TARGET` means `leaktop top TARGET`.

    \b
    Example:
      sudo leaktop condor_schedd
      sudo leaktop demo
    """


def _stay_small() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start a thread for every core
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)  # what one thread has freed, the others can use
    gc.set_threshold(_OBJECTS_A_COLLECTION)


def main() -> None:
    _stay_small()
    try:
        if sys.stdout is None:  # as Python has it after `>&-`
            raise LeaktopError("standard output is closed; to discard it, redirect it to /dev/null")
        leaktop(prog_name="leaktop")
    except LeaktopError as error:
        show_error(error)
        discard_unwritable_output()
        sys.exit(1)
    except Exception:
        _log.error("this is a fault in leaktop", exc_info=True)
        raise
