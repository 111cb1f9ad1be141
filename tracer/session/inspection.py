"""For `leaktop scan`: scans a process or a core once, or several times, with no trace beside it."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from tracer import __version__
from tracer.analysis.claims import Witnesses
from tracer.analysis.conclusion import conclude
from tracer.analysis.scans import Scans
from tracer.blind_spots import BlindSpot
from tracer.blind_spots import scan as causes
from tracer.command_line import name_of_process, shows_arguments, without_arguments
from tracer.errors import TargetGone
from tracer.heap import LiveMemory, scan_heap
from tracer.heap.memory.base import Memory
from tracer.heap.memory.core import CoreMemory
from tracer.model import Heap, Series, Snapshot, Target
from tracer.scan_result import Scan
from tracer.session.versions import own_versions
from tracer.target.jobs import job_of
from tracer.target.limits import memory_room
from tracer.target.modules import Modules
from tracer.target.process import Process

# Someone who asks for a scan wants an answer, and a long-running daemon has a few cold pages in swap.
_MODEST_SWAP = 64 << 20
# The test of growth needs eight scans. Half as many again leave room for one that fails or is slow.
_FEWEST_SCANS = 13
# A longer --duration has a scan a minute, up to a number beyond which more would add only cost.
_SECONDS_PER_SCAN, _MOST_SCANS = 60.0, 49


def swap_allowance(process: Process, is_unlimited: bool = False) -> float:
    """How much a scan that the user has asked for may bring back from swap, within the target's limit."""
    if is_unlimited:
        return float("inf")
    room = memory_room(process)
    return _MODEST_SWAP if room is None else min(_MODEST_SWAP, room / 2)


class Inspection:
    """The scans of one process or core."""

    def __init__(
        self, target: Target, open_memory: Callable[[], contextlib.AbstractContextManager[Memory]]
    ) -> None:
        self.target = target
        self._open_memory = open_memory
        self._scans = Scans()
        self._began, self._started = time.monotonic(), time.time()
        self._failure: tuple[BlindSpot, ...] = ()
        self.last: Scan | None = None  # the last that had an answer, if any had
        self.heap: Heap | None = None
        self.is_gone = False

    def scan(self, keep_going: Callable[[float], bool], contents: bool) -> None:
        """A scan that fails after one that worked leaves that result standing, with a blind spot."""
        try:
            with self._open_memory() as memory:
                scan = scan_heap(memory, keep_going=keep_going, contents=contents)
        except TargetGone:
            self.is_gone, self._failure = True, (causes.ENDED_BETWEEN_SCANS(),)
            if not self.last:
                raise
            return
        if heap := scan.as_heap(scan.walked_at - self._began):
            self.last, self.heap, self._failure = scan, self._scans.add(heap), ()
        elif not self.heap:
            self.last = scan
        elif scan.blind_spots[0].code != causes.SCAN_INTERRUPTED.code:
            self._failure = (causes.LAST_SCAN_FAILED(reason=scan.blind_spots[0].text),)

    def snapshot(self) -> Snapshot:
        assert self.last
        seconds, heap = time.monotonic() - self._began, self.heap
        witnesses = Witnesses(0.0, seconds, (), lambda _: Series((), ()), lambda _: [], heap)
        return Snapshot(
            self.target,
            "scan",
            self._started,
            seconds,
            sites=(),
            findings=conclude(witnesses, None).findings,
            blind_spots=(*self.last.blind_spots, *self._failure),
            scanned=heap.seconds if heap else None,
            lost_earlier=self.last.lost or (),
            heap=heap,
        )


def of_process(process: Process, swap_in: bool, is_awaited: bool = False) -> Inspection:
    modules = Modules(process)

    def open_memory() -> LiveMemory:
        modules.refresh()
        return LiveMemory(process, modules.loaded, swap_allowance(process, swap_in), is_awaited=is_awaited)

    host, job = os.uname().nodename, job_of(process.identity)
    return Inspection(Target(process.pid, process.command, host, own_versions(), job), open_memory)


def of_core(core: CoreMemory) -> Inspection:
    """The kernel keeps the start of the command line, with no way to tell where the program's name ends."""
    file = core.file
    command = file.command if shows_arguments() else without_arguments(file.command)
    target = Target(file.pid, command or name_of_process(file.name), versions=(("leaktop", __version__),))
    return Inspection(target, lambda: contextlib.nullcontext(core))


def rounds(inspections: Sequence[Inspection], duration: float | None, stop: threading.Event) -> Iterator[int]:
    """Yields whenever the next scan of each is due, with the round's number. The last is due at the end."""
    began, number = time.monotonic(), 0
    count = min(max(_FEWEST_SCANS, round((duration or 0) / _SECONDS_PER_SCAN)), _MOST_SCANS)
    while True:
        round_began = time.monotonic()
        yield (number := number + 1)
        now = time.monotonic()
        if duration is None or round_began >= began + duration or all(each.is_gone for each in inspections):
            return
        # Scans that are slow come less often, so that they take at most half of a core.
        due = max(began + number * duration / (count - 1), now + (now - round_began))
        if stop.wait(min(due, began + duration) - now):
            return
