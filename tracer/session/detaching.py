"""Undoes what a killed leaktop left in a process, for `leaktop detach` and for `watch`."""

from __future__ import annotations

from tracer.engine.base import Subject
from tracer.engine.claim import claim
from tracer.engine.exports import ExportsCache
from tracer.engine.gate.children import detach_children
from tracer.engine.gate.detach import detach_gate
from tracer.target.modules import Modules
from tracer.target.process import Identity, Process


def detach(identity: Identity) -> list[str]:
    """Says what was undone: first in the process, and then in each of its forks. Empty if nothing was."""
    with Process(identity) as process, claim(process.pid):
        result = detach_gate(Subject(process, Modules(process), ExportsCache()))
    if not (result.slots or result.tables):
        return []
    return [str(result), *detach_children(identity, result.tables)]
