"""Does whatever touches a process, in a process of its own.

The order is one line of JSON on its standard input. When that input ends, because the service wants it to
stop or has been killed, it leaves the target in order.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tracer import command_line
from tracer.errors import LeaktopError, NoSuchTarget, TargetGone
from tracer.target.process import Identity, Process
from tracer.text import decode, format_bytes, printable

_START = "import sys; sys.path[:] = sys.argv[1:]; from tracer.watching.worker import serve; serve()"
_FIRST_TO_BE_KILLED = "1000"  # its oom_score_adj: before the service, and before the target
# A trim is worth its pause if it returns this much, and this share of the process's own memory.
LEAST_TRIM_BYTES, _LEAST_TRIM_SHARE = 16 << 20, 0.25
_LONGEST_TRIM_SECONDS = 1.0  # for which malloc may be busy; HTCondor's clients give up after 20
_TRIM_WAIT_SECONDS = 60.0  # for an idle daemon's next timer
_NOTHING_TO_DO = 3  # an exit status
_LAST_LINES_SECONDS = 1.0  # a helper of a killed worker may keep the pipe open for a moment


class Worker:
    """As the service sees it."""

    def __init__(self, action: str, order: dict[str, Any], tell: Callable[[str], None]) -> None:
        self.action = action
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-c", _START, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "MALLOC_ARENA_MAX": "1"},  # what one thread has freed, the others can use
            start_new_session=True,  # out of the reach of Ctrl-C and Ctrl-Z
        )
        self._relay = threading.Thread(target=self._relay_lines, args=(tell,), daemon=True)
        self._relay.start()
        assert self._process.stdin
        line = json.dumps({"action": action, "arguments": command_line.shows_arguments(), "order": order})
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{line}\n".encode())
            self._process.stdin.flush()

    def _relay_lines(self, tell: Callable[[str], None]) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                tell(decode(line).rstrip("\n"))

    def stop(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()

    def kill(self) -> None:
        self._process.kill()

    def status(self, wait: float = 0) -> int | None:
        """None while it runs."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(wait)
            self.stop()
            self._relay.join(_LAST_LINES_SECONDS)
        return self._process.returncode

    @property
    def has_acted(self) -> bool:
        return self._process.returncode == 0

    @property
    def has_failed(self) -> bool:
        return self._process.returncode not in (0, _NOTHING_TO_DO)


def _tell(message: str) -> None:
    with contextlib.suppress(OSError):  # the service has gone
        os.write(1, f"{printable(message)}\n".encode())


def _investigate(stop: threading.Event, folder: str, case: str, earlier: str | None, **plan: Any) -> bool:
    from tracer.watching.case import read_case
    from tracer.watching.folder import Folder
    from tracer.watching.investigation import Investigation

    before = read_case(earlier) if earlier else None
    Investigation(read_case(case), before, Folder(Path(folder)), stop, _tell).run(**plan)
    return True


def _detach(stop: threading.Event, identity: list[int]) -> bool:
    from tracer.session.detaching import detach

    target = Identity(*identity)
    if undone := detach(target):
        _tell(f"detached from process {target.pid}, which a killed worker had left: {undone[0]}")
    for line in undone[1:]:
        _tell(line)
    return True


def _trim(stop: threading.Event, identity: list[int]) -> bool:
    from tracer.accounting.returnable import estimate_returnable
    from tracer.engine.base import Subject
    from tracer.engine.claim import claim
    from tracer.engine.exports import ExportsCache
    from tracer.engine.gate.trim import trim
    from tracer.target.memory import read_memory
    from tracer.target.modules import Modules
    from tracer.views.trim import TrimReport, render_trim

    with Process(Identity(*identity)) as process, claim(process.pid):
        modules, memory = Modules(process), read_memory(process)
        expected = estimate_returnable(process, modules.loaded)
        least = max(LEAST_TRIM_BYTES, _LEAST_TRIM_SHARE * (memory.anonymous_bytes + memory.swap_bytes))
        if not expected or expected.size < least:
            return False
        if expected.seconds > _LONGEST_TRIM_SECONDS:
            _tell(
                f"{process.name} (pid {process.pid}) could return {format_bytes(expected.size)}, but that "
                f"would take {expected.seconds:.1f} s. To allow that, run `leaktop trim {process.pid}`."
            )
            return False
        subject = Subject(process, modules, ExportsCache())
        done = trim(subject, _TRIM_WAIT_SECONDS, lambda: not stop.is_set(), _tell)
        _tell(render_trim([TrimReport(process.pid, process.name, expected.size, *done)]))
    return True


_ACTIONS: dict[str, Callable[..., bool]] = {"investigate": _investigate, "detach": _detach, "trim": _trim}


def _await_end_of_input(stop: threading.Event) -> None:
    os.read(0, 1)
    stop.set()


def serve() -> None:
    Path("/proc/self/oom_score_adj").write_text(_FIRST_TO_BE_KILLED)
    stop, request = threading.Event(), json.loads(sys.stdin.buffer.readline())
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    threading.Thread(target=_await_end_of_input, args=(stop,), daemon=True).start()
    if request["arguments"]:
        command_line.show_arguments()
    try:
        has_acted = _ACTIONS[request["action"]](stop, **request["order"])
    except (NoSuchTarget, TargetGone):
        has_acted = False
    except LeaktopError as error:
        _tell(f"warning: {error} {error.remedy}")
        has_acted = False
    sys.exit(0 if has_acted else _NOTHING_TO_DO)
