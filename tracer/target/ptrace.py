"""All that needs the target stopped. A helper process does it, in its own session, with a deadline."""

from __future__ import annotations

import contextlib
import os
import struct
import subprocess
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tracer.built import built
from tracer.errors import EngineUnavailable
from tracer.target.memory_file import memory_file
from tracer.target.process import PTRACE_REMEDY, Process, status_fields

_HELPER = "leaktop-ptrace"
# How long the first threads may be held while the last one stops, on each try.
_PATIENCE_SECONDS = (0.01, 0.02, 0.05, 0.05, 0.1, 0.1, 0.25, 0.25, 0.5, 1.0)
_PATIENCE_PER_THREAD = 0.0001
# Obstacles that are met before anything is stopped are waited out for so long.
_WAITING_SECONDS, _LOOK_AGAIN_SECONDS = 2.0, 0.02
_REQUIRE_LOW_HALF, _SWAP, _SET = range(3)


class CannotStop(EngineUnavailable):
    """ptrace did not work. The target is as it was."""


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
        with contextlib.suppress(OSError), open(f"/proc/{thread}/status", "rb") as status:
            if tracer := int(status_fields(status.read()).get("TracerPid", 0)):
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
            "Try again. If it is frozen, or waits for a vfork child or a dead file system, mend that first.",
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
    if what == "writing":
        return CannotStop(
            f"A thread of process {process.pid} waits in a long write, which a stop would cut short.",
            "Try again once the other end has read it.",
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
    """Run one operation of native/ptrace, and again while what hinders it may pass."""
    patiences, waited_out = list(_PATIENCE_SECONDS), time.monotonic() + _WAITING_SECONDS
    extra = _PATIENCE_PER_THREAD * len(process.threads())
    while True:
        target, microseconds = (
            [process.directory, process.memory_descriptor],
            int((patiences[0] + extra) * 1e6),
        )
        try:
            with _as_file(request) as file:
                *rows, last = _run_helper([*target, microseconds, operation, file], [*target, file]) or [[]]
        except OSError as error:
            raise CannotStop(f"The ptrace helper cannot be started: {error.strerror}.") from None
        if last[:1] == ["paused"]:
            return Answer([[int(word) for word in row[1:]] for row in rows], int(last[1]) / 1e6)
        if not process.alive():
            raise process.gone()
        what, number = (last[1], int(last[2])) if last[:1] == ["failed"] else ("died", 0)
        passing = what in ("busy", "occupied", "writing") or (what == "seize" and not _is_debugged(process))
        if what in ("slow", "gone", "stub") and len(patiences) > 1:
            time.sleep(patiences.pop(0))
        elif passing and time.monotonic() < waited_out:
            time.sleep(_LOOK_AGAIN_SECONDS)
        else:
            raise _explain(process, what, number)


@contextlib.contextmanager
def _as_file(data: bytes) -> Iterator[int]:
    with memory_file("leaktop") as file:
        file.write(data)
        file.flush()
        yield file.fileno()


def capture_threads(process: Process) -> Capture:
    """Stops one thread at a time. The pause is the longest of these stops."""
    answer = ask_helper(process, "registers", b"")
    threads = tuple(
        Thread(tid, stack, local, tuple(words), True) for tid, stack, local, *words in answer.rows
    )
    return Capture(threads, answer.pause_seconds)


def write_words(process: Process, edits: Iterable[Edit], zero: int | None = None) -> tuple[set[int], float]:
    """Write with every thread stopped, once the 32-bit word at `zero` is 0, and read back.

    Gives the addresses that no longer held their old value, and the pause.
    """
    rows = [] if zero is None else [(_REQUIRE_LOW_HALF, zero, 0, 0)]
    rows += [(_SET if old is None else _SWAP, address, old or 0, new) for address, old, new in edits]
    answer = ask_helper(process, "write", b"".join(struct.pack("<4Q", *row) for row in rows))
    return {row[0] for row in answer.rows}, answer.pause_seconds
