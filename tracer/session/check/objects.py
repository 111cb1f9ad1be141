"""Finds the objects that a Python process loses, and tells whether it keeps losing them.

At its exit the interpreter has shut down, and its objects can no longer be read. So the process is held and
scanned as the shutdown begins, and that is the last word. Until then it is scanned from time to time, beside
the supervisor. A type is leaking if the number of its lost objects rose several times while no library was
being loaded, which is when extensions make their one-offs. A test can be over before that is seen, so a type
is also leaking if more of it are lost than any one-off accounts for.
"""

from __future__ import annotations

import functools
import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.analysis.scans import LOST_REPEATEDLY
from tracer.blind_spots import BlindSpot
from tracer.engine.guard import Guard
from tracer.engine.tap.exchange import Exchange
from tracer.errors import EngineUnavailable, LeaktopError, MalformedFile
from tracer.heap import LiveMemory, scan_heap
from tracer.model import BlockGroup, Finding
from tracer.scan_result import Fates
from tracer.session.check.unjudged import unjudged_spots
from tracer.target.cpython import find_symbols
from tracer.target.elf import Elf
from tracer.target.modules import Module, Modules
from tracer.target.process import Process

_log = logging.getLogger(__name__)

_MOST_READINGS = 200  # only the latest are kept, which still span minutes
_MANY_OBJECTS = 1000  # of one type; ten times what importing numpy, pandas and Django leaves


def object_groups(lost: Fates, rows: NDArray[np.bool_] | slice = np.s_[:]) -> list[BlockGroup]:
    """The Python objects among these lost blocks, by type and size."""
    types, sizes = lost.type[rows], lost.size[rows]
    is_object = np.isin(types, list(lost.python_types))
    shapes, counts = np.unique(np.stack([types, sizes], axis=1)[is_object], axis=0, return_counts=True)
    return [
        BlockGroup(lost.type_names[index], size, count)
        for (index, size), count in zip(shapes.tolist(), counts.tolist())
    ]


class Reading(NamedTuple):
    seconds: float
    libraries: int  # how many had been loaded by its end
    blocks: Counter[str | None]  # this and the next: of the lost objects, by type
    bytes: Counter[str | None]


def rising_types(readings: Sequence[Reading]) -> Iterator[Finding]:
    """A finding for each type whose losses rose often enough between scans that saw the same libraries."""
    for name in readings[-1].blocks if readings else ():
        # Nothing can free a lost object, so one that a later scan does not find was never lost.
        counts = np.minimum.accumulate([reading.blocks[name] for reading in reversed(readings)])[::-1]
        loaded_nothing = np.diff([reading.libraries for reading in readings]) == 0
        rises = np.flatnonzero((np.diff(counts) > 0) & loaded_nothing)
        if len(rises) >= LOST_REPEATEDLY:
            first, after, last = rises[0], rises[-1] + 1, readings[-1]
            rate = float(counts[after] - counts[first]) / (readings[after].seconds - readings[first].seconds)
            size, blocks = last.bytes[name], last.blocks[name]
            yield Finding((), (), "object", "lost", size, blocks, rate * size / blocks, 0.0, rate, type=name)


@functools.lru_cache(4)
def _finalizer_of(interpreter: Elf) -> int:
    return find_symbols(interpreter, ["Py_FinalizeEx"])["Py_FinalizeEx"].address


class ObjectWatch:
    def __init__(self, process: Process, modules: Modules) -> None:
        self.cpu_seconds = 0.0  # of the last scan
        self._process, self._modules = process, modules
        self._readings: list[Reading] = []
        self._thread: threading.Thread | None = None
        self._is_cancelled = self._has_seen_python = False
        self.is_over = False  # the shutdown has begun
        self._shutdown: tuple[Guard, Module] | None = None  # the probe on Py_FinalizeEx, and its module
        self.lost: list[BlockGroup] = []  # this and the next: as of the last scan
        self.unjudged: list[BlindSpot] | None = None

    def await_shutdown(self, exchange: Exchange, interpreter: Module) -> None:
        try:
            address = _finalizer_of(interpreter.elf)
            path, offset = (
                self._modules.probe_path(interpreter, address),
                interpreter.elf.file_offset(address),
            )
            self._shutdown = exchange.hold_at(self._process, path, offset), interpreter
        except (EngineUnavailable, MalformedFile, KeyError):
            _log.info("process %d will not be held at its shutdown", self._process.pid, exc_info=True)

    def takes_hold_at(self, address: int) -> bool:
        """Whether a thread that got the tap's signal there is at the shutdown. If so, this scans."""
        if not (self._shutdown and self._shutdown[1].holds(address)):
            return False
        self.close()
        self._is_cancelled, self.is_over = False, True
        self._scan()
        return True

    @property
    def is_scanning(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def start_scan(self) -> None:
        self._thread = threading.Thread(target=self._scan, name="objects", daemon=True)
        self._thread.start()

    def _scan(self) -> None:
        try:
            with LiveMemory(self._process, self._modules.loaded) as memory:
                scan = scan_heap(
                    memory, None, lambda _: not self._is_cancelled, name_owners=False, list_lost=True
                )
        except (LeaktopError, OSError):
            _log.debug("process %d ended during a scan", self._process.pid, exc_info=True)
            return
        self.cpu_seconds = time.thread_time()
        if scan.lost_blocks is None:
            _log.info("no reading of process %d: %s", self._process.pid, scan.blind_spots)
            if self.is_over:  # no later scan will make up for it
                self.unjudged = list(scan.blind_spots)
            return
        if self._has_seen_python and scan.python_version is None:  # it could not be held at its shutdown
            return
        self._has_seen_python = scan.python_version is not None
        libraries = len(self._modules.loaded) + len(self._modules.visitors)
        reading = Reading(scan.walked_at, libraries, Counter(), Counter())
        self.lost = object_groups(scan.lost_blocks)
        self.unjudged = unjudged_spots(scan)
        for group in self.lost:
            reading.blocks[group.type] += group.blocks
            reading.bytes[group.type] += group.bytes
        _log.debug("%d lost objects in process %d", sum(reading.blocks.values()), self._process.pid)
        self._readings = [*self._readings, reading][-_MOST_READINGS:]

    def close(self) -> None:
        self._is_cancelled = True
        if self._shutdown:
            self._shutdown[0].release()
        self._shutdown = None
        if self._thread:
            self._thread.join()

    def findings(self, even_once: bool) -> list[Finding]:
        self.close()
        found = {finding.type: finding for finding in rising_types(self._readings)}
        least = 1 if even_once else _MANY_OBJECTS
        for last in self._readings[-1:]:
            for name in {name for name, count in last.blocks.items() if count >= least} - found.keys():
                sizes = last.bytes[name], last.blocks[name]
                found[name] = Finding((), (), "object", "lost", *sizes, 0.0, 0.0, 0.0, type=name)
        note = f"Python objects, lost by {self._process.command}."
        return [finding._replace(note=note, pid=self._process.pid) for finding in found.values()]
