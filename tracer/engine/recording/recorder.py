"""Loads the BPF recorder, and reads its stacks, totals and blocks."""

from __future__ import annotations

import os
import secrets
import struct
import threading
import time
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.engine import layout
from tracer.engine.exports import ExportsCache
from tracer.engine.libbpf import BpfObject, BpfUnavailable
from tracer.engine.recording.callers import NO_STACK, Callers, Location, RawStack
from tracer.engine.recording.extensions import Extensions
from tracer.engine.recording.python_frames import PythonFrames
from tracer.engine.recording.system_callers import SystemCallers
from tracer.engine.recording.tables import UnwindTables
from tracer.engine.recording.totals import Blocks, Totals
from tracer.target.loader import entry_module
from tracer.target.modules import Module, Modules
from tracer.target.process import Process

_RECORD_HEAD = struct.Struct("<QHHHH")
SYSTEM_CALL_PROGRAM = "system_call_ended"
_UNKNOWN_STACK = 0
_START_UP_CODE_BYTES = 128
# A stack's missed frees matter once there is one for this many live samples.
SAMPLES_A_MISSED_FREE = 20


class Capacity(NamedTuple):
    blocks: int
    stacks: int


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
        self.stacks = [NO_STACK]  # by site
        self._lock = threading.RLock()  # scans and views read blocks from their own threads
        self._closed = False
        self._modules = modules
        self._exports = exports
        self._program = entry_module(process, modules)
        self._callers = Callers(exports)
        self._python = PythonFrames()
        self._extensions = Extensions()
        self.system_callers = SystemCallers(exports, self._callers, self._python, self._program)
        self._awaiting_python: dict[int, RawStack] = {}
        self._site_by_stack: dict[RawStack, int] = {NO_STACK: 0}
        self._locations: dict[int, Location] = {}
        self._keys, self._sites = np.array([_UNKNOWN_STACK], np.uint64), np.zeros(1, np.int64)
        self._published: list[Module] = []
        self._tables = UnwindTables(modules.loaded)
        entries = {"rows": self._tables.capacity, "blocks": capacity.blocks, "stacks": capacity.stacks}
        self.sees_system_calls = True
        try:
            self.bpf = BpfObject("recorder.bpf.o", entries, leave_out)
        except BpfUnavailable:  # that program alone reads the kernel's memory, which a lockdown forbids
            self.bpf = BpfObject("recorder.bpf.o", entries, [*leave_out, SYSTEM_CALL_PROGRAM])
            self.sees_system_calls = False
        self.bpf.update("stacks", bytes(8), bytes(layout.STACK_TOTALS.itemsize))
        self._records = self.bpf.open_ring("new_stacks")
        self._codes = self.bpf.open_ring("new_codes")  # drained second, so that no stack is ahead of its code
        self._changes = self.bpf.open_ring("changes")
        self.watch = self.bpf.view("watches", layout.WATCH)[0]
        self.tallies = self.bpf.view("tallies", layout.TALLIES)[0]
        self.settings = self.bpf.view("settings", layout.SETTINGS)
        self.token = secrets.randbits(31) + 1
        self.settings["token"], self.settings["block_capacity"] = self.token, capacity.blocks
        self.settings["smallest"], self.settings["largest"] = sizes
        self._introduce(process)
        self.publish_modules()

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
            self.bpf.close()

    def publish_modules(self) -> None:
        loaded, before = self._modules.loaded, self._published
        musl = any(self._exports[module].family == "musl" for module in loaded)
        with self._lock:
            self._python.publish(self.settings["python"], loaded, self._program, musl)
        self._tables.publish(self.bpf, self.settings, loaded)
        self._published = loaded
        # Until now, the recorder took a library that had moved into another's place for the old one.
        replaced = {
            old
            for old in set(before) - set(loaded)
            if any(new.start < old.end and old.start < new.end and new.code != old.code for new in loaded)
        }
        self.collect_stacks({old.code.inode for old in replaced})

    def _locate(self, frame: int) -> Location:
        if not (location := self._locations.get(frame)):
            identity, address = divmod(frame, 1 << layout.FRAME_MODULE_SHIFT)
            module = self._tables.by_id[identity] or self._modules.at(address)
            module = module or self._modules.just_loaded_at(address)
            location = Location(module, address - module.bias if module else address)
            if identity:
                self._locations[frame] = location
        return location

    def _parse(self, record: bytes, doubtful_files: Collection[int]) -> RawStack:
        _, depth, end, shape, _ = _RECORD_HEAD.unpack_from(record)
        frames = tuple(map(self._locate, struct.unpack_from(f"<{depth}Q", record, _RECORD_HEAD.size)))
        complete = end == layout.STACK_COMPLETE
        if end == layout.STACK_NO_RULE and (last := frames[-1].module):
            # The code at an entry point often has no unwind information, and nothing calls it.
            complete = bool(last.elf.entry) and 0 <= frames[-1].offset - last.elf.entry < _START_UP_CODE_BYTES
        for index, (module, _) in enumerate(frames if doubtful_files else ()):
            if module and module.code.inode in doubtful_files:
                frames, complete = (*frames[:index], Location(None, 0)), False
                break
        if shape & layout.SHAPE_SYSTEM_CALL:
            return self.system_callers.attribute(frames, shape, complete)
        return self._callers.attribute(frames, layout.SHAPES[shape], complete)

    def _whole_stacks(self, doubtful_files: Collection[int]) -> Iterator[tuple[int, RawStack]]:
        for record in self._records:
            key, _, end, _, part = _RECORD_HEAD.unpack_from(record)
            if part == layout.RECORD_WHOLE:
                yield key, self._python.merge(self._parse(record, doubtful_files), b"", True)
            elif part == layout.RECORD_NATIVE:
                self._awaiting_python[key] = self._parse(record, doubtful_files)
            elif native := self._awaiting_python.pop(key, None):  # two threads may send the same stack
                yield (
                    key,
                    self._python.merge(native, record[_RECORD_HEAD.size :], end == layout.STACK_COMPLETE),
                )

    def collect_stacks(self, doubtful_files: Collection[int] = ()) -> None:
        """Empty the ring of new stacks, before it fills."""
        with self._lock:
            self.bpf.drain_rings()
            while self._codes:
                self._python.learn(self._codes.pop())
            if self._records:
                self._admit_records(doubtful_files)

    def _admit_records(self, doubtful_files: Collection[int]) -> None:
        fresh = {}
        for key, stack in self._whole_stacks(doubtful_files):
            site = fresh[key] = self._site_by_stack.setdefault(stack, len(self.stacks))
            if site == len(self.stacks):
                self.stacks.append(stack)
        self._records.clear()
        keys = np.append(self._keys, np.array(list(fresh), np.uint64))
        self._keys, first = np.unique(keys, return_index=True)
        self._sites = np.append(self._sites, np.array(list(fresh.values()), np.int64))[first]

    def _sites_of(self, keys: NDArray[np.uint64]) -> NDArray[np.int64]:
        with self._lock:
            self.collect_stacks()
            at = np.searchsorted(self._keys, keys) % len(self._keys)
            sites: NDArray[np.int64] = np.where(self._keys[at] == keys, self._sites[at], 0)
            return sites

    def take_changes(self) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """What has happened to descriptors and mappings since the last call, and the site of each."""
        with self._lock:
            self.collect_stacks()
            changes = np.frombuffer(b"".join(self._changes), layout.CHANGE)
            self._changes.clear()
            return changes, self._sites_of(changes["stack"])

    def totals(self, thinned_buckets: NDArray[np.bool_] | None) -> Totals:
        keys, rows = self.bpf.read_all("stacks", layout.STACK_TOTALS)
        sites, count = self._sites_of(keys), len(self.stacks)
        added, removed = rows["added"], rows["removed"]

        def by_site(column: NDArray[Any]) -> NDArray[np.float64]:
            return np.bincount(sites, column, count).astype(np.float64, copy=False)

        def live(field: str) -> NDArray[np.int64]:
            # The kernel copies a row while probes change it, so a figure can be off by one sample.
            difference: NDArray[np.int64] = (added[field] - removed[field]).astype(np.int64)
            return difference.clip(0)

        def variance(flow: NDArray[Any]) -> NDArray[np.float64]:
            return by_site(flow["variance_small"] + flow["variance_large"] * 2.0**layout.VARIANCE_SHIFT)

        blocks = live("blocks")
        ages = (blocks.astype(np.uint64) * np.uint64(time.monotonic() * 1000) - rows["born"]).astype(np.int64)
        live_blocks, variance_added = by_site(blocks), variance(added)
        live_samples = by_site(np.maximum(rows["live_samples"].astype(np.int32), 0))
        exact = variance_added == 0
        if thinned_buckets is not None:
            exact &= by_site(thinned_buckets[rows["bucket"].astype(np.int64) % layout.BUCKETS]) == 0
        if self.tallies["blocks_dropped"] or self.tallies["calls_dropped"]:
            exact[:] = False
        with np.errstate(invalid="ignore", divide="ignore"):
            mean_age = np.where(live_blocks > 0, np.maximum(by_site(ages), 0) / live_blocks / 1000, np.nan)
        totals = Totals(
            live_bytes=by_site(live("bytes")),
            live_blocks=live_blocks,
            allocated_blocks=by_site(added["blocks"]),
            freed_blocks=by_site(removed["blocks"]),
            variance_added=variance_added,
            variance_removed=variance(removed),
            live_samples=live_samples,
            mean_age=mean_age,
            exact=exact,
            frees_missed=by_site(rows["missed_frees"]) * SAMPLES_A_MISSED_FREE > live_samples,
        )
        return self._extensions.corrected(totals, by_site(added["bytes"]), self.stacks, time.monotonic())

    def blocks(self) -> Blocks:
        addresses, rows = np.zeros(0, np.uint64), np.zeros(0, layout.BLOCK)
        with self._lock:
            if not self._closed:
                addresses, rows = self.bpf.read_all("blocks", layout.BLOCK)
        weights = np.uint64(1) << rows["shift"].astype(np.uint64)
        ages = time.monotonic() - rows["born"] / 1000
        return Blocks(addresses, rows["size"], weights, self._sites_of(rows["stack"]), ages)

    def blind_spots(self) -> list[str]:
        counts = {
            "blocks_dropped": "The table of blocks was full: {:,} samples are missing from the totals.",
            "stacks_dropped": "New stacks came faster than their table could take them: "
            "{:,} samples are counted under a site with no frames.",
            "calls_dropped": "Too many threads were in the allocator at once: {:,} calls were not recorded.",
            "missed_frees": "{:,} recorded blocks were freed unseen, as through a pointer to free saved "
            "before the attach. Each counted as live until its address was reused.",
        }
        dropped = [
            text.format(count) for field, text in counts.items() if (count := int(self.tallies[field]))
        ]
        unreadable = [
            f"{why} Its calls and frames are not seen." for why in self._modules.unreadable.values()
        ]
        return dropped + self._tables.blind_spots + self._python.blind_spots + unreadable
