"""Runs C libraries on a target's data in a short-lived process, where a crash or a hang costs nothing."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

from tracer.built import built
from tracer.symbols.jobs.worker import Job

_LARGEST_OUTPUT = 64 << 20  # the names of 100,000 frames fit, and a worker that runs wild is cut off
_START = "import sys; sys.path[:] = sys.argv[1:]; from tracer.symbols.jobs.worker import serve; serve()"


class Sandbox:
    """Each instance serves one thread at a time; any thread may close it."""

    def __init__(self) -> None:
        self.cpu_seconds = 0.0
        self.closed = False
        self._lock = threading.Lock()
        self._worker: int | None = None  # until just before it is reaped

    def ask(self, job: Job, questions: Sequence[Any], descriptors: Sequence[int] = ()) -> list[Any]:
        """The answers, in order. There are fewer if the worker crashed or reached a limit."""
        if not questions:
            return []
        command = [sys.executable, "-I", "-S", "-c", _START, *sys.path]
        request = json.dumps([str(built("libconfine.so")), os.getpid(), job, questions])
        return [json.loads(line) for line in self.run(command, request.encode(), descriptors)]

    def run(self, command: Sequence[str], request: bytes, descriptors: Sequence[int] = ()) -> list[bytes]:
        """The whole lines that a worker prints. It must read all of the request first, and confine itself."""
        with self._lock:
            if self.closed:
                return []
            worker = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )
            self._worker = worker.pid
        assert worker.stdin and worker.stdout
        with worker:
            try:
                with contextlib.suppress(BrokenPipeError), worker.stdin:
                    worker.stdin.write(request)
                return worker.stdout.read(_LARGEST_OUTPUT).split(b"\n")[:-1]
            finally:
                self._kill_worker()
                with contextlib.suppress(ChildProcessError):  # leaktop was started with SIGCHLD ignored
                    _, worker.returncode, usage = os.wait4(worker.pid, 0)
                    self.cpu_seconds += usage.ru_utime + usage.ru_stime

    def _kill_worker(self) -> None:
        with self._lock, contextlib.suppress(ProcessLookupError):
            worker, self._worker = self._worker, None
            if worker:
                os.kill(worker, signal.SIGKILL)

    def close(self) -> None:
        self.closed = True
        self._kill_worker()
