"""Runs C libraries on a target's data in a short-lived process, where a crash or a hang costs nothing.

A job is a module with `answer(question)`. It loads its libraries on import, before privileges are dropped.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

_NOBODY = 65534
_PR_SET_PDEATHSIG = 1
_LARGEST_OUTPUT = 64 << 20
_START = "import sys; sys.path[:] = sys.argv[2:]; import tracer.symbols.sandbox as it; it.serve(sys.argv[1])"


class Job(NamedTuple):
    module: str
    seconds: float
    memory_bytes: int
    keeps_user: bool = False  # it writes to the user's cache


class Sandbox:
    """Each instance serves one thread at a time; any thread may close it."""

    def __init__(self) -> None:
        self.cpu_seconds = 0.0
        self._lock = threading.Lock()
        self._worker: subprocess.Popen[bytes] | None = None
        self.closed = False

    def ask(self, job: Job, questions: Sequence[Any], descriptors: Sequence[int] = ()) -> list[Any]:
        """The answers, in order. There are fewer if the worker crashed or reached a limit."""
        with self._lock:
            if self.closed or not questions:
                return []
            worker = self._worker = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _START, job.module, *sys.path],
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
        self.cpu_seconds += replies[-1][1] if replies else 0
        return [answer for answer, _ in replies]

    def close(self) -> None:
        with self._lock:
            self.closed = True
            if self._worker:
                self._worker.kill()


def _confine(job: Job, parent: int) -> None:
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    with contextlib.suppress(ValueError):  # it is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (job.memory_bytes, job.memory_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if not job.keeps_user:
        with contextlib.suppress(OSError):  # not root, or root of a namespace with no other user
            os.setgroups([])
            os.setgid(_NOBODY)
            os.setuid(_NOBODY)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # last, since a change of user clears it
    if os.getppid() != parent:
        sys.exit()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.setitimer(signal.ITIMER_REAL, job.seconds)


def serve(module: str) -> None:
    parent, limits, questions = json.load(sys.stdin)
    answer = importlib.import_module(module).answer
    with open(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # libraries print
        _confine(Job(*limits), parent)
        for question in questions:
            print(json.dumps([answer(question), sum(os.times()[:2])]), file=replies, flush=True)
