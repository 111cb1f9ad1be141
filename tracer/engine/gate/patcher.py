"""Puts the gate into the target and keeps the slots pointing at it, as libraries come and go."""

from __future__ import annotations

import logging
import struct
import time
from collections.abc import Iterable

from tracer.blind_spots import BlindSpot
from tracer.blind_spots import gate as causes
from tracer.engine import layout
from tracer.engine.base import Subject
from tracer.engine.exports import ExportsCache
from tracer.engine.gate.detach import NotDetached, detach_gate, restore_slots
from tracer.engine.gate.hooks import Hooks
from tracer.engine.gate.mapping import find_tables, is_current, map_gate, map_tables, whole_gates
from tracer.engine.gate.slots import Slot
from tracer.engine.gate.survey import Survey, Surveyor
from tracer.engine.gate.tables import Tables
from tracer.engine.image import gate_image
from tracer.errors import EngineUnavailable
from tracer.pace import Pace
from tracer.target.loader import require_link_map
from tracer.target.maps import GATE_BYTES, Mapping
from tracer.target.modules import Modules
from tracer.target.process import Process
from tracer.target.ptrace import CannotStop, Edit, write_words

_log = logging.getLogger(__name__)

# A thread that was binding a lazy slot during a patch overwrites it afterwards, so the slots are surveyed
# again: soon after each patch, and from then on at a pace.
_SURVEY_SHARE = 0.0002  # of a core
_SOONEST_SURVEY_SECONDS, _LATEST_SURVEY_SECONDS = 2.0, 20.0
_EAGER_SECONDS = 2.0  # for so long after a load, slots that are not ready are looked at on every occasion
_RETRY_SECONDS = 5.0  # after a stop has failed


def _names(slots: Iterable[Slot]) -> set[str]:
    return {slot.owner.module.name for slot in slots}


class Patcher:
    def __init__(self, process: Process, modules: Modules, exports: ExportsCache) -> None:
        process.require_memory()
        self.subject = Subject(process, modules, exports)
        self.pause_seconds = 0.0
        self._failure: str | None = None  # why a repatch last failed
        self._is_behind = False  # no repatch has succeeded since
        self._is_out = False  # the slots are to keep their old values for now
        self._survey = Survey()  # the latest
        self._bound_late: set[str] = set()  # modules with a slot that was left until the loader bound it
        self._surveying = Pace(_SURVEY_SHARE, _SOONEST_SURVEY_SECONDS, _LATEST_SURVEY_SECONDS)
        self._eager_until = self._retry_at = 0.0
        self._link_map = require_link_map(process, modules)
        self.hooks = Hooks([exports[module] for module in self._link_map.modules])
        self.gate = self._find_or_map()
        self.tables: Tables | None = None
        self._surveyor = Surveyor(process, exports, self.gate.start)

    @property
    def waiting(self) -> bool:
        return time.monotonic() < self._eager_until

    @property
    def wants_repatch(self) -> bool:
        return (self.waiting or self._surveying.due) and time.monotonic() >= self._retry_at

    @property
    def loader_state(self) -> int:
        """The address of the word that is 0 while no library is being loaded or unloaded."""
        return self._link_map.state_address

    def note_new_modules(self) -> None:
        self._surveying.hurry()
        if not self.waiting:
            self._eager_until = time.monotonic() + _EAGER_SECONDS

    def _find_or_map(self) -> Mapping:
        """A gate of this version with nothing behind it. What a killed leaktop or a parent left is undone."""
        process = self.subject.process
        gates = whole_gates(process)
        current = [gate for gate in gates if is_current(process, gate)]
        if len(gates) > len(current) or (gates and find_tables(process)):
            try:
                self.pause_seconds = detach_gate(self.subject).pause_seconds
            except NotDetached as error:
                raise EngineUnavailable(str(error), error.remedy) from None
        mappings = process.maps() if current else []
        for gate in current:
            behind = range(gate.start + layout.GATE_TABLES_OFFSET, gate.start + GATE_BYTES)
            if not any(each.start < behind.stop and behind.start < each.end for each in mappings):
                return gate
        address, pause = map_gate(process, gate_image().code, self._link_map.modules)
        self.pause_seconds = max(self.pause_seconds, pause)
        for gate in whole_gates(process):
            if gate.start == address:
                return gate
        raise process.gone()

    def map_tables(self) -> Tables:
        """The gate may be on only while these are open. A detach undoes this, even if it has failed."""
        process = self.subject.process
        self.pause_seconds = max(
            self.pause_seconds, map_tables(process, self.gate.start, self._link_map.modules)
        )
        for mapping in find_tables(process):
            if mapping.start == self.gate.start + layout.GATE_TABLES_OFFSET:
                self.tables = Tables(process, mapping)
                return self.tables
        raise process.gone()

    def _configuration(self) -> list[Edit]:
        """The gate's own words that are out of date."""
        image, gate = gate_image(), self.gate.start
        config = struct.iter_unpack("<Q", self.hooks.config(gate))
        words = {image.offsets["config"] + 8 * index: word for index, (word,) in enumerate(config)}
        for function, hook in self.hooks.by_function.items():
            words |= image.words_to_reach(function, hook.real, gate)
        read_word = self.subject.process.read_word
        return [Edit(gate + at, None, word) for at, word in words.items() if read_word(gate + at) != word]

    def patch(self, may_stop: bool = True) -> float:
        """Gives the seconds for which the target was stopped, if it had to be."""
        process, modules, exports = self.subject
        with self._surveying.working():
            others = [exports[module] for module in modules.loaded if module not in self._link_map.modules]
            before, self._survey = self._survey, self._surveyor.survey(self._link_map, others, self.hooks)
        if self._is_out:
            self._eager_until = 0.0
            return 0
        edits = self._survey.edits
        edited = {edit.address for edit in edits}
        self._bound_late.update(_names(slot for slot in before.unbound if slot.address in edited))
        is_put_off = bool(edits) and not may_stop
        if is_put_off or self._survey.is_loading or self._survey.unbound or not self._link_map.consistent:
            self._surveying.hurry(within=_SOONEST_SURVEY_SECONDS)
        else:
            self._eager_until = 0.0
        if is_put_off and not self.waiting:
            raise EngineUnavailable("Another stop of the target would exceed the budget.")
        if not may_stop or (not (configuration := self._configuration()) and not edits):
            return 0
        if self.tables:
            self.tables.note(edits)
        _, pause = write_words(process, [*configuration, *edits], self._link_map.state_address)
        self.pause_seconds = max(self.pause_seconds, pause)
        self._surveying.hurry(within=_SOONEST_SURVEY_SECONDS)
        return pause

    def take_out(self) -> tuple[int, float]:
        """Gives the slots their old values, until `put_back`. Gives their number, and the pause."""
        self._is_out = True
        return restore_slots(self.subject, [self.gate], self.tables.journal if self.tables else {})

    def put_back(self) -> float:
        """Gives the pause. After a failure, some slots may lead to the gate."""
        self._is_out = False
        self._follow_link_map()
        return self.patch()

    def _follow_link_map(self) -> None:
        if (link_map := require_link_map(*self.subject[:2])).modules != self._link_map.modules:
            self.hooks = Hooks([self.subject.exports[module] for module in link_map.modules])
        self._link_map = link_map

    def repatch(self, may_stop: bool) -> float:
        """As `patch`, for the libraries that are loaded now. A failure becomes a blind spot."""
        try:
            self._follow_link_map()
            pause = self.patch(may_stop)
        except CannotStop as error:
            self._failure, self._is_behind = str(error), True
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            self._surveying.hurry()
        except EngineUnavailable as error:  # perhaps only because the loader's list was changing
            _log.info("the slots could not be patched: %s", error)
            if not self.waiting:  # a list does not change for as long as that
                self._failure, self._is_behind = str(error), True
                self._retry_at = time.monotonic() + _RETRY_SECONDS
        else:
            self._is_behind = self._is_behind and not may_stop and bool(self._survey.edits)
            return pause
        return 0

    def innocent_callers(self) -> list[tuple[int, int]]:
        """Code that calls the real malloc without that being a bypass."""
        loader = self._link_map.loader
        ranges = [(start, end - start) for start, end in loader.code_spans] if loader else []
        return [*ranges, (self.gate.start, layout.GATE_CODE_BYTES), *self.hooks.allocator_ranges]

    def blind_spots(self) -> list[BlindSpot]:
        _, modules, exports = self.subject
        allocator = self.hooks.allocator
        spots = []
        if self._failure:
            cause = causes.LIBRARY_NOT_PATCHED if self._is_behind else causes.LIBRARY_PATCHED_LATE
            spots.append(cause(reason=self._failure))
        if not allocator.library:
            spots.append(causes.ALLOCATOR_UNKNOWN(module=allocator.module.name))
        if not allocator.is_c_library and "strdup" in allocator.dynamic:
            spots.append(causes.ALLOCATOR_HAS_OWN_STRDUP(module=allocator.module.name))
        unlisted = [
            module.name
            for module in modules.loaded
            if module not in self._link_map.modules and exports[module].relocations and not self.waiting
        ]
        if names := sorted({*_names(self._survey.foreign), *unlisted}):
            spots.append(causes.GATE_BYPASSED_BY_LIBRARY(modules=", ".join(names)))
        if self._bound_late:
            spots.append(causes.SLOT_BOUND_LATE(modules=", ".join(sorted(self._bound_late))))
        for slot in self._survey.compared:
            spots.append(causes.SLOT_COMPARED(module=slot.owner.module.name, function=slot.function))
        return spots
