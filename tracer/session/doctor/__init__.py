"""Finds out what works on this host and for a target, by trying it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tracer.errors import NoSuchTarget, TargetGone
from tracer.session.doctor.check import BOTH, Check
from tracer.session.doctor.host import examine_host
from tracer.session.doctor.target import examine_target
from tracer.target.process import Identity


def examine(processes: Sequence[Identity]) -> Iterator[Check]:
    """Of each process after the first, only what is different: a server's workers are mostly alike."""
    yield from examine_host()
    said: set[Check] = set()
    for identity in processes:
        try:
            for check in examine_target(identity):
                if check not in said:
                    said.add(check)
                    yield check
        except (NoSuchTarget, TargetGone):
            if identity == processes[0]:  # a worker may end at any time
                raise


def conclusion(checks: Sequence[Check]) -> tuple[bool, str]:
    """Whether tracing can work, and the same in words."""
    left = [engine for engine in BOTH if not any(engine in check.rules_out for check in checks)]
    if not left:
        return False, "Tracing cannot work until that is mended."
    if left == ["uprobe"]:
        return True, "Tracing works, but only with the uprobe engine, which is too slow for a busy target."
    return True, "Tracing works, with either engine." if len(left) > 1 else "Tracing works, with the gate."
