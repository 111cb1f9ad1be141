"""The inside of the sandbox: confines itself, then answers questions a line at a time."""

from __future__ import annotations

import importlib
import json
import os
import sys
from ctypes import CDLL, c_bool, c_double, c_size_t
from typing import NamedTuple


class Job(NamedTuple):
    module: str  # has `answer(question)`, and loads its libraries on import, before privileges are dropped
    seconds: float
    memory_bytes: int
    cpu_seconds_each: float = 0  # a further limit, for one question
    keeps_user: bool = False  # it writes to the user's cache


def serve() -> None:
    library, parent, fields, questions = json.load(sys.stdin)
    job, limits = Job(*fields), CDLL(library)  # native/sandbox/confine.h
    answer = importlib.import_module(job.module).answer
    with open(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # libraries print
        limits.confine(parent, c_double(job.seconds), c_size_t(job.memory_bytes), c_bool(job.keeps_user))
        for question in questions:
            limits.limit_cpu(c_double(job.cpu_seconds_each))
            print(json.dumps(answer(question)), file=replies, flush=True)
    os._exit(0)
