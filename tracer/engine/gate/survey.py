"""Works out which words of the target to change, to point it at the gate and to take it off again."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tracer.engine.exports import Exports, ExportsCache, is_operator
from tracer.engine.gate.binding import Binder
from tracer.engine.gate.comparisons import Uses, compared_slots
from tracer.engine.gate.hooks import Hook, Hooks
from tracer.engine.gate.slots import ABSOLUTE, GLOB_DAT, Slot, slots_of, spare_slots
from tracer.engine.image import gate_image
from tracer.engine.x86 import JUMP_OPCODE_BYTES, with_jump_through
from tracer.errors import MalformedFile
from tracer.target.loader import LinkMap
from tracer.target.maps import PAGE
from tracer.target.process import Process
from tracer.target.ptrace import Edit

_log = logging.getLogger(__name__)
_RELEASING_SHAPES = ("FREE", "REALLOC", "REALLOCARRAY")
_WORD_BYTES = 8
_MOST_CODE_PAGES = 8  # for one slot. Each page that is written to is copied, and charged to the target.


@dataclass
class Survey:
    edits: list[Edit] = field(default_factory=list)
    is_loading: bool = False  # some slot is not relocated yet
    unbound: set[Slot] = field(default_factory=set)  # left until the loader has bound them
    foreign: list[Slot] = field(default_factory=list)  # bound to something else than the gate would call
    compared: list[Slot] = field(default_factory=list)  # left alone, although calls go through them


def _comparisons(exports: Exports) -> dict[int, Uses]:
    """By the slot's address in the process.

    A module with a variable that is initialised to a function keeps a table of hooks, and frees through it.
    So the variable must lead to the gate; and as the slot is changed with it, the two still compare equal.
    """
    slots, module = list(slots_of([exports])), exports.module
    in_tables = {slot.function for slot in slots if slot.kind == ABSOLUTE}
    addresses = (slot for slot in slots if slot.kind == GLOB_DAT and slot.function not in in_tables)
    try:
        found = compared_slots(module.elf, frozenset(slot.address - module.bias for slot in addresses))
    except MalformedFile as error:
        _log.debug("cannot tell which slots %s compares: %s", module.name, error)
        return {}
    return {module.bias + slot: uses for slot, uses in found.items()}


def _detours(slot: Slot, uses: Uses, spare: int) -> list[Edit]:
    """The changes to code that lead every call through this slot through the spare word instead.

    Usually that is one jump in the PLT; with -fno-plt, each call. Empty if it cannot be done for all of them.
    """
    module, starts = slot.owner.module, [operand - JUMP_OPCODE_BYTES for operand in uses.branches]
    straddles = any(
        start % PAGE > PAGE - _WORD_BYTES for start in starts
    )  # a kill could come between two pages
    if uses.is_called_by_register or straddles or len({start // PAGE for start in starts}) > _MOST_CODE_PAGES:
        return []
    try:
        code = {module.bias + at: int.from_bytes(module.elf.read(at, _WORD_BYTES), "little") for at in starts}
    except MalformedFile as error:
        _log.debug("cannot read the calls of %s: %s", module.name, error)
        return []
    return [Edit(address, word, with_jump_through(word, address, spare)) for address, word in code.items()]


class Surveyor:
    """Only a value that is fully understood is replaced."""

    def __init__(self, process: Process, exports: ExportsCache, gate: int) -> None:
        self._process, self._exports, self._gate = process, exports, gate
        self._compared: dict[Exports, dict[int, Uses]] = {}

    def survey(self, link_map: LinkMap, others: Sequence[Exports], hooks: Hooks) -> Survey:
        """What is yet to be pointed at the gate. `others` are the modules that the loader's list lacks."""
        linked = [self._exports[module] for module in link_map.modules]
        loader = self._exports[link_map.loader] if link_map.loader else None
        self._program, self._hooks, self._binder = linked[0].module, hooks, Binder(linked, loader, others)
        # glibc's loader calls malloc before TLS is fit for it; musl's is the C library too.
        patchable = [
            exports
            for exports in linked
            if exports.is_c_library or not (exports in (loader, hooks.allocator) or exports.only_allocates)
        ]
        known = self._compared
        self._compared = {each: known[each] if each in known else _comparisons(each) for each in patchable}
        survey = Survey()
        for slot in slots_of(patchable):
            if (hook := hooks.by_function.get(slot.function)) and self._can_stand_in(hook):
                self._consider(slot, hook, survey)
        return survey

    def _entry(self, slot: Slot) -> int:
        return self._gate + gate_image().hook(slot.function)

    def _leads_to(self, slot: Slot, value: int | None) -> int | None:
        """The function that a call through a slot with this value would reach, if that is certain."""
        if value is not None and value == slot.unbound_value():
            return self._binder.foresee(slot.owner, slot.reference)
        return value

    def _can_stand_in(self, hook: Hook) -> bool:
        """The gate answers operator new with its own malloc. The C++ runtime may be bound to another."""
        malloc = self._hooks.by_function["malloc"].definition
        for slot in slots_of([hook.runtime] if hook.runtime else []):
            if slot.function == "malloc" and slot.kind != ABSOLUTE:
                function = self._leads_to(slot, self._process.read_word(slot.address))
                if function not in (malloc, self._entry(slot)) and not self._program.holds(function or 0):
                    return False
        return True

    def _consider(self, slot: Slot, hook: Hook, survey: Survey) -> None:
        """Takes the slot if it surely leads to the function that the gate would call, or notes why not."""
        value, unbound = self._process.read_word(slot.address), slot.unbound_value()
        if value is None or value == self._entry(slot):
            return
        if self._leads_to(slot, value) == hook.definition:
            if uses := self._compared[slot.owner].get(slot.address):
                self._keep_address(slot, value, uses, survey)
            else:
                survey.edits.append(Edit(slot.address, value, self._entry(slot)))
        elif value == unbound:
            survey.unbound.add(slot)
        elif slot.kind == ABSOLUTE or self._program.holds(value):
            pass  # a variable that the program has set, or its own PLT entry, which has its own slot
        elif value == 0 or value + slot.owner.module.bias == unbound:
            survey.is_loading = True
        elif not is_operator(slot.function):
            survey.foreign.append(slot)

    def _keep_address(self, slot: Slot, value: int, uses: Uses, survey: Survey) -> None:
        """Leaves a slot that its module compares as it is, unless the gate would then miss frees."""
        if not uses.branches and not uses.is_called_by_register:
            return
        spare, read_word = spare_slots(slot.owner).get(slot), self._process.read_word
        detours = _detours(slot, uses, spare) if spare else []
        if spare and detours and all(read_word(edit.address) in (edit.old, edit.new) for edit in detours):
            if read_word(spare) != self._entry(slot):
                survey.edits.append(Edit(spare, None, self._entry(slot)))
            survey.edits += [edit for edit in detours if read_word(edit.address) == edit.old]
            return
        if gate_image().shapes[slot.function] in _RELEASING_SHAPES:
            survey.edits.append(Edit(slot.address, value, self._entry(slot)))
        else:
            survey.compared.append(slot)


def _definition(linked: Sequence[Exports], function: str) -> int | None:
    return next((exports.span(function)[0] for exports in linked if function in exports.dynamic), None)


def _undo_detours(process: Process, linked: Sequence[Exports], gates: Sequence[range]) -> Iterator[Edit]:
    """The spare word is left leading to the function: another tool's breakpoint may keep a call on it."""
    for exports in linked:
        for slot, spare in spare_slots(exports).items():
            value = process.read_word(spare) or 0
            if any(value in gate for gate in gates) and (function := _definition(linked, slot.function)):
                uses = _comparisons(exports).get(slot.address)
                for address, old, new in _detours(slot, uses, spare) if uses else ():
                    yield Edit(address, new, old or 0)
                yield Edit(spare, value, function)


def undo_edits(
    process: Process, linked: Sequence[Exports], gates: Sequence[range], journal: Mapping[int, int]
) -> list[Edit]:
    """What gives every slot that points into a gate its old value."""
    edits = list(_undo_detours(process, linked, gates))
    for slot in slots_of(linked):
        value = process.read_word(slot.address) or 0
        if not any(value in gate for gate in gates):
            continue
        # The journal may be out of date, and lacks a slot that the program has copied to.
        old = journal.get(slot.address)
        if old := old if old and old == slot.unbound_value() else _definition(linked, slot.function):
            edits.append(Edit(slot.address, value, old))
    return edits
