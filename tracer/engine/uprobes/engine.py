"""Probes the allocator's own functions. Exact, and slow on a busy target.

Where scans can answer in its place, it does not give up on such a target, nor on one with nothing to probe.
It leaves, and stays attached with no probes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tracer.blind_spots import BlindSpot, gate, tracing
from tracer.engine.base import GATE_PROGRAMS, Engine, EngineStopped, Subject
from tracer.engine.exports import Exports
from tracer.engine.guard import Guard, Probe
from tracer.engine.recording.recorder import Capacity
from tracer.engine.recording.totals import Quarry, Totals
from tracer.engine.uprobes.probes import allocator_functions, misses_operator_new, probes_for
from tracer.engine.uprobes.return_probes import check_return_probes
from tracer.errors import EngineUnavailable, MalformedFile
from tracer.target.elf import Elf
from tracer.target.loader import entry_module
from tracer.target.modules import Module

_MEM_REMEDY = "`leaktop mem` works on any process."

_File = tuple[str, int, Elf]  # device, inode and contents: an overwritten file needs its probes elsewhere


def _file_of(module: Module) -> _File:
    return module.code.device, module.code.inode, module.elf


class NoAllocator(EngineUnavailable):
    def __init__(self) -> None:
        super().__init__(
            "No malloc was found in the target: it is stripped and statically linked, "
            "or has another allocator.",
            "If it is stripped, trace a build that has its symbol table. A language with a heap of its own, "
            "such as Go, needs its own profiler. " + _MEM_REMEDY,
        )


class UprobeEngine(Engine):
    name = "uprobe"
    capacity = Capacity(blocks=1 << 20, stacks=1 << 17)
    unused_programs = GATE_PROGRAMS

    def __init__(
        self,
        subject: Subject,
        budget_percent: float | None,
        sizes: tuple[int, int],
        scans_can_answer: Callable[[], bool] = lambda: False,
    ) -> None:
        super().__init__(subject, budget_percent, sizes)
        self._scans_can_answer = scans_can_answer
        self.has_left = False

    def start(self) -> None:
        self._program = entry_module(self.process, self.modules)
        self._guards: dict[_File, Guard] = {}
        self._probed: set[_File] = set()
        self._spots: dict[BlindSpot, None] = {}
        self._thread = self.process.live_thread()
        self._undo.callback(self._remove_probes)
        self._set_limit()
        try:
            check_return_probes(self.process)
            self._probe(self.modules.loaded)
            if not self._guards:
                raise self._why_no_probes()
        except EngineUnavailable:
            if not self._leave("Its allocator cannot be probed"):
                raise

    def _why_no_probes(self) -> EngineUnavailable:
        if obstacles := [spot for spot in self._spots if spot.code == tracing.ALLOCATOR_NOT_PROBED.code]:
            return EngineUnavailable(obstacles[0].sentence, _MEM_REMEDY)
        if self.modules.unreadable:  # the allocator may be in one of them
            return EngineUnavailable(" ".join(self.modules.unreadable.values()), _MEM_REMEDY)
        return NoAllocator()

    def _leave(self, reason: str) -> bool:
        """Says whether it could."""
        if not self._scans_can_answer():
            return False
        self._remove_probes()
        self.handover.take(self.recorder.give_up_samples)
        self.has_left, self._spots = True, {}
        self.notices.append(f"{reason}, so scans will say what grows.")
        return True

    def is_probing(self, module: Module) -> bool:
        return _file_of(module) in self._guards

    def hunt(self, quarry: Quarry | None, something_grows: bool) -> None:
        """What grows with no stack may come from operator new, which only bursts can sample."""
        if (
            quarry
            and self._guards
            and any(spot.code == tracing.OPERATOR_NEW_NOT_PROBED.code for spot in self._spots)
        ):
            self._leave("Its operator new cannot be probed")

    def totals(self) -> Totals:
        totals = super().totals()
        return self.handover.added_to(totals._replace(exact=totals.exact & (not self.has_left)))

    def _remove_probes(self) -> None:
        for guard in self._guards.values():
            guard.release()
        while self._guards:
            self._guards.popitem()[1].close()
        self._probed.clear()

    def _probes_in(self, exports: Exports) -> list[Probe]:
        module, functions = exports.module, allocator_functions(exports, self._program)
        if not module.code.inode:
            return []
        if misses_operator_new(functions):
            self._spots[tracing.OPERATOR_NEW_NOT_PROBED(module=module.name)] = None
        return probes_for(self.modules, module, functions)

    def _probe(self, modules: Iterable[Module]) -> None:
        """Probes the allocators among these modules. A probe holds its file, so those of any others go."""
        by_file = {_file_of(module): module for module in modules if module.whole}
        for file in self._probed - by_file.keys():
            self._probed.remove(file)
            if guard := self._guards.pop(file, None):
                guard.release()
        for file, module in by_file.items():
            if file in self._probed:
                continue
            self._probed.add(file)
            try:
                if probes := self._probes_in(self.exports[module]):
                    self._guards[file] = self.recorder.probe_allocator(probes, self.process)
            except MalformedFile as error:
                self._spots[tracing.ALLOCATOR_NOT_PROBED(reason=error)] = None

    def _follow_modules(self, changed: bool) -> None:
        if self.has_left:
            return
        # The kernel knows the target by one of its threads, and falls silent when that one exits.
        if not self.process.thread_alive(self._thread):
            self._thread = self.process.live_thread()
            self._remove_probes()
            self._spots[tracing.PROBES_INTERRUPTED()] = None
            changed = True
        if changed:
            try:
                self._probe(self.modules.loaded)
            except EngineUnavailable as error:
                raise EngineStopped(str(error)) if self.process.alive() else self.process.gone() from None
        self._check_guards()

    def _check_guards(self) -> None:
        for guard in self._guards.values():
            if (reason := guard.gave_up()) == "spent":
                if self._leave("It allocates too often to probe every call"):
                    return
                raise EngineStopped(
                    "The target allocates too often for the uprobe engine to keep within the budget.",
                    "Raise --budget, or give --engine uprobe to accept the full cost.",
                )
            if reason:
                who = (
                    "leaktop was suspended"
                    if reason == "suspended"
                    else "The helper that held them was killed"
                )
                raise EngineStopped(
                    f"{who}, so the probes were removed and recording ended.", "Attach again."
                )

    def _set_limit(self) -> None:
        account = self.budget.sampling
        hits = int(max(account.credit, 0) / self._probe_prices.hit_seconds)
        self.recorder.allow_hits(hits if account.is_limited else None)

    def steer(self) -> None:
        self._check_guards()
        with self.budget.settling() as period:
            self.budget.sampling.spend(self._probe_prices.cost(period, self.recorder.counts()))
        self._set_limit()

    def blind_spots(self) -> list[BlindSpot]:
        return (
            super().blind_spots() + list(self._spots) + [gate.OBJECTS_NEED_THE_GATE()] * self._objects_wanted
        )
