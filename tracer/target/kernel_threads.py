"""Asks the kernel what it keeps of a process's threads, through bpf/threads.bpf.c. No thread is woken."""

from __future__ import annotations

import functools
import logging
import os
import threading

import numpy as np
from numpy.typing import NDArray

from tracer.libbpf import BpfObject, BpfUnavailable
from tracer.target.process import Process

_log = logging.getLogger(__name__)

# The kernel's struct pt_regs on x86-64.
REGISTERS = "r15 r14 r13 r12 bp bx r11 r10 r9 r8 ax cx dx si di orig_ax ip cs flags sp ss".split()  # noqa: SIM905
_VECTOR_WORDS = 336
# struct thread_report of bpf/threads.bpf.c, which explains the fields.
REPORT = np.dtype(
    [
        *((name, "u8") for name in ("tid", "resting", "thread_pointer", "rseq_area", "socket_inode")),
        *((name, "u8") for name in ("socket_type", "receive_timeout", "send_timeout", "low_water")),
        ("registers", "u8", len(REGISTERS)),
        ("vector_bytes", "u8"),
        ("vectors", "u8", _VECTOR_WORDS),
    ]
)


class _Reader:
    def __init__(self) -> None:
        self._bpf = BpfObject("threads.bpf.o", {})
        self._wanted_pid = self._bpf.view("wanted_pid", np.dtype("u8"))
        self._iterate = self._bpf.iterator("visit_task")
        self._in_use = threading.Lock()

    def read(self, pid: int) -> NDArray[np.void]:
        with self._in_use:
            self._wanted_pid[0] = pid
            return np.frombuffer(self._iterate(), REPORT)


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
    reports = reader.read(process.pid)
    process.live_thread()  # the kernel went by the pid, so make sure that it is still the target's
    return reports[np.argsort(reports["tid"])]


def register(reports: NDArray[np.void], name: str) -> NDArray[np.uint64]:
    return reports["registers"][:, REGISTERS.index(name)]
