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
_WORD = 8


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


def _plt_entry(slot: Slot, uses: Uses) -> tuple[int, int] | None:
    """If all calls through this slot take one jump: the address and contents of the word that holds it."""
    if uses.is_called or len(uses.jumps) != 1:
        return None
    module, start = slot.owner.module, uses.jumps[0] - JUMP_OPCODE_BYTES
    if start % PAGE > PAGE - _WORD:  # a kill could come between the two pages
        return None
    try:
        return module.bias + start, int.from_bytes(module.elf.read(start, _WORD), "little")
    except MalformedFile as error:
        _log.debug("cannot read a PLT entry of %s: %s", module.name, error)
        return None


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
        """Leaves a slot that its module compares as it is, unless the gate would then miss frees.

        Calls usually reach such a slot by one jump in the PLT. That jump is then led through a spare word.
        """
        if not uses.jumps and not uses.is_called:
            return
        entry, spare = _plt_entry(slot, uses), spare_slots(slot.owner).get(slot)
        if entry and spare:
            address, code = entry
            if (now := self._process.read_word(address)) == code:
                survey.edits.append(Edit(spare, None, self._entry(slot)))
                survey.edits.append(Edit(address, code, with_jump_through(code, address, spare)))
            if now in (code, with_jump_through(code, address, spare)):
                return
        if gate_image().shapes[slot.function] in _RELEASING_SHAPES:
            survey.edits.append(Edit(slot.address, value, self._entry(slot)))
        else:
            survey.compared.append(slot)


def _undo_detours(process: Process, exports: Exports, gates: Sequence[range]) -> Iterator[Edit]:
    """The jump is put back first, and then the spare word that it went through is cleared."""
    for slot, spare in spare_slots(exports).items():
        if any((value := process.read_word(spare) or 0) in gate for gate in gates):
            uses = _comparisons(exports).get(slot.address)
            if entry := uses and _plt_entry(slot, uses):
                address, code = entry
                yield Edit(address, with_jump_through(code, address, spare), code)
                yield Edit(spare, value, 0)


def undo_edits(
    process: Process, linked: Sequence[Exports], gates: Sequence[range], journal: Mapping[int, int]
) -> list[Edit]:
    """What gives every slot that points into a gate its old value."""
    edits = [edit for exports in linked for edit in _undo_detours(process, exports, gates)]
    for slot in slots_of(linked):
        value = process.read_word(slot.address) or 0
        if not any(value in gate for gate in gates):
            continue
        # The journal is the target's to scribble on, and lacks a slot that the program has copied to.
        definition = next((e.span(slot.function)[0] for e in linked if slot.function in e.dynamic), None)
        old = journal.get(slot.address)
        if (old := old if old and old == slot.unbound_value() else definition) is not None:
            edits.append(Edit(slot.address, value, old))
    return edits
