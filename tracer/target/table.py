"""The host's table of processes, as /proc lists it.

What is read here goes by pid and serves only to choose. Whatever acts on a chosen process opens it by its
`Identity`, which fails if the pid has changed hands since.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from tracer import command_line
from tracer.target.cgroups import paths_by_version
from tracer.target.maps import PAGE
from tracer.target.process import Identity, Stat, stat_fields
from tracer.text import decode

COMM_LENGTH = 15  # the kernel cuts a process's name to this
_MOST_BYTES_READ = 1 << 16  # of one file; only a command line can be longer
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


def read_file(pid: int, name: str) -> bytes:
    """The start of a file of /proc/PID. Empty if the process has gone, or is hidden from us."""
    try:
        descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            return os.read(descriptor, _MOST_BYTES_READ)
        finally:
            os.close(descriptor)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def memory_group_of(pid: int) -> PurePosixPath | None:
    paths = paths_by_version(os.fsdecode(read_file(pid, "cgroup")), "memory")
    return paths.get(1) or paths.get(2)


def age_of(identity: Identity) -> float:
    """Seconds since the process was forked."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - identity.start_ticks / _TICKS_PER_SECOND


class Entry(NamedTuple):
    """A process, as it was when its stat file was read. The methods read more of it, as it is now."""

    identity: Identity
    parent: int
    comm: bytes
    resident_bytes: int

    @property
    def pid(self) -> int:
        return self.identity.pid

    def executable(self) -> bytes:
        """Its path. Empty for another user's process, unless we are root."""
        try:
            return os.readlink(b"/proc/%d/exe" % self.pid).removesuffix(b" (deleted)")
        except OSError:
            return b""

    def arguments(self) -> list[bytes]:
        return read_file(self.pid, "cmdline").rstrip(b"\0").split(b"\0")

    def aliases(self) -> list[bytes]:
        """What it calls itself besides its comm: its argv[0], and the script that it was started as."""
        first, *others = self.arguments()[:3]  # the kernel puts a script after its interpreter and one option
        scripts = [word for word in others if os.path.basename(word)[:COMM_LENGTH] == self.comm]
        return [name for name in (first, *scripts) if name]

    def name(self) -> str:
        """Its comm, made whole where the kernel has cut it short."""
        name, executable = self.comm, self.executable()
        if len(name) == COMM_LENGTH:
            names = map(os.path.basename, [*self.aliases(), executable])
            name = next((whole for whole in names if whole.startswith(self.comm)), self.comm)
        return command_line.name_of_process(decode(name), decode(executable))

    def command(self) -> str:
        words = read_file(self.pid, "cmdline")
        return command_line.of_process(words, decode(self.comm), decode(self.executable()) or None)

    def control_groups(self) -> list[list[str]]:
        """Its path in each hierarchy, as a list of parts."""
        lines = decode(read_file(self.pid, "cgroup")).splitlines()
        return [line.split(":", 2)[-1].split("/") for line in lines]

    def memory_group(self) -> PurePosixPath | None:
        """The control group that its memory is charged to. None once it has exited."""
        return memory_group_of(self.pid)

    def is_in_unit(self, unit: str) -> bool:
        return any(unit in path for path in self.control_groups())


def read_entry(pid: int) -> Entry | None:
    """None if the process has exited."""
    stat = read_file(pid, "stat")
    if not (fields := stat_fields(stat)):
        return None
    # With more threads, only the main one has exited.
    if fields[Stat.STATE] in (b"Z", b"X") and int(fields[Stat.THREADS]) <= 1:
        return None
    comm = stat.partition(b"(")[2].rpartition(b") ")[0]
    identity = Identity(pid, int(fields[Stat.START_TICKS]))
    return Entry(identity, int(fields[Stat.PARENT]), comm, int(fields[Stat.RESIDENT_PAGES]) * PAGE)


def reread(identity: Identity) -> Entry | None:
    """The process as it is now, or None if it has exited."""
    entry = read_entry(identity.pid)
    return entry if entry and entry.identity == identity else None


class Table:
    """Every process but leaktop. A refresh reads only the new ones, so it suits tens of thousands."""

    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}  # by pid, each as it was when first seen
        self._inodes: dict[int, int] = {}  # of the directories of /proc; a reused pid gets another

    def refresh(self) -> list[Entry]:
        """Forgets the processes that have gone, and gives those that are new."""
        with os.scandir("/proc") as listing:
            inodes = {int(each.name): each.inode() for each in listing if each.name.isdigit()}
        del inodes[int(os.readlink("/proc/self"))]
        before, self.entries, newcomers = self.entries, {}, []
        for pid, inode in inodes.items():
            known = before.get(pid)
            entry = known if self._inodes.get(pid) == inode else read_entry(pid)
            # The same process gets a new inode too, if the kernel has dropped the old one from its cache.
            if entry and known and entry.identity == known.identity:
                self.entries[pid] = known
            elif entry:
                self.entries[pid] = entry
                newcomers.append(entry)
        self._inodes = inodes
        return newcomers


def all_processes() -> list[Entry]:
    return Table().refresh()


def descendants(ancestors: Iterable[Entry], among: Iterable[Entry]) -> Iterator[Entry]:
    """Each comes once, and after its parent."""
    children: dict[int, list[Entry]] = {}
    for entry in among:
        children.setdefault(entry.parent, []).append(entry)
    # An ancestor that has gone may have left its pid to the parent of these children.
    waiting = [each.pid for each in ancestors if each.pid in children and reread(each.identity)]
    while waiting:
        for child in children.pop(waiting.pop(), ()):
            yield child
            waiting.append(child.pid)
