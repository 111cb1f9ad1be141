"""Refuses a target that this kernel's return probes could kill."""

from __future__ import annotations

import errno
import subprocess
import sys

from tracer.errors import EngineUnavailable
from tracer.target.process import Process, status_fields

_SYS_URETPROBE = 335
# Makes the system call that newer kernels' return probes make, under a filter that answers it with EDOM.
_SECCOMP_TRIAL = f"""
import ctypes, os, resource, struct
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
libc = ctypes.CDLL(None, use_errno=True)
PR_SET_DUMPABLE, PR_SET_SECCOMP, MODE_FILTER = 4, 22, 2
LOAD, IF_EQUAL, GIVE, ERRNO, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
libc.prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)  # the kernel answers the call with SIGILL
if os.environ["FILTER"]:
    steps = [(LOAD, 0, 0, 0), (IF_EQUAL, 0, 1, {_SYS_URETPROBE})]
    steps += [(GIVE, 0, 0, ERRNO | {errno.EDOM}), (GIVE, 0, 0, ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc.prctl(PR_SET_SECCOMP, MODE_FILTER, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0)
libc.syscall({_SYS_URETPROBE})
os._exit(ctypes.get_errno())
"""


def _seccomp_trial(filtered: bool) -> int:
    command = [sys.executable, "-IS", "-c", _SECCOMP_TRIAL]
    return subprocess.run(command, env={"FILTER": "yes" * filtered}, capture_output=True).returncode


def check_return_probes(process: Process) -> None:
    """Since Linux 6.11 a return probe makes a system call in the target, in place of a trap.

    The trap breaks a shadow stack, and the call could at first be forbidden by the target's seccomp filter.
    Distributions backport both changes, so a child of leaktop tries what this kernel does.
    """
    statuses = [status_fields(process.read_thread_file(thread, "status")) for thread in process.threads()]
    sandboxed = any(status.get("Seccomp", "0") != "0" for status in statuses)
    shadow_stack = any("shstk" in status.get("x86_Thread_features", "") for status in statuses)
    if not sandboxed and not shadow_stack:
        return
    by_system_call = _seccomp_trial(filtered=False) != errno.ENOSYS
    if shadow_stack and not by_system_call:
        raise EngineUnavailable(
            "On this kernel a return probe would kill the target, which has a shadow stack.",
            "Use --engine gate, or Linux 6.11 or later.",
        )
    if sandboxed and by_system_call and _seccomp_trial(filtered=True) == errno.EDOM:
        raise EngineUnavailable(
            "On this kernel a return probe could kill the target, which has a seccomp filter.",
            "Use --engine gate, or a kernel from spring 2025 or later.",
        )
