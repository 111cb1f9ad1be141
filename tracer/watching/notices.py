"""Tells the journal everything, and the admin's command what needs a person."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from tracer.text import printable

_COMMAND_SECONDS = 60.0  # enough to hand a mail to a slow server
_STDERR = 2
_MOST_WAITING = 16  # alerts; a command that hangs must not make them pile up
_WARNING = "<4>"  # the journal reads a line's priority from its start, as in sd-daemon(3)


def _is_journal(descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        status = os.fstat(descriptor)
        return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"
    return False


class Notices:
    def __init__(self, command: str | None, tell: Callable[[str], None]) -> None:
        self.tell, self._command = tell, command
        self._priority = _WARNING if _is_journal(_STDERR) else ""
        self._thread = ThreadPoolExecutor(1, "notify")
        self._waiting: list[Future[None]] = []

    def alert(self, event: str, headline: str, facts: Mapping[str, object], body: str = "") -> None:
        """The command gets the target's text in variables and on its input, never as shell code."""
        self.tell(f"{self._priority}{event}: {headline}")
        if not self._command:
            return
        self._waiting = [each for each in self._waiting if not each.done()]
        if len(self._waiting) >= _MOST_WAITING:
            self.tell("warning: the --notify command is too slow, and does not get this one")
            return
        named = {"event": event, "headline": headline, **facts}
        variables = {f"LEAKTOP_{name.upper()}": printable(str(value or "")) for name, value in named.items()}
        # Some versions of mail run what follows a tilde at the start of a line.
        lines = map(printable, f"{headline}\n\n{body}".rstrip().split("\n"))
        text = "".join(f" {line}\n" if line.startswith("~") else f"{line}\n" for line in lines)
        self._waiting.append(self._thread.submit(self._run, self._command, variables, text))

    def _run(self, command: str, variables: Mapping[str, str], text: str) -> None:
        try:
            with subprocess.Popen(
                command,
                shell=True,
                stdin=subprocess.PIPE,
                stdout=_STDERR,
                env={**os.environ, **variables},
                start_new_session=True,
            ) as process:
                try:
                    process.communicate(text.encode(), _COMMAND_SECONDS)
                except subprocess.TimeoutExpired:
                    os.killpg(process.pid, signal.SIGKILL)
                    self.tell(f"warning: the --notify command was killed after {_COMMAND_SECONDS:.0f} s")
                    return
        except OSError as error:
            self.tell(f"warning: the --notify command could not be started: {error.strerror}")
            return
        if process.returncode:
            self.tell(f"warning: the --notify command failed with status {process.returncode}")

    def close(self) -> None:
        """Those that wait are still sent."""
        self._thread.shutdown()
