"""Takes a process off the gate, whichever leaktop put it there, and gives back what the gate took."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from tracer.engine import layout
from tracer.engine.base import Subject
from tracer.engine.gate.mapping import find_tables, is_current, unmap_tables, whole_gates
from tracer.engine.gate.objects import unhook_edits
from tracer.engine.gate.survey import undo_edits
from tracer.engine.gate.tables import is_held, read_journal
from tracer.errors import EngineUnavailable, LeaktopError, NoSuchTarget, NotPermitted, TargetGone
from tracer.target.loader import read_link_map
from tracer.target.maps import PAGE, Mapping
from tracer.target.process import Process
from tracer.target.ptrace import CannotStop, HelperDied, write_words
from tracer.target.table import Table

_log = logging.getLogger(__name__)

_TRIES = 4  # one to write and one to find nothing left, and two more for a library that loads meanwhile
# A child that shares its parent's memory normally execs within milliseconds.
_SHARING_SECONDS, _LOOK_AGAIN_SECONDS = 1.0, 0.02
TOKEN_AT = layout.offset_of(layout.GATE_CONTROL, "token")
_MARK_AT = layout.offset_of(layout.GATE_STATE, "random")
_processes = Table()  # kept, so that hundreds of children do not each have all of /proc read again


class NotDetached(LeaktopError):
    pass


class Detached(NamedTuple):
    slots: int = 0
    pause_seconds: float = 0.0
    tables: Sequence[Mapping] = ()  # that the process had mapped
    kept_because: str | None = None  # why they are mapped still

    def __str__(self) -> str:
        kept = f"; the gate keeps 4 MiB of address space. {self.kept_because}" if self.kept_because else ""
        return f"restored {self.slots} slots, and checked that each holds its old value{kept}"


def _tables_of(gate: Mapping, tables: Sequence[Mapping]) -> list[Mapping]:
    """In every version, the page behind a gate's code begins with its mode, and its tables come next."""
    return [mapping for mapping in tables if mapping.start == gate.end + PAGE]


def _switch_off(process: Process, gate: Mapping, tables: Sequence[Mapping]) -> None:
    # A fork wipes the token, so a child that has only inherited its parent's tables is not in their trace.
    is_traced = any(process.read(gate.end + TOKEN_AT, 4))
    if is_traced and any(is_held(process, mapping) for mapping in _tables_of(gate, tables)):
        raise NotDetached(
            f"Another leaktop uses the gate of process {process.pid}: it runs in another container, or "
            "traces a process that shares this one's memory.",
            "End that one first.",
        )
    with contextlib.suppress(EngineUnavailable):  # the slots matter more, and unmapping checks the mode
        process.write(gate.end, layout.GATE_OFF.to_bytes(4, "little"))


def restore_slots(subject: Subject, gates: Sequence[Mapping], journal: dict[int, int]) -> tuple[int, float]:
    """Gives their number, and the longest pause.

    It looks for every word that leads into a gate, writes the old values in one stop, and looks again. The
    target runs in between, and may copy such a word, so only a look that finds none ends it.
    """
    process, modules, exports = subject
    spans = [range(gate.start, gate.end) for gate in gates]
    current = [gate for gate in gates if is_current(process, gate)]
    restored, pause, cause = 0, 0.0, "Its slots keep changing."
    for _ in range(_TRIES):
        modules.refresh()
        link_map = read_link_map(process, modules)
        # The loader's list may be changing under us, so it only gives the order.
        ordered = dict.fromkeys([*(link_map.modules if link_map else ()), *modules.loaded])
        edits = undo_edits(process, [exports[module] for module in ordered], spans, journal)
        edits += [edit for gate in current for edit in unhook_edits(process, gate.start)]
        if not edits:
            return restored, pause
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


def _shares_memory(process: Process, gate: Mapping) -> bool:
    """Whether its parent or a child runs in the same memory, as after vfork. A mark shows that."""
    parent, mark = int(process.status()["PPid"]), os.urandom(8)
    process.write(gate.end + _MARK_AT, mark)
    _processes.refresh()
    for entry in _processes.entries.values():
        if entry.pid == parent or entry.parent == process.pid:
            with (
                contextlib.suppress(NoSuchTarget, NotPermitted, TargetGone),
                Process(entry.identity) as other,
            ):
                if other.read(gate.end + _MARK_AT, len(mark)) == mark:
                    return True
    return False


def _give_back(subject: Subject, gate: Mapping, tables: Mapping) -> float:
    """Unmaps the tables once nothing can be on its way to them, and gives the pause."""
    process, modules, _ = subject
    deadline = time.monotonic() + _SHARING_SECONDS
    while _shares_memory(process, gate):  # a stop does not hold the other process
        if time.monotonic() > deadline:
            raise EngineUnavailable("Another process shares its memory, and may be inside the gate.")
        time.sleep(_LOOK_AGAIN_SECONDS)
    if any(process.read(gate.end, 4)):
        raise EngineUnavailable("The gate cannot be switched off.")
    link_map = read_link_map(process, modules)
    return unmap_tables(process, tables, gate, link_map.modules if link_map else modules.loaded)


def detach_gate(subject: Subject) -> Detached:
    """The gate's code and its page of state stay mapped: the target may have copied a pointer to it."""
    process = subject.process
    process.require_memory()
    gates, tables = whole_gates(process), find_tables(process)
    if not process.alive():
        raise process.gone()
    if not gates:
        return Detached()
    journal = {}
    for gate in gates:
        _switch_off(process, gate, tables)
    for mapping in tables:
        journal.update(read_journal(process, mapping))
    restored, pause = restore_slots(subject, gates, journal)
    try:
        for gate in gates:
            for mapping in _tables_of(gate, tables):
                pause = max(pause, _give_back(subject, gate, mapping))
    except EngineUnavailable as error:
        _log.info("the tables stay mapped in process %d: %s", process.pid, error)
        return Detached(restored, pause, tables, str(error) if find_tables(process) else None)
    return Detached(restored, pause, tables)
