"""Has the gate sample Python's small objects, for as much of the time as the budget allows.

Optimised builds of CPython inline pymalloc for as long as their table of allocators is untouched, so any hook
there costs a busy program a tenth of its time. The gate therefore stands in the table only during windows,
which take up one part in 2^shift of the time, and each sample weighs that much more. A quiet program's window
never closes.

leaktop opens a window as it patches any slot, with the target stopped. The gate takes itself out of the
table, at its first call after the window has closed or the gate has been switched off. See
native/gate/objects.h.
"""

from __future__ import annotations

import logging
import math
import random
import struct
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tracer.blind_spots import BlindSpot
from tracer.blind_spots import gate as causes
from tracer.engine import layout
from tracer.engine.budget import Budget
from tracer.engine.gate.allocator_table import FIRST_FUNCTION_AT, Allocator, AllocatorTable, UnknownAllocator
from tracer.engine.image import gate_image
from tracer.target.cpython import Interpreter
from tracer.target.limits import memory_room
from tracer.target.process import Process
from tracer.target.ptrace import CannotStop, Edit, write_words
from tracer.text import format_bytes

_log = logging.getLogger(__name__)

_PERIOD_SECONDS = 1.0  # from one window to the next, unless a stop is too dear to make so often
_STOPS_SHARE = 0.7  # of what patching earns; the rest is for libraries that are loaded
_LONGEST_SLEEP_SECONDS = 0.04  # a shorter window is waited out, as the next upkeep would come too late
_RETRY_SECONDS = 5.0  # what hinders a window seldom passes sooner, and a try may cost a stop
_MOST_LATE_PERIODS = 3  # that are made up for; the objects of now say little about a longer gap
_MOST_SHIFT = 8  # a window of 4 ms; no program makes objects fast enough to need less
# What a request costs the target in a window, by scripts/bench/objects.py. The gate's timers see about half.
_CALL_SECONDS, _UNSEEN_SHARE = 20e-9, 0.5
_BUDGET_SHARE = 0.5  # of what sampling earns
_USUAL_CALLS = 5e6  # in a CPU second, until a window has counted them
_LEAST_OWN_SHARE = 0.25  # of the CPU time in a window; an estimate below that is not believed
_FADE = 0.8  # of what earlier windows have shown, at each new one
# If leaktop is suspended, the gate closes the window after so many calls: seconds, in the busiest program.
_MOST_CALLS = 50_000_000
# A sampled object lies in malloc's heap, and leaves its place in a pool empty. That can add up to some MB.
_LEAST_ROOM_BYTES = 32 << 20
_MOST_THREADS_CHECKED = 64  # the first with a frame will do, and the list is the target's to corrupt
_REFERENCE_TAGS = 3  # from 3.14, the low bits of a frame's pointer to its code
_OBJECT_TYPE_AT = 8  # ob_type
_HOOKS = ("object_malloc", "object_calloc", "object_realloc")


def _hooks_of(gate: int) -> list[int]:
    return [gate + gate_image().offsets[name] for name in _HOOKS]


def _config_address(gate: int) -> int:
    return gate + gate_image().offsets["object_config"]


def _read_config(process: Process, gate: int) -> np.void:
    size = layout.OBJECT_CONFIG.itemsize
    data = process.read(_config_address(gate), size).ljust(size, b"\0")
    config: np.void = np.frombuffer(bytearray(data), layout.OBJECT_CONFIG)[0]
    return config


def unhook_edits(process: Process, gate: int) -> Iterator[Edit]:
    """What takes a gate of this version out of the table, in a process that makes no call that would."""
    config = _read_config(process, gate)
    for allocator in filter(None, config["allocators"].tolist()):
        for index, (hook, real) in enumerate(zip(_hooks_of(gate), config["real"].tolist())):
            if process.read_word(address := allocator + FIRST_FUNCTION_AT + 8 * index) == hook:
                yield Edit(address, hook, real)


def _frames_are_as_known(process: Process, interpreter: Interpreter) -> bool:
    """The gate follows two pointers from a thread's state. This tries them where a wrong one does no harm."""
    offsets = interpreter.offsets

    def follow(address: int, field: str) -> int:
        return (address and process.read_word(address + offsets[field])) or 0

    thread = follow(follow(interpreter.runtime, "first_interpreter"), "first_thread")
    for _ in range(_MOST_THREADS_CHECKED):
        frame = follow(thread, "frame")
        if offsets["current_frame"] != layout.NO_OFFSET:
            frame = follow(frame, "current_frame")
        code = follow(frame, "code") & ~_REFERENCE_TAGS
        if code and process.read_word(code + _OBJECT_TYPE_AT) == interpreter.code_type:
            return True
        thread = follow(thread, "next_thread")
    return False


class Window(NamedTuple):
    """All the cost of tracing objects falls into the windows, so the target works more slowly in them."""

    seconds: float
    cpu_seconds: float  # that the target used in it
    cost: float  # the part of those that tracing took

    @property
    def untraced_seconds(self) -> float:
        """What its work would have taken. A target that waits for requests would have got no more of them."""
        return self.seconds * max(1 - self.cost / max(self.cpu_seconds, self.seconds), _LEAST_OWN_SHARE)

    def stands_for(self, shift: int) -> float:
        """The seconds in which the target does 2^shift times its work: once in it, and then untraced."""
        return self.seconds + self.untraced_seconds * ((1 << shift) - 1)


class ObjectWindows:
    def __init__(
        self, process: Process, budget: Budget, gate: int, sampling_seconds: Callable[[], float]
    ) -> None:
        """`sampling_seconds` gives what samples and scouts have cost the target since its last call."""
        self._sampling_seconds = sampling_seconds
        self._cpu_before = 0.0
        self.has_gaps = False  # some objects were made while no window was open
        self._process, self._budget, self._gate = process, budget, gate
        self._window_at = gate + layout.GATE_STATE_OFFSET + layout.offset_of(layout.GATE_STATE, "window")
        self._interpreter: Interpreter | None = None
        self._table: AllocatorTable | None = None
        self._problem: str | None = None
        self._opened_at: float | None = None
        self._shift = self._calls_before = 0
        self._period = _PERIOD_SECONDS
        # The windows so far stand for all the time up to here.
        self._covered_until = self._next_at = time.monotonic()
        self._calls = self._seconds = 0.0  # in windows; sums that fade

    def step(self, interpreter: Interpreter | None, loader_state: int) -> None:
        """To be called at each upkeep. The word at `loader_state` is 0 while the loader is idle."""
        now = time.monotonic()
        if self._opened_at is not None and now >= self._opened_at + self._period / 2**self._shift:
            self._close()
        if self._opened_at is not None or now < self._next_at:
            return
        try:
            self._open(interpreter, loader_state)
        except (UnknownAllocator, CannotStop) as error:
            _log.info("Python's objects cannot be sampled now: %s", error)
            self._write(until=self._count())
            self._problem, self.has_gaps = str(error), True
            self._covered_until = self._next_at = time.monotonic() + _RETRY_SECONDS
            return
        if self._opened_at is not None and (length := self._period / 2**self._shift) < _LONGEST_SLEEP_SECONDS:
            time.sleep(length)
            self._close()

    def blind_spots(self) -> list[BlindSpot]:
        return [causes.OBJECTS_NOT_SAMPLED(reason=self._problem)] if self._problem else []

    def _count(self) -> int:
        return int.from_bytes(self._process.read(self._window_at, 4), "little")

    def _write(self, **fields: int) -> None:
        for name, value in fields.items():
            at = self._window_at + layout.offset_of(layout.OBJECT_WINDOW, name)
            self._process.write(at, struct.pack("<I", value % 2**32))

    def _affordable_shift(self) -> int:
        cost = self._budget.cost()
        rate = self._calls / self._seconds if self._seconds else _USUAL_CALLS * (cost.target if cost else 1)
        excess = rate * _CALL_SECONDS / (_BUDGET_SHARE * self._budget.sampling.rate)
        return min(math.ceil(math.log2(max(excess, 1))), _MOST_SHIFT)

    def _find_table(self, interpreter: Interpreter | None) -> AllocatorTable:
        if not interpreter:
            raise UnknownAllocator("The target runs no Python that leaktop knows.")
        if interpreter is not self._interpreter or not self._table:
            if not _frames_are_as_known(self._process, interpreter):
                raise UnknownAllocator("No thread is running Python code with frames as leaktop knows them.")
            code = range(self._gate, self._gate + layout.GATE_CODE_BYTES)
            self._table, self._interpreter = AllocatorTable(self._process, interpreter, code), interpreter
        return self._table

    def _edits(self, interpreter: Interpreter, table: AllocatorTable, found: list[Allocator]) -> list[Edit]:
        """The gate's settings that are out of date, and then the table's words that are not its hooks."""
        config, hooks = _read_config(self._process, self._gate), _hooks_of(self._gate)
        before = config.tobytes()
        if not config["current_thread"]:
            config["current_thread"], config["real"] = table.current_thread, found[0].functions
            for name in ("frame", "current_frame", "code", "instruction"):
                config[name] = interpreter.offsets[name]
        elif config["current_thread"] != table.current_thread:
            raise UnknownAllocator("The gate has served another Python in this process.")
        # Whoever has wrapped a hook may call it at any time. So what it passes calls on to never changes.
        swaps, reals = [], config["real"].tolist()
        for allocator in found:
            for index, (now, hook, real) in enumerate(zip(allocator.functions, hooks, reals)):
                if now not in (hook, real):
                    raise UnknownAllocator("Another allocator has taken the place of Python's.")
                if now == real:
                    swaps.append(Edit(allocator.address + FIRST_FUNCTION_AT + 8 * index, real, hook))
        # When tracemalloc stops, it writes its copies back into the table's entries, hooks and all.
        places = dict.fromkeys(
            [*table.entries, *(each.address for each in found), *config["allocators"].tolist()]
        )
        config["allocators"] = [*places, *[0] * layout.OBJECT_ALLOCATORS][: layout.OBJECT_ALLOCATORS]
        words = zip(struct.iter_unpack("<Q", before), struct.iter_unpack("<Q", config.tobytes()))
        address = _config_address(self._gate)
        settings = [
            Edit(address + 8 * at, None, new) for at, ((old,), (new,)) in enumerate(words) if old != new
        ]
        # A kill may come between two writes, so the word that marks the settings as made is the last of them.
        return [*reversed(settings), *swaps]

    def _patch(self, edits: list[Edit], loader_state: int) -> None:
        """Also spaces the windows so that the budget can pay for a stop before each."""
        account = self._budget.patching
        self._write(shift=layout.WINDOW_OPENING, until=self._count() + _MOST_CALLS)
        spent_before = account.spent
        self._budget.bill_stop(account, write_words(self._process, edits, loader_state)[1])
        affordable = (account.spent - spent_before) / (_STOPS_SHARE * account.rate)
        self._period = _FADE * self._period + (1 - _FADE) * max(affordable, _PERIOD_SECONDS)

    def _open(self, interpreter: Interpreter | None, loader_state: int) -> None:
        table = self._find_table(interpreter)
        if not interpreter or not (found := table.pymalloc()):  # with PYTHONMALLOC=malloc, all is seen anyway
            self._covered_until = self._next_at = time.monotonic() + _RETRY_SECONDS
            return
        if (room := memory_room(self._process)) is not None and room < _LEAST_ROOM_BYTES:
            raise UnknownAllocator(
                f"The target is only {format_bytes(room)} below its cgroup's memory limit."
            )
        if edits := self._edits(interpreter, table, found):
            if not self._budget.patching.in_credit:
                return
            self._patch(edits, loader_state)
        # Windows that come late follow each other sooner, but do not make up for a long absence.
        self._covered_until = max(self._covered_until, time.monotonic() - _MOST_LATE_PERIODS * self._period)
        self._shift = self._affordable_shift()
        self._calls_before = self._count()
        self._cpu_before = self._process.cpu_seconds()
        self._sampling_seconds()
        self._write(until=self._calls_before + _MOST_CALLS, shift=self._shift)
        self._opened_at = time.monotonic()
        self.has_gaps |= self._shift > 0

    def _close(self) -> None:
        """Learns from this window how fast objects are made, and plans the next.

        The next is due after the time that this one stands for. If it follows at once, the gate stays in the
        table.
        """
        goes_on = not self._shift and not self._affordable_shift()
        count, seconds = self._count(), time.monotonic() - (self._opened_at or 0)
        if not goes_on:
            self._write(until=count)
        calls = (count - self._calls_before) % 2**32
        cost = calls * _CALL_SECONDS + self._sampling_seconds()
        window = Window(seconds, self._process.cpu_seconds() - self._cpu_before, cost)
        self._calls = self._calls * _FADE + calls
        self._seconds = self._seconds * _FADE + window.untraced_seconds
        self._budget.bill_passing(calls * _CALL_SECONDS * _UNSEEN_SHARE)
        self._opened_at = None
        if not goes_on:
            self._covered_until += window.stands_for(self._shift)
            # At a random moment, or windows could keep in step with a program that works once a second.
            self._next_at = self._covered_until + random.uniform(-0.5, 0.5) * self._period
        else:
            self._covered_until, self._next_at = time.monotonic(), 0.0
