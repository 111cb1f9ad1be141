"""A process's memory totals and its limits, from counters that cost the same at any size."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from tracer.model import Memory
from tracer.target.process import Process


class _Hierarchy(NamedTuple):
    """The files of one version of cgroups."""

    limit: str
    usage: str
    cache: tuple[str, ...]  # counted in the usage, but given up before anything is killed


_V1 = _Hierarchy(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_V2 = _Hierarchy("memory.max", "memory.current", ("active_file", "inactive_file"))


def sizes(text: bytes, *names: str) -> dict[str, int]:
    """The `Name: 12 kB` lines of status, smaps or meminfo, in bytes: these, or all."""
    wanted = "|".join(names).encode() or rb"\w+"
    found = re.findall(rb"\n(%s):\s+(\d+) kB(?=\n)" % wanted, b"\n" + text)
    return {name.decode(): int(count) * 1024 for name, count in found}


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def read_memory(process: Process) -> Memory:
    status = sizes(process.read_file("status"), "VmSize", "VmRSS", "RssAnon", "VmSwap")
    if "VmSize" not in status:
        raise process.gone()
    headroom, limited_by = _headroom(process)
    return Memory(
        virtual_bytes=status["VmSize"],
        resident_bytes=status["VmRSS"],
        anonymous_bytes=status["RssAnon"],
        swap_bytes=status.get("VmSwap", 0),
        headroom_bytes=headroom,
        limited_by=limited_by,
        descriptors=_descriptor_count(process),
        descriptor_limit=_descriptor_limit(process),
    )


def _descriptor_count(process: Process) -> int | None:
    try:
        return process.descriptor_count()
    except OSError:
        return None


def _descriptor_limit(process: Process) -> int | None:
    limit = re.search(rb"^Max open files\s+(\d+)", process.read_file("limits"), re.MULTILINE)
    return int(limit[1]) if limit else None


def _headroom(process: Process) -> tuple[int | None, Literal["cgroup", "host"] | None]:
    host = sizes(_read("/proc/meminfo"), "MemTotal", "MemAvailable")
    available = host.get("MemAvailable")
    try:
        membership = os.fsdecode(process.read_file("cgroup"))
    except FileNotFoundError:  # a kernel without cgroups
        membership = ""
    in_cgroup = cgroup_headroom(membership, _cgroup_mounts(), host["MemTotal"])
    if in_cgroup is not None and (available is None or in_cgroup < available):
        return in_cgroup, "cgroup"
    return available, None if available is None else "host"


@functools.cache
def _cgroup_mounts() -> str:
    lines = os.fsdecode(_read("/proc/self/mountinfo")).split("\n")
    return "\n".join(line for line in lines if " - cgroup" in line)


def cgroup_headroom(membership: str, mountinfo: str, host_bytes: int) -> int | None:
    """The least room under any limit of the cgroup or its ancestors; None without one."""
    rooms = []
    for directory, files in _levels(membership, mountinfo):
        with contextlib.suppress(OSError, ValueError):  # no controller at this level, or "max"
            limit = int(_read(f"{directory}/{files.limit}"))
            if limit < host_bytes:
                stat = dict(line.split() for line in _read(f"{directory}/memory.stat").decode().splitlines())
                used = int(_read(f"{directory}/{files.usage}"))
                rooms.append(max(0, limit - used + sum(int(stat.get(name, 0)) for name in files.cache)))
    return min(rooms, default=None)


@functools.lru_cache(64)
def _levels(membership: str, mountinfo: str) -> list[tuple[Path, _Hierarchy]]:
    return list(_memory_cgroups(membership, mountinfo))


def _memory_cgroups(membership: str, mountinfo: str) -> Iterator[tuple[Path, _Hierarchy]]:
    groups = {}
    for line in membership.split("\n"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if path and (not controllers or "memory" in controllers.split(",")):
            groups[_V1 if controllers else _V2] = PurePosixPath(path)
    for line in mountinfo.splitlines():
        mount, _, filesystem = line.partition(" - ")
        root, mount_point = mount.split()[3:5]
        kind, *_, options = filesystem.split()
        files = _V2 if kind == "cgroup2" else _V1 if "memory" in options.split(",") else None
        if files and files in groups and groups[files].is_relative_to(root):
            inside = groups[files].relative_to(root)
            if ".." not in inside.parts:  # or else it lies outside this cgroup namespace
                yield from ((Path(mount_point, level), files) for level in (inside, *inside.parents))
