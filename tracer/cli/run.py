"""leaktop run"""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tracer import command_line
from tracer.cli.options import Options, tracing_options, view_options
from tracer.cli.tracing import has_live_view, trace
from tracer.files.writing import hand_over

if TYPE_CHECKING:
    from tracer.engine.launch import Launch


def _inherited_environment() -> dict[bytes, bytes]:
    """Without what Python and leaktop have since set for themselves."""
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    return {
        name: value for name, is_set, value in (each.partition(b"=") for each in entries) if name and is_set
    }


@contextlib.contextmanager
def launched(words: Sequence[str], options: Options) -> Iterator[Launch]:
    """The command, with its output kept apart from the live view and from a result that is not text."""
    from tracer.engine.launch import Launch

    with contextlib.ExitStack() as stack:
        streams: dict[str, Any] = {} if options.format_name == "text" else {"stdout": sys.stderr}
        if has_live_view(options):
            log = stack.enter_context(tempfile.NamedTemporaryFile(prefix="leaktop-output-", delete=False))
            hand_over(log.fileno())
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            click.echo(f"the command's output goes to {log.name}", err=True)
        launch = Launch(words, env=_inherited_environment(), **streams)
        try:
            yield launch
        finally:
            if (status := launch.close()) > 0:
                click.echo(f"the command exited with status {status}", err=True)


@click.command(
    "run",
    short_help="Run a command, traced from its first allocation.",
    context_settings={"allow_interspersed_args": False},
)
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
@view_options
@tracing_options
@click.option("--fail-on-lost", is_flag=True, help="As --fail-on-leak, and also for a block lost only once.")
def command(words: tuple[str, ...], **given: Any) -> None:
    """Run a command, traced from its first allocation, and check reachability at its end.

    The command is ended when the run is. With --fail-on-leak, this is a regression test.

    \b
    Example:
      sudo leaktop run --fail-on-leak -- python3 read_log.py
    """
    program_files = (shutil.which(words[0]) or words[0], *command_line.script_of(words)[-1:])
    options = Options(**given)._replace(scan=True, other_inputs=program_files)
    with contextlib.ExitStack() as stack:
        trace(lambda: stack.enter_context(launched(words, options)), options)
