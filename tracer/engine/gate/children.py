"""Takes the processes that were forked during a trace off the gate too.

A child inherits its parent's slots, and its mapping of the gate's tables. The file behind that mapping
belongs to one trace alone, so it identifies every such descendant, even one that has since been given another
parent.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence

from tracer.engine.base import Subject
from tracer.engine.claim import AlreadyTraced, claim
from tracer.engine.exports import SharedExports
from tracer.engine.gate.detach import detach_gate
from tracer.engine.gate.mapping import find_tables
from tracer.errors import LeaktopError, NoSuchTarget, TargetGone
from tracer.target.maps import Mapping
from tracer.target.module_files import SharedFiles
from tracer.target.modules import Modules
from tracer.target.process import Identity, Process
from tracer.target.table import all_processes

_log = logging.getLogger(__name__)

# Children may fork while they wait for their turn, but no longer once they have had it.
_MOST_ROUNDS = 4


def _maps(pid: int, tables: Mapping) -> bool:
    try:
        return os.stat(f"/proc/{pid}/map_files/{tables.start:x}-{tables.end:x}").st_ino == tables.inode
    except OSError:  # it has no such mapping, or has exited
        return False


def _heirs(ancestor: Identity, tables: Sequence[Mapping]) -> Iterator[Identity]:
    for entry in all_processes():
        is_younger = entry.identity.start_ticks >= ancestor.start_ticks and entry.identity != ancestor
        if is_younger and any(_maps(entry.pid, mapping) for mapping in tables):
            yield entry.identity


def _detach(child: Identity, tables: Sequence[Mapping], files: SharedFiles) -> bool:
    """False if there was nothing to do."""
    try:
        with Process(child) as process, claim(child.pid):
            if set(tables).isdisjoint(find_tables(process)):
                return False
            _log.info(
                "child %d: %s",
                child.pid,
                detach_gate(Subject(process, Modules(process, files), SharedExports())),
            )
    except (NoSuchTarget, TargetGone, AlreadyTraced) as error:  # the other leaktop sees to its slots
        _log.info("child %d is left alone: %s", child.pid, error)
        return False
    return True


def detach_children(ancestor: Identity, tables: Sequence[Mapping]) -> list[str]:
    """`tables` are those that the ancestor had mapped; it may have ended since. Gives lines for the user."""
    tried: set[Identity] = set()
    detached, warnings, files = 0, [], SharedFiles()
    for _ in range(_MOST_ROUNDS if tables else 0):
        if not (children := [child for child in _heirs(ancestor, tables) if child not in tried]):
            break
        tried.update(children)
        for child in children:
            try:
                detached += _detach(child, tables, files)
            except LeaktopError as error:
                warnings.append(f"warning: {error} {error.remedy}")
    processes = "1 process that was" if detached == 1 else f"{detached} processes that were"
    return [f"also detached from {processes} forked during the trace"] * bool(detached) + warnings
