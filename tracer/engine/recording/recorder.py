"""Loads the BPF recorder for one process, and is the only way to it.

The engines place its probes, and get back plain values: stacks, totals, blocks and counts. No one outside
this package sees its maps.
"""

from __future__ import annotations

import logging
import os
import random
import threading
import time
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.blind_spots import BlindSpot, tracing
from tracer.engine import layout
from tracer.engine.exports import ExportsCache
from tracer.engine.guard import ANY_PROCESS, Cleanup, Guard, Probe
from tracer.engine.recording import system_call_probe
from tracer.engine.recording.callers import RawStack
from tracer.engine.recording.growing_buffers import GrowingBuffers
from tracer.engine.recording.python_frames import Codes
from tracer.engine.recording.shared import NO_LIMIT, Counts, SharedMemory
from tracer.engine.recording.spot_check import SpotCheck
from tracer.engine.recording.stacks import NOT_YET, Stacks, ends_in_a_new_library
from tracer.engine.recording.system_call_probe import Change, SystemCallProbe
from tracer.engine.recording.tables import UnwindTables
from tracer.engine.recording.tenancy import TENANT_BITS, Tables, Tenant, find_room, own_entries, own_keys
from tracer.engine.recording.totals import Blocks, Thinning, Totals, sum_by_site
from tracer.libbpf import BpfObject, BpfUnavailable
from tracer.target.cpython import Interpreter
from tracer.target.loader import entry_module
from tracer.target.modules import Modules
from tracer.target.process import Process

_log = logging.getLogger(__name__)

_MOST_WAITING = 100  # records of new stacks; so many are a batch that is worth taking before the next totals


class Capacity(NamedTuple):
    blocks: int
    stacks: int
    may_share: bool = False  # only if Python does the thinning, which then goes by `Recorder.fill`


def _load(
    entries: dict[str, int], leave_out: Collection[str], shared: dict[str, int]
) -> tuple[BpfObject, str | None]:
    """Also gives the reason if the program for system calls had to be left out.

    That one alone reads the kernel's memory, which a lockdown forbids.
    """
    try:
        return BpfObject("recorder.bpf.o", entries, leave_out, shared), None
    except BpfUnavailable as error:
        _log.warning("loading again, without the program for system calls", exc_info=True)
        fewer = BpfObject("recorder.bpf.o", entries, [*leave_out, system_call_probe.PROGRAM], shared)
        return fewer, str(error)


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
        self.capacity, self.sizes = capacity, sizes
        self._tenancy = find_room(capacity) if capacity.may_share else Tables()
        self._tenant = self._tenancy.free_number or 0
        # Tells this run's gate from that of a forked relative, which shares its probes. Never 0.
        self.token = random.SystemRandom().randrange(1, 1 << 31 - TENANT_BITS) << TENANT_BITS | self._tenant
        self._lock = threading.RLock()  # scans and views read blocks from their own threads
        self._closed = False
        self._modules = modules
        self._exports = exports
        self._program = entry_module(process, modules)
        self._growing_buffers = GrowingBuffers()
        self.allocated_bytes: NDArray[np.float64] = np.zeros(0)  # by site, ever, as of the last totals
        self._given_up: NDArray[np.float64] = np.zeros(0)  # blocks, by site
        self._tables = UnwindTables(modules.loaded)
        self._known_codes = Codes()
        self._stacks = Stacks(modules, self._tables, exports, self._program, self._known_codes)
        self.stacks, self.system_callers = self._stacks.by_site, self._stacks.system_callers
        self._rows: NDArray[Any] = np.zeros(0, layout.STACK_TOTALS)  # the start of the kernel's, by key
        entries = {"rows": self._tables.capacity, "blocks": capacity.blocks}
        entries["keys"] = entries["stacks"] = capacity.stacks
        self._bpf, refusal = _load(entries, leave_out, self._tenancy.descriptors())
        self._records = self._bpf.open_ring("new_stacks")
        # Rings are drained in this order, so no stack is ahead of the Python code that it refers to.
        self._codes = self._bpf.open_ring("new_codes")
        self._changes = self._bpf.open_ring("changes")
        self._shared = SharedMemory(self._bpf)
        self._tenancy.move_in(self._tenant, Tenant(self._bpf, self._own_fill))
        self.spot_check = SpotCheck(self._bpf, self._shared)
        self.system_calls = SystemCallProbe(self._bpf, self._shared, refusal)
        try:
            self._configure(process)
            self.publish_modules()
        except BaseException:
            self.close()
            raise

    def _configure(self, process: Process) -> None:
        try:
            namespace = os.stat(process.path("ns/pid"))
        except (FileNotFoundError, ProcessLookupError):
            raise process.gone() from None
        settings = self._shared.settings
        settings["namespace_device"], settings["namespace_inode"] = namespace.st_dev, namespace.st_ino
        settings["pid"] = int(process.status()["NStgid"].split()[-1])
        settings["token"], settings["block_capacity"] = self.token, self.capacity.blocks
        settings["smallest"], settings["largest"] = self.sizes

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._tenancy.move_out(self._tenant)
            self._closed = True
            self._shared.let_go()
            self._rows = self._rows[:0].copy()
            self._bpf.close()

    @property
    def interpreter(self) -> Interpreter | None:
        """The Python whose frames are read, for as long as it is loaded."""
        found = self._stacks.python.interpreter
        return found if found and found.module in self._modules.loaded else None

    def probe_gate(self, probes: Sequence[Probe], profiled: tuple[int, int], cleanup: Cleanup) -> Guard:
        """Also counts the timers that find the target in the `profiled` code, given by start and size."""
        self._shared.settings["gate"] = profiled
        timers = Probe("timer_expired", "hrtimer_expire_entry", kind="tracepoint")
        # The gate's file is the target's alone. A filter by pid would miss its vfork children.
        return Guard(self._bpf, [*probes, timers], ANY_PROCESS, cleanup=cleanup)

    def probe_allocator(self, probes: Sequence[Probe], process: Process) -> Guard:
        """Their guard takes them away when the hits run out."""
        return Guard(self._bpf, probes, process, "recording")

    def allow_hits(self, count: int | None) -> None:
        """How many more the allocator's probes may take, if there is a limit."""
        allowance = self._shared.tallies["recording"]
        allowance["limit"] = NO_LIMIT if count is None else int(allowance["hits"]) + count

    def counts(self) -> Counts:
        return self._shared.counts()

    def ticks_in_gate(self) -> int:
        return int(self._shared.tallies["ticks_in_gate"])

    def _own_fill(self) -> tuple[float, float]:
        blocks = int(self._shared.tallies["live_samples"])
        return blocks / self.capacity.blocks, len(self._rows) / self.capacity.stacks  # at most twice too high

    def fill(self) -> float:
        """The share of the table of blocks that is in use, by this process and any that share it."""
        return self._tenancy.fill()[0]

    def survivors(self, buckets: NDArray[np.int64]) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """The live samples of these buckets of the gate, and the blocks that they stand for."""
        tallies = self._shared.tallies
        return tallies["surviving_samples"][buckets], tallies["surviving_blocks"][buckets].astype(np.int64)

    def sampled_calls(self, buckets: NDArray[np.int64]) -> NDArray[np.uint32]:
        """The calls of these buckets that samples stand for, since the samples were last given up."""
        calls: NDArray[np.uint32] = self._shared.tallies["sampled_calls"][buckets]
        return calls

    def publish_modules(self) -> None:
        loaded = self._modules.loaded
        musl = any(self._exports[module].library == "musl" for module in loaded)
        with self._lock:
            self._admit()  # those that came before the change
            self._stacks.python.publish(self._shared.settings["python"], loaded, self._program, musl)
            self._tables.publish(self._bpf, self._shared.settings, self._modules)
            self._catch_up()

    def _admit(self) -> None:
        while self._codes:
            self._known_codes.learn(self._codes.pop())
        self._stacks.admit(self._records)
        self._records.clear()

    def collect_stacks(self) -> None:
        """Empty the rings before they fill. A trickle of stacks is left to wait, as a batch costs less."""
        with self._lock:
            self._bpf.drain_rings()
            if len(self._records) > _MOST_WAITING or any(map(ends_in_a_new_library, self._records)):
                self._admit()

    def _catch_up(self) -> None:
        self._bpf.drain_rings()
        self._admit()

    def take_changes(self) -> list[Change]:
        """What has happened to descriptors and mappings since the last call."""
        with self._lock:
            self._bpf.drain_rings()
            rows = np.frombuffer(b"".join(self._changes), layout.CHANGE)
            self._changes.clear()
            if not len(rows):
                return []
            self._catch_up()
            sites = self._stacks.sites_of(rows["stack"])
        return list(map(Change.from_row, rows.tolist(), sites.tolist()))

    def site_of(self, stack: RawStack) -> int:
        """For a stack that was recorded elsewhere."""
        with self._lock:
            return self._stacks.site_of(stack)

    def _mapped_rows(self, count: int) -> NDArray[Any]:
        if count > len(self._rows):  # what is mapped counts as resident
            self._rows = self._bpf.view("stacks", layout.STACK_TOTALS, min(2 * count, self.capacity.stacks))
        return self._rows[:count]

    def totals(self, thinning: Thinning | None) -> Totals:
        """The kernel counts by stack. A stack whose record has yet to come is left for the next call."""
        with self._lock:
            self._catch_up()
            sites, count = self._stacks.sites_by_key(), len(self.stacks)
        # As bytes, since numpy copies a struct field by field.
        rows = self._mapped_rows(len(sites)).view(np.uint8).copy().view(layout.STACK_TOTALS)
        if sites.min() == NOT_YET:
            rows.view(np.uint8).reshape(len(rows), -1)[sites == NOT_YET] = 0
        totals, self.allocated_bytes = sum_by_site(rows, np.maximum(sites, 0), count, thinning)
        freed = totals.freed_blocks[: len(self._given_up)]
        freed -= np.minimum(self._given_up, freed)
        if self._shared.tallies["blocks_dropped"] or self._shared.tallies["calls_dropped"]:
            totals.exact[:] = False
        return self._growing_buffers.corrected(totals, self.allocated_bytes, self.stacks, time.monotonic())

    def blocks(self) -> Blocks:
        addresses, rows = np.zeros(0, np.uint64), np.zeros(0, layout.BLOCK)
        with self._lock:
            if not self._closed:
                addresses, rows = own_entries(self._tenant, *self._bpf.read_all("blocks", layout.BLOCK))
                self._catch_up()
            sites = self._stacks.sites_of(rows["stack"])
        weights = np.uint64(1) << rows["shift"].astype(np.uint64)
        ages = time.monotonic() - rows["born"] / 1000
        return Blocks(addresses, rows["size"], weights, sites, ages)

    def give_up_samples(self) -> Blocks:
        """Forgets all outstanding blocks, as their frees will not be seen. Only while no more are recorded.

        They count as allocated, but neither as live nor as freed. A block that a thread was just recording
        may stay behind; `counts` shows that, and the next call takes it.
        """
        with self._lock:
            blocks, tallies = self.blocks(), self._shared.tallies
            self._bpf.delete("blocks", own_keys(self._tenant, blocks.address))
            rows = self._mapped_rows(len(self._stacks.sites_by_key()))
            rows["removed"], rows["born"], rows["live_samples"] = rows["added"], 0, 0
            tallies["live_samples"] = tallies["surviving_samples"] = tallies["surviving_blocks"] = 0
            tallies["sampled_calls"] = 0
            self._given_up = np.pad(self._given_up, (0, len(self.stacks) - len(self._given_up)))
            np.add.at(self._given_up, blocks.site, blocks.weight)
        return blocks

    def blind_spots(self) -> list[BlindSpot]:
        causes = {
            "blocks_dropped": tracing.BLOCK_TABLE_FULL,
            "stacks_dropped": tracing.STACK_TABLE_FULL,
            "calls_dropped": tracing.TOO_MANY_THREADS,
            "missed_frees": tracing.FREES_MISSED,
        }
        dropped = [
            cause(count=count)
            for field, cause in causes.items()
            if (count := int(self._shared.tallies[field]))
        ]
        unreadable = [tracing.MODULE_UNREADABLE(reason=why) for why in self._modules.unreadable.values()]
        return dropped + self._tables.blind_spots + self._stacks.python.blind_spots + unreadable
