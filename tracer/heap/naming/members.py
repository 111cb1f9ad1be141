"""Puts members' names in the place of offsets, where a module has debug information."""

from __future__ import annotations

import contextlib
import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tracer.errors import MalformedFile
from tracer.heap.caching import per_file
from tracer.heap.memory.base import Memory
from tracer.heap.naming.places import Place
from tracer.symbols.files import DebugFiles, debug_file_of, has_dwarf, supplement_of
from tracer.symbols.jobs.worker import Job
from tracer.symbols.sandbox import Sandbox
from tracer.target.elf import Elf
from tracer.target.modules import Module

_log = logging.getLogger(__name__)

# The scan waits for it. In this time it reads about as much debug information as all of HTCondor has.
_JOB = Job("tracer.symbols.jobs.members", seconds=20, memory_bytes=1 << 30)
_GAVE_UP = ()  # as a key among a file's answers: it is not to be read again

_Way = tuple[Any, ...]  # a variable's address and its hops, as the job takes them


@per_file
def _answers(_: Elf) -> dict[_Way, Any]:
    """They are kept, also because an owner must not change its name from one scan to the next."""
    return {}


def _way(place: Place) -> _Way:
    assert place.variable
    return place.variable[1], tuple((hop.class_name, hop.offset) for hop in place.hops)


def _ask(elf: Elf, files: DebugFiles, ways: Sequence[_Way]) -> list[Any]:
    descriptor, shared = elf.stream.fileno(), None
    if wanted := supplement_of(elf):
        supplements = files.find(wanted)  # holds the file open
        if not (supplement := next(supplements, None)):
            return []
        shared = supplement.stream.fileno()
    return Sandbox().ask(
        _JOB, [(descriptor, shared, *way) for way in ways], [descriptor, shared or descriptor]
    )


def _look_up(module: Module, files: DebugFiles, ways: Sequence[_Way]) -> None:
    known = _answers(module.elf)
    if _GAVE_UP in known or not (new := sorted(set(ways) - set(known), key=repr)):
        return
    answers: list[Any] = []
    with contextlib.suppress(MalformedFile):
        candidates = iter([module.elf]) if has_dwarf(module.elf) else files.find(debug_file_of(module.elf))
        if elf := next(filter(has_dwarf, candidates), None):
            answers = _ask(elf, files, new)
    known.update(zip(new, answers))
    if len(answers) < len(new):
        _log.info(
            "no more members of %s are named: it has no debug information that can be read", module.name
        )
        known[_GAVE_UP] = None


def _rename(place: Place, names: Sequence[list[str] | None], element_size: int | None) -> None:
    steps = (hop.steps if members is None else members for hop, members in zip(place.hops, names))
    place.start, place.hops = (*place.start, *(step for each in steps for step in each)), ()
    for start, container in place.containers.items():
        if element_size and container.filled_bytes is not None:
            place.containers[start] = container._replace(elements=container.filled_bytes // element_size)


def name_members(memory: Memory, places: Sequence[Place]) -> None:
    by_module: dict[Module, list[Place]] = defaultdict(list)
    for place in places:
        if place.variable and place.hops:
            by_module[place.variable[0]].append(place)
    for module, members in by_module.items():
        _look_up(module, memory.debug_files, [_way(place) for place in members])
        for place in members:
            if answer := _answers(module.elf).get(_way(place)):
                _rename(place, *answer)
