"""The processes of a tree or a unit, followed from outside. Cheap enough for tens of thousands."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

from tracer.errors import LeaktopError
from tracer.target.cgroups import pids_in_memory_group
from tracer.target.process import Identity, Process
from tracer.target.table import Entry, Table, age_of, descendants, memory_group_of, read_entry, read_file

_INIT = 1
_PLACING_SECONDS = 2.0  # from a fork until the child is in its group, on a busy host
_KCMP, _KCMP_VM = 312, 1  # the system call's number on x86-64
_LIBC = ctypes.CDLL(None)
_COUNTERS = re.compile(
    rb"\nVmSize:\s+(\d+).*?\nVmRSS:\s+(\d+).*?\nRssAnon:\s+(\d+).*?\nRssShmem:\s+(\d+).*?\nVmSwap:\s+(\d+)",
    re.DOTALL,
)


class Counters(NamedTuple):
    name: bytes  # an exec changes it
    virtual_bytes: int
    resident_bytes: int
    anonymous_bytes: int
    shared_memory_bytes: int
    swap_bytes: int


def read_counters(identity: Identity) -> Counters | None:
    """None once it has exited, and for a kernel thread."""
    status = read_file(identity.pid, "status")
    found = _COUNTERS.search(status)
    if status and not found:  # its main thread may have exited alone
        with contextlib.suppress(LeaktopError), Process(identity) as process:
            found = _COUNTERS.search(process.read_file("status"))
    if not found:
        return None
    return Counters(status[: status.index(b"\n")], *(1024 * int(count) for count in found.groups()))


def share_an_address_space(one: int, other: int) -> bool:
    return bool(_LIBC.syscall(_KCMP, one, other, _KCMP_VM, 0, 0) == 0)


def _group_made_for(entry: Entry) -> PurePosixPath | None:
    """Its control group, if its parent is outside that and no process inside is older."""
    group = entry.memory_group()
    if not group or memory_group_of(entry.parent) in (group, None):
        return None
    if entry.parent == _INIT and group.suffix != ".service":  # it may only have outlived a login's shell
        return None
    inside = pids_in_memory_group(os.fsdecode(read_file(entry.pid, "cgroup")))
    starts = (other.identity.start_ticks for other in map(read_entry, inside) if other)
    if not inside or any(start < entry.identity.start_ticks for start in starts):
        return None
    return group


class Tree:
    """Some roots, all else in their unit if one is given, and the descendants of both.

    A process stays a member when its parent exits, as long as it was seen before that. A daemon leaves its
    parent too quickly to be seen, but it cannot leave its control group. So where a member was given a group
    of its own, as a job, a container or a service is, all that is in that group are members.
    """

    def __init__(self, roots: Iterable[Identity], unit: str | None = None) -> None:
        self._roots, self._unit = set(roots), unit
        self._table = Table()
        self._members: dict[int, Entry] = {}
        self._groups: dict[PurePosixPath, Entry] = {}  # each with the member that it was made for
        self._just_seen: list[Entry] = []  # a process is put into its group a moment after its fork

    def _is_in_a_members_group(self, entry: Entry) -> bool:
        group = entry.memory_group() if self._groups else None
        return group is not None and not self._groups.keys().isdisjoint((group, *group.parents))

    def members(self) -> list[Entry]:
        """Each as it was when first seen."""
        newcomers, present = self._table.refresh(), self._table.entries
        members = {pid: entry for pid, entry in self._members.items() if present.get(pid) is entry}
        for entry in newcomers:
            if entry.identity in self._roots or (self._unit and entry.is_in_unit(self._unit)):
                members[entry.pid] = entry
        members.update({child.pid: child for child in descendants(members.values(), newcomers)})

        new = [entry for entry in newcomers if entry.pid in members]
        made = {group: each for each in (*self._just_seen, *new) if (group := _group_made_for(each))}
        groups = {**self._groups, **made}
        self._groups = {group: each for group, each in groups.items() if members.get(each.pid) is each}
        self._just_seen = [entry for entry in new if age_of(entry.identity) < _PLACING_SECONDS]
        strays = [each for each in newcomers if each.pid not in members and self._is_in_a_members_group(each)]
        members.update({each.pid: each for each in (*strays, *descendants(strays, newcomers))})
        self._members = members
        return list(members.values())
