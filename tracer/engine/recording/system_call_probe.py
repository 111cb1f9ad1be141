"""Controls the program of bpf/system_calls.h. Times are those of time.monotonic()."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.engine import layout
from tracer.engine.guard import ANY_PROCESS, Guard, Probe
from tracer.engine.recording.shared import NO_LIMIT, SharedMemory
from tracer.engine.recording.system_calls import BY_NUMBER
from tracer.libbpf import BpfObject

PROGRAM = "system_call_ended"
BUCKETS = layout.CALL_BUCKETS  # the places from which calls are made are hashed into so many
# What any system call pays for the tracepoint, in the target and in another process, by
# scripts/bench/kinds.py.
_CALL_NANOSECONDS, OTHER_CALL_NANOSECONDS = 80, 60
_FIRST_SAMPLE_NANOSECONDS = 1000  # a guess, which counts as one sample


def _limit(seconds: float) -> int:
    return NO_LIMIT if seconds == math.inf else int(seconds * 1e9)


class Change(NamedTuple):
    """What one system call did to a range of addresses, or of descriptors."""

    start: int
    size: int
    at: float
    is_mapping: bool
    acquires: bool  # or else it releases, and the fields below mean nothing
    may_replace: bool  # what was there
    site: int
    weight: int
    bucket: int

    @classmethod
    def from_row(cls, row: tuple[int, ...], site: int) -> Change:
        _, start, size, nanoseconds, bucket, shift, flags = row
        return cls(
            start,
            size,
            nanoseconds / 1e9,
            bool(flags & layout.CHANGE_MAPPING),
            bool(flags & layout.CHANGE_ACQUIRES),
            bool(flags & layout.CHANGE_REPLACES),
            site,
            1 << shift,
            bucket,
        )


class Progress(NamedTuple):
    """Of the time since it was last attached."""

    first_call_at: float | None
    last_change_at: float
    ran_out_at: float | None  # of time or allowance; since then it reports only releases


class SystemCallProbe:
    def __init__(self, bpf: BpfObject, shared: SharedMemory, refusal: str | None) -> None:
        self.refusal = refusal  # why the kernel did not load the program
        self._bpf, self._shared = bpf, shared
        shared.watch["call_nanoseconds"] = _CALL_NANOSECONDS
        shared.watch["other_call_nanoseconds"] = OTHER_CALL_NANOSECONDS
        for number, call in BY_NUMBER.items():
            shared.watch["effects"][number] = layout.EFFECTS.index(call.effect)

    @property
    def spent_seconds(self) -> float:
        """Of the target's CPU time, ever."""
        return int(self._shared.tallies["system_calls"]["hits"]) / 1e9

    @property
    def seconds_of_others(self) -> float:
        """What the host's other processes have paid, in the stretches where it slowed them noticeably."""
        return int(self._shared.watch["others"]["hits"]) / 1e9

    @property
    def sample_seconds(self) -> float:
        """What it has taken on average to record one acquisition with its stack."""
        watch = self._shared.watch
        return (
            (int(watch["sample_nanoseconds"]) + _FIRST_SAMPLE_NANOSECONDS) / (int(watch["samples"]) + 1) / 1e9
        )

    @property
    def dropped(self) -> int:
        """Changes for which the ring had no room."""
        return int(self._shared.watch["dropped"])

    def progress(self) -> Progress:
        watch = self._shared.watch
        first, last, ran_out = (
            int(watch[at]) / 1e9 for at in ("first_call_at", "last_change_at", "spent_at")
        )
        return Progress(first or None, last, ran_out or None)

    def attach(self) -> Guard:
        watch = self._shared.watch
        watch["deadline"], watch["first_call_at"], watch["spent_at"] = NO_LIMIT, 0, 0
        return Guard(self._bpf, [Probe(PROGRAM, "sys_exit", kind="tracepoint")], ANY_PROCESS, "system_calls")

    def limit_spending(self, seconds: float) -> None:
        """It runs out, and its guard takes it away, when `spent_seconds` passes this."""
        self._shared.tallies["system_calls"]["limit"] = _limit(seconds)

    def limit_others(self, seconds: float) -> None:
        """The same for `seconds_of_others`."""
        self._shared.watch["others"]["limit"] = _limit(seconds)

    def run_out_at(self, deadline: float) -> None:
        self._shared.watch["deadline"] = int(deadline * 1e9)

    def report_only_releases(self) -> None:
        self._shared.watch["spent_at"] = 1

    def thin(self, calls_a_sample: NDArray[np.float64]) -> None:
        """For each bucket. It is rounded up to a power of two."""
        self._shared.watch["shifts"] = np.ceil(np.log2(np.maximum(calls_a_sample, 1)))
        self._shared.watch["deaths"] = 0  # by which the program has thinned them meanwhile
