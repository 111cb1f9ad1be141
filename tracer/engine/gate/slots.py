"""The GOT slots through which the target reaches its allocator, and the journal of their old values."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracer.engine.exports import Exports, ExportsCache, is_operator
from tracer.engine.gate.hooks import Hooks
from tracer.engine.image import gate_image
from tracer.engine.layout import GATE_CODE_BYTES, GATE_STATE_OFFSET
from tracer.errors import MalformedFile
from tracer.target.loader import LinkMap
from tracer.target.maps import GATE_PATH, Mapping
from tracer.target.process import Process
from tracer.target.ptrace import Edit

_ABSOLUTE, _GLOB_DAT, _JUMP_SLOT = 1, 6, 7  # x86-64's relocations
_JOURNAL_ENTRY = struct.Struct("<QQ")
_JOURNAL_BYTES = GATE_STATE_OFFSET - GATE_CODE_BYTES


class Slot(NamedTuple):
    address: int
    function: str
    kind: int
    owner: Exports

    def unbound_value(self) -> int | None:
        """What a lazy slot holds once it is relocated, until its first call."""
        module = self.owner.module
        try:
            in_file = int.from_bytes(module.elf.read(self.address - module.bias, 8), "little")
        except MalformedFile:
            return None
        return in_file + module.bias if self.kind == _JUMP_SLOT and in_file else None


class Survey(NamedTuple):
    edits: list[Edit]
    waiting: bool  # some slot is not relocated or bound yet
    foreign: list[Slot]  # bound to something else than leaktop expected


def slots_of(linked: Sequence[Exports]) -> Iterator[Slot]:
    for exports in linked:
        for address, kind, function, addend in exports.relocations:
            # The loader adds only an absolute one's addend. With -z mark-plt, a jump slot's names its stub.
            if kind in (_GLOB_DAT, _JUMP_SLOT) or (kind == _ABSOLUTE and not addend):
                yield Slot(exports.module.bias + address, function, kind, exports)


def find_gates(process: Process) -> list[Mapping]:
    return [code for code in process.executable_maps() if code.path == GATE_PATH and code.offset == 0]


def read_journal(process: Process, gate: int) -> dict[int, int]:
    """It lives in the target, in a format that never changes, so that any later leaktop can undo this."""
    journal = {}
    for address, old in _JOURNAL_ENTRY.iter_unpack(process.read(gate + GATE_CODE_BYTES, _JOURNAL_BYTES)):
        if not address:
            break
        journal[address] = old
    return journal


def write_journal(process: Process, gate: int, journal: dict[int, int]) -> None:
    newest = list(journal.items())[1 - _JOURNAL_BYTES // _JOURNAL_ENTRY.size :]
    process.write(
        gate + GATE_CODE_BYTES, b"".join(_JOURNAL_ENTRY.pack(*entry) for entry in [*newest, (0, 0)])
    )


def survey(process: Process, link_map: LinkMap, exports: ExportsCache, hooks: Hooks, gate: int) -> Survey:
    """Which slots are yet to be pointed at the gate. Only a value that is fully understood is replaced."""
    program, loader = link_map.modules[0], link_map.loader
    at_start = (
        link_map.modules[: link_map.modules.index(loader) + 1] if loader in link_map.modules else [program]
    )
    # glibc's loader calls malloc before TLS is fit for it; musl's is the C library too.
    patchable = [
        exports[module]
        for module in link_map.modules
        if exports[module].is_c_library
        or not (module in (loader, hooks.allocator.module) or exports[module].only_allocates)
    ]
    edits, waiting, foreign = [], False, []
    for slot in slots_of(patchable):
        if not (hook := hooks.by_function.get(slot.function)):
            continue
        value, entry = process.read_word(slot.address), gate + gate_image().hook(slot.function)
        if value is None or value == entry:
            continue
        # A library opened with RTLD_DEEPBIND may yet bind a contested name to another allocator.
        predictable = not hook.contested or slot.owner.module in at_start
        unbound = slot.unbound_value()
        if value == hook.definition or (value == unbound and predictable):
            edits.append(Edit(slot.address, value, entry))
        elif slot.kind == _ABSOLUTE or program.holds(value):
            pass  # a variable that the program has set, or its own PLT entry, which has its own slot
        elif value in (0, unbound) or value + slot.owner.module.bias == unbound:
            waiting = True
        elif not is_operator(slot.function):
            foreign.append(slot)
    return Survey(edits, waiting, foreign)


def undo_edits(process: Process, linked: Sequence[Exports], gates: Sequence[Mapping]) -> list[Edit]:
    """What gives every slot that points into a gate its old value."""
    journals = {gate: read_journal(process, gate.start) for gate in gates}
    edits = []
    for slot in slots_of(linked):
        value = process.read_word(slot.address) or 0
        if not (gate := next((gate for gate in gates if gate.start <= value < gate.end), None)):
            continue
        # The journal is the target's to scribble on, and lacks a slot that the program has copied to.
        definition = next((e.span(slot.function)[0] for e in linked if slot.function in e.dynamic), None)
        old = journals[gate].get(slot.address)
        if (old := old if old and old == slot.unbound_value() else definition) is not None:
            edits.append(Edit(slot.address, value, old))
    return edits
