"""Looks for calls that reach malloc without passing the gate, with a uprobe that lasts a few hundred hits."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

from tracer.blind_spots import BlindSpot
from tracer.blind_spots import gate as causes
from tracer.engine.budget import Account
from tracer.engine.exports import Exports
from tracer.engine.guard import Guard
from tracer.engine.recording.spot_check import SpotCheck
from tracer.engine.x86 import cheap_probe_offset
from tracer.errors import EngineUnavailable, MalformedFile
from tracer.target.modules import Module, Modules
from tracer.target.process import Process

_HITS = 200  # of one check: they cost about a millisecond, and show a bypass of one call in fifty
_EVERY_SECONDS = 300  # for so many hits; a target that is quieter still is watched throughout
# But the probe's guard takes 0.4% of a core, so where nothing grows a check ends after this long.
_BRIEF_SECONDS = 10
_BUSY_CALLS = 50_000  # through the gate in a second, at which its being watchful begins to cost


class Audit:
    def __init__(self, process: Process, modules: Modules, check: SpotCheck, account: Account) -> None:
        self.wants_watchful_gate = False  # so that every call through the gate comes from the gate's code
        self._process, self._modules, self._check, self._account = process, modules, check, account
        self._guard: Guard | None = None
        self._closing: list[Guard] = []
        self._began = -math.inf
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

    def hurry(self) -> None:
        """Check again as soon as the account allows, since something is being lost unseen."""
        if not self._guard:
            self._began = -math.inf

    def step(
        self,
        allocator: Exports,
        expected: Sequence[tuple[int, int]],
        call_rate: float,
        may_begin: bool,
        may_last: bool,
    ) -> int:
        """Takes the gate's calls a second. Gives the hits, which the target has paid for."""
        hits = self._check.calls().seen
        fresh, self._hits = hits - self._hits, hits
        is_due = time.monotonic() > self._began + _EVERY_SECONDS
        if self._guard:
            self._judge()
            is_busy = call_rate > _BUSY_CALLS  # with calloc, say, which never uses up the hits
            is_over = is_due if may_last else time.monotonic() > self._began + _BRIEF_SECONDS
            if is_busy or is_over or self._guard.gave_up():
                self._finish()
        elif self.wants_watchful_gate:  # since the last step, so no thread is still on its way past
            self._begin(allocator, expected)
        elif is_due and may_begin and self._account.in_credit:  # a probe that goes late runs up a debt
            self.close()
            self.wants_watchful_gate = True
        return fresh

    def _begin(self, allocator: Exports, expected: Sequence[tuple[int, int]]) -> None:
        module = allocator.module
        self._began, self._hits, self._bypassed = time.monotonic(), 0, 0
        self._loaded_before = self._modules.loaded
        try:
            malloc = allocator.dynamic["malloc"].address
            path = self._modules.probe_path(module, malloc)
            offset = cheap_probe_offset(module.elf, malloc)
            self._guard = self._check.begin(path, offset, self._process, expected, _HITS)
        except (EngineUnavailable, MalformedFile) as error:
            self._lasting = causes.SPOT_CHECK_FAILED(reason=error)
            self._finish()

    def _judge(self) -> None:
        seen, bypassed, caller = self._check.calls()
        if bypassed == self._bypassed:
            return
        self._bypassed = bypassed
        module = self._modules.at(caller)
        if module and module in self._loaded_before:
            self._lasting = causes.GATE_BYPASSED(
                count=bypassed,
                calls=seen,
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
        self._finish()
        while self._closing:
            self._closing.pop().close()
