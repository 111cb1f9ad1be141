"""Has a process give its free memory back: native/gate/trim.h takes the order that this leaves."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tracer.engine import layout
from tracer.engine.base import Subject
from tracer.engine.gate.children import detach_children
from tracer.engine.gate.detach import NotDetached, detach_gate
from tracer.engine.gate.hooks import Hooks
from tracer.engine.gate.patcher import Patcher
from tracer.engine.room import Needs, Room
from tracer.errors import EngineUnavailable, LeaktopError, TargetGone
from tracer.target.inject import ANY, Call, require_allowed
from tracer.target.loader import require_link_map
from tracer.target.maps import GATE_BYTES
from tracer.target.memory import sizes
from tracer.target.process import Process
from tracer.target.ptrace import Forbidden

_log = logging.getLogger(__name__)

_LOOK_AGAIN_SECONDS = 0.005
_NEEDS = Needs(own_bytes=GATE_BYTES, address_bytes=GATE_BYTES)
_MADV_DONTNEED = 4
# All that malloc_trim and the gate's timing of it may ask of the kernel. futex is what any lock needs.
_CALLS = (
    Call("madvise", 28, (ANY, ANY, _MADV_DONTNEED)),
    Call("brk", 12, ()),
    Call("clock_gettime", 228, ()),
)


class NotTrimmed(LeaktopError):
    pass


class Trimmed(NamedTuple):
    before_bytes: int  # the process's anonymous memory, resident or swapped
    after_bytes: int
    seconds: float  # for which malloc_trim ran, and so the longest that a thread can have waited for it


def _own_bytes(process: Process) -> int:
    return sum(sizes(process.read_file("status"), "RssAnon", "VmSwap").values())


def require_trimmable(subject: Subject) -> None:
    """Changes nothing."""
    process, modules, exports = subject
    process.require_memory()
    try:
        hooks = Hooks([exports[module] for module in require_link_map(process, modules).modules])
    except EngineUnavailable as error:
        raise NotTrimmed(f"Process {process.pid} cannot be trimmed. {error}") from None
    if not hooks.can_trim:
        raise NotTrimmed(
            f"Process {process.pid} takes its malloc from {hooks.allocator.module.name}, "
            "and only glibc's can be trimmed.",
            "Other allocators return free memory by themselves: see their settings for how soon.",
        )


def _require_sandbox_allows(process: Process) -> None:
    try:
        require_allowed(process, _CALLS)
    except Forbidden:
        raise NotTrimmed(
            f"The seccomp filter of process {process.pid} may forbid madvise, brk or clock_gettime, "
            "which a trim takes. leaktop never lifts a sandbox."
        ) from None


class _Order:
    """The gate's struct trim_order."""

    def __init__(self, process: Process, gate: int) -> None:
        self._process = process
        self._address = gate + layout.GATE_STATE_OFFSET + layout.offset_of(layout.GATE_STATE, "trim")

    def __getitem__(self, field: str) -> int:
        data = self._process.read(self._address, layout.TRIM_ORDER.itemsize)
        if len(data) < layout.TRIM_ORDER.itemsize:
            raise NotTrimmed(f"Process {self._process.pid} has unmapped the gate.")
        return int(np.frombuffer(data, layout.TRIM_ORDER)[0][field])

    def __setitem__(self, field: str, value: int) -> None:
        address = self._address + layout.offset_of(layout.TRIM_ORDER, field)
        self._process.write(address, value.to_bytes(layout.TRIM_ORDER[field].itemsize, "little"))


@contextlib.contextmanager
def _through_the_gate(subject: Subject, notify: Callable[[str], None]) -> Iterator[int]:
    """Leads the process's allocations through a gate that is off, and gives the gate's address."""
    if shortage := Room(subject.process, _NEEDS).before_attach(len(subject.modules.loaded)):
        raise EngineUnavailable(*shortage)
    patcher = Patcher(*subject)
    try:
        patcher.map_tables()  # they keep the slots' old values, and mark children that are forked meanwhile
        patcher.patch()
        yield patcher.gate.start
    finally:
        if tables := patcher.tables:
            tables.close()
        try:
            _log.info("detached: %s", detach_gate(subject))
        except TargetGone:
            pass  # its children may live on
        except NotDetached as error:
            notify(f"warning: {error} {error.remedy}")
        for line in detach_children(subject.process.identity, [tables.mapping] if tables else []):
            notify(line)


def _await_trim(
    process: Process, order: _Order, wait_seconds: float, keep_going: Callable[[], bool]
) -> Trimmed:
    """Leaves the order, and follows it through three waits: until it is taken, begun and done.

    The size is read all through the first, so that `before` is from just before the trim. The order carries
    the time at which it expires, so one that a killed leaktop leaves behind lapses by itself.
    """
    before, given_up = _own_bytes(process), time.monotonic() + wait_seconds
    order["progress"] = 0
    order["expires"] = time.time_ns() + int(wait_seconds * 1e9)
    order["ordered"] = 1
    try:
        while time.monotonic() < given_up and keep_going():
            size = _own_bytes(process)
            if not order["ordered"]:
                break
            before = size
            time.sleep(_LOOK_AGAIN_SECONDS)
    finally:
        was_taken = not order["ordered"]
        order["ordered"] = 0
    # A thread that has just taken the order may not have begun yet, and never will if it finds it expired.
    while was_taken and not order["progress"] and time.monotonic() < given_up and keep_going():
        time.sleep(_LOOK_AGAIN_SECONDS)
    order["expires"] = 0
    while order["progress"] == layout.TRIM_BEGUN and keep_going():
        time.sleep(_LOOK_AGAIN_SECONDS)
    if order["progress"] == layout.TRIM_DONE:
        return Trimmed(before, _own_bytes(process), order["nanoseconds"] / 1e9)
    if order["progress"] == layout.TRIM_BEGUN:
        raise NotTrimmed(f"Interrupted. Process {process.pid} has begun to trim, and finishes by itself.")
    if not keep_going():
        raise NotTrimmed(f"Interrupted before process {process.pid} had allocated, so it was not trimmed.")
    raise NotTrimmed(
        f"Process {process.pid} allocated nothing in {wait_seconds:g} s, and only a thread that is about to "
        "allocate can trim safely.",
        "Give it some work meanwhile, or wait longer with --wait.",
    )


def trim(
    subject: Subject, wait_seconds: float, keep_going: Callable[[], bool], notify: Callable[[str], None]
) -> Trimmed:
    """The caller holds the claim on the process. `notify` gets lines for the user."""
    require_trimmable(subject)
    _require_sandbox_allows(subject.process)
    try:
        with _through_the_gate(subject, notify) as gate:
            return _await_trim(subject.process, _Order(subject.process, gate), wait_seconds, keep_going)
    except EngineUnavailable as error:  # its remedy may speak of the other engine
        remedy = None if "--engine" in (error.remedy or "") else error.remedy
        raise NotTrimmed(f"Process {subject.process.pid} cannot be trimmed now. {error}", remedy) from None
