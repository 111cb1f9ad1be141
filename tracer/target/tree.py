"""The processes of a tree or a unit, followed from outside. Cheap enough for tens of thousands."""

from __future__ import annotations

import contextlib
import ctypes
import re
from collections.abc import Iterable
from typing import NamedTuple

from tracer.errors import LeaktopError
from tracer.target.process import Identity, Process
from tracer.target.table import Entry, Table, descendants, read_file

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


class Tree:
    """Some roots, all else in their unit if one is given, and the descendants of both.

    A process stays a member when its parent exits, as long as it was seen before that.
    """

    def __init__(self, roots: Iterable[Identity], unit: str | None = None) -> None:
        self._roots, self._unit = set(roots), unit
        self._table = Table()
        self._members: dict[int, Entry] = {}

    def members(self) -> list[Entry]:
        """Each as it was when first seen."""
        newcomers, present = self._table.refresh(), self._table.entries
        members = {pid: entry for pid, entry in self._members.items() if present.get(pid) is entry}
        for entry in newcomers:
            if entry.identity in self._roots or (self._unit and entry.is_in_unit(self._unit)):
                members[entry.pid] = entry
        members.update({child.pid: child for child in descendants(members.values(), newcomers)})
        self._members = members
        return list(members.values())
