"""Keeps a command and all its descendants under ptrace, as a debugger would, to miss no fork, exec or exit.

A stop under ptrace is invisible to a process's parent, and the kernel ends it when the tracer goes. So
nothing needs undoing, whatever becomes of leaktop: when the supervising thread ends, all run on as if it had
never been.

The one subtle moment is an exit. When a process ends, each of its threads stops by itself on the way out. The
registers of each are noted, and the last one is held while the observer looks at the memory. The others
cannot be held too, since an exec and a core dump both wait for them to be gone.

A thread that is killed inside malloc leaves a heap that cannot be read. So where the observer learns of the
end beforehand, the other threads are first parked: each at once if it is in no such code, and else at its
next system call.
"""

from __future__ import annotations

import contextlib
import enum
import errno
import os
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tracer.errors import LeaktopError, NotPermitted
from tracer.target.process import PTRACE_REMEDY, Process, status_fields
from tracer.target.ptrace import Thread
from tracer.target.table import read_file
from tracer.target.tracee import Call, Event, Tracee

# With these two, a wait reports only this thread's tracees, and none of leaktop's helpers.
_WNOTHREAD, _WCLONE = 1 << 29, -(1 << 31)
_SYSTEM_CALL_STOP = signal.SIGTRAP | 0x80
_EVENT_SHIFT = 16  # a wait status has the ptrace event above its signal
_CLONE_VM, _CLONE_THREAD = 0x100, 0x10000
_RESTART_UNLESS_HANDLED = -514  # ERESTARTNOHAND
_STOPPING = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_IGNORED_BY_DEFAULT = (signal.SIGCHLD, signal.SIGURG, signal.SIGWINCH)
# A thread that is killed at the wrong moment skips its stop. What waits for that stop gives up after so long.
_PATIENCE_SECONDS = 2.0
_PARKING_SECONDS = 0.5  # a thread may stay in the C library for good, and make no system call
_MEMORY_CALLS = (Call.MMAP, Call.MPROTECT, Call.MUNMAP, Call.BRK, Call.MREMAP, Call.MADVISE)


class Claim(enum.Enum):
    NONE = enum.auto()
    HOLD = enum.auto()
    ENDING = enum.auto()  # a hold, of a thread that is about to end the process


class Observer(Protocol):
    """Each method is called while the thread in question stands still."""

    def execed(self, pid: int, tracee: Tracee) -> Iterator[None]:
        """The thread stops again at each entry to and exit from a system call, for as long as this yields."""

    def forked(self, parent: int | None, child: int, shares_memory: bool) -> None:
        """The child has not run yet. The parent is None if it was killed before it could tell."""

    def claims(self, pid: int, tracee: Tracee, number: int) -> Claim:
        """Whose this signal is. One that is the observer's does not reach the process."""

    def may_allocate_at(self, pid: int, address: int) -> bool:
        """Whether the code there could be in the middle of changing the heap."""

    def exiting(self, pid: int, threads: Sequence[Thread], leaver: Thread | None) -> None:
        """The memory is still whole. `leaver` is the thread that called for the end, if any did."""

    def standing(self, pid: int, threads: Sequence[Thread]) -> None:
        """The answer to `Supervisor.hold`."""

    def ended(self, pid: int, wait_status: int) -> None: ...


@dataclass
class _Group:
    """The threads of one process."""

    pid: int
    running: set[int]  # that have not yet stopped on their way out
    steps: Iterator[None] | None = None
    roots: list[Thread] = field(default_factory=list)  # of the threads that end with the process
    leaver: Thread | None = None
    has_left_since: float | None = None  # when the leaver was stopped, while it waits for the others
    exit_was_reported: bool = False
    held: dict[int, int] | None = None  # the signal that each stopped with, while a hold is wanted
    ender: int | None = None  # the thread that waits for the others to be parked
    parking_until: float = 0.0
    parked: set[int] = field(default_factory=set)


class Supervisor:
    """To be made and used in one thread. SIGCHLD must be blocked in that, and should be in all others."""

    def __init__(self, pid: int, observer: Observer) -> None:
        self._observer = observer
        self._groups = {pid: _Group(pid, {pid})}
        self._group_of = dict(self._groups)  # by thread
        # The status of each thread that its parent has not announced yet, and when it came.
        self._early: dict[int, tuple[int, float]] = {}
        try:
            Tracee(pid).seize()
        except PermissionError:
            raise NotPermitted(
                "A check follows its command with ptrace, which is forbidden here, or in use by a debugger.",
                PTRACE_REMEDY,
            ) from None

    @property
    def processes(self) -> list[int]:
        """Those that have not ended."""
        return [*self._groups, *self._early]

    def attend(self, seconds: float) -> None:
        """Deals with whatever happens in this time. It returns sooner once all have ended."""
        deadline = time.monotonic() + seconds
        while self.processes and (left := deadline - time.monotonic()) > 0:
            tid, status = os.waitpid(-1, os.WNOHANG | _WNOTHREAD | _WCLONE)
            if tid:
                self._dispatch(tid, status)
            else:
                signal.sigtimedwait([signal.SIGCHLD], left)
        self._give_up_waiting()

    def hold(self, pid: int) -> None:
        """Stops all its threads, for the observer's `standing`. Ask again until that has come."""
        if group := self._groups.get(pid):
            group.held = {} if group.held is None else group.held
            for tid in group.running - group.held.keys():
                with contextlib.suppress(ProcessLookupError):
                    Tracee(tid).interrupt()

    def _give_up_waiting(self) -> None:
        """Goes on without the stops that are overdue, so that no thread is held for good."""
        overdue = time.monotonic() - _PATIENCE_SECONDS
        for tid, (status, since) in list(self._early.items()):
            if since < overdue and not os.WIFSTOPPED(status):
                del self._early[tid]
            elif since < overdue:
                self._add_thread(None, tid, flags=0)
        for group in list(self._groups.values()):
            if group.has_left_since is not None and group.has_left_since < overdue:
                self._report_exit(group)
            if group.ender and time.monotonic() > group.parking_until:
                _release_ender(group)
            elif group.parking_until and group.parking_until < overdue:  # it has not ended after all
                _unpark(group)

    def _dispatch(self, tid: int, status: int) -> None:
        if not (group := self._group_of.get(tid)):
            self._early[tid] = status, time.monotonic()
        elif not os.WIFSTOPPED(status):
            self._on_death(group, tid, status)
        else:
            with contextlib.suppress(ProcessLookupError):  # it has been killed, as a later wait will tell
                self._on_stop(group, Tracee(tid), status >> _EVENT_SHIFT, os.WSTOPSIG(status))

    def _on_stop(self, group: _Group, tracee: Tracee, event: int, number: int) -> None:
        if event == Event.EXIT:
            return self._on_exit(group, tracee)
        if group.parking_until and (event == Event.STOP or number == _SYSTEM_CALL_STOP):
            return self._park(group, tracee)
        if event == Event.STOP:
            return self._on_halt(group, tracee, number)
        delivered = 0
        if event == Event.EXEC:
            self._on_exec(group, tracee)
        elif event:
            self._add_thread(group, tracee.event_message(), _clone_flags(group.pid, tracee))
        elif number == _SYSTEM_CALL_STOP:
            self._step(group)
        elif (claim := self._observer.claims(group.pid, tracee, number)) == Claim.NONE:
            delivered = number
            _undo_needless_interruption(tracee, number)
        elif claim == Claim.ENDING and len(group.running) > 1 and not group.parking_until:
            return self._begin_parking(group, tracee)
        return tracee.resume(delivered, until_a_system_call=bool(group.steps or group.ender))

    def _begin_parking(self, group: _Group, ender: Tracee) -> None:
        group.ender, group.parking_until = ender.tid, time.monotonic() + _PARKING_SECONDS
        for tid in group.running - {ender.tid}:
            with contextlib.suppress(ProcessLookupError):
                Tracee(tid).interrupt()

    def _park(self, group: _Group, tracee: Tracee) -> None:
        """It then stays where it is, until the end of the process takes it on to its stop at the exit."""
        registers = tracee.registers()
        if registers.orig_rax >= 0:
            is_at_rest = registers.orig_rax not in _MEMORY_CALLS
        else:
            is_at_rest = not self._observer.may_allocate_at(group.pid, registers.rip)
        if not is_at_rest:
            return tracee.resume(until_a_system_call=True)
        group.parked.add(tracee.tid)
        if group.running <= {*group.parked, group.ender}:
            _release_ender(group)
        return None

    def _step(self, group: _Group) -> None:
        if group.steps:
            try:
                next(group.steps)
            except StopIteration:
                group.steps = None

    def _on_exec(self, group: _Group, tracee: Tracee) -> None:
        """The thread that execed is now the only one, and has the process's id whatever it had before."""
        if (former := tracee.event_message()) != group.pid:
            del self._group_of[former]
        group.running, group.roots = {group.pid}, []
        group.ender, group.parking_until, group.parked = None, 0.0, set()
        group.steps = self._observer.execed(group.pid, tracee)
        self._step(group)

    def _add_thread(self, parent: _Group | None, tid: int, flags: int) -> None:
        if parent and flags & _CLONE_THREAD:
            self._group_of[tid] = parent
            parent.running.add(tid)
        else:
            self._group_of[tid] = self._groups[tid] = _Group(tid, {tid})
            self._observer.forked(parent.pid if parent else None, tid, bool(flags & _CLONE_VM))
        if early := self._early.pop(tid, None):
            self._dispatch(tid, early[0])

    def _on_halt(self, group: _Group, tracee: Tracee, number: int) -> None:
        """A new thread's first stop, one of job control, or one that `hold` asked for."""
        if group.held is None:
            return _go_on(group, tracee, number)
        group.held[tracee.tid] = number
        return self._answer_hold(group)

    def _answer_hold(self, group: _Group) -> None:
        """Once every thread that is left stands still, lets the observer look, and then lets them go on."""
        if group.held is None or not group.running <= group.held.keys():
            return
        held, group.held = group.held, None
        try:
            self._observer.standing(group.pid, [Tracee(tid).as_roots() for tid in group.running])
        finally:
            for tid, stopped_with in held.items():
                with contextlib.suppress(ProcessLookupError):
                    _undo_needless_interruption(Tracee(tid), None)
                    _go_on(group, Tracee(tid), stopped_with)

    def _on_exit(self, group: _Group, tracee: Tracee) -> None:
        group.running.discard(tracee.tid)
        group.parked.discard(tracee.tid)
        registers = tracee.registers()
        call = registers.orig_rax if registers.rax == -errno.ENOSYS else None  # it is still inside that
        if call == Call.EXIT and group.running:  # only this thread ends
            tracee.resume()
            return self._answer_hold(group)  # it may be the last that a hold was waiting for
        is_leaving = call in (Call.EXIT, Call.EXIT_GROUP)
        group.roots.append(thread := tracee.as_roots(is_leaving))
        if is_leaving and not group.leaver and not group.exit_was_reported:
            # The others are being killed, and will not wait for it. Should they skip their stop, it is there.
            group.leaver, group.has_left_since = thread, time.monotonic()
        if not group.running:
            self._report_exit(group)
        if group.leaver is not thread:
            tracee.resume()
        return None

    def _report_exit(self, group: _Group) -> None:
        """Lets the observer look at the memory, once, and then lets the process finish its exit."""
        if group.exit_was_reported:
            return
        group.exit_was_reported, group.has_left_since = True, None
        self._observer.exiting(group.pid, group.roots, group.leaver)
        if group.leaver:
            with contextlib.suppress(ProcessLookupError):
                Tracee(group.leaver.tid).resume()

    def _on_death(self, group: _Group, tid: int, status: int) -> None:
        del self._group_of[tid]
        group.running.discard(tid)
        if tid == group.pid:  # this comes after all its other threads
            del self._groups[tid]
            self._observer.ended(tid, status)
        elif group.leaver and not group.running:
            self._report_exit(group)


def _unpark(group: _Group) -> None:
    group.parking_until = 0.0
    while group.parked:
        with contextlib.suppress(ProcessLookupError):
            Tracee(group.parked.pop()).resume()


def _release_ender(group: _Group) -> None:
    if ender := group.ender:
        group.ender = None
        with contextlib.suppress(ProcessLookupError):
            Tracee(ender).resume()


def _go_on(group: _Group, tracee: Tracee, number: int) -> None:
    if number in _STOPPING:
        tracee.leave_stopped()
    else:
        tracee.resume(until_a_system_call=group.steps is not None)


def _clone_flags(pid: int, tracee: Tracee) -> int:
    registers = tracee.registers()
    if registers.orig_rax == Call.CLONE3:
        with contextlib.suppress(LeaktopError), Process(pid) as process:
            return process.read_word(registers.rdi) or 0
    flags: dict[int, int] = {Call.CLONE: registers.rdi, Call.VFORK: _CLONE_VM}
    return flags.get(registers.orig_rax, 0)


def _is_ignored(tid: int, number: int) -> bool:
    status = status_fields(read_file(tid, "status"))
    is_caught, is_ignored = (
        int(status.get(name, "0"), 16) >> number - 1 & 1 for name in ("SigCgt", "SigIgn")
    )
    return bool(is_ignored) or (number in _IGNORED_BY_DEFAULT and not is_caught)


def _undo_needless_interruption(tracee: Tracee, number: int | None) -> None:
    """Under ptrace even an ignored signal wakes a thread, and epoll_wait and its like then give EINTR."""
    registers = tracee.registers()
    was_interrupted = registers.orig_rax >= 0 and registers.rax == -errno.EINTR
    if was_interrupted and (number is None or _is_ignored(tracee.tid, number)):
        registers.rax = _RESTART_UNLESS_HANDLED
        tracee.set_registers(registers)
