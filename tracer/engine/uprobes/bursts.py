"""Finds the stacks of what grows on an allocator that is linked in.

Such an allocator is called directly, so the gate has no slot to take, and probes on every call cost too much.
Scans still say what grows. Once they have, the allocator is probed for a few thousand calls at a time, as
often as the budget allows. The blocks that outlast a burst are offered to the next scan, which keeps those
that are lost or in an owner that grows.

No free is seen between bursts, and the leak may then take the address of a block that was only passing
through. So a block counts only if it was born early in its burst, and has been watched for twice as long
again.
"""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracer.blind_spots import BlindSpot, tracing
from tracer.engine.base import GATE_PROGRAMS, Engine
from tracer.engine.budget import Period
from tracer.engine.guard import Guard
from tracer.engine.image import gate_image
from tracer.engine.prices import ProbePrices
from tracer.engine.recording.recorder import Capacity, Recorder
from tracer.engine.recording.totals import Blocks
from tracer.engine.uprobes.engine import UprobeEngine
from tracer.engine.uprobes.probes import Functions, allocator_functions, misses_operator_new, probes_for
from tracer.engine.uprobes.return_probes import check_return_probes
from tracer.errors import LeaktopError, MalformedFile
from tracer.target.jemalloc import SLOW_PATH, has_jemalloc, jemalloc_functions
from tracer.target.loader import entry_module
from tracer.target.modules import Module

_log = logging.getLogger(__name__)

# Probe hits in a burst. An allocation and its free take three, so the fewest cover a request of some hundred
# blocks several times over. The most keep a burst to about a tenth of a second.
_FEWEST_HITS, _MOST_HITS = 4000, 32000
_LONGEST_SECONDS = 3.0  # a quiet target takes this long to say anything
_EARLY_SHARE = 1 / 3  # of a burst
_BURSTS_A_HUNT = 3  # at least, since one may catch only a side branch of the leak
_PLACING_SECONDS = 50e-6  # that placing and removing a probe holds the target up
_CAPACITY = Capacity(blocks=2 * _MOST_HITS, stacks=1 << 14)


class _Burst(NamedTuple):
    guard: Guard
    began: float
    cpu_seconds: float  # of the target, by then


class Bursts:
    """Beside any engine, for the allocators that this does not see."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._program = entry_module(engine.process, engine.modules)
        self._jemallocs: dict[Module, Functions | None] = {}  # None for a module that has none linked in
        self._recorder: Recorder | None = None  # a second one, as its blocks are no samples
        self._prices = ProbePrices()
        self._burst: _Burst | None = None
        self._guard: Guard | None = None  # the last, which may still be taking its probes away
        self._count = self._wanted = 0
        self._ended_at = 0.0
        self._obstacle: str | None = None

    def _jemalloc_in(self, module: Module) -> Functions | None:
        if module not in self._jemallocs:
            self._jemallocs[module] = None
            if module.whole and not self._engine.exports[module].only_allocates and has_jemalloc(module.elf):
                self._jemallocs[module] = []
                with contextlib.suppress(MalformedFile):
                    self._jemallocs[module] = jemalloc_functions(module.elf, gate_image().shapes)
        return self._jemallocs[module]

    def _unseen(self) -> dict[Module, Functions]:
        """The modules with an allocator whose calls the engine does not see, and what there is to probe."""
        engine, unseen = self._engine, {}
        for module in engine.modules.loaded:
            functions = self._jemalloc_in(module)
            if isinstance(engine, UprobeEngine):
                if engine.is_probing(module):
                    continue
                if engine.has_left and functions is None and module.whole:
                    functions = allocator_functions(engine.exports[module], self._program) or None
            if functions is not None:
                unseen[module] = functions
        return unseen

    def hunt(self, is_wanted: bool) -> None:
        """Whether scans see something grow whose stack is not known."""
        if is_wanted:
            self._wanted = self._count + _BURSTS_A_HUNT

    def watch(self, modules_changed: bool) -> None:
        """Cheap enough for ten times a second."""
        engine, burst = self._engine, self._burst
        if modules_changed:
            self._jemallocs = {
                each: known for each, known in self._jemallocs.items() if each in engine.modules.loaded
            }
            if self._recorder:
                self._recorder.publish_modules()
        is_last_one_scanned = engine.handover.scanned_at > self._ended_at
        if burst:
            if burst.guard.gave_up() or time.monotonic() > burst.began + _LONGEST_SECONDS:
                self._end(burst)
        elif self._count < self._wanted and not self._obstacle and is_last_one_scanned:
            try:
                self._begin()
            except LeaktopError as error:
                if not engine.process.alive():
                    raise engine.process.gone() from None
                _log.warning("no more bursts", exc_info=True)
                self._obstacle = str(error)

    def _begin(self) -> None:
        engine, budget = self._engine, self._engine.budget
        candidates = [each for each in self._unseen().items() if each[1] and each[0].code.inode]
        hits = min(max(int(budget.sampling.credit / self._prices.hit_seconds), _FEWEST_HITS), _MOST_HITS)
        if (
            not candidates
            or not budget.sampling.in_credit
            or budget.cap.left < hits * self._prices.hit_seconds
        ):
            return
        if not self._recorder:
            check_return_probes(engine.process)
            subject = engine.process, engine.modules, engine.exports
            self._recorder = Recorder(*subject, _CAPACITY, engine.recorder.sizes, GATE_PROGRAMS)
        # All are probed at once. A C library's malloc beside another is mostly idle, so it can come first.
        candidates.sort(key=lambda each: not engine.exports[each[0]].is_c_library)
        probes = [probe for each in candidates for probe in probes_for(engine.modules, *each)]
        if self._guard:
            self._guard.close()
        self._recorder.give_up_samples()  # any that a thread was just recording when the last burst ended
        self._recorder.allow_hits(hits)
        began, cpu_seconds = time.monotonic(), engine.process.cpu_seconds()
        self._guard = self._recorder.probe_allocator(probes, engine.process)
        self._burst = _Burst(self._guard, began, cpu_seconds)
        budget.sampling.spend(len(probes) * _PLACING_SECONDS)

    def _end(self, burst: _Burst) -> None:
        engine, recorder = self._engine, self._recorder
        assert recorder
        is_cut_short = bool(burst.guard.gave_up())
        burst.guard.release()
        self._burst, self._count, self._ended_at = None, self._count + 1, time.monotonic()
        period = Period(self._ended_at - burst.began, engine.process.cpu_seconds() - burst.cpu_seconds)
        counts = recorder.counts()
        engine.budget.sampling.spend(cost := self._prices.cost(period, counts))
        unwatched = self._ended_at - counts.last_hit if is_cut_short else 0
        blocks = _born_early(recorder.give_up_samples(), unwatched)
        own_sites, rows = np.unique(blocks.site, return_inverse=True)
        sites = np.array(
            [engine.recorder.site_of(recorder.stacks[site]) for site in own_sites.tolist()], np.int64
        )
        _log.info("a burst cost %.1f ms, and %d blocks outlasted it", 1000 * cost, len(rows))
        engine.handover.offer(blocks._replace(site=sites[rows]))

    def blind_spots(self, of_engine: Sequence[BlindSpot], is_scanned: bool) -> list[BlindSpot]:
        """The engine's, with what is to be said of each unseen allocator in place of what that says."""
        engine, unseen = self._engine, self._unseen()
        vague = {tracing.MODULE_NOT_TRACED(reason=engine.exports[module].problem) for module in unseen}
        spots = [spot for spot in of_engine if spot not in vague]
        cause = tracing.ALLOCATOR_LEFT_TO_SCANS if is_scanned else tracing.ALLOCATOR_UNWATCHED
        if isinstance(engine, UprobeEngine) and engine.has_left:
            # A C library's malloc is not worth a word beside a program's own.
            own = {module: each for module, each in unseen.items() if self._jemalloc_in(module) is not None}
            unseen = own or unseen or ({self._program: []} if self._program else {})
        return spots + [cause(module=module.name, **self._outlook(each)) for module, each in unseen.items()]

    def _outlook(self, functions: Functions) -> dict[str, str]:
        names = {name for name, _ in functions} - {SLOW_PATH}
        if not names:
            return {"stacks": tracing.NO_SYMBOL_TO_PROBE, "remedy": tracing.TRACE_WITH_SYMBOLS}
        if self._obstacle:
            return {
                "stacks": f"It cannot be probed for stacks. {self._obstacle}",
                "remedy": tracing.LINK_DYNAMICALLY,
            }
        if misses_operator_new(functions) and len(names) == len(dict(functions)):
            return {"stacks": tracing.NO_SLOW_PATH_TO_PROBE, "remedy": tracing.TRACE_WITH_SYMBOLS}
        return {"stacks": tracing.STACKS_FROM_BURSTS, "remedy": tracing.RAISE_THE_BUDGET}

    def close(self) -> None:
        self._burst = None
        if self._guard:
            self._guard.close()
        if self._recorder:
            self._recorder.close()


def _born_early(blocks: Blocks, seconds_since_end: float) -> Blocks:
    watched = blocks.age - seconds_since_end
    return blocks.only(watched >= (1 - _EARLY_SHARE) * watched.max(initial=0))
