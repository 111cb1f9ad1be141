"""Runs C libraries on a target's data in a short-lived process, where a crash or a hang costs nothing."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from tracer.symbols.jobs.worker import Job

_LARGEST_OUTPUT = 64 << 20
_START = "import sys; sys.path[:] = sys.argv[1:]; from tracer.symbols.jobs.worker import serve; serve()"


class Sandbox:
    """Each instance serves one thread at a time; any thread may close it."""

    def __init__(self) -> None:
        self.cpu_seconds = 0.0
        self._lock = threading.Lock()
        self._worker: subprocess.Popen[bytes] | None = None
        self.closed = False

    def ask(self, job: Job, questions: Sequence[Any], descriptors: Sequence[int] = ()) -> list[Any]:
        """The answers, in order. There are fewer if the worker crashed or reached a limit."""
        began = time.monotonic()
        with self._lock:
            if self.closed or not questions:
                return []
            worker = self._worker = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _START, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )
        assert worker.stdin and worker.stdout
        with contextlib.suppress(BrokenPipeError), worker.stdin:
            worker.stdin.write(json.dumps([os.getpid(), job, questions]).encode())
        with worker.stdout:
            lines = worker.stdout.read(_LARGEST_OUTPUT).split(b"\n")[:-1]
        worker.kill()
        worker.wait()
        replies = [json.loads(line) for line in lines]
        self.cpu_seconds += replies[-1][1] if len(replies) == len(questions) else time.monotonic() - began
        return [answer for answer, _ in replies]

    def close(self) -> None:
        with self._lock:
            self.closed = True
            if self._worker:
                self._worker.kill()
