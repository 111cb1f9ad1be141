"""The ptrace calls on one thread of a supervised command. Only the thread that seized it may make them."""

from __future__ import annotations

import ctypes
import enum
import os

from tracer.target.cpu import SSE
from tracer.target.ptrace import Thread

_CONT, _GETREGS, _SETREGS, _GETFPREGS, _SYSCALL = 7, 12, 13, 14, 24
_GETEVENTMSG, _SEIZE, _INTERRUPT, _LISTEN = 0x4201, 0x4206, 0x4207, 0x4208
_TRACESYSGOOD = 1
_FPREGS_WORDS = 64  # struct user_fpregs_struct, which is the start of an XSAVE area
_KEPT_ACROSS_CALLS = ("r15", "r14", "r13", "r12", "rbp", "rbx")
_GENERAL = (*_KEPT_ACROSS_CALLS, "r11", "r10", "r9", "r8", "rax", "rcx", "rdx", "rsi", "rdi")
_SPECIAL = ("orig_rax", "rip", "cs", "eflags", "rsp", "ss", "fs_base", "gs_base", "ds", "es", "fs", "gs")

_ptrace = ctypes.CDLL(None, use_errno=True).ptrace
_ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]
_ptrace.restype = ctypes.c_long


class Event(enum.IntEnum):
    """Why a thread has stopped, if not for a signal or a system call."""

    FORK, VFORK, CLONE, EXEC, EXIT, STOP = 1, 2, 3, 4, 6, 128


class Call(enum.IntEnum):
    """The numbers of system calls on x86-64."""

    MMAP, MPROTECT, MUNMAP, BRK, MREMAP, MADVISE = 9, 10, 11, 12, 25, 28
    CLONE, VFORK, EXIT, ARCH_PRCTL, EXIT_GROUP, CLONE3 = 56, 58, 60, 158, 231, 435


class Registers(ctypes.Structure):
    """struct user_regs_struct. They are signed, so that errors read as the kernel returns them."""

    _fields_ = [(name, ctypes.c_int64) for name in (*_GENERAL, *_SPECIAL)]


class Tracee:
    """Each method raises ProcessLookupError if the thread has been killed meanwhile."""

    def __init__(self, tid: int) -> None:
        self.tid = tid

    def _ask(self, request: int, data: object = None) -> None:
        if _ptrace(request, self.tid, None, data) < 0:
            raise OSError(number := ctypes.get_errno(), os.strerror(number))

    def seize(self) -> None:
        """Also takes every thread and process that it will ever start. It does not stop."""
        self._ask(_SEIZE, _TRACESYSGOOD | sum(1 << event for event in Event if event != Event.STOP))

    def resume(self, signal: int = 0, until_a_system_call: bool = False) -> None:
        self._ask(_SYSCALL if until_a_system_call else _CONT, signal)

    def leave_stopped(self) -> None:
        """As job control wants it, until a SIGCONT."""
        self._ask(_LISTEN)

    def interrupt(self) -> None:
        self._ask(_INTERRUPT)

    def event_message(self) -> int:
        """The new thread after a fork or a clone, and the thread's former id after an exec."""
        self._ask(_GETEVENTMSG, ctypes.byref(message := ctypes.c_ulong()))
        return message.value

    def registers(self) -> Registers:
        self._ask(_GETREGS, ctypes.byref(registers := Registers()))
        return registers

    def set_registers(self, registers: Registers) -> None:
        self._ask(_SETREGS, ctypes.byref(registers))

    def as_roots(self, is_leaving: bool = False) -> Thread:
        """What a scan needs of it. One that has called for its end will read no scratch register again."""
        registers = self.registers()
        words = [getattr(registers, name) for name in (_KEPT_ACROSS_CALLS if is_leaving else _GENERAL)]
        if not is_leaving:
            self._ask(_GETFPREGS, vectors := (ctypes.c_int64 * _FPREGS_WORDS)())
            words += vectors[SSE]
        return Thread(
            self.tid,
            registers.rsp,
            registers.fs_base,
            tuple(word for word in words if word > 0),
            instruction_pointer=registers.rip,
            frame_pointer=max(registers.rbp, 0),
        )
