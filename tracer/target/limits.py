"""How much room a process has under each of its limits. None means that there is no limit."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tracer.model import LimitName
from tracer.target.cgroups import Group, groups_in, groups_of, membership_of
from tracer.target.memory import host_memory, sizes, soft_limit
from tracer.target.process import Process

_CAP_IPC_LOCK = 14
_HOST_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")  # a higher limit is none


def _least(rooms: Iterable[int | None]) -> int | None:
    return min((room for room in rooms if room is not None), default=None)


def _swap_room(groups: list[Group], host: dict[str, int]) -> int:
    swap = host.get("SwapFree", 0) and _least([host["SwapFree"], *(group.swap_room() for group in groups)])
    return max(swap or 0, 0)


def _memory_room(binding: list[Group], counted: Iterable[Group]) -> int | None:
    if (room := _least(group.memory_room(_HOST_BYTES) for group in counted)) is None:
        return None
    return room + _swap_room(binding, host_memory())


def memory_room(process: Process) -> int | None:
    """The bytes that its cgroups can still be charged before something is killed, cache and swap included."""
    groups = groups_of(process, "memory")
    return _memory_room(groups, groups)


class SharedRoom(NamedTuple):
    """In the cgroups that leaktop is in too, where whatever it takes is taken from the process."""

    bytes: int | None
    tasks: int | None  # threads and processes that can still be started


def shared_room(process: Process) -> SharedRoom:
    theirs, own = membership_of(process), membership_of(None)

    def shared(controller: str) -> set[Group]:
        return set(groups_in(theirs, controller)).intersection(groups_in(own, controller))

    return SharedRoom(
        _memory_room(groups_in(theirs, "memory"), shared("memory")),
        _least(group.room("pids.max", "pids.current") for group in shared("pids")),
    )


def address_room(process: Process) -> int | None:
    """The bytes that it can still map."""
    if (limit := soft_limit(process, "address space")) is None:
        return None
    return limit - sizes(process.read_file("status"), "VmSize").get("VmSize", 0)


def growth_rooms(process: Process) -> list[tuple[LimitName, int]]:
    """The bytes that it can still grow by, under each limit on memory that it has."""
    host, groups = host_memory(), groups_of(process, "memory")
    available, data_limit = host.get("MemAvailable"), soft_limit(process, "data size")
    data = sizes(process.read_file("status"), "VmData").get("VmData", 0)
    rooms: dict[LimitName, int | None] = {
        "host": None if available is None else available + _swap_room(groups, host),
        "cgroup": _memory_room(groups, groups),
        # Past this one the kernel slows the process down, whether or not it can swap.
        "memory.high": _least(group.memory_room(_HOST_BYTES, "memory.high") for group in groups),
        "address space": address_room(process),
        "data": None if data_limit is None else data_limit - data,
    }
    return [(limit, room) for limit, room in rooms.items() if room is not None]


def most_mappings() -> int:
    return int(Path("/proc/sys/vm/max_map_count").read_bytes())


def mapping_room(process: Process) -> int:
    """How many more mappings it can have. The cost grows with their number."""
    return most_mappings() - process.read_file("maps").count(b"\n")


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
