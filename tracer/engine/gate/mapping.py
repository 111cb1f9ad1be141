"""Maps the gate into the target."""

from __future__ import annotations

import errno
import mmap
from collections.abc import Sequence

from tracer.engine.layout import GATE_CODE_BYTES, GATE_STATE_OFFSET
from tracer.target.inject import Call, CallFailed, Result, inject
from tracer.target.maps import GATE_BYTES
from tracer.target.modules import Module
from tracer.target.placement import unused_address
from tracer.target.process import Process
from tracer.target.ptrace import CannotStop

_CLOSE, _MMAP, _MUNMAP, _MADVISE, _MEMFD_CREATE = 3, 9, 11, 28, 319
_MAP_FIXED, _MAP_NORESERVE, _MAP_FIXED_NOREPLACE = 0x10, 0x4000, 0x100000
_MADV_WIPEONFORK, _MFD_CLOEXEC = 18, 1


def _explain(process: Process, failure: CallFailed) -> CannotStop:
    if (failure.call.name, failure.errno) == ("memfd_create", errno.EMFILE):
        return CannotStop(
            "The target has no file descriptor left, and mapping the gate takes one for a moment.",
            f"Raise its limit with `prlimit --pid {process.pid} --nofile=N:`.",
        )
    if (failure.call.name, failure.errno) == ("mmap", errno.ENOMEM):
        return CannotStop(
            "The target has no address space left for the gate.",
            f"Raise its limit by 4 MiB with `prlimit --pid {process.pid} --as=BYTES:`.",
        )
    return failure


def map_gate(process: Process, image: bytes, lasting_modules: Sequence[Module]) -> tuple[int, float]:
    """Map the gate's code and state. Gives their address, and the pause."""
    gate, file = Result(0), Result(2)
    writable, executable = mmap.PROT_READ | mmap.PROT_WRITE, mmap.PROT_READ | mmap.PROT_EXEC
    fresh = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE | _MAP_FIXED_NOREPLACE
    state = Result(0, GATE_STATE_OFFSET), GATE_BYTES - GATE_STATE_OFFSET
    calls = [
        Call("mmap", _MMAP, (unused_address(process), GATE_BYTES, writable, fresh, -1, 0)),
        Call("madvise", _MADVISE, (*state, _MADV_WIPEONFORK)),
        Call("memfd_create", _MEMFD_CREATE, (b"leaktop-gate", _MFD_CLOEXEC)),
        Call("mmap", _MMAP, (gate, GATE_CODE_BYTES, executable, mmap.MAP_PRIVATE | _MAP_FIXED, file, 0)),
        Call("close", _CLOSE, (file,)),
    ]
    undo = [Call("munmap", _MUNMAP, (gate, GATE_BYTES))]
    try:
        results, pause = inject(process, lasting_modules, calls, undo, fill=(file.call, image))
    except CallFailed as failure:
        raise _explain(process, failure) from None
    return results[gate.call], pause
