"""Probes the allocator's own functions. Exact, and slow on a busy target."""

from __future__ import annotations

from collections.abc import Iterable

from tracer.blind_spots import BlindSpot, gate, tracing
from tracer.engine.base import GATE_PROGRAMS, Engine, EngineStopped
from tracer.engine.exports import Exports, is_operator
from tracer.engine.guard import Guard, Probe
from tracer.engine.image import gate_image
from tracer.engine.recording.recorder import Capacity
from tracer.engine.uprobes.return_probes import check_return_probes
from tracer.engine.x86 import cheap_probe_offset
from tracer.errors import EngineUnavailable, MalformedFile
from tracer.target.elf import Elf
from tracer.target.loader import entry_module
from tracer.target.modules import Module
from tracer.target.symbol_table import Symbol

_HOTTEST = ("realloc", "calloc", "malloc", "free")
_OWN_OPERATORS = ("mallocx", "tc_malloc", "mi_malloc")  # allocators whose new does not call malloc
_MEM_REMEDY = "`leaktop mem` works on any process."

_File = tuple[str, int, Elf]  # device, inode and contents: an overwritten file needs its probes elsewhere


def allocator_functions(exports: Exports, program: Module | None) -> dict[str, Symbol]:
    """Empty unless the module has an allocator that can be probed."""
    defined = exports.defined if exports.module is program else exports.dynamic
    is_loader = "_dl_debug_state" in exports.dynamic and exports.family != "musl"
    return defined if not is_loader and any(name.endswith("malloc") for name in defined) else {}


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

    def start(self) -> None:
        check_return_probes(self.process)
        self._program = entry_module(self.process, self.modules)
        self._guards: dict[_File, Guard] = {}
        self._probed: set[_File] = set()
        self._spots: dict[BlindSpot, None] = {}
        self._thread = self.process.live_thread()
        self._undo.callback(self._remove_probes)
        self._set_limit()
        self._probe(self.modules.loaded)
        if not self._guards:
            obstacles = [spot for spot in self._spots if spot.code == tracing.ALLOCATOR_NOT_PROBED.code]
            if not obstacles and self.modules.unreadable:  # the allocator may be in one of them
                raise EngineUnavailable(" ".join(self.modules.unreadable.values()), _MEM_REMEDY)
            raise EngineUnavailable(obstacles[0].sentence, _MEM_REMEDY) if obstacles else NoAllocator

    def _remove_probes(self) -> None:
        for guard in self._guards.values():
            guard.release()
        while self._guards:
            self._guards.popitem()[1].close()
        self._probed.clear()

    def _probes_in(self, exports: Exports) -> list[Probe]:
        module, shapes = exports.module, gate_image().shapes
        defined = allocator_functions(exports, self._program)
        if not module.code.inode or not defined:
            return []
        # A return probe on a function that throws ends the target, so new is seen by the malloc beneath it.
        throwing = {
            symbol.address for name, symbol in defined.items() if shapes.get(name, "").startswith("NEW")
        }
        own_operators = any(name in defined for name in _OWN_OPERATORS)
        if throwing and own_operators:
            self._spots[tracing.OPERATOR_NEW_NOT_PROBED(module=module.name)] = None
        probes: dict[int, list[Probe]] = {}
        for name in sorted(defined, key=lambda name: _HOTTEST.index(name) if name in _HOTTEST else -1):
            shape, symbol = shapes.get(name, "OPEN"), defined[name]
            unwanted = shape == "OPEN" or symbol.address in throwing or not exports.can_trace(name)
            if unwanted or (is_operator(name) and not own_operators):
                continue
            offset = cheap_probe_offset(module.elf, symbol.address)
            path = self.modules.probe_path(module, symbol.address)
            probes.pop(offset, None)  # an alias
            probes[offset] = [Probe(f"enter_{shape.lower()}", path, offset)]
            if shape != "FREE":
                probes[offset].insert(0, Probe("leave", path, offset, "return"))
        found = [probe for pair in probes.values() for probe in pair]
        # A block must never be recorded before its free could be.
        return sorted(found, key=lambda probe: probe.program != "enter_free")

    def _probe(self, modules: Iterable[Module]) -> None:
        """Probes the allocators among these modules. A probe holds its file, so those of any others go."""
        by_file = {
            (module.code.device, module.code.inode, module.elf): module for module in modules if module.whole
        }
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
