"""The result of `mem`, as its views know it. Text from the target is not yet escaped."""

from __future__ import annotations

from typing import Literal, NamedTuple

from tracer.blind_spots import BlindSpot
from tracer.model import Job


class Breakdown(NamedTuple):
    """Resident bytes by what they hold. They add up to the process's resident bytes."""

    heap_in_use: int
    heap_free: int
    heap_overhead: int
    python_arenas: int
    anonymous: int  # the rest of it; the heap too, if that could not be walked
    stacks: int
    shared: int
    files: tuple[tuple[str, int], ...]  # by path, the largest first
    gate: int = 0  # leaktop's own: its code, which stays after a trace, and during one its tables

    @property
    def file_bytes(self) -> int:
        return sum(size for _, size in self.files)

    @property
    def total(self) -> int:
        heap = self.heap_in_use + self.heap_free + self.heap_overhead
        mapped = self.shared + self.file_bytes + self.gate
        return heap + self.python_arenas + self.anonymous + self.stacks + mapped


class Trend(NamedTuple):
    """Of a process's own memory, resident or swapped. A fork, or reading a file, does not change that."""

    verdict: Literal["growing", "undecided", "steady"]
    bytes_per_second: float
    change_bytes: int
    seconds: float


class Footprint(NamedTuple):
    pid: int
    name: str
    command: str
    parent: int
    virtual_bytes: int
    resident_bytes: int
    swap_bytes: int
    private_bytes: int | None = None  # resident, and mapped by no other process
    proportional_bytes: int | None = None  # each shared page divided among the processes that map it
    trend: Trend | None = None
    exited: bool = False  # the figures are its last
    heap_in_use_bytes: int | None = None
    heap_free_bytes: int | None = None
    breakdown: Breakdown | None = None
    start_ticks: int = 0  # tells it from a later process with its pid
    trimmable_bytes: int | None = None  # what `leaktop trim` would return
    job: Job | None = None

    @property
    def growing(self) -> bool:
        return self.trend is not None and self.trend.verdict == "growing"


class MemoryReport(NamedTuple):
    processes: tuple[Footprint, ...]  # those that grow first, then by private bytes
    seconds: float | None = None  # for how long they were watched
    smallest_growth: int = 0  # bytes; any less counts as steady
    blind_spots: tuple[BlindSpot, ...] = ()
    ended: str | None = None  # why, if that was early
