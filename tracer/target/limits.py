"""How much room a process has under each limit that leaktop can spend. None means that there is no limit."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from tracer.target.cgroups import Group, groups_of
from tracer.target.memory import sizes, soft_limit
from tracer.target.process import Process

_CAP_IPC_LOCK = 14


def _least(rooms: Iterable[int | None]) -> int | None:
    return min((room for room in rooms if room is not None), default=None)


def _memory_room(binding: list[Group], counted: Iterable[Group]) -> int | None:
    host = sizes(Path("/proc/meminfo").read_bytes(), "MemTotal", "SwapFree")
    if (room := _least(group.memory_room(host["MemTotal"]) for group in counted)) is None:
        return None
    swap = host.get("SwapFree", 0) and _least([host["SwapFree"], *(group.swap_room() for group in binding)])
    return room + max(swap or 0, 0)


def _shared(process: Process, controller: str) -> list[Group]:
    own = groups_of(None, controller)
    return [group for group in groups_of(process, controller) if group in own]


def memory_room(process: Process) -> int | None:
    """The bytes that its cgroups can still be charged before something is killed, cache and swap included."""
    groups = groups_of(process, "memory")
    return _memory_room(groups, groups)


def shared_memory_room(process: Process) -> int | None:
    """The same for the cgroups that leaktop is in too, where its own memory is taken from the process."""
    return _memory_room(groups_of(process, "memory"), _shared(process, "memory"))


def shared_task_room(process: Process) -> int | None:
    """The threads and processes that can still be started in the cgroups that leaktop is in too."""
    return _least(group.room("pids.max", "pids.current") for group in _shared(process, "pids"))


def address_room(process: Process) -> int | None:
    """The bytes that it can still map."""
    if (limit := soft_limit(process, "address space")) is None:
        return None
    return limit - sizes(process.read_file("status"), "VmSize").get("VmSize", 0)


def mapping_room(process: Process) -> int:
    """How many more mappings it can have. The cost grows with their number."""
    return int(Path("/proc/sys/vm/max_map_count").read_bytes()) - process.read_file("maps").count(b"\n")


def lock_room(process: Process) -> int | None:
    """The bytes that it can still lock. None also if it has locked nothing."""
    status = process.status()
    locked = int(status.get("VmLck", "0").split()[0]) * 1024
    if not locked or int(status["CapEff"], 16) >> _CAP_IPC_LOCK & 1:
        return None
    return None if (limit := soft_limit(process, "locked memory")) is None else limit - locked


def is_locked(process: Process, start: int) -> bool:
    """Whether the mapping that starts there is locked. The cost grows with the process's resident memory."""
    flags = re.search(rb"(?ms)^0*%x-.*?^VmFlags:([^\n]*)" % start, process.read_file("smaps"))
    return bool(flags and b"lo" in flags[1].split())
