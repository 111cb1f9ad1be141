"""-v and --log-file, which every command takes.

Modules log through `logging.getLogger(__name__)`. Users mail their logs, so no message may hold a target's
arguments, its environment or the contents of its heap.
"""

from __future__ import annotations

import io
import logging
import os
import re
import sys
import time
import traceback
from pathlib import Path

import click

from tracer import __version__
from tracer.errors import LeaktopError
from tracer.files.writing import open_log
from tracer.text import printable

_log = logging.getLogger(__name__)
_everything = logging.getLogger("tracer")
_everything.addHandler(logging.NullHandler())  # or else Python prints warnings that nobody asked for

_TIME_STAMP = "%Y-%m-%dT%H:%M:%S"
_START_OF_A_LOG = re.compile(rb"\d{4}-\d\d-\d\dT\S+ INFO")
_HOST_SETTINGS = (
    "/proc/sys/kernel/yama/ptrace_scope",
    "/proc/sys/kernel/perf_event_paranoid",
    "/sys/kernel/security/lockdown",
    "/sys/fs/selinux/enforce",
    "/proc/self/attr/current",
)
_OWN_STATUS = re.compile(r"(?m)^(?:Uid|CapEff|NoNewPrivs|Seccomp|NSpid):.*")


class _Formatter(logging.Formatter):
    """Gives every line the time and its source, so that no text from a target can pose as a line."""

    def format(self, record: logging.LogRecord) -> str:
        stamp = f"{time.strftime(_TIME_STAMP, time.gmtime(record.created))}.{int(record.msecs):03}Z"
        start = f"{stamp} {record.levelname} {record.name.removeprefix('tracer.')}:"
        lines = record.getMessage().split("\n")
        if record.exc_info and record.exc_info[1]:
            lines += _trail(record.exc_info[1])
        return "\n".join(f"{start} {printable(line)}" for line in lines)


def _trail(error: BaseException | None) -> list[str]:
    """Where an error and its causes were raised."""
    lines = []
    while error:
        # Python's own messages can quote any data, so only leaktop's and the system's are kept.
        words = str(error) if isinstance(error, LeaktopError) else getattr(error, "strerror", None) or ""
        lines.append(f"  {type(error).__name__} {words}".rstrip())
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            lines.append(f"    at {frame.filename.rpartition('/tracer/')[2]}:{frame.lineno} in {frame.name}")
        error = error.__cause__ or error.__context__
    return lines


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tracer.cli import printing

        if record.name != printing.__name__:  # what it logs, it also shows
            for line in self.format(record).split("\n"):
                printing.messages.show(line)


class _File(logging.StreamHandler):  # type: ignore[type-arg]  # generic only since Python 3.11
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk ends the log, and not the run."""
        from tracer.cli.printing import tell

        _everything.removeHandler(self)
        tell(f"warning: the log file ends here: {sys.exc_info()[1]}")


def _describe_host() -> None:
    """What most often decides whether an attach works."""
    system = os.uname()
    _log.info("leaktop %s, Python %s", __version__, sys.version.split()[0])
    _log.info("Linux %s on %s, %s", system.release, system.machine, os.confstr("CS_GNU_LIBC_VERSION"))
    for path in _HOST_SETTINGS:
        try:
            _log.info("%s: %s", path, Path(path).read_text().strip("\0\n"))
        except OSError as error:
            _log.info("%s: %s", path, error.strerror)
    status = _OWN_STATUS.findall(Path("/proc/self/status").read_text(errors="replace"))
    _log.info("leaktop's own %s", ", ".join(" ".join(line.split()) for line in status))


def _add(handler: logging.Handler) -> None:
    handler.setFormatter(_Formatter())
    _everything.addHandler(handler)
    _everything.setLevel(logging.DEBUG)


def add_log_options(command: click.Command) -> click.Command:
    """Gives the command the two options, and starts the log before the command runs."""
    if any(parameter.name == "log_file" for parameter in command.params):
        return command
    command.params += [
        click.Option(["-v", "--verbose"], is_flag=True, help="Log each step to standard error."),
        click.Option(
            ["--log-file"],
            type=click.Path(dir_okay=False, readable=False, path_type=Path),
            help="Append that log to this file. It holds no arguments, environment or heap contents.",
        ),
    ]
    run = command.callback
    assert run

    def run_with_log(verbose: bool, log_file: Path | None, **given: object) -> object:
        click.get_current_context().meta["log_file"] = log_file
        if log_file:
            _add(_File(io.TextIOWrapper(open_log(log_file, _START_OF_A_LOG), "utf-8")))
        if verbose:
            _add(_StandardError())
        if verbose or log_file:
            _describe_host()
            # The names of the options only: a value could be the words of a command to run.
            _log.info("command %s, with %s", command.name, _given_options(command) or "no options")
        return run(**given)

    command.callback = run_with_log
    return command


def _given_options(command: click.Command) -> str:
    source_of = click.get_current_context().get_parameter_source
    return " ".join(
        parameter.opts[-1]
        for parameter in command.params
        if isinstance(parameter, click.Option)
        and source_of(parameter.name or "") == click.core.ParameterSource.COMMANDLINE
    )


def split_log_options(words: list[str]) -> tuple[list[str], list[str]]:
    """The log options at the start of a command line, as in `leaktop -v scan`, and the rest."""
    count = 0
    while count < len(words) and words[count].partition("=")[0] in ("-v", "--verbose", "--log-file"):
        count += 2 if words[count] == "--log-file" else 1
    return words[:count], words[count:]
