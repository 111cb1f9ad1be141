"""What is traced. A workload starts behind a tool's wrapper, and then works on request."""

from __future__ import annotations

import contextlib
import shlex
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from overhead import lab

from tests.support import compile_program

HERE = Path(__file__).resolve().parent
_idle_labs = [lab.twin(), lab.LAB]


class Running(NamedTuple):
    pid: int
    work: Callable[[float], float]  # for about this many seconds; gives the amount done


Starter = Callable[[Sequence[str]], contextlib.AbstractContextManager[Running]]  # given the wrapper


@contextlib.contextmanager
def _program(command: Sequence[object], wrapper: Sequence[str]) -> Iterator[Running]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(lab.in_chroot([*wrapper, *command]), text=True, bufsize=1, **pipes) as child:

        def answer(word: str) -> int:
            return next(int(line.split()[1]) for line in child.stdout if line.startswith(word))

        def work(seconds: float) -> float:
            print(seconds, file=child.stdin)
            return answer("steps ")

        yield Running(answer("pid "), work)
        child.communicate()


def _loop(kind: str, threads: int = 1) -> Starter:
    return lambda wrapper: _program([compile_program(HERE / "loops.cpp"), kind, threads], wrapper)


def _python(kind: str) -> Starter:
    python = (lab.LAB / "leaky").resolve() / "bin" / "python"
    command = [python, HERE / "python_loops.py", kind]
    return lambda wrapper: _program(command, [f"CONDOR_LAB={python.parents[2]}", *wrapper])


def _throughput(place: Path, _seconds: float) -> float:
    """One round, however long it takes."""
    lab.run("load", "throughput", 1, CONDOR_LAB=str(place))
    return 1


def _idle(_place: Path, seconds: float) -> float:
    time.sleep(seconds)
    return seconds


@contextlib.contextmanager
def _schedd(work: Callable[[Path, float], float], wrapper: Sequence[str]) -> Iterator[Running]:
    place = _idle_labs.pop()
    # valgrind cannot follow clone(CLONE_VM).
    knobs = ["USE_CLONE_TO_CREATE_PROCESSES=false"] if "valgrind" in wrapper else []
    try:
        pid = lab.run("schedd", "start", *knobs, CONDOR_LAB=str(place), SCHEDD_WRAPPER=shlex.join(wrapper))
        yield Running(int(pid), partial(work, place))
    finally:
        lab.run("schedd", "stop", CONDOR_LAB=str(place))
        _idle_labs.append(place)


class Workload(NamedTuple):
    start: Starter
    settling_steps: int = 2
    steps: int = 2
    step_seconds: float = 1
    cores: int = 1


WORKLOADS = {
    "schedd": Workload(partial(_schedd, _throughput), 3, 5),
    "eventlog": Workload(_python("eventlog"), 4, 3),
    "malloc": Workload(_loop("malloc"), 3, 1),
    "malloc-2": Workload(_loop("malloc", 2), 3, 1, cores=2),
    "new": Workload(_loop("new"), 3, 1),
    "new-2": Workload(_loop("new", 2), 3, 1, cores=2),
    "idle": Workload(partial(_schedd, _idle), 2, 10),
    "python": Workload(_python("frames"), 5, 3),
    "descriptors": Workload(_loop("descriptors"), 4, 4),
    "large": Workload(_loop("large")),
    "survivors": Workload(_loop("survivors"), 5, 3),
    "bursts": Workload(_loop("bursts"), 12, 8),
}
