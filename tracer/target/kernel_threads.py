"""Asks the kernel what it keeps of a process's threads, through bpf/threads.bpf.c. No thread is woken."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tracer.libbpf import BpfObject, BpfUnavailable
from tracer.target.process import Process

_log = logging.getLogger(__name__)

# The kernel's struct pt_regs on x86-64.
REGISTERS = "r15 r14 r13 r12 bp bx r11 r10 r9 r8 ax cx dx si di orig_ax ip cs flags sp ss".split()  # noqa: SIM905
_VECTOR_WORDS = 2688 // 8  # VECTOR_BYTES of bpf/thread_report.h
_PLACES = 64  # for pids that are asked about at the same time, as in bpf/threads.bpf.c
# struct thread_report of bpf/thread_report.h, which explains the fields.
REPORT = np.dtype(
    [
        ("vectors", "u8", _VECTOR_WORDS),
        *((name, "u8") for name in ("pid", "tid", "resting", "thread_pointer", "rseq_area", "socket_inode")),
        *((name, "u8") for name in ("socket_type", "receive_timeout", "send_timeout", "low_water")),
        ("registers", "u8", len(REGISTERS)),
    ]
)


class _Reader:
    def __init__(self) -> None:
        self.bpf = BpfObject("threads.bpf.o", {})
        self.link = self.bpf.attach_iterator("visit_task")
        self._wanted_pids = self.bpf.view("wanted_pids", np.dtype("u8"), _PLACES)
        self._in_use = [threading.Lock() for _ in range(_PLACES)]

    @contextlib.contextmanager
    def asking_about(self, pid: int) -> Iterator[None]:
        """Meanwhile the iterator reports on this process, beside any that other threads ask about."""
        place = pid % _PLACES
        with self._in_use[place]:
            self._wanted_pids[place] = pid
            try:
                yield
            finally:
                self._wanted_pids[place] = 0


@functools.cache
def _reader(_own_pid: int) -> _Reader | None:
    """A forked leaktop needs one of its own, as the maps are shared."""
    try:
        return _Reader()
    except BpfUnavailable as error:
        _log.info("sleeping threads can be read only by stopping them: %s", error)
        return None


def report_threads(process: Process) -> NDArray[np.void]:
    """A REPORT for each thread, by id. Empty where BPF cannot be used, or the kernel has no BTF."""
    if not (reader := _reader(os.getpid())):
        return np.empty(0, REPORT)
    with reader.asking_about(process.pid):
        reports = np.frombuffer(reader.bpf.iterate(reader.link), REPORT)
    reports = reports[reports["pid"] == process.pid]
    process.live_thread()  # the kernel went by the pid, so make sure that it is still the target's
    return np.take(reports, np.argsort(reports["tid"]))


@contextlib.contextmanager
def iterator_for(process: Process) -> Iterator[int | None]:
    """A descriptor through which a helper can get the same reports, or None."""
    if not (reader := _reader(os.getpid())):
        yield None
        return
    with reader.asking_about(process.pid):
        yield reader.link


def register(reports: NDArray[np.void], name: str) -> NDArray[np.uint64]:
    return reports["registers"][:, REGISTERS.index(name)]
