"""Gathers what the ptrace helper needs in order to judge a stop, and cannot find out cheaply by itself."""

from __future__ import annotations

import contextlib
import re
import socket
import struct
import weakref

import numpy as np

from tracer.target.cgroups import groups_of
from tracer.target.kernel_threads import register, report_threads
from tracer.target.process import Process

# As in native/ptrace/facts.h.
_STREAM, _RECEIVE_TIMEOUT, _SEND_TIMEOUT, _LOW_WATER_MARK = 1, 2, 4, 8
_CALL = ("orig_ax", "di", "si", "dx", "r10", "r8", "r9", "sp", "ip")
_NO_TIMEOUT = 2**63 - 1  # the kernel's MAX_SCHEDULE_TIMEOUT
_C_LIBRARY = re.compile(r"/(libc\.so\.6|libc-2\.\d+\.so|ld-musl-x86_64\.so\.1)$")

# It is never unloaded, and a large process's maps take long to read.
_c_libraries: weakref.WeakKeyDictionary[Process, tuple[int, int]] = weakref.WeakKeyDictionary()


def is_frozen(process: Process) -> bool:
    """Whether a cgroup freezer holds it, or is about to."""
    for group in groups_of(process, "freezer"):
        with contextlib.suppress(OSError):  # the root group has no such file
            state = (
                group.directory / ("freezer.state" if group.version == 1 else "cgroup.freeze")
            ).read_text()
            if state.strip() not in ("THAWED", "0"):
                return True
    return False


def _c_library_code(process: Process) -> tuple[int, int]:
    if process not in _c_libraries:
        for code in process.executable_maps():
            if _C_LIBRARY.search(code.path):
                _c_libraries[process] = code.start, code.end
    return _c_libraries.get(process, (0, 0))


def gather_facts(process: Process) -> bytes:
    """The file that native/ptrace/facts.c reads."""
    head = is_frozen(process), *_c_library_code(process)
    reports = report_threads(process)  # last, as it goes stale soonest
    socket_traits = (
        _STREAM * (reports["socket_type"] == socket.SOCK_STREAM)
        + _RECEIVE_TIMEOUT * (reports["receive_timeout"] != _NO_TIMEOUT)
        + _SEND_TIMEOUT * (reports["send_timeout"] != _NO_TIMEOUT)
        + _LOW_WATER_MARK * (reports["low_water"] > 1)
    ).astype(np.uint64)
    columns = [reports["tid"], reports["rseq_area"], reports["socket_inode"], socket_traits]
    columns += [register(reports, name) for name in _CALL]
    return struct.pack("<4Q", *head, len(reports)) + np.column_stack(columns).tobytes()
