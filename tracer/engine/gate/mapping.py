"""Has the target map the gate and its tables, and unmap the tables again.

A process that has called mlockall(MCL_FUTURE) locks whatever it maps, and is refused a mapping beyond its
limit on locked memory. So each mapping is unlocked at once, and the large one is begun as one page and grown
afterwards.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import mmap
from collections.abc import Sequence

from tracer.engine.image import gate_image
from tracer.engine.layout import GATE_CODE_BYTES, GATE_STATE_OFFSET, GATE_TABLES, GATE_TABLES_OFFSET
from tracer.target import selinux
from tracer.target.inject import Call, CallFailed, Injected, Result, inject
from tracer.target.maps import GATE_PATH, PAGE, TABLES_PATH, Mapping, round_up
from tracer.target.modules import Module
from tracer.target.placement import unused_address
from tracer.target.process import Process
from tracer.target.ptrace import CannotStop, Forbidden

_log = logging.getLogger(__name__)

TABLES_BYTES = round_up(GATE_TABLES.itemsize)
_CLOSE, _MMAP, _MUNMAP, _MREMAP, _MADVISE, _MUNLOCK, _MEMFD_CREATE = 3, 9, 11, 25, 28, 150, 319
_MAP_FIXED, _MAP_NORESERVE, _MAP_FIXED_NOREPLACE = 0x10, 0x4000, 0x100000
_MADV_WIPEONFORK, _MFD_CLOEXEC = 18, 1
_WRITABLE, _EXECUTABLE = mmap.PROT_READ | mmap.PROT_WRITE, mmap.PROT_READ | mmap.PROT_EXEC


def find_gates(process: Process) -> list[Mapping]:
    return [code for code in process.executable_maps() if code.path == GATE_PATH and code.offset == 0]


def whole_gates(process: Process) -> list[Mapping]:
    """Without any that a killed helper left unsealed: the target itself may be about to unmap that."""
    return [gate for gate in find_gates(process) if process.read_word(gate.start)]


def is_current(process: Process, gate: Mapping) -> bool:
    """Whether it is the gate of this version of leaktop."""
    with contextlib.suppress(OSError), open(process.mapped_file(gate), "rb") as file:
        return file.read(GATE_CODE_BYTES) == gate_image().code
    return False


def find_tables(process: Process) -> list[Mapping]:
    return [mapping for mapping in process.maps() if mapping.path == TABLES_PATH]


def _explain(process: Process, failure: CallFailed) -> CannotStop:
    if (failure.call.name, failure.errno) == ("memfd_create", errno.EMFILE):
        return CannotStop(
            "The target has no file descriptor left, and mapping the gate takes one for a moment.",
            f"Raise its limit with `prlimit --pid {process.pid} --nofile=N:`.",
        )
    if failure.errno == errno.ENOMEM:
        return CannotStop(
            "The target has no address space left for the gate.",
            f"Raise its limits with `prlimit --pid {process.pid} --as=BYTES: --data=BYTES:`.",
        )
    if failure.errno == errno.EAGAIN:
        return CannotStop(
            "The target locks all that it maps, and its limit on locked memory has no room for the gate.",
            f"Raise it by 4 MiB with `prlimit --pid {process.pid} --memlock=BYTES:`.",
        )
    if failure.errno == errno.EACCES and (denial := selinux.denial_of_gate(process)) and denial.is_enforced:
        return CannotStop(f"The target may not map the gate: {denial.sentence}", denial.remedy)
    return failure


def _create_file(path: str) -> Call:
    return Call("memfd_create", _MEMFD_CREATE, (path.removeprefix("/memfd:").encode(), _MFD_CLOEXEC))


def _inject(
    process: Process,
    modules: Sequence[Module],
    unlocking: Sequence[Call],
    plain: Sequence[Call],
    undo: Sequence[Call] = (),
    fill: tuple[int, bytes] | None = None,
) -> Injected:
    """Makes the calls that unlock or, if the target's sandbox may forbid those, the plain ones."""
    try:
        try:
            return inject(process, modules, unlocking, undo, fill)
        except Forbidden as error:
            _log.info("mapping without munlock and mremap: %s", error)
            return inject(process, modules, plain, undo, fill)
    except CallFailed as failure:
        raise _explain(process, failure) from None


def map_gate(process: Process, image: bytes, lasting_modules: Sequence[Module]) -> tuple[int, float]:
    """Map the gate's code and its page of state, which stay for good. Gives their address, and the pause."""
    gate, file = Result(0), Result(2)
    fresh = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE | _MAP_FIXED_NOREPLACE
    calls = [
        Call("mmap", _MMAP, (unused_address(process), GATE_TABLES_OFFSET, _WRITABLE, fresh, -1, 0)),
        Call("madvise", _MADVISE, (Result(0, GATE_STATE_OFFSET), PAGE, _MADV_WIPEONFORK)),
        _create_file(GATE_PATH),
        Call("mmap", _MMAP, (gate, GATE_CODE_BYTES, _EXECUTABLE, mmap.MAP_PRIVATE | _MAP_FIXED, file, 0)),
        Call("close", _CLOSE, (file,)),
    ]
    unlocking = [*calls, Call("munlock", _MUNLOCK, (gate, GATE_TABLES_OFFSET))]
    undo = [Call("munmap", _MUNMAP, (gate, GATE_TABLES_OFFSET))]
    results, pause = _inject(process, lasting_modules, unlocking, calls, undo, (file.call, image))
    return results[gate.call], pause


def map_tables(process: Process, gate: int, lasting_modules: Sequence[Module]) -> float:
    """Map an empty file behind a gate that is off. Gives the pause.

    Nothing undoes this if it is cut short: whatever is left shows by its name, and a detach unmaps it.
    """
    file, start = Result(0), gate + GATE_TABLES_OFFSET

    def mapping(size: int) -> list[Call]:
        return [
            _create_file(TABLES_PATH),
            Call("mmap", _MMAP, (start, size, _WRITABLE, mmap.MAP_SHARED | _MAP_FIXED_NOREPLACE, file, 0)),
            Call("close", _CLOSE, (file,)),
        ]

    first_page = Result(1)
    unlocking = [
        *mapping(PAGE),
        Call("munlock", _MUNLOCK, (first_page, PAGE)),
        Call("mremap", _MREMAP, (first_page, PAGE, TABLES_BYTES, 0)),
    ]
    return _inject(process, lasting_modules, unlocking, mapping(TABLES_BYTES)).pause_seconds


def unmap_tables(
    process: Process, tables: Mapping, gate: Mapping, lasting_modules: Sequence[Module]
) -> float:
    """For a gate that is off. A thread may have seen it on, so this waits until none is in its code."""
    calls = [Call("munmap", _MUNMAP, (tables.start, tables.end - tables.start))]
    return inject(process, lasting_modules, calls, vacant=(gate.start, gate.end)).pause_seconds
