"""Looks for calls that reach malloc without passing the gate, with a uprobe that lasts a few hundred hits."""

from __future__ import annotations

import time
from collections.abc import Sequence

from tracer.blind_spots import BlindSpot
from tracer.blind_spots import gate as causes
from tracer.engine import layout
from tracer.engine.exports import Exports
from tracer.engine.guard import Guard, Probe
from tracer.engine.recording.recorder import Recorder
from tracer.engine.x86 import cheap_probe_offset
from tracer.errors import EngineUnavailable, MalformedFile
from tracer.target.modules import Module, Modules
from tracer.target.process import Process

_HITS = 200
_SOONEST_SECONDS = 30
_EVERY_SECONDS = 300  # for so many hits; a target that is quieter still is watched throughout
_BUSY_CALLS = 50_000  # through the gate in a second, at which its being watchful begins to cost


class Audit:
    def __init__(self, process: Process, modules: Modules, recorder: Recorder) -> None:
        self.wants_watchful_gate = False  # so that every call through the gate comes from the gate's code
        self._process, self._modules, self._recorder = process, modules, recorder
        self._guard: Guard | None = None
        self._closing: list[Guard] = []
        self._began = self._next = time.monotonic()
        self._hits = self._bypassed = 0
        self._loaded_before: Sequence[Module] = ()
        self._lasting: BlindSpot | None = None
        self._passing: BlindSpot | None = None  # about calls that a library made before it was patched

    def blind_spots(self) -> list[BlindSpot]:
        passing = self._passing
        if visitors := sorted({module.name for module in self._modules.visitors if module.whole}):
            passing = causes.LIBRARY_CAME_AND_WENT(module=visitors[0])
        elif not passing and (late := sorted(module.name for module in self._modules.late if module.whole)):
            passing = causes.LIBRARY_LOADED_LATE(module=late[0])
        return [spot for spot in (self._lasting, passing) if spot]

    def step(self, allocator: Exports, innocent: Sequence[tuple[int, int]], call_rate: float) -> int:
        """Takes the gate's calls a second. Gives the hits, which the target has paid for."""
        hits = int(self._recorder.tallies["audit"]["hits"])
        fresh, self._hits = hits - self._hits, hits
        # On a busy host the probe goes late, so what it took beyond its allowance puts the next one off.
        self._next += fresh * _EVERY_SECONDS / _HITS
        if self._guard:
            self._judge()
            if busy := call_rate > _BUSY_CALLS:  # with calloc, say, which never uses up the hits
                self._next = max(self._next, self._began + _EVERY_SECONDS)
            if busy or self._guard.gave_up() or time.monotonic() > self._began + _EVERY_SECONDS:
                self._finish()
        elif self.wants_watchful_gate:  # since the last step, so no thread is still on its way past
            self._begin(allocator, innocent)
        elif time.monotonic() > self._next:
            self.close()
            self.wants_watchful_gate = True
        return fresh

    def _begin(self, allocator: Exports, innocent: Sequence[tuple[int, int]]) -> None:
        recorder, module = self._recorder, allocator.module
        recorder.settings["allocator"][0, : len(innocent)] = innocent[: layout.INNER_RANGES]
        recorder.tallies["audit"] = (0, _HITS)
        recorder.tallies["bypassed"] = 0
        self._began, self._hits, self._bypassed = time.monotonic(), 0, 0
        self._loaded_before = self._modules.loaded
        self._next = self._began + _SOONEST_SECONDS
        try:
            malloc = allocator.dynamic["malloc"].address
            path = self._modules.probe_path(module, malloc)
            probe = Probe("audit_call", path, cheap_probe_offset(module.elf, malloc))
            self._guard = Guard(recorder.bpf, [probe], self._process.live_thread(), "audit")
        except (EngineUnavailable, MalformedFile) as error:
            self._lasting = causes.SPOT_CHECK_FAILED(reason=error)
            self._finish()

    def _judge(self) -> None:
        tallies = self._recorder.tallies
        bypassed = int(tallies["bypassed"])
        if bypassed == self._bypassed:
            return
        self._bypassed, caller = bypassed, int(tallies["bypasser"]) - 1
        module = self._modules.at(caller)
        if module and module in self._loaded_before:
            self._lasting = causes.GATE_BYPASSED(
                count=bypassed,
                calls=int(tallies["audit"]["hits"]),
                caller=f"{module.name}+{caller - module.bias:#x}",
            )
        elif module:
            self._passing = causes.LIBRARY_LOADED_LATE(module=module.name)
        else:
            self._passing = causes.GATE_BYPASSED_BY_UNKNOWN_CODE()

    def _finish(self) -> None:
        if self._guard:
            self._guard.release()
            self._closing.append(self._guard)
        self._guard, self.wants_watchful_gate = None, False

    def close(self) -> None:
        if self._guard:
            self._finish()
        while self._closing:
            self._closing.pop().close()
