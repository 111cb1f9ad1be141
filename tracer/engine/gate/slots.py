"""The words through which a module reaches the allocator's functions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracer.engine.exports import Entry, Exports
from tracer.errors import MalformedFile
from tracer.target.maps import PAGE

# x86-64's relocations: a variable that is initialised to the function; a GOT slot that serves as its address
# and for calls; and one that serves only the PLT, and may be bound lazily.
ABSOLUTE, GLOB_DAT, JUMP_SLOT = 1, 6, 7
_WORD_BYTES = 8


class Slot(NamedTuple):
    address: int
    function: str
    kind: int
    owner: Exports
    reference: Entry

    def unbound_value(self) -> int | None:
        """What a lazy slot holds once it is relocated, until its first call."""
        module = self.owner.module
        try:
            in_file = int.from_bytes(module.elf.read(self.address - module.bias, _WORD_BYTES), "little")
        except MalformedFile:
            return None
        return in_file + module.bias if self.kind == JUMP_SLOT and in_file else None


def slots_of(linked: Sequence[Exports]) -> Iterator[Slot]:
    for exports in linked:
        for address, kind, function, addend, entry in exports.relocations:
            # The loader adds only an absolute one's addend. With -z mark-plt, a jump slot's names its stub.
            if kind in (GLOB_DAT, JUMP_SLOT) or (kind == ABSOLUTE and not addend):
                yield Slot(exports.module.bias + address, function, kind, exports, exports.entries[entry])


def spare_slots(exports: Exports) -> dict[Slot, int]:
    """For each GOT slot that serves as an address, an unused word that can take over its calls.

    The words lie just below the module's first writable segment, in the part of its page that nothing claims.
    """
    loads = exports.module.elf.loads
    start = min((load.address for load in loads if load.writable), default=0)
    claimed = [load.address + load.memory_size for load in loads if load.address < start]
    unused = range(
        start // _WORD_BYTES * _WORD_BYTES - _WORD_BYTES,
        max([start // PAGE * PAGE, *claimed]) - 1,
        -_WORD_BYTES,
    )
    slots = (slot for slot in slots_of([exports]) if slot.kind == GLOB_DAT)
    return {slot: exports.module.bias + word for slot, word in zip(slots, unused)}
