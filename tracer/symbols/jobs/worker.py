"""The inside of the sandbox: confines itself, then answers questions a line at a time."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import os
import resource
import signal
import sys
from typing import NamedTuple

_NOBODY = 65534
_PR_SET_PDEATHSIG = 1


class Job(NamedTuple):
    module: str  # has `answer(question)`, and loads its libraries on import, before privileges are dropped
    seconds: float
    memory_bytes: int
    cpu_seconds_each: float = 0  # a further limit, for one question
    keeps_user: bool = False  # it writes to the user's cache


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
    for fatal in (signal.SIGALRM, signal.SIGPROF):
        signal.signal(fatal, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.setitimer(signal.ITIMER_REAL, job.seconds)


def serve() -> None:
    parent, fields, questions = json.load(sys.stdin)
    job = Job(*fields)
    answer = importlib.import_module(job.module).answer
    with open(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # libraries print
        _confine(job, parent)
        for question in questions:
            signal.setitimer(signal.ITIMER_PROF, job.cpu_seconds_each)
            print(json.dumps([answer(question), sum(os.times()[:2])]), file=replies, flush=True)
    os._exit(0)
