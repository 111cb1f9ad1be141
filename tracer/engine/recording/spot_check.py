"""The recorder's part in a spot check: it counts the calls to the real malloc, and notes who made them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tracer.engine import layout
from tracer.engine.guard import Guard, Probe
from tracer.engine.recording.shared import SharedMemory
from tracer.libbpf import BpfObject
from tracer.target.process import Process


class Calls(NamedTuple):
    """Since the check began."""

    seen: int
    bypassed: int  # came from none of the expected callers
    last_bypasser: int  # an address inside that call's instruction


class SpotCheck:
    def __init__(self, bpf: BpfObject, shared: SharedMemory) -> None:
        self._bpf, self._shared = bpf, shared

    def begin(
        self, path: str, offset: int, process: Process, expected: Sequence[tuple[int, int]], most_calls: int
    ) -> Guard:
        """Probe malloc at this place of its file. `expected` callers are ranges, by start and size."""
        self._shared.settings["allocator"][0, : len(expected)] = expected[: layout.INNER_RANGES]
        self._shared.tallies["audit"] = (0, most_calls)
        self._shared.tallies["bypassed"] = 0
        return Guard(self._bpf, [Probe("audit_call", path, offset)], process, "audit")

    def calls(self) -> Calls:
        tallies = self._shared.tallies
        return Calls(int(tallies["audit"]["hits"]), int(tallies["bypassed"]), int(tallies["bypasser"]) - 1)
