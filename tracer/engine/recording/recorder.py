"""Loads the BPF recorder, and reads its stacks, totals and blocks."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.blind_spots import BlindSpot, tracing
from tracer.engine import layout
from tracer.engine.exports import ExportsCache
from tracer.engine.libbpf import BpfObject, BpfUnavailable
from tracer.engine.recording.extensions import Extensions
from tracer.engine.recording.stacks import NOT_YET, Stacks, may_leave_known_code
from tracer.engine.recording.tables import UnwindTables
from tracer.engine.recording.totals import Blocks, Totals, sum_by_site
from tracer.target.loader import entry_module
from tracer.target.modules import Module, Modules
from tracer.target.process import Process

_log = logging.getLogger(__name__)

SYSTEM_CALL_PROGRAM = "system_call_ended"
NO_LIMIT = (1 << 64) - 1  # for an allowance or a deadline
_MOST_WAITING = 100  # records of new stacks


class Capacity(NamedTuple):
    blocks: int
    stacks: int


def _share_addresses(one: Module, other: Module) -> bool:
    return any(start < high and low < end for start, end in one.code_spans for low, high in other.code_spans)


class Recorder:
    def __init__(
        self,
        process: Process,
        modules: Modules,
        exports: ExportsCache,
        capacity: Capacity,
        sizes: tuple[int, int],
        leave_out: Collection[str],
    ) -> None:
        self.capacity = capacity
        self._lock = threading.RLock()  # scans and views read blocks from their own threads
        self._closed = False
        self._modules = modules
        self._exports = exports
        self._program = entry_module(process, modules)
        self._extensions = Extensions()
        self._published: list[Module] = []
        self._tables = UnwindTables(modules.loaded)
        self._stacks = Stacks(modules, self._tables.by_id, exports, self._program)
        self.stacks, self.system_callers = self._stacks.by_site, self._stacks.system_callers
        self._rows: NDArray[Any] = np.zeros(0, layout.STACK_TOTALS)  # the start of the kernel's, by key
        entries = {"rows": self._tables.capacity, "blocks": capacity.blocks}
        entries["keys"] = entries["stacks"] = capacity.stacks
        self.sees_system_calls = True
        try:
            self.bpf = BpfObject("recorder.bpf.o", entries, leave_out)
        except BpfUnavailable:  # that program alone reads the kernel's memory, which a lockdown forbids
            _log.warning("loading again, without the program for system calls", exc_info=True)
            self.bpf = BpfObject("recorder.bpf.o", entries, [*leave_out, SYSTEM_CALL_PROGRAM])
            self.sees_system_calls = False
        self._records = self.bpf.open_ring("new_stacks")
        self._codes = self.bpf.open_ring("new_codes")  # drained second, so that no stack is ahead of its code
        self._changes = self.bpf.open_ring("changes")
        self.watch = self.bpf.view("watches", layout.WATCH)[0]
        self.tallies = self.bpf.view("tallies", layout.TALLIES)[0]
        self.settings = self.bpf.view("settings", layout.SETTINGS)
        self.token = (int.from_bytes(os.urandom(4), "little") >> 1) + 1
        self.settings["token"], self.settings["block_capacity"] = self.token, capacity.blocks
        self.settings["smallest"], self.settings["largest"] = sizes
        try:
            self._introduce(process)
            self.publish_modules()
        except BaseException:
            self.close()
            raise

    def _introduce(self, process: Process) -> None:
        try:
            namespace = os.stat(process.path("ns/pid"))
        except FileNotFoundError:
            raise process.gone() from None
        self.settings["namespace_device"], self.settings["namespace_inode"] = (
            namespace.st_dev,
            namespace.st_ino,
        )
        self.settings["pid"] = int(process.status()["NStgid"].split()[-1])

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self.tallies = self.tallies.copy()  # a view would keep the maps alive
            self.settings, self.watch = self.settings.copy(), self.watch.copy()
            self._rows = self._rows[:0].copy()
            self.bpf.close()

    def publish_modules(self) -> None:
        loaded, before = self._modules.loaded, self._published
        musl = any(self._exports[module].family == "musl" for module in loaded)
        # Until now, the recorder took a library that had moved into another's place for the old one.
        replaced = {
            old.code.inode
            for old in set(before) - set(loaded)
            if any(new.code != old.code and _share_addresses(old, new) for new in loaded)
        }
        with self._lock:
            self._admit()  # those that came before the change
            self._stacks.python.publish(self.settings["python"], loaded, self._program, musl)
            self._tables.publish(self.bpf, self.settings, loaded)
            self._published = loaded
            self.bpf.drain_rings()
            self._admit(replaced)

    def _admit(self, doubtful_files: Collection[int] = ()) -> None:
        while self._codes:
            self._stacks.python.learn(self._codes.pop())
        self._stacks.admit(self._records, doubtful_files)
        self._records.clear()

    def collect_stacks(self) -> None:
        """Empty the rings before they fill. A trickle of stacks is left to wait, as a batch costs less."""
        with self._lock:
            self.bpf.drain_rings()
            if len(self._records) > _MOST_WAITING or any(map(may_leave_known_code, self._records)):
                self._admit()

    def _catch_up(self) -> None:
        self.bpf.drain_rings()
        self._admit()

    def take_changes(self) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """What has happened to descriptors and mappings since the last call, and the site of each."""
        with self._lock:
            self.bpf.drain_rings()
            changes = np.frombuffer(b"".join(self._changes), layout.CHANGE)
            self._changes.clear()
            if not len(changes):
                return changes, np.zeros(0, np.int64)
            self._catch_up()
            return changes, self._stacks.sites_of(changes["stack"])

    def totals(self, thinned_buckets: NDArray[np.bool_] | None) -> Totals:
        with self._lock:
            self._catch_up()
            sites, count = self._stacks.sites_by_key(), len(self.stacks)
        if len(sites) > len(self._rows):  # what is mapped counts as resident
            self._rows = self.bpf.view(
                "stacks", layout.STACK_TOTALS, min(2 * len(sites), self.capacity.stacks)
            )
        # As bytes, since numpy copies a struct field by field.
        rows = self._rows[: len(sites)].view(np.uint8).copy().view(layout.STACK_TOTALS)
        if sites.min() == NOT_YET:
            rows.view(np.uint8).reshape(len(rows), -1)[sites == NOT_YET] = 0
        totals, allocated_bytes = sum_by_site(rows, np.maximum(sites, 0), count, thinned_buckets)
        if self.tallies["blocks_dropped"] or self.tallies["calls_dropped"]:
            totals.exact[:] = False
        return self._extensions.corrected(totals, allocated_bytes, self.stacks, time.monotonic())

    def blocks(self) -> Blocks:
        addresses, rows = np.zeros(0, np.uint64), np.zeros(0, layout.BLOCK)
        with self._lock:
            if not self._closed:
                addresses, rows = self.bpf.read_all("blocks", layout.BLOCK)
                self._catch_up()
            sites = self._stacks.sites_of(rows["stack"])
        weights = np.uint64(1) << rows["shift"].astype(np.uint64)
        ages = time.monotonic() - rows["born"] / 1000
        return Blocks(addresses, rows["size"], weights, sites, ages)

    def blind_spots(self) -> list[BlindSpot]:
        causes = {
            "blocks_dropped": tracing.BLOCK_TABLE_FULL,
            "stacks_dropped": tracing.STACK_TABLE_FULL,
            "calls_dropped": tracing.TOO_MANY_THREADS,
            "missed_frees": tracing.FREES_MISSED,
        }
        dropped = [
            cause(count=count) for field, cause in causes.items() if (count := int(self.tallies[field]))
        ]
        unreadable = [tracing.MODULE_UNREADABLE(reason=why) for why in self._modules.unreadable.values()]
        return dropped + self._tables.blind_spots + self._stacks.python.blind_spots + unreadable
