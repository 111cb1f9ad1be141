"""Gathers what the ptrace helper needs in order to judge a stop, and cannot find out cheaply by itself."""

from __future__ import annotations

import contextlib
import re
import struct
import weakref

from tracer.target.cgroups import groups_of
from tracer.target.process import Process

_C_LIBRARY = re.compile(r"/(libc\.so\.6|libc-2\.\d+\.so|ld-musl-x86_64\.so\.1)$")

# It is never unloaded, and a large process's maps take long to read.
_c_libraries: weakref.WeakKeyDictionary[Process, tuple[int, int]] = weakref.WeakKeyDictionary()


def is_frozen(process: Process) -> bool:
    """Whether a cgroup freezer holds it, or is about to."""
    for group in groups_of(process, "freezer"):
        with contextlib.suppress(OSError):  # the root group has no such file
            file = group.directory / ("freezer.state" if group.version == 1 else "cgroup.freeze")
            if file.read_text().strip() not in ("THAWED", "0"):
                return True
    return False


def _c_library_code(process: Process) -> tuple[int, int]:
    if process not in _c_libraries:
        for code in process.executable_maps():
            if _C_LIBRARY.search(code.path):
                _c_libraries[process] = code.start, code.end
    return _c_libraries.get(process, (0, 0))


def gather_facts(process: Process, iterator: int | None) -> bytes:
    """The file that native/ptrace/facts.c reads. `iterator` is from `kernel_threads.iterator_for`."""
    return struct.pack("<3Qq", is_frozen(process), *_c_library_code(process), iterator or -1)
