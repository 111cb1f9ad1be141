"""The recorder's small maps, which BPF and Python both read and write. Only this package sees them."""

from __future__ import annotations

import statistics
from typing import NamedTuple

from tracer.engine import layout
from tracer.libbpf import BpfObject

NO_LIMIT = (1 << 64) - 1  # for an allowance or a deadline


class Counts(NamedTuple):
    """What the recorder has counted since it was loaded."""

    hits: int = 0  # of the probes that record blocks
    recorder_seconds: float = 0.0  # spent in their programs
    trap_seconds: float | None = None  # what it lately took to get there and back
    live_samples: int = 0
    missed_frees: int = 0
    ticks: int = 0  # timers that interrupted the target
    ticks_in_gate: int = 0
    last_hit: float = 0.0  # by time.monotonic()


class SharedMemory:
    def __init__(self, bpf: BpfObject) -> None:
        self.settings = bpf.view("settings", layout.SETTINGS)
        self.tallies = bpf.view("tallies", layout.TALLIES)[0]
        self.watch = bpf.view("watches", layout.WATCH)[0]

    def let_go(self) -> None:
        """Keep copies of the last values, since a view would keep the kernel's maps alive."""
        self.settings, self.tallies, self.watch = self.settings.copy(), self.tallies.copy(), self.watch.copy()

    def counts(self) -> Counts:
        tallies = self.tallies
        traps = [nanoseconds / 1e9 for nanoseconds in tallies["trap_nanoseconds"].tolist() if nanoseconds]
        return Counts(
            hits=int(tallies["recording"]["hits"]),
            recorder_seconds=int(tallies["probe_nanoseconds"]) / 1e9,
            trap_seconds=statistics.median_low(traps) if traps else None,
            live_samples=int(tallies["live_samples"]),
            missed_frees=int(tallies["missed_frees"]),
            ticks=int(tallies["ticks"]),
            ticks_in_gate=int(tallies["ticks_in_gate"]),
            last_hit=int(tallies["last_return"]) / 1e9,
        )
