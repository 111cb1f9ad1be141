"""leaktop run"""

from __future__ import annotations

import contextlib
import shutil
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from tracer import command_line
from tracer.cli.launching import see_to_its_end, streams_beside
from tracer.cli.options import Options, own_help, tracing_options, view_options
from tracer.cli.output import discard_unwritable_output
from tracer.cli.printing import show_error, tell
from tracer.cli.signals import interrupts
from tracer.cli.status import FAILED, LEAK_FOUND
from tracer.cli.tracing import has_live_view, trace
from tracer.errors import LeaktopError
from tracer.target.command import Command, find_user

if TYPE_CHECKING:
    from tracer.engine.launch import Launch
    from tracer.session.check.loop import Check
    from tracer.session.loop import Session


class _Run:
    def __init__(
        self, words: Sequence[str], user_name: str | None, options: Options, has_format: bool
    ) -> None:
        self._words, self._has_format = words, has_format
        self._user = None if user_name is None else find_user(user_name)
        self._is_a_check = options.fail_on_leak or options.fail_on_lost
        if self._is_a_check:  # a suite's own output is what there is to watch
            options = options._replace(interval=None)
        self._has_live_view = has_live_view(options)
        self._options = options._replace(batch=not self._has_live_view)  # wherever its text is sent
        self._command: Command | None = None
        self._session: Session | Check | None = None

    def _launch(self) -> Launch | Command:
        from tracer.engine.launch import Launch

        with streams_beside(self._has_live_view, self._has_format) as streams:
            self._command = Command(self._words, streams, self._user)
        return self._command if self._is_a_check else Launch(self._command)

    def _note_session(self, session: Session | Check) -> None:
        self._session = session

    @property
    def _ended(self) -> str | None:
        return self._session.latest().ended if self._session else None

    def _user_ended_it(self) -> bool:
        has_quit_the_view = self._ended == "stopped" and sys.stdout.isatty()
        return bool(interrupts) or self._ended == "the time was up" or has_quit_the_view

    def _trace(self) -> int:
        """Gives leaktop's own status."""
        output = sys.stdout if self._has_format or self._has_live_view else sys.stderr
        try:
            with contextlib.redirect_stdout(output):
                trace(self._launch, self._options, self._note_session)
        except SystemExit as leaving:
            return int(leaving.code or 0)
        except LeaktopError as error:
            show_error(error)
            return FAILED
        except BrokenPipeError:
            tell("the output was closed before the result was written")
            return FAILED
        return FAILED if self._session and self._session.failure else 0

    def status(self) -> int:
        """Runs it. Whatever happens to the trace, the command is seen to its end."""
        try:
            own = self._trace()
        finally:
            of_command = see_to_its_end(self._command, self._user_ended_it()) if self._command else 0
        if self._is_a_check and not own and (interrupts or self._ended == "interrupted"):
            tell("the check was interrupted, so whether the command leaks is not known")
            own = FAILED
        return own if own == LEAK_FOUND else of_command or own


@own_help(
    duration="End the command, by SIGTERM, after this long: 90s, 15m, 12h, 7d.",
    budget="The most CPU time to add, as a share of the command's own. Default 2; a check has none.",
    scan="Scan from time to time and at the command's end, as by default, or never.",
    follow="Trace the command's children too, and go on after an exec. A check always does.",
    fail_on_leak="Check every process that the command starts. Exit 3 on a leak, or 1 if one is unchecked.",
)
@click.command(
    "run",
    short_help="Run a command, traced from its first allocation.",
    context_settings={"allow_interspersed_args": False},
)
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
@view_options
@tracing_options
@click.option("--fail-on-lost", is_flag=True, help="As --fail-on-leak, and the system's tools count too.")
@click.option("--user", "user_name", metavar="NAME", help="Run the command as this user, not as root.")
def command(words: tuple[str, ...], user_name: str | None, **given: Any) -> None:
    """Run a command, traced from its first allocation, and list what it has lost by its end.

    The command keeps its standard streams, and its exit status becomes leaktop's. With --fail-on-leak, every
    process that it starts is scanned at its exit, and any lost block fails the run.

    \b
    Example:
      sudo leaktop run --fail-on-leak -- ctest --test-dir build
    """
    program_files = (shutil.which(words[0]) or words[0], *command_line.script_of(words)[-1:])
    options = Options(**given)._replace(scan=given["scan"] is not False, other_inputs=program_files)
    if not options.scan and (options.fail_on_leak or options.fail_on_lost):
        raise click.UsageError(
            "run checks for leaks by scanning, which --no-scan forbids. Leave one of them out."
        )
    format_source = click.get_current_context().get_parameter_source("format_name")
    status = _Run(words, user_name, options, has_format=format_source != ParameterSource.DEFAULT).status()
    discard_unwritable_output()
    for number in (signal.SIGINT, signal.SIGTERM):  # Python drops its handlers as it exits
        signal.signal(number, signal.SIG_IGN)
    sys.exit(status)
