"""The one BPF object that all the processes of a check share, and the rings for their reports."""

from __future__ import annotations

import contextlib
import mmap
import os
import time
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.blind_spots import BlindSpot, check
from tracer.engine import layout
from tracer.engine.guard import ANY_PROCESS, Guard, Probe
from tracer.engine.recording.python_frames import Codes
from tracer.engine.recording.stacks import key_and_part
from tracer.engine.tap.ledger import Entries, Ledger
from tracer.engine.tap.spans import Spans
from tracer.engine.tap.tables import CAPACITIES, SharedTables
from tracer.errors import EngineUnavailable
from tracer.libbpf import BpfObject
from tracer.target.maps import PAGE
from tracer.target.process import Process

_MOST_PROCESSES = 4096  # at one time; each has a row of settings in the kernel
_LEAST_RECORD_BYTES = 64 << 20  # the stacks' records are weeded when they have grown by this, or have doubled
_RING_ENTRY = np.dtype([("length", "u4"), ("page", "u4"), *layout.REPORT.descr])
_BEING_WRITTEN = 1 << 31  # in an entry's length


class Place(NamedTuple):
    """One process's part of the exchange."""

    number: int  # of its settings
    settings: NDArray[Any]  # of layout.SETTINGS, with one row
    ledger: Ledger
    holds: list[int]  # why its threads were sent the tap's signal, which leaktop has yet to intercept

    @property
    def token(self) -> int:
        return self.number << 32 | int(self.settings["token"][0])


class _ReportRing:
    """Reads the kernel's ring as an array, since libbpf would call back for each of millions of reports.

    The kernel maps the data twice in a row, so a stretch that wraps around is in one piece.
    """

    def __init__(self, descriptor: int) -> None:
        size = layout.CHECK_RING_BYTES
        self._read_to = np.frombuffer(mmap.mmap(descriptor, PAGE), np.uint64)
        self._memory = mmap.mmap(descriptor, PAGE + 2 * size, prot=mmap.PROT_READ, offset=PAGE)
        self._written_to = np.frombuffer(self._memory, np.uint64, 1)

    def take(self) -> NDArray[Any]:
        start, end = int(self._read_to[0]), int(self._written_to[0])
        count = (end - start) // _RING_ENTRY.itemsize
        entries = np.frombuffer(self._memory, _RING_ENTRY, count, PAGE + start % layout.CHECK_RING_BYTES)
        while count and entries["length"].max() & _BEING_WRITTEN:
            pass  # for a microsecond: a tracepoint's program cannot be preempted
        taken = entries.view(np.uint8).copy().view(_RING_ENTRY)
        self._read_to[0] = end
        return taken


class Exchange:
    def __init__(self) -> None:
        rings = dict.fromkeys(("new_stacks", "new_codes"), layout.CHECK_RING_BYTES)
        with contextlib.ExitStack() as undo:
            self._bpf = bpf = BpfObject("check.bpf.o", {**CAPACITIES, **rings, "settings": _MOST_PROCESSES})
            undo.callback(bpf.close)
            self._new_stacks, self._new_codes = bpf.open_ring("new_stacks"), bpf.open_ring("new_codes")
            self._guard = Guard(bpf, [Probe("tap_reported", "sys_enter", kind="tracepoint")], ANY_PROCESS)
            undo.pop_all()
        self.tables, self.codes = SharedTables(bpf), Codes()
        self._reports = _ReportRing(bpf.map_descriptor("reports"))
        self._settings = bpf.view("settings", layout.SETTINGS, _MOST_PROCESSES)
        self._dropped = bpf.view("dropped", np.dtype(np.uint64))
        self._indices = Spans(_MOST_PROCESSES)
        self._places: dict[int, Place] = {}
        self.next_serial = 1
        self._native: dict[int, bytes] = {}  # this and the next: the records of stacks, by digest
        self._python: dict[int, bytes] = {}
        self._record_bytes, self._weed_at = 0, _LEAST_RECORD_BYTES

    def close(self) -> None:
        self._guard.release()
        self._bpf.close()

    def blind_spots(self) -> list[BlindSpot]:
        spots = [check.REPORTS_DROPPED(count=int(self._dropped[0]))] if self._dropped[0] else []
        return spots + [check.REPORTS_CUT_OFF()] * bool(self._guard.gave_up()) + list(self.tables.blind_spots)

    def hold_at(self, process: Process, path: str, offset: int) -> Guard:
        """Its main thread gets the tap's signal whenever it comes to this place in a file."""
        return Guard(self._bpf, [Probe("hold_here", path, offset)], process)

    def open_place(self, parent: Place | None) -> Place:
        """A forked child begins with its parent's blocks and settings."""
        if (index := self._indices.take(1)) is None:
            raise EngineUnavailable(f"More than {_MOST_PROCESSES:,} processes ran at once.")
        self.collect()
        settings = self._settings[index : index + 1]
        settings[:] = parent.settings if parent else np.zeros(1, layout.SETTINGS)
        settings["token"] = int.from_bytes(os.urandom(4), "little") | 1
        self._places[index] = Place(index, settings, Ledger(parent.ledger if parent else None), [])
        return self._places[index]

    def close_place(self, place: Place) -> None:
        place.settings["token"] = 0
        del self._places[place.number]
        self._indices.give_back(place.number)

    def collect(self) -> None:
        """Brings every ledger up to date. A stack is sent before its report, so it is read after."""
        reports = self._reports.take()
        if not len(reports):
            return
        self._take_records()
        serials = np.arange(self.next_serial, self.next_serial + len(reports), dtype=np.uint64)
        self.next_serial += len(reports)
        whats, processes = reports["what"], reports["process"]
        for process, why in reports[whats >= layout.TAP_PAUSE][["process", "what"]].tolist():
            if process in self._places:
                self._places[process].holds.append(why)
        serials[whats != layout.TAP_ALLOCATED] = 0  # so a hold reads as a release of address 0
        born = np.full(len(reports), time.monotonic())
        entries = Entries(reports["address"], reports["size"], reports["stack"], serials, born)
        for process in np.flatnonzero(np.bincount(processes)).tolist():
            if process in self._places:
                self._places[process].ledger.add(entries.only(processes == process))

    def _take_records(self) -> None:
        self._bpf.drain_rings()
        while self._new_codes:
            self.codes.learn(self._new_codes.pop())
        for record in self._new_stacks:
            digest, part = key_and_part(record)
            (self._python if part == layout.RECORD_PYTHON else self._native)[digest] = record
            self._record_bytes += len(record)
        self._new_stacks.clear()

    def records_of(self, digest: int) -> tuple[bytes | None, bytes | None]:
        """Of a stack's native frames, and of its Python frames."""
        return self._native.get(digest), self._python.get(digest)

    @property
    def needs_weeding(self) -> bool:
        return self._record_bytes > self._weed_at

    def weed(self) -> None:
        """Forgets the stacks that have no block. Every process must first be given a new generation, so that
        those which it still uses are sent again."""
        self.collect()
        wanted: Collection[int] = {
            digest
            for place in self._places.values()
            for digest in np.unique(place.ledger.blocks().stack).tolist()
        }
        self._native, self._python = (
            {digest: records[digest] for digest in wanted if digest in records}
            for records in (self._native, self._python)
        )
        self._record_bytes = sum(map(len, [*self._native.values(), *self._python.values()]))
        self._weed_at = self._record_bytes + max(self._record_bytes, _LEAST_RECORD_BYTES)
