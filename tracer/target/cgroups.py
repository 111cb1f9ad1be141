"""Finds a process's control groups, of either version, and the room under their limits."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tracer.target.process import Process


class _MemoryFiles(NamedTuple):
    limit: str
    usage: str
    cache: tuple[str, ...]  # counted in the usage, but given up before anything is killed


_V1 = _MemoryFiles(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_V2 = _MemoryFiles("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable"))


class Group(NamedTuple):
    directory: Path
    version: int

    def number(self, name: str) -> int | None:
        """None for "max", and where the controller is not enabled."""
        with contextlib.suppress(OSError, ValueError), open(f"{self.directory}/{name}", "rb", 0) as file:
            return int(file.read())
        return None

    def room(self, limit: str, usage: str) -> int | None:
        """By the names of two files. None without a limit."""
        if (most := self.number(limit)) is None or (used := self.number(usage)) is None:
            return None
        return most - used

    def memory_room(self, host_bytes: int, limit_name: str | None = None) -> int | None:
        """Without swap, under the hard limit or the one named. None unless that is below the host's."""
        files = _V1 if self.version == 1 else _V2
        if (limit := self.number(limit_name or files.limit)) is None or limit >= host_bytes:
            return None
        with contextlib.suppress(OSError, ValueError):  # the group has just been removed
            stat = dict(line.split() for line in (self.directory / "memory.stat").read_text().splitlines())
            cache = sum(int(stat.get(name, 0)) for name in files.cache)
            return max(0, limit - (self.number(files.usage) or 0) + cache)
        return None

    def swap_room(self) -> int | None:
        """How much more it may swap out. None without a limit of its own."""
        if self.version == 2:
            return self.room("memory.swap.max", "memory.swap.current")
        if self.number("memory.swappiness") == 0:
            return 0
        with_swap = self.room("memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes")
        return None if with_swap is None else with_swap - (self.room(_V1.limit, _V1.usage) or 0)


@functools.cache
def _mounts() -> str:
    lines = os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).split("\n")
    return "\n".join(line for line in lines if " - cgroup" in line)


def membership_of(process: Process | None) -> str:
    """The text of its /proc/PID/cgroup, or of leaktop's for None."""
    try:
        return os.fsdecode(process.read_file("cgroup") if process else Path("/proc/self/cgroup").read_bytes())
    except FileNotFoundError:  # a kernel without cgroups
        return ""


def groups_in(membership: str, controller: str) -> list[Group]:
    return find_groups(membership, _mounts(), controller)


def groups_of(process: Process | None, controller: str) -> list[Group]:
    """The groups whose limits bind the process, or leaktop for None: its own, and then each ancestor."""
    return groups_in(membership_of(process), controller)


def pids_in_memory_group(membership: str) -> list[int]:
    """Of the group itself, and not those below it. None are known if it is not mounted here."""
    groups = sorted(groups_in(membership, "memory"), key=lambda group: group.version)
    with contextlib.suppress(OSError, IndexError):
        return list(map(int, (groups[0].directory / "cgroup.procs").read_bytes().split()))
    return []


def paths_by_version(membership: str, controller: str) -> dict[int, PurePosixPath]:
    """From the text of /proc/PID/cgroup."""
    paths = {}
    for line in membership.split("\n"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if path and (not controllers or controller in controllers.split(",")):
            paths[1 if controllers else 2] = PurePosixPath(path)
    return paths


@functools.lru_cache(64)
def find_groups(membership: str, mountinfo: str, controller: str) -> list[Group]:
    paths = paths_by_version(membership, controller)
    return [
        Group(Path(mount_point, level), version)
        for version, root, mount_point in _hierarchies(mountinfo, controller)
        if version in paths and paths[version].is_relative_to(root)
        # With .. in it, the path lies outside this cgroup namespace.
        if ".." not in (inside := paths[version].relative_to(root)).parts
        for level in (inside, *inside.parents)
    ]


def _hierarchies(mountinfo: str, controller: str) -> Iterator[tuple[int, str, str]]:
    """The version, root and mount point of each that may have the controller."""
    for line in mountinfo.splitlines():
        mount, _, filesystem = line.partition(" - ")
        root, mount_point = mount.split()[3:5]
        kind, *_, options = filesystem.split()
        if kind == "cgroup2" or controller in options.split(","):
            yield 2 if kind == "cgroup2" else 1, root, mount_point
