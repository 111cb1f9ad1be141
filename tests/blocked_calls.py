"""Runs programs/blocked_calls.c, stops it in each of leaktop's ways, and compares it with a twin."""

import contextlib
import functools
import subprocess
from typing import NamedTuple

from tests.support import compile_program
from tracer.engine.base import Subject
from tracer.engine.exports import ExportsCache
from tracer.engine.gate.detach import detach_gate
from tracer.engine.gate.mapping import map_gate
from tracer.engine.gate.patcher import Patcher
from tracer.engine.image import gate_image
from tracer.target.modules import Modules
from tracer.target.process import Process
from tracer.target.ptrace import capture_threads

# The kernel rounds the timeouts of sockets and terminals up by as much as an eighth, and a loaded machine
# adds to any wait. A timeout that starts anew is late by most of its length.
LATE_SHARE = 0.25
EARLY_MILLISECONDS = 2  # rounding


class Outcome(NamedTuple):
    result: int
    errno: int
    milliseconds: int


def program():
    return compile_program("blocked_calls.c")


@functools.cache
def every_call():
    return sorted(subprocess.run([program()], capture_output=True, text=True, check=True).stdout.split())


def outcomes(target, count):
    """Waits until its calls have ended."""
    rows = [target.line().split() for _ in range(count)]
    assert all(rows), f"it ended with status {target.wait()}"
    return {name: Outcome(*map(int, numbers)) for name, *numbers in rows}


def differences(stopped, untouched, milliseconds):
    """The calls that did not end as their twins did, or not on time."""
    return {
        name: (ours, untouched[name])
        for name, ours in stopped.items()
        if ours[:2] != untouched[name][:2]
        or ours.milliseconds < min(milliseconds * 0.95, untouched[name].milliseconds) - EARLY_MILLISECONDS
        or ours.milliseconds > max(milliseconds, untouched[name].milliseconds) + milliseconds * LATE_SHARE
    }


@contextlib.contextmanager
def subject_of(pid):
    with Process(pid) as process:
        yield Subject(process, Modules(process), ExportsCache())


def attach(subject):
    map_gate(subject.process, gate_image().code, subject.modules.loaded)


def patch_and_detach(subject):
    """A repatch is the same stop as the first patch."""
    Patcher(*subject).patch()
    assert detach_gate(subject).slots


def scan(subject):
    return capture_threads(subject.process)


STOPS = {"attach": attach, "patch_and_detach": patch_and_detach, "scan": scan}
