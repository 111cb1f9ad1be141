"""Folded stacks, for flamegraph.pl and its kin: a line a stack, weighted by live bytes."""

from __future__ import annotations

from collections import Counter

from tracer.model import Snapshot
from tracer.views.exports.common import as_lines, whole_stack
from tracer.views.names import frame_label


def render(snapshot: Snapshot) -> bytes:
    held: Counter[str] = Counter()
    for site in snapshot.sites:
        names = (frame_label(frame).replace(";", ":") for frame in reversed(whole_stack(site.stack)))
        held[";".join(names)] += site.live_bytes
    return as_lines([f"{stack} {size}" for stack, size in sorted(held.items()) if size > 0])
