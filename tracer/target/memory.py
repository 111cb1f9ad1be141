"""A process's memory totals and its limits, from counters that cost the same at any size."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Literal

from tracer.model import Memory
from tracer.target.cgroups import groups_of
from tracer.target.process import Process


def sizes(text: bytes, *names: str) -> dict[str, int]:
    """The `Name: 12 kB` lines of status, smaps or meminfo, in bytes: these, or all."""
    wanted = "|".join(names).encode() or rb"\w+"
    found = re.findall(rb"\n(%s):\s+(\d+) kB(?=\n)" % wanted, b"\n" + text)
    return {name.decode(): int(count) * 1024 for name, count in found}


def host_memory() -> dict[str, int]:
    return sizes(Path("/proc/meminfo").read_bytes(), "MemTotal", "MemAvailable", "SwapFree")


def read_memory(process: Process) -> Memory:
    status = sizes(process.read_file("status"), "VmSize", "VmRSS", "RssAnon", "VmSwap", "VmData")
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
        descriptor_limit=soft_limit(process, "open files"),
        data_bytes=status.get("VmData"),
    )


def _descriptor_count(process: Process) -> int | None:
    try:
        return process.descriptor_count()
    except OSError:
        return None


def soft_limit(process: Process, name: str) -> int | None:
    """By its name in /proc/PID/limits, without "Max". None if it is unlimited."""
    limit = re.search(rb"^Max %b\s+(\d+)" % name.encode(), process.read_file("limits"), re.MULTILINE)
    return int(limit[1]) if limit else None


def _headroom(process: Process) -> tuple[int | None, Literal["cgroup", "host"] | None]:
    host = host_memory()
    available = host.get("MemAvailable")
    rooms = (group.memory_room(host["MemTotal"]) for group in groups_of(process, "memory"))
    in_cgroup = min((room for room in rooms if room is not None), default=None)
    if in_cgroup is not None and (available is None or in_cgroup < available):
        return in_cgroup, "cgroup"
    return available, None if available is None else "host"
