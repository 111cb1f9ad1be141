"""What the two engines have in common."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from tracer.blind_spots import BlindSpot, tracing
from tracer.engine.budget import Budget
from tracer.engine.exports import ExportsCache
from tracer.engine.handover import Handover
from tracer.engine.prices import ProbePrices
from tracer.engine.recording.recorder import Capacity, Recorder
from tracer.engine.recording.totals import Quarry, Totals
from tracer.engine.room import Needs, Room
from tracer.errors import EngineUnavailable, LeaktopError
from tracer.model import Cost
from tracer.target.modules import Modules
from tracer.target.process import Process

STEER_SECONDS = 1.0
ALL_SIZES = (0, (1 << 64) - 1)
GATE_PROGRAMS = ("gate_allocated", "gate_released", "audit_call", "timer_expired")
ALLOCATOR_PROGRAMS = (
    *("enter_malloc", "enter_calloc", "enter_memalign", "enter_posix_memalign"),
    *("enter_realloc", "enter_reallocarray", "enter_free", "leave"),
)


class EngineStopped(LeaktopError):
    """Recording has ended early. What was recorded until shortly before still holds."""


class Subject(NamedTuple):
    process: Process
    modules: Modules
    exports: ExportsCache


class Engine(abc.ABC):
    """`start` may fail at any point; `close` then undoes however much of it was done."""

    name: ClassVar[str]
    capacity: ClassVar[Capacity]
    needs: ClassVar[Needs] = Needs(own_bytes=150 << 20)  # with the tables that uprobes fill
    unused_programs: ClassVar[tuple[str, ...]]

    def __init__(self, subject: Subject, budget_percent: float | None, sizes: tuple[int, int]) -> None:
        self.process, self.modules, self.exports = subject
        self.pause_seconds = 0.0  # the longest that the target was held
        self.notices: list[str] = []  # for the user, who takes them away
        self.steer_seconds = STEER_SECONDS  # until the next steer, as its user plans
        self._objects_wanted = False
        self._room = Room(self.process, self.needs)
        if shortage := self._room.before_attach(len(self.modules.loaded)):
            raise EngineUnavailable(*shortage)
        self._undo = contextlib.ExitStack()
        self.recorder = Recorder(*subject, self.capacity, sizes, self.unused_programs)
        self._undo.callback(self.recorder.close)
        self.handover = Handover(self.recorder.blocks)
        self.budget = Budget(self.process, budget_percent)
        self._probe_prices = ProbePrices()
        self._undo.enter_context(self._room.first_for_the_oom_killer())

    @abc.abstractmethod
    def start(self) -> None: ...

    @abc.abstractmethod
    def steer(self) -> None:
        """Keep within the budget. To be called every `steer_seconds`, and whenever it is urgent."""

    def trace_objects(self) -> None:
        """From now on, also sample Python's small objects, as sites of kind `object`.

        That costs the target part of its budget, so it is for when a scan has shown that Python's heap grows.
        Calling it again changes nothing. If it cannot be done, a blind spot says why.
        """
        self._objects_wanted = True

    def is_urgent(self) -> bool:
        return False

    @abc.abstractmethod
    def _follow_modules(self, changed: bool) -> None: ...

    def watch(self) -> bool:
        """Take in new stacks, and say whether libraries came or went. Cheap enough for ten times a second."""
        if shortage := self._room.during_trace():
            raise EngineStopped(f"{shortage.sentence} leaktop left, to give that back.", shortage.remedy)
        if changed := self.modules.follow():
            self.recorder.publish_modules()
        self.recorder.collect_stacks()
        self._follow_modules(changed)
        return changed

    def totals(self) -> Totals:
        return self.recorder.totals(None)

    def cost(self) -> Cost | None:
        return self.budget.cost()

    def awaits_a_scan(self, last_began_at: float) -> bool:
        """Whether it may soon have to give up samples that no scan has seen."""
        return False

    def needs_early_warning(self) -> bool:
        """Whether it cannot afford to wait for a verdict before it hunts."""
        return False

    def hunt(self, quarry: Quarry | None, something_grows: bool) -> None:  # noqa: B027
        """Until the next call. An engine that records every call has nothing to hunt for."""

    def makers(self) -> Mapping[int, Sequence[int]]:
        """For the usable sizes that a hunt has searched thoroughly, all the sites that make such blocks."""
        return {}

    def heaviest_sample(self) -> tuple[int, int]:
        """The weight and size of the sample that now stands for the most bytes."""
        return 1, 0

    def blind_spots(self) -> list[BlindSpot]:
        damaged = (exports.problem for exports in self.exports.values() if exports.problem)
        return self.recorder.blind_spots() + [
            tracing.MODULE_NOT_TRACED(reason=problem) for problem in damaged
        ]

    def close(self) -> None:
        self._undo.close()
