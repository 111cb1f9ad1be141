"""A handle on one process image that a reused pid or an exec cannot redirect.

The kernel hands a pid out again as soon as its process has been reaped, so a pid alone never names a target.
From the look-up to the attach a target is an `Identity`. From then on it is a `Process`, which reaches
everything through an open directory of /proc: that stays bound to its process, and goes dead with it.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import os
import struct
import time
from collections.abc import Iterator
from typing import NamedTuple

from tracer import command_line
from tracer.errors import EngineUnavailable, NoSuchTarget, NotPermitted, TargetGone
from tracer.target.maps import Mapping, parse_executable_maps, parse_maps
from tracer.text import decode

_KERNEL_THREAD = 0x00200000  # PF_KTHREAD, among the flags of a stat file
AT_BASE, AT_ENTRY = 7, 9  # in the auxiliary vector: where the loader is, and where the program starts
_TWO_WORDS = struct.Struct("<QQ")
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY
# A path through an exited thread's directory may still be in use. It should fail, and not lead to whatever
# has got the descriptor's number since, so the last few stay open.
_THREAD_DIRECTORIES_KEPT = 8
PTRACE_REMEDY = (
    "It takes root's CAP_SYS_PTRACE, kernel.yama.ptrace_scope below 3, and SELinux's deny_ptrace off."
)


class Identity(NamedTuple):
    """Names one process, through all its execs. A later one with the same pid has a later start."""

    pid: int
    start_ticks: int  # clock ticks since the boot


class Stat(enum.IntEnum):
    """Places among the `stat_fields`. Field N of proc(5) is at N - 3."""

    STATE, PARENT, FLAGS, THREADS, START_TICKS, VIRTUAL_BYTES, RESIDENT_PAGES = 0, 1, 6, 17, 19, 20, 21


def stat_fields(stat: bytes) -> list[bytes]:
    """The fields of a stat file that follow the name, which may have spaces in it."""
    return stat.rpartition(b") ")[2].split()


def status_fields(status: bytes) -> dict[str, str]:
    pairs = (line.partition(":") for line in decode(status).split("\n"))
    return {name: value.strip() for name, _, value in pairs}


def count_entries(directory: str) -> int:
    return os.stat(directory).st_size or len(os.listdir(directory))  # the size is 0 before Linux 6.2


class Process:
    def __init__(self, target: Identity | int, from_outside: bool = False) -> None:
        """A bare pid is for a child that has not been waited for, whose pid no other process can get.

        `from_outside` is for counts and limits: its memory is not even opened.
        """
        self.pid = self._thread = pid = target if isinstance(target, int) else target.pid
        self.directory = self._memory = self._sizes = -1
        self._thread_directories: list[tuple[int, int]] = []
        self._memory_denied = False
        try:
            self.directory = os.open(f"/proc/{pid}", _DIRECTORY)
            stat = stat_fields(self._read("stat"))
            self.identity = Identity(pid, int(stat[Stat.START_TICKS]))
            if target not in (pid, self.identity):
                raise NoSuchTarget(f"Process {pid} has ended, and another process now has its pid.")
            if int(stat[Stat.FLAGS]) & _KERNEL_THREAD:
                raise NoSuchTarget(
                    f"Process {pid} is a kernel thread, which has no heap.",
                    "Choose a user process; for the kernel's own memory, see slabtop or kmemleak.",
                )
            self.start_ticks = int(stat[Stat.START_TICKS])
            name, executable = decode(self._read("comm").rstrip(b"\n")), self._executable()
            self.name = command_line.name_of_process(name, executable)
            self.command = command_line.of_process(self.read_file("cmdline"), name, executable)
            if not from_outside:
                self._open_memory()
        except BaseException as error:
            self.close()
            if isinstance(error, (FileNotFoundError, ProcessLookupError)):
                raise NoSuchTarget(f"There is no process {pid}.") from None
            if isinstance(error, PermissionError):
                raise NotPermitted(f"Not permitted to inspect process {pid}.") from None
            raise

    def _executable(self) -> str | None:
        try:
            return decode(os.readlink(b"task/%d/exe" % self.live_thread(), dir_fd=self.directory))
        except PermissionError:  # Yama does not deny this, but a security module can.
            return None

    def _open_memory(self) -> None:
        """Either file stays bound to the address space, so no write can land in a successor."""
        task = f"task/{self.live_thread()}"
        try:
            self._memory = os.open(f"{task}/mem", os.O_RDWR, dir_fd=self.directory)
        except PermissionError:  # Yama can deny this even to root. The uprobe engine does without.
            self._memory = os.open(f"{task}/pagemap", os.O_RDONLY, dir_fd=self.directory)
            self._memory_denied = True

    def __enter__(self) -> Process:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._thread_directories:
            os.close(self._thread_directories.pop()[1])
        for descriptor in (self.directory, self._memory, self._sizes):
            if descriptor >= 0:
                os.close(descriptor)
        self.directory = self._memory = self._sizes = -1

    def gone(self) -> TargetGone:
        return TargetGone(f"Process {self.pid} has exited or replaced itself.")

    @contextlib.contextmanager
    def _while_alive(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, ProcessLookupError):
            raise self.gone() from None

    def _read(self, name: str) -> bytes:
        with open(os.open(name, os.O_RDONLY, dir_fd=self.directory), "rb", buffering=0) as file:
            return file.readall()

    def threads(self) -> list[int]:
        with self._while_alive():
            tasks = os.open("task", _DIRECTORY, dir_fd=self.directory)
            try:
                return [int(name) for name in os.listdir(tasks)]
            finally:
                os.close(tasks)

    def read_thread_file(self, thread: int, name: str) -> bytes:
        """A file of /proc/PID/task/TID. Empty if that is no longer a thread of this process."""
        try:
            return self._read(f"task/{thread}/{name}")
        except (FileNotFoundError, ProcessLookupError):
            return b""

    def thread_alive(self, thread: int) -> bool:
        stat = stat_fields(self.read_thread_file(thread, "stat"))
        # An exiting thread has let go of its address space.
        return bool(stat) and stat[Stat.VIRTUAL_BYTES] != b"0"

    def live_thread(self) -> int:
        """The main thread or, once that has exited and its files are empty, the oldest other."""
        if not self.thread_alive(self._thread):
            survivor = next(filter(self.thread_alive, self.threads()), None)
            if survivor is None:
                raise self.gone()
            self._thread = survivor
        return self._thread

    def thread_directory(self) -> tuple[int, int]:
        """The id of a live thread, and an open descriptor of its /proc/TID, which stays this object's.

        Unlike /proc/PID/task/TID, that directory has all the entries of a process, such as `map_files`.
        """
        kept = self._thread_directories
        while (thread := self.live_thread()) != self.pid:
            if kept and kept[-1][0] == thread:
                return kept[-1]
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                directory = os.open(f"/proc/{thread}", _DIRECTORY)
                if self.thread_alive(thread):  # so the number had not passed to a stranger
                    kept.append((thread, directory))
                else:
                    os.close(directory)
            if len(kept) > _THREAD_DIRECTORIES_KEPT:
                os.close(kept.pop(0)[1])
        return self.pid, self.directory

    def path(self, name: str) -> str:
        """A path to an entry of /proc/PID, such as `root` or `fd/3`, that helpers can use too.

        It is good until `close`. Once the process has gone, using it fails with ENOENT or ESRCH.
        """
        return f"/proc/{os.getpid()}/fd/{self.thread_directory()[1]}/{name}"

    def virtual_pages(self) -> int:
        """In one system call, for it is asked ten times a second."""
        with self._while_alive():
            if self._sizes < 0:
                self._sizes = os.open("statm", os.O_RDONLY, dir_fd=self.directory)
            pages = int(os.pread(self._sizes, 64, 0).partition(b" ")[0])
        return pages or int(self.read_file("statm").partition(b" ")[0])  # the main thread has exited

    def descriptor_count(self) -> int:
        with contextlib.suppress(OSError):  # finding a live thread costs more than the count
            if count := count_entries(f"/proc/self/fd/{self.directory}/fd"):
                return count
        with self._while_alive():
            return count_entries(self.path("fd"))

    def read_file(self, name: str) -> bytes:
        """The contents of a file of /proc/PID."""
        thread = self._thread
        while True:
            try:
                content = self._read(f"task/{thread}/{name}")
            except (FileNotFoundError, ProcessLookupError):
                if self.thread_alive(thread):
                    raise
            else:
                if self.thread_alive(thread):
                    return content
            thread = self.live_thread()

    def status(self) -> dict[str, str]:
        return status_fields(self.read_file("status"))

    def auxiliary_vector(self) -> dict[int, int]:
        """What the kernel told the program at its exec, such as AT_ENTRY."""
        vector = self.read_file("auxv")
        return dict(_TWO_WORDS.iter_unpack(vector[: len(vector) - len(vector) % _TWO_WORDS.size]))

    def maps(self) -> list[Mapping]:
        return parse_maps(self.read_file("maps"))

    def executable_maps(self) -> list[Mapping]:
        return parse_executable_maps(self.read_file("maps"))

    def mapped_file(self, mapping: Mapping) -> str:
        """A path to the very file that is mapped, even if it is deleted or in another root."""
        return self.path(f"map_files/{mapping.start:x}-{mapping.end:x}")

    def cpu_seconds(self) -> float:
        clock = ctypes.c_int()
        if ctypes.CDLL(None).clock_getcpuclockid(self.pid, ctypes.byref(clock)) == 0:
            with contextlib.suppress(OSError):
                seconds = time.clock_gettime(clock.value)
                os.stat("stat", dir_fd=self.directory)  # the clock goes by the pid: was it still ours?
                return seconds
        raise self.gone()

    def require_memory(self) -> None:
        if self._memory_denied:
            raise EngineUnavailable(
                f"ptrace is not allowed on process {self.pid}, so its memory is out of reach.", PTRACE_REMEDY
            )

    @property
    def memory_descriptor(self) -> int:
        """/proc/PID/mem, for C helpers that read in bulk."""
        self.require_memory()
        return self._memory

    def alive(self) -> bool:
        """False after an exit and after an exec."""
        try:
            return os.pread(self._memory, 8, 0) != b""
        except OSError:  # nothing is mapped at 0, but there is an address space
            return True

    def read(self, address: int, size: int) -> bytes:
        """Memory of the target; short or empty where it is not mapped, or not ours to read."""
        if self._memory_denied:
            return b""
        try:
            data = os.pread(self._memory, size, address)
        except (OSError, OverflowError):
            return b""
        if size and not data:
            raise self.gone()
        return data

    def read_word(self, address: int) -> int | None:
        data = self.read(address, 8)
        return int.from_bytes(data, "little") if len(data) == 8 else None

    def write(self, address: int, data: bytes) -> None:
        """Only for the gate's own pages. Anything else is written with the target stopped."""
        try:
            written = os.pwrite(self.memory_descriptor, data, address)
        except OSError as error:
            raise EngineUnavailable(
                f"Cannot write to the gate of process {self.pid}: {error.strerror}."
            ) from None
        if written != len(data):
            raise self.gone()
