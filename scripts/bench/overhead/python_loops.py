"""Usage: python_loops.py eventlog|frames. Talks as loops.cpp does."""

import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3] / "tests" / "condor"))
import eventlog_leak


def descend(depth, kept):
    """Blocks too large for Python's own pools, from 40 frames down. Some live for a while."""
    if depth:
        descend(depth - 1, kept)
    for index in range(0 if depth else 100):
        kept[(time.monotonic_ns() + index) % len(kept)] = bytes(600)


with tempfile.NamedTemporaryFile("w", suffix=".log") as log:
    if sys.argv[1] == "eventlog":
        eventlog_leak.use_environment("leaky")
        import htcondor2

        eventlog_leak.write_log(log, jobs=25)
        step = partial(eventlog_leak.read_log, htcondor2, log.name)
    else:
        step = partial(descend, 40, [None] * 100_000)
    print("pid", os.getpid(), flush=True)
    for seconds in sys.stdin:
        steps, end = 0, time.monotonic() + float(seconds)
        while time.monotonic() < end:
            step()
            steps += 1
        print("steps", steps, flush=True)
