"""Keeps leaktop from using up any limit of the target's: it looks before it attaches, and leaves in time."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tracer.pace import Pace
from tracer.target import limits
from tracer.target.maps import PAGE
from tracer.target.process import Process
from tracer.text import format_bytes

_log = logging.getLogger(__name__)

# What either engine has the kernel charge to the target for good: the pages that get a breakpoint or the
# gate's settings, their page tables, and the records of a few mappings.
_TARGET_BYTES = 24 * PAGE
# A module's slots may lie in two pages that the target still shares with its parent. Writing copies them.
_MODULE_BYTES = 2 * PAGE
# leaktop leaves when the target has less room than this. It looks once a second, so a target that takes more
# than the margin in one second, or in one piece, can still meet its limit early.
_LOOK_SECONDS = 1.0
_SHARED_MARGIN_BYTES = 32 << 20
_MAPPING_MARGIN_BYTES = 8 << 20  # of address space or locked memory: a thread's usual stack
_MARGIN_MAPPINGS = 64
_MAPPINGS = 3  # the gate's code, state and tables; uprobes take fewer
_TASKS = 24  # leaktop's helpers, workers and threads
_MARGIN_TASKS = 8
_COUNTING_SHARE = 0.0002  # of a core, for the two checks whose cost grows with the target
_FIRST_TO_BE_KILLED = "1000"
_OOM_SCORE = Path("/proc/self/oom_score_adj")


class Needs(NamedTuple):
    own_bytes: int  # that leaktop will yet take: its BPF maps, and names
    address_bytes: int = 0  # in the target, beyond a page or two


class Shortage(NamedTuple):
    sentence: str
    remedy: str


class Room:
    def __init__(self, process: Process, needs: Needs) -> None:
        self._process, self._needs = process, needs
        self.tables: int | None = None  # the address of the gate's, which are all that leaving can unmap
        self._next_look = 0.0
        self._counting = Pace(_COUNTING_SHARE)

    def before_attach(self, modules: int) -> Shortage | None:
        """Why leaktop does not fit, with a margin, beside a target that has so many modules."""
        shortages = [
            self._memory(_TARGET_BYTES + modules * _MODULE_BYTES),
            self._shared(self._needs.own_bytes + _SHARED_MARGIN_BYTES, _TASKS + _MARGIN_TASKS),
            self._address_space(self._needs.address_bytes),
            self._mappings(_MAPPINGS),
        ]
        return next(filter(None, shortages), None)

    def during_trace(self) -> Shortage | None:
        """Why leaktop must leave now. It does so only where that gives the target something back."""
        if time.monotonic() < self._next_look:
            return None
        self._next_look = time.monotonic() + _LOOK_SECONDS
        shortage = self._shared(_SHARED_MARGIN_BYTES, _MARGIN_TASKS)
        if self.tables is None:
            return shortage
        shortage = shortage or self._address_space(0)
        if not shortage and self._counting.due:
            with self._counting.working():
                return self._mappings(0) or self._locked_memory(self.tables)
        return shortage

    @contextlib.contextmanager
    def first_for_the_oom_killer(self) -> Iterator[None]:
        """Should a limit that the two share be met between two looks, has the OOM killer choose leaktop."""
        with contextlib.ExitStack() as undo:
            if limits.shared_room(self._process).bytes is not None:
                try:
                    score = _OOM_SCORE.read_text()
                    if score.strip() != _FIRST_TO_BE_KILLED:
                        _OOM_SCORE.write_text(_FIRST_TO_BE_KILLED)
                        undo.callback(_OOM_SCORE.write_text, score)
                except OSError as error:
                    _log.info("leaktop cannot offer itself to the OOM killer: %s", error)
            yield

    def _memory(self, needed: int) -> Shortage | None:
        if (room := limits.memory_room(self._process)) is None or room >= needed:
            return None
        return Shortage(
            f"The target is {format_bytes(room)} below its cgroup's memory limit, and tracing could "
            f"charge it {format_bytes(needed)}.",
            "Raise that limit by 1 MB. `leaktop mem` charges it nothing.",
        )

    def _shared(self, needed_bytes: int, needed_tasks: int) -> Shortage | None:
        remedy = "Start leaktop outside that cgroup, as with `systemd-run --scope`, or raise the limit."
        shared = limits.shared_room(self._process)
        if (room := shared.bytes) is not None and room < needed_bytes:
            return Shortage(
                f"leaktop shares the target's cgroup, which has only {format_bytes(room)} of memory left.",
                remedy,
            )
        if (room := shared.tasks) is not None and room < needed_tasks:
            return Shortage(
                f"leaktop shares the target's cgroup, which has room for {room} more tasks.", remedy
            )
        return None

    def _address_space(self, needed: int) -> Shortage | None:
        room = limits.address_room(self._process) if self._needs.address_bytes else None
        if room is None or room >= needed + _MAPPING_MARGIN_BYTES:
            return None
        return Shortage(
            f"The target has next to no address space left ({format_bytes(max(room, 0))}), and the gate "
            f"takes {format_bytes(self._needs.address_bytes)}.",
            f"Raise the limit with `prlimit --pid {self._process.pid} --as=BYTES:`.",
        )

    def _mappings(self, needed: int) -> Shortage | None:
        if (room := limits.mapping_room(self._process)) >= needed + _MARGIN_MAPPINGS:
            return None
        return Shortage(
            f"The target can make only {max(room, 0)} more mappings, and tracing takes up to {_MAPPINGS}.",
            "Raise the limit with `sysctl vm.max_map_count`.",
        )

    def _locked_memory(self, tables: int) -> Shortage | None:
        """The tables are mapped unlocked, but a later mlockall locks them with all else."""
        room = limits.lock_room(self._process)
        if room is None or room >= _MAPPING_MARGIN_BYTES or not limits.is_locked(self._process, tables):
            return None
        return Shortage(
            f"The target has locked the gate's memory, and can lock only {format_bytes(max(room, 0))} more.",
            f"Attach again, or raise the limit with `prlimit --pid {self._process.pid} --memlock=BYTES:`.",
        )
