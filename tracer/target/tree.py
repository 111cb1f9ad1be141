"""The processes of a tree or a unit, followed from outside. Cheap enough for tens of thousands."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from typing import NamedTuple

from tracer.errors import LeaktopError
from tracer.target.lookup import AmbiguousTarget, find_pid, in_unit
from tracer.target.process import Process, stat_fields
from tracer.text import decode

_KCMP, _KCMP_VM = 312, 1  # the system call's number on x86-64
_LIBC = ctypes.CDLL(None)
_COUNTERS = re.compile(
    rb"\nVmSize:\s+(\d+).*?\nVmRSS:\s+(\d+).*?\nRssAnon:\s+(\d+).*?\nRssShmem:\s+(\d+).*?\nVmSwap:\s+(\d+)",
    re.DOTALL,
)


class Member(NamedTuple):
    pid: int
    start_ticks: int  # tells it from a later process with its pid
    parent: int  # when it was first seen


class Counters(NamedTuple):
    name: bytes  # an exec changes it
    virtual_bytes: int
    resident_bytes: int
    anonymous_bytes: int
    shared_memory_bytes: int
    swap_bytes: int


def _read(pid: int, name: str) -> bytes:
    """The start of a file of /proc/PID; empty if the process has gone."""
    try:
        descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            return os.read(descriptor, 1 << 16)
        finally:
            os.close(descriptor)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def read_counters(pid: int) -> Counters | None:
    """None once it has exited, and for a kernel thread."""
    status = _read(pid, "status")
    found = _COUNTERS.search(status)
    if status and not found:  # its main thread may have exited alone
        with contextlib.suppress(LeaktopError), Process(pid) as process:
            found = _COUNTERS.search(process.read_file("status"))
    if not found:
        return None
    return Counters(status[: status.index(b"\n")], *(1024 * int(count) for count in found.groups()))


def read_names(pid: int) -> tuple[str, str]:
    """Its name, whole where the kernel has cut it short, and its command line."""
    words = _read(pid, "cmdline").rstrip(b"\0").split(b"\0")
    name = _read(pid, "comm").rstrip(b"\n")
    if len(name) == 15:
        name = next((word for word in map(os.path.basename, words[:3]) if word.startswith(name)), name)
    return decode(name), decode(b" ".join(words) or name)


def read_member(pid: int) -> Member | None:
    fields = stat_fields(_read(pid, "stat"))
    return Member(pid, int(fields[19]), int(fields[1])) if fields else None


def share_an_address_space(one: int, other: int) -> bool:
    return bool(_LIBC.syscall(_KCMP, one, other, _KCMP_VM, 0, 0) == 0)


class Tree:
    """A process stays a member when its parent exits, as long as it was seen before that."""

    def __init__(self, target: str) -> None:
        self._listed: dict[str, int] = {}  # the inode of each directory of /proc; a reused pid gets another
        self._members: dict[int, Member] = {}
        self._unit: str | None = None
        unit = target if target.endswith((".service", ".scope")) else f"{target}.service"
        try:
            root = find_pid(target)
        except AmbiguousTarget:  # a unit need not have a main process
            self._unit = unit
            if not self.members():
                raise
            return
        if in_unit(_read(root, "cgroup"), unit):
            self._unit = unit
        if not read_counters(root):
            Process(root).close()  # says why: it is a kernel thread, or has gone
        if member := read_member(root):
            self._members[root] = member

    def _newcomers(self) -> list[Member]:
        """Reads only the processes that were not there last time, and forgets those that have gone."""
        with os.scandir("/proc") as entries:
            listed = {entry.name: entry.inode() for entry in entries if entry.name.isdigit()}
        del listed[os.readlink("/proc/self")]
        new = (read_member(int(name)) for name, inode in listed.items() if self._listed.get(name) != inode)
        fresh = {member.pid: member for member in new if member}
        self._listed = listed
        self._members = {
            pid: member
            for pid, member in self._members.items()
            if str(pid) in listed and fresh.get(pid, member).start_ticks == member.start_ticks
        }
        return [member for member in fresh.values() if member.pid not in self._members]

    def members(self) -> list[Member]:
        children: dict[int, list[Member]] = {}
        for member in self._newcomers():
            if self._unit and in_unit(_read(member.pid, "cgroup"), self._unit):
                self._members[member.pid] = member
            else:
                children.setdefault(member.parent, []).append(member)
        waiting = list(children.keys() & self._members.keys())
        while waiting:
            for child in children.pop(waiting.pop(), ()):
                self._members[child.pid] = child
                waiting.append(child.pid)
        return list(self._members.values())
