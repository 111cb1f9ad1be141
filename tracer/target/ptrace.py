"""All that needs the target stopped. A helper process does it, in its own session, with a deadline."""

from __future__ import annotations

import contextlib
import os
import struct
import subprocess
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.built import built
from tracer.errors import EngineUnavailable
from tracer.target.cpu import saved_vectors
from tracer.target.kernel_threads import iterator_for, register, report_threads
from tracer.target.memory_file import memory_file
from tracer.target.process import PTRACE_REMEDY, Process, status_fields
from tracer.target.stop_facts import gather_facts, is_frozen

_HELPER = "leaktop-ptrace"
# How long the first threads may be held while the last one stops, on each try.
_PATIENCE_SECONDS = (0.01, 0.02, 0.05, 0.05, 0.1, 0.1, 0.25, 0.25, 0.5, 1.0)
_PATIENCE_PER_THREAD = 0.0001  # seconds more, since each is stopped by system calls of its own
# The helper names its obstacle in a word, which `_explain` puts in a sentence. These get the next patience.
_WORTH_MORE_PATIENCE = ("slow", "gone", "stub")
# Obstacles that are met before anything is stopped are waited out for so long.
_WAITING_SECONDS, _LOOK_AGAIN_SECONDS = 2.0, 0.02
_PASSING = ("asleep", "busy", "occupied", "transfer", "waiting")
# A wait with a timeout is sure to end, and daemons seldom choose more than five seconds.
_WAITING_FOR_TIMEOUT_SECONDS = 6.0
_LOOKS_AT_UNSTOPPED = 20  # for a moment when such a thread is off its CPU, and so can be read
_ADDRESS_LIMIT = 1 << 57  # with five levels of page tables
_REQUIRE_LOW_HALF, _SWAP, _SET = range(3)  # the kinds of edit of native/ptrace/edits.c


class CannotStop(EngineUnavailable):
    """ptrace did not work, or this was no moment for it. Of a list of edits, the first may have been made."""


class Forbidden(CannotStop):
    """The target's seccomp filter may forbid one of the calls that it was to make. None was made."""


class HelperDied(CannotStop):
    """The target is unharmed, but any part of the work may have been done."""


class HelperFailed(CannotStop):
    """A failure that has no sentence of its own."""

    def __init__(self, step: str, error: int) -> None:
        super().__init__(f"The ptrace helper failed at `{step}`: {os.strerror(error)}.")
        self.step, self.errno = step, error


class Thread(NamedTuple):
    tid: int
    stack_pointer: int
    thread_pointer: int
    registers: tuple[int, ...]  # the words of the general and vector registers that could be pointers
    registers_known: bool = True  # if not, the other fields hold what is known, and otherwise 0
    instruction_pointer: int = 0
    frame_pointer: int = 0


class Capture(NamedTuple):
    threads: tuple[Thread, ...]
    pause_seconds: float
    obstacle: str | None = None  # why some thread's registers are not known


class Edit(NamedTuple):
    address: int
    old: int | None  # written only if it still holds this
    new: int


class Answer(NamedTuple):
    rows: list[list[int]]
    pause_seconds: float


def tracer_of(process: Process) -> int:
    """The pid of whatever has one of the target's threads under ptrace, or 0."""
    for thread in process.threads():
        with contextlib.suppress(OSError):
            if tracer := int(status_fields(process.read_thread_file(thread, "status")).get("TracerPid", 0)):
                return tracer
    return 0


def _is_debugged(process: Process) -> bool:
    """Another of leaktop's helpers does not count: it is gone in a moment."""
    with contextlib.suppress(OSError), open(f"/proc/{tracer_of(process)}/comm", "rb") as name:
        return name.read().strip() != _HELPER.encode()
    return False


def _explain(process: Process, what: str, number: int) -> CannotStop:
    if what == "seize" and (debugger := tracer_of(process)):
        return CannotStop(
            f"Process {process.pid} is already being debugged, by process {debugger}.",
            "Detach that debugger or tracer first.",
        )
    if what == "seize":
        return CannotStop(
            f"ptrace is not allowed on process {process.pid} ({os.strerror(number)}).",
            PTRACE_REMEDY,
        )
    if what == "sandbox":
        return Forbidden(
            f"The target's seccomp filter may forbid system call {number}, which mapping the gate takes.",
            "leaktop never lifts a sandbox. Use --engine uprobe.",
        )
    if what == "filters":
        return CannotStop(
            "The target has a seccomp filter, and the kernel will not show it to leaktop: that takes "
            "CAP_SYS_ADMIN, and that leaktop has no seccomp filter of its own.",
            "Run leaktop outside its container, or without SystemCallFilter=. Or use --engine uprobe.",
        )
    if what == "occupied":
        return CannotStop(f"A thread of process {process.pid} stays inside the gate.", "Try again.")
    if what == "dispatch":
        return CannotStop("The target intercepts its own system calls.", "Use --engine uprobe.")
    if what == "slow":
        return CannotStop(
            f"A thread of process {process.pid} did not stop: it waits in the kernel, or gets no CPU time.",
            "Try again. If it waits for a vfork child or a dead file system, mend that first.",
        )
    if what == "busy":
        return CannotStop(
            f"Process {process.pid} is in the middle of loading or unloading a library.",
            "Try again. If it is stopped, let it run first.",
        )
    if what == "stub":
        return CannotStop(
            f"Process {process.pid} has not run since an earlier attach was cut short.", "Let it run first."
        )
    if what == "transfer":
        return CannotStop(
            f"A thread of process {process.pid} is busy with long transfers, which a stop would cut short.",
            "Try again when it is idle.",
        )
    if what in ("waiting", "timed"):
        return CannotStop(
            f"Every thread of process {process.pid} waits in a system call that a stop would disturb, "
            "such as a long write, a socket call with a timeout or a request to a FUSE server.",
            "Try again while it is at work.",
        )
    if what == "asleep":
        return CannotStop(
            f"A thread of process {process.pid} has a seccomp filter, which only a stop would show, and "
            "waits in a system call that a stop would disturb.",
            "Try again while it is at work.",
        )
    if what == "frozen":
        return CannotStop(
            f"Process {process.pid} is in a frozen cgroup, as a suspended job is.",
            "Try again once it is thawed.",
        )
    if what == "died":
        return HelperDied("The ptrace helper was killed, or ran out of time.", "Try again.")
    return HelperFailed(what, number)


def _run_helper(arguments: Sequence[object], files: Sequence[int]) -> list[list[str]]:
    # Not subprocess.run: that would kill the helper if an exception came.
    with subprocess.Popen(
        [str(word) for word in (built(_HELPER), *arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        pass_fds=files,
        start_new_session=True,
        text=True,
    ) as helper:
        return [line.split() for line in helper.communicate()[0].splitlines()]


def ask_helper(process: Process, operation: str, request: bytes) -> Answer:
    """Run one operation of native/ptrace, and again while what hinders it may pass.

    The helper prints a line for each result, and ends with "paused MICROSECONDS" or "failed WHAT ERRNO".
    """
    patiences, began = list(_PATIENCE_SECONDS), time.monotonic()
    extra = _PATIENCE_PER_THREAD * len(process.threads())
    target = [process.directory, process.memory_descriptor]
    while True:
        microseconds = int((patiences[0] + extra) * 1e6)
        try:
            with (
                iterator_for(process) as iterator,
                _as_file(request) as request_file,
                _as_file(gather_facts(process, iterator)) as facts_file,
            ):
                files = [request_file, facts_file]
                inherited = target + files + ([iterator] if iterator else [])
                *rows, last = _run_helper([*target, microseconds, operation, *files], inherited) or [[]]
        except OSError as error:
            raise CannotStop(f"The ptrace helper cannot be started: {error.strerror}.") from None
        if last[:1] == ["paused"]:
            return Answer([[int(word) for word in row[1:]] for row in rows], int(last[1]) / 1e6)
        if not process.alive():
            raise process.gone()
        what, number = (last[1], int(last[2])) if last[:1] == ["failed"] else ("died", 0)
        passing = what in _PASSING or (what == "seize" and not _is_debugged(process))
        waited = time.monotonic() - began
        if what in _WORTH_MORE_PATIENCE and len(patiences) > 1:
            time.sleep(patiences.pop(0))
        elif (passing and waited < _WAITING_SECONDS) or (
            what == "timed" and waited < _WAITING_FOR_TIMEOUT_SECONDS
        ):
            time.sleep(_LOOK_AGAIN_SECONDS)
        else:
            raise _explain(process, what, number)


@contextlib.contextmanager
def _as_file(data: bytes) -> Iterator[int]:
    with memory_file("leaktop") as file:
        file.write(data)
        file.flush()
        yield file.fileno()


def _could_be_pointers(words: NDArray[np.uint64]) -> tuple[int, ...]:
    return tuple(words[(words > 0) & (words < _ADDRESS_LIMIT)].tolist())


def _read_resting(process: Process) -> tuple[dict[int, Thread | None], bool]:
    """The threads that are on no CPU, with None for the kernel's workers, and whether those are all."""
    reports = report_threads(process)
    threads: dict[int, Thread | None] = {}
    pointers = zip(*(register(reports, name).tolist() for name in ("sp", "ip", "bp")))
    for report, (stack, code, frame) in zip(reports, pointers):
        if report["resting"]:
            words = np.concatenate([report["registers"], saved_vectors(report["vectors"])])
            tid, local = int(report["tid"]), int(report["thread_pointer"])
            threads[tid] = (
                Thread(tid, stack, local, _could_be_pointers(words), True, code, frame) if code else None
            )
    return threads, 0 < len(threads) == len(reports)


def _read_from_proc(process: Process, tid: int) -> Thread | None:
    """What /proc tells of a thread's registers: a sleeping one's arguments and stack pointer."""
    try:
        words = process.read_thread_file(tid, "syscall").split()[1:]
    except OSError:
        words = []
    *arguments, stack, code = [int(word, 16) for word in words] or [0, 0]
    if (words and not code) or not process.thread_alive(tid):  # the kernel's workers have no code
        return None
    return Thread(tid, stack, 0, tuple(filter(None, arguments)), False, code)


def capture_threads(process: Process) -> Capture:
    """The registers of every thread that runs the program's code.

    A thread that is on no CPU is read where the kernel keeps its registers, and notices nothing. The others,
    and all where BPF cannot be used, are stopped one at a time, unless that might harm them.
    """
    threads, whole = _read_resting(process)
    pause, obstacle, unstopped = 0.0, None, []
    if not whole:
        try:
            answer = ask_helper(process, "registers", np.array(sorted(threads), np.int32).tobytes())
        except CannotStop as error:
            obstacle, unstopped = str(error), [tid for tid in process.threads() if tid not in threads]
        else:
            pause, unstopped = answer.pause_seconds, [row[0] for row in answer.rows if len(row) == 1]
            for tid, stack, local, code, frame, *words in (row for row in answer.rows if len(row) > 1):
                threads[tid] = Thread(tid, stack, local, tuple(words), True, code, frame)
    # A thread that is busy with a long transfer leaves its CPU again and again.
    for _ in range(_LOOKS_AT_UNSTOPPED):
        if not (unstopped := [tid for tid in unstopped if tid not in threads]):
            break
        threads = _read_resting(process)[0] | threads
    threads |= {tid: _read_from_proc(process, tid) for tid in unstopped if tid not in threads}
    found = tuple(thread for _, thread in sorted(threads.items()) if thread)
    if all(thread.registers_known for thread in found):
        return Capture(found, pause)
    return Capture(found, pause, obstacle or _why_unstopped(process))


def _why_unstopped(process: Process) -> str:
    if is_frozen(process):
        return str(_explain(process, "frozen", 0))
    return f"A thread of process {process.pid} is in a system call that a stop might disturb."


def write_words(process: Process, edits: Iterable[Edit], zero: int | None = None) -> tuple[set[int], float]:
    """Write while no thread runs, once the 32-bit word at `zero` is 0, and read back.

    Gives the addresses that no longer held their old value, and the pause.
    """
    rows = [] if zero is None else [(_REQUIRE_LOW_HALF, zero, 0, 0)]
    rows += [(_SET if old is None else _SWAP, address, old or 0, new) for address, old, new in edits]
    answer = ask_helper(process, "write", b"".join(struct.pack("<4Q", *row) for row in rows))
    return {row[0] for row in answer.rows}, answer.pause_seconds
