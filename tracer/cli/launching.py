"""Runs a command under leaktop, and sees it to its end without ever destroying its work."""

from __future__ import annotations

import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Iterator

from tracer.cli.printing import tell
from tracer.cli.signals import interrupts, on_ending_signals
from tracer.files.writing import hand_over
from tracer.target.command import Command
from tracer.target.ending import signal_name

_STDIN, _STDOUT, _STDERR = range(3)
# Most commands end at once, and a few after hours. So each wait is a share of the time waited, within bounds.
_LOOK_AGAIN_SECONDS, _LOOK_AGAIN_SHARE, _LONGEST_LOOK_SECONDS = 0.005, 0.1, 0.1
_EXITING_SECONDS = 0.5  # a command that was held at its exit is gone by then, and the wait needs no word
_ECHO_SECONDS = 0.1  # one Ctrl-C often comes twice within this: from the terminal, and again from sudo
_SIGNAL_BASE = 128  # shells add it to the number of a fatal signal


@contextlib.contextmanager
def streams_beside(live_view: bool, document: bool) -> Iterator[dict[int, int]]:
    """What the command gets in place of the standard streams that leaktop was asked to use itself."""
    if not live_view:
        yield {_STDOUT: _STDERR} if document else {}
        return
    with (
        tempfile.NamedTemporaryFile(prefix="leaktop-output-", delete=False) as log,
        open(os.devnull) as nothing,
    ):
        hand_over(log.fileno())
        tell(f"the command's output goes to {log.name}")
        yield {_STDIN: nothing.fileno(), _STDOUT: log.fileno(), _STDERR: log.fileno()}


def _terminate(command: Command) -> None:
    command.signal(signal.SIGTERM)
    command.signal(signal.SIGCONT)  # a stopped process would not act on it
    how = "again" if interrupts else "twice"
    tell(
        f"sent SIGTERM to the command (pid {command.pid}); waiting for it to end. Interrupt {how} to kill it"
    )


def _wait(command: Command, user_ended_the_run: bool) -> None:
    """The first interrupt sends SIGTERM, and a second one SIGKILL."""
    on_ending_signals(lambda: None)  # they are counted in `interrupts`
    began, heeded, has_said_so = time.monotonic(), len(interrupts), user_ended_the_run
    if user_ended_the_run and not command.has_ended():
        _terminate(command)
    while not command.has_ended():
        waited = time.monotonic() - began
        if len(interrupts) > heeded:
            is_first, heeded, has_said_so = not heeded, len(interrupts), True
            if is_first:
                _terminate(command)
            elif interrupts[-1] - interrupts[0] > _ECHO_SECONDS:
                command.signal(signal.SIGKILL)
        elif not has_said_so and waited > _EXITING_SECONDS:
            has_said_so = True
            tell(f"the command (pid {command.pid}) runs on untraced; waiting for it to finish")
        time.sleep(min(_LOOK_AGAIN_SECONDS + waited * _LOOK_AGAIN_SHARE, _LONGEST_LOOK_SECONDS))


def see_to_its_end(command: Command, user_ended_the_run: bool) -> int:
    """Gives its status as a shell would. Only the user's word makes leaktop signal it."""
    command.close()
    if not command.was_started:
        return 0
    _wait(command, user_ended_the_run)
    status = command.status or 0
    if status < 0:
        tell(f"the command was killed by {signal_name(-status)}")
        return _SIGNAL_BASE - status
    if status:
        tell(f"the command exited with status {status}")
    return status
