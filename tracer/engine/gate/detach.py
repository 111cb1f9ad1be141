"""Takes the target's slots off the gate, whichever leaktop put them there."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from tracer.engine import layout
from tracer.engine.base import Subject
from tracer.engine.gate.slots import find_gates, undo_edits
from tracer.errors import EngineUnavailable, LeaktopError
from tracer.target.loader import read_link_map
from tracer.target.maps import Mapping
from tracer.target.process import Process
from tracer.target.ptrace import CannotStop, HelperDied, write_words

_TRIES = 4


class NotDetached(LeaktopError):
    pass


class Detached(NamedTuple):
    slots: int
    pause_seconds: float

    def __str__(self) -> str:
        return f"restored {self.slots} slots, and checked that each holds its old value"


def whole_gates(process: Process) -> list[Mapping]:
    """Without any that a killed helper left unsealed: the target itself may be about to unmap that."""
    return [gate for gate in find_gates(process) if process.read_word(gate.start)]


def detach_gate(subject: Subject) -> Detached:
    """The gate stays mapped: the target may have copied a pointer to it."""
    process, modules, exports = subject
    process.require_memory()
    gates = whole_gates(process)
    if not process.alive():
        raise process.gone()
    if not gates:
        return Detached(0, 0.0)
    for gate in gates:
        with contextlib.suppress(EngineUnavailable):  # the slots matter more
            process.write(gate.start + layout.GATE_STATE_OFFSET, layout.GATE_OFF.to_bytes(4, "little"))
    restored, pause, cause = 0, 0.0, "Its slots keep changing."
    for _ in range(_TRIES):
        modules.refresh()
        link_map = read_link_map(process, modules)
        # The loader's list may be changing under us, so it only gives the order.
        ordered = dict.fromkeys([*(link_map.modules if link_map else ()), *modules.loaded])
        if not (edits := undo_edits(process, [exports[module] for module in ordered], gates)):
            return Detached(restored, pause)
        try:
            changed, held = write_words(process, edits, link_map.state_address if link_map else None)
        except HelperDied as error:
            cause = str(error)
            restored += sum(process.read_word(edit.address) != edit.old for edit in edits)
        except CannotStop as error:
            cause = str(error)
            break
        else:
            restored, pause = restored + len(edits) - len(changed), max(pause, held)
    raise NotDetached(
        f"Process {process.pid} still allocates through the gate, which is switched off and harmless. "
        + cause,
        f"Run `leaktop detach {process.pid}` later.",
    )
