"""Takes the target's slots off the gate, whichever leaktop put them there."""

from __future__ import annotations

from typing import NamedTuple

from tracer.engine import layout
from tracer.engine.base import Subject
from tracer.engine.slots import find_gates, undo_edits
from tracer.errors import LeaktopError
from tracer.target.loader import read_link_map
from tracer.target.ptrace import CannotStop, write_words

_TRIES = 3


class NotDetached(LeaktopError):
    pass


class Detached(NamedTuple):
    slots: int
    pause_seconds: float

    def __str__(self) -> str:
        return f"restored {self.slots} slots, and checked that each holds its old value"


def detach_gate(subject: Subject) -> Detached:
    """The gate stays mapped: the target may have copied a pointer to it."""
    process, modules, exports = subject
    gates = find_gates(process)
    for gate in gates:
        process.write(gate.start + layout.GATE_STATE_OFFSET, layout.GATE_OFF.to_bytes(4, "little"))
    restored, pause, cause = 0, 0.0, "Its slots keep changing."
    for _ in range(_TRIES):
        modules.refresh()
        link_map = read_link_map(process, modules) if gates else None
        edits = (
            undo_edits(process, [exports[module] for module in link_map.modules], gates) if link_map else []
        )
        if not link_map or not edits:
            return Detached(restored, pause)
        try:
            _, held = write_words(process, edits, link_map.state_address)
        except CannotStop as error:
            cause = str(error)
            break
        restored += sum(process.read_word(edit.address) != edit.old for edit in edits)
        pause = max(pause, held)
    raise NotDetached(
        f"Process {process.pid} still allocates through the gate, which is switched off and harmless. "
        + cause,
        f"Run `leaktop detach {process.pid}` later.",
    )
