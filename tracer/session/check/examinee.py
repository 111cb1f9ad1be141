"""One process image of a check: how its blocks are recorded, and what its scan says of them."""

from __future__ import annotations

import itertools
import logging
import math
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.engine.base import Subject
from tracer.engine.exports import SharedExports
from tracer.engine.recording.callers import NO_STACK, RawStack
from tracer.engine.tap.engine import TapEngine
from tracer.engine.tap.exchange import Exchange
from tracer.engine.tap.install import await_libraries
from tracer.engine.tap.tapped import Tapped, tap
from tracer.errors import EngineUnavailable, LeaktopError
from tracer.heap import LiveMemory, scan_heap
from tracer.scan_result import Scan
from tracer.session.check.last_frames import clear_last_frames
from tracer.session.check.objects import ObjectWatch
from tracer.session.check.system import System
from tracer.session.settings import Settings
from tracer.session.trace import Trace
from tracer.target.loader import entry_module, require_x86_64
from tracer.target.module_files import SharedFiles
from tracer.target.modules import Module, Modules
from tracer.target.process import Process
from tracer.target.ptrace import Thread
from tracer.target.tracee import Tracee

_log = logging.getLogger(__name__)

_RISES_TO_SUSPECT = 5  # new highs, at looks a second apart; start-up makes fewer
# A block's identity is the serial number that the tap gave it, which its copies in forked children share. A
# block that the tap did not see has the highest bit set, then its process's lineage, and then its address. A
# lineage is a program with all that is forked from it, up to the next exec.
_UNRECORDED, _ADDRESS_BITS = 1 << 63, 47
_SHELL_OR_INTERPRETER = re.compile(r"(ba|da|a|z|k|tc)?sh$|busybox|perl|ruby|node|make|xargs")
_lineages = itertools.count()


class Recorded(NamedTuple):
    """The outstanding blocks that have a stack, by address."""

    address: NDArray[np.uint64]
    size: NDArray[np.uint64]
    key: NDArray[np.uint64]  # of its stack
    identity: NDArray[np.uint64]  # that its copies in forked children share
    stack_of: Callable[[int], RawStack]
    allocations: Mapping[int, int]  # how many blocks each stack has made


class Examinee:
    """A process between its fork or exec and its next exec or its exit."""

    def __init__(self, pid: int, files: SharedFiles) -> None:
        self.process = process = Process(pid)  # its pid is its own for as long as it is supervised
        try:
            if not (modules := Modules(process, files)).loaded[1:]:  # nothing but the vDSO could be read
                require_x86_64(process)
            self.subject = Subject(process, modules, SharedExports())
            self.program = entry_module(process, modules)
        except BaseException:
            process.close()
            raise
        self.tapped: Tapped | None = None
        self.trace: Trace | None = None
        self.objects = ObjectWatch(process, modules)
        self.scanned_at = time.monotonic()  # for its objects; at first, when it began
        self.has_started = False  # until then only the loader has run, and nothing can be lost
        self.wants_uprobes = False
        self.was_suspected = False  # of growth
        self._lineage = next(_lineages)
        self.is_a_fork = False
        self._first_own_serial = 0  # blocks with a lower one came with the fork
        self._highs, self._rises = np.zeros(3), np.zeros(3)  # for each level that `keeps_growing` reads

    @property
    def who(self) -> str:
        return f"{self.process.command} (pid {self.process.pid})"

    def close(self) -> None:
        self.objects.close()
        if self.trace:
            self.trace.close()
        if self.tapped:
            self.tapped.close()
        self.trace = self.tapped = None
        self.process.close()

    def start_after_exec(self, tracee: Tracee, exchange: Exchange | None) -> Iterator[None]:
        """Steps it up to its own code. The tap goes in if it can; if not, uprobes are wanted."""
        has_own_malloc = self.program and "malloc" in self.subject.exports[self.program].defined
        try:
            if exchange and not has_own_malloc:
                self.tapped = yield from tap(exchange, self.subject, tracee)
            elif self.program and self.program.elf.segment("PT_INTERP"):
                yield from await_libraries(tracee)
        except EngineUnavailable as error:
            _log.info("the tap cannot go into process %d: %s", self.process.pid, error)
        self.has_started, self.wants_uprobes = True, not self.tapped

    def start_after_fork(self, parent: Examinee | None, exchange: Exchange | None) -> None:
        self.has_started = self.is_a_fork = True
        if parent:
            self._lineage, self.wants_uprobes = parent._lineage, parent.wants_uprobes
        if parent and parent.tapped and exchange:
            self.tapped = parent.tapped.forked(self.subject)
            self._first_own_serial = exchange.next_serial

    def begin_trace(self, settings: Settings) -> None:
        """Uprobes record a process that has no tap. With the tap, a trace only judges its growth."""
        if tapped := self.tapped:
            self.trace = Trace(self.process.identity, settings, lambda subject: TapEngine(subject, tapped))
        else:
            self.trace = Trace(self.process.identity, settings._replace(engine="uprobe"))

    @property
    def interpreter(self) -> Module | None:
        """The module that has Python in it."""
        _, modules, exports = self.subject
        found = (each for each in modules.loaded if "Py_Initialize" in exports[each].dynamic)
        return next(found, None) if self.has_started else None

    def keeps_growing(self) -> bool:
        """Reads its heap, its descriptors and its address space, and counts the new highs of each.

        This is no verdict. It only says that a trace, which is dear, is worth starting.
        """
        heap = self.tapped.blocks().size.sum() if self.tapped else 0
        levels = np.array([heap, self.process.descriptor_count(), self.process.virtual_pages()], float)
        self._rises += (levels > self._highs) & (self._highs > 0)
        self._highs = np.maximum(self._highs, levels)
        return bool(self._rises.max() >= _RISES_TO_SUSPECT)

    def identities(self, addresses: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """Of blocks that the tap did not see. Two at one address in one lineage are taken for one."""
        return addresses | np.uint64((self._lineage << _ADDRESS_BITS) % _UNRECORDED | _UNRECORDED)

    def are_inherited(
        self, identities: NDArray[np.uint64], are_recorded: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """Uprobes begin anew in a forked child, so there a block that they did not see is its parent's."""
        return (identities < np.uint64(self._first_own_serial)) | (~are_recorded & self.is_a_fork)

    def recorded(self) -> Recorded:
        if self.tapped:
            own = self.tapped.blocks()
            return Recorded(
                own.address, own.size, own.stack, own.serial, self.tapped.stack_of, self.tapped.allocations()
            )
        if not self.trace or self.trace.stopped:
            nothing = np.zeros(0, np.uint64)
            return Recorded(nothing, nothing, nothing, nothing, lambda _: NO_STACK, {})
        blocks, stacks = self.trace.engine.recorder.blocks(), self.trace.engine.recorder.stacks
        made = dict(enumerate(self.trace.engine.totals().allocated_blocks.astype(np.int64).tolist()))
        order = np.argsort(blocks.address)
        addresses, sites = blocks.address[order], blocks.site[order].astype(np.uint64)
        return Recorded(
            addresses, blocks.size[order], sites, self.identities(addresses), stacks.__getitem__, made
        )

    def system(self) -> System:
        modules, root = self.subject.modules, os.readlink(self.process.path("root"))
        return System(root, self.program, [*modules.loaded, *modules.visitors])

    def is_a_plain_tool(self) -> bool:
        """Whether it is the system's, and no shell or interpreter that may yet run anything."""
        if not self.has_started or not self.program or _SHELL_OR_INTERPRETER.match(self.program.name):
            return False
        try:
            return self.system().has_all_the_code
        except (LeaktopError, OSError):  # it is on its way out
            return False

    def scan(self, threads: Sequence[Thread], leaver: Thread | None, keep_going: Callable[[], bool]) -> Scan:
        process, modules, exports = self.subject
        self.objects.close()
        modules.refresh()
        if leaver:
            c_libraries = (module for module in modules.loaded if exports[module].is_c_library)
            clear_last_frames(process, next(c_libraries, self.program), leaver.stack_pointer)
        with LiveMemory(process, modules.loaded, most_swap=math.inf, held_threads=threads) as memory:
            return scan_heap(memory, keep_going=lambda _: keep_going(), name_owners=False, list_lost=True)
