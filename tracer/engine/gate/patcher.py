"""Puts the gate into the target and keeps the slots pointing at it, as libraries come and go."""

from __future__ import annotations

import contextlib
import logging
import struct
import time

from tracer.blind_spots import BlindSpot
from tracer.blind_spots import gate as causes
from tracer.engine import layout
from tracer.engine.base import Subject
from tracer.engine.exports import ExportsCache
from tracer.engine.gate.detach import detach_gate, whole_gates
from tracer.engine.gate.hooks import Hooks
from tracer.engine.gate.mapping import map_gate
from tracer.engine.gate.slots import read_journal, survey, write_journal
from tracer.engine.image import gate_image
from tracer.errors import EngineUnavailable
from tracer.pace import Pace
from tracer.target.loader import LinkMap, read_link_map
from tracer.target.maps import Mapping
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


class Patcher:
    def __init__(self, process: Process, modules: Modules, exports: ExportsCache) -> None:
        process.require_memory()
        self.subject = Subject(process, modules, exports)
        self.pause_seconds = 0.0
        self._failure: str | None = None  # why a repatch last failed
        self._is_behind = False  # no repatch has succeeded since
        self._foreign: list[str] = []
        self._surveying = Pace(_SURVEY_SHARE, _SOONEST_SURVEY_SECONDS, _LATEST_SURVEY_SECONDS)
        self._eager_until = self._retry_at = 0.0
        self._link_map = self._read_link_map()
        self.hooks = Hooks([exports[module] for module in self._link_map.modules])
        self.gate = self._find_or_map()

    @property
    def waiting(self) -> bool:
        return time.monotonic() < self._eager_until

    @property
    def wants_repatch(self) -> bool:
        return (self.waiting or self._surveying.due) and time.monotonic() >= self._retry_at

    def note_new_modules(self) -> None:
        self._surveying.hurry()
        if not self.waiting:
            self._eager_until = time.monotonic() + _EAGER_SECONDS

    def _read_link_map(self) -> LinkMap:
        if not (link_map := read_link_map(self.subject.process, self.subject.modules)):
            raise EngineUnavailable(
                "The target is statically linked, so it has no slots to point at the gate."
            )
        return link_map

    def _is_current(self, gate: Mapping) -> bool:
        with contextlib.suppress(OSError), open(self.subject.process.mapped_file(gate), "rb") as file:
            return file.read(layout.GATE_CODE_BYTES) == gate_image().code
        return False

    def _find_or_map(self) -> Mapping:
        process = self.subject.process
        gates = whole_gates(process)
        current = [gate for gate in gates if self._is_current(gate)]
        if len(gates) > len(current):  # another version's, which may have been killed
            detach_gate(self.subject)
        if current:
            return current[0]
        address, self.pause_seconds = map_gate(process, gate_image().code, self._link_map.modules)
        for gate in whole_gates(process):
            if gate.start == address:
                return gate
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

    def patch(self) -> float:
        """Gives the seconds for which the target was stopped, if it had to be."""
        process, _, exports = self.subject
        with self._surveying.working():
            edits, waiting, foreign = survey(process, self._link_map, exports, self.hooks, self.gate.start)
        self._foreign = sorted({slot.owner.module.name for slot in foreign})
        if waiting or not self._link_map.consistent:
            self._surveying.hurry(within=_SOONEST_SURVEY_SECONDS)
        else:
            self._eager_until = 0.0
        if not (configuration := self._configuration()) and not edits:
            return 0
        journal = read_journal(process, self.gate.start)
        write_journal(process, self.gate.start, journal | {edit.address: edit.old or 0 for edit in edits})
        _, pause = write_words(process, [*configuration, *edits], self._link_map.state_address)
        self.pause_seconds = max(self.pause_seconds, pause)
        self._surveying.hurry(within=_SOONEST_SURVEY_SECONDS)
        return pause

    def repatch(self) -> float:
        """As `patch`, for the libraries that are loaded now. A failure becomes a blind spot."""
        try:
            if (link_map := self._read_link_map()).modules != self._link_map.modules:
                self.hooks = Hooks([self.subject.exports[module] for module in link_map.modules])
            self._link_map = link_map
            pause = self.patch()
        except CannotStop as error:
            self._failure, self._is_behind = str(error), True
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            self._surveying.hurry()
        except EngineUnavailable as error:  # the loader's list was changing, or the target is on its way out
            _log.info("the slots could not be surveyed: %s", error)
            if not self.waiting:  # a list does not change for as long as that
                self._failure, self._is_behind = str(error), True
                self._retry_at = time.monotonic() + _RETRY_SECONDS
        else:
            self._is_behind = False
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
        if not allocator.family:
            spots.append(causes.ALLOCATOR_UNKNOWN(module=allocator.module.name))
        if not allocator.is_c_library and "strdup" in allocator.dynamic:
            spots.append(causes.ALLOCATOR_HAS_OWN_STRDUP(module=allocator.module.name))
        unlisted = [
            module.name
            for module in modules.loaded
            if module not in self._link_map.modules and exports[module].relocations and not self.waiting
        ]
        if names := sorted({*self._foreign, *unlisted}):
            spots.append(causes.GATE_BYPASSED_BY_LIBRARY(modules=", ".join(names)))
        return spots
