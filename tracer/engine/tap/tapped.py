"""One process with the tap in it: its place in the shared tables, its blocks and their stacks."""

from __future__ import annotations

import contextlib
import logging
import os
from collections import Counter
from collections.abc import Generator, Sequence

from tracer.engine import layout
from tracer.engine.base import Subject
from tracer.engine.exports import Exports
from tracer.engine.recording.callers import NO_STACK, RawStack
from tracer.engine.recording.stacks import Stacks
from tracer.engine.tap import install
from tracer.engine.tap.exchange import Exchange, Place
from tracer.engine.tap.ledger import Entries
from tracer.engine.tap.tables import ProcessTable
from tracer.errors import EngineUnavailable, LeaktopError, MalformedFile
from tracer.target.loader import entry_module
from tracer.target.tracee import Tracee

_log = logging.getLogger(__name__)

_REPORT_SECONDS = 1e-6  # what a report costs its process, on average over allocations and releases
_FREE_REPORTS = 100_000  # a budget leaves these alone, so that a short test keeps all its stacks
_MOST_HALVINGS = 24  # one address in 16 million; this only ends the halving where no CPU time was measured


class Tapped:
    def __init__(
        self, exchange: Exchange, subject: Subject, address: int, parent: Tapped | None = None
    ) -> None:
        self._exchange, self._subject, self._address = exchange, subject, address
        self._place: Place = exchange.open_place(parent._place if parent else None)
        self._table: ProcessTable = ProcessTable(parent._table if parent else None)
        self._program = entry_module(subject.process, subject.modules)
        self._stacks = Stacks(subject.modules, self._table, subject.exports, self._program, exchange.codes)
        self.exit_diversion: install.Diversion | None = parent.exit_diversion if parent else None
        self._decoded: dict[int, RawStack] = {}
        self._budgeted_at = 0, 0.0  # the reports and the CPU time, when the rate was last set
        try:
            self.publish_modules()
            self._configure()
        except BaseException:
            self.close()
            raise

    @property
    def weight(self) -> int:
        """How many blocks each recorded one stands for."""
        return 1 << self._place.ledger.halvings

    def _configure(self) -> None:
        install.configure(
            self._subject.process, self._address, self._place.token, self._place.ledger.unsampled
        )

    def forked(self, child: Subject) -> Tapped:
        return Tapped(self._exchange, child, self._address, self)

    def publish_modules(self) -> None:
        process, modules, exports = self._subject
        settings = self._place.settings
        # Looking for an interpreter in every module would take a millisecond for each.
        if pythons := [module for module in modules.loaded if _may_be_python(exports[module])]:
            namespace = os.stat(process.path("ns/pid"))
            settings["namespace_device"], settings["namespace_inode"] = namespace.st_dev, namespace.st_ino
            is_musl = any(exports[module].library == "musl" for module in modules.loaded)
            self._stacks.python.publish(settings["python"], pythons, self._program, is_musl)
        self._exchange.tables.publish(self._table, settings, modules.loaded)

    def take_hold(self, is_own_thread: bool) -> int | None:
        """Why the tap has asked for its signal, if it has. The thread may be a vfork child's."""
        self._exchange.collect()
        if not (holds := self._place.holds):
            return None
        # Several threads may be waiting, and which asked for what is not known.
        if layout.TAP_LOADER in holds and self._subject.modules.refresh():
            self.publish_modules()
        if (why := holds.pop(0)) == layout.TAP_EXIT and is_own_thread and self.exit_diversion:
            self.exit_diversion.undo(self._subject.process)
        return why

    def keep_within(self, budget_percent: float) -> None:
        """Halves the share of addresses that are reported until their cost fits. It never rises again."""
        ledger, seconds = self._place.ledger, self._subject.process.cpu_seconds()
        if (reports := ledger.reports - self._budgeted_at[0]) < _FREE_REPORTS / self.weight:
            return
        cost, used = reports * _REPORT_SECONDS, seconds - self._budgeted_at[1]
        self._budgeted_at = ledger.reports, seconds
        while cost > budget_percent / 100 * used and ledger.halvings < _MOST_HALVINGS:
            cost, ledger.halvings = cost / 2, ledger.halvings + 1
        self._configure()

    def blocks(self) -> Entries:
        self._exchange.collect()
        return self._place.ledger.blocks()

    def allocations(self) -> Counter[int]:
        return self._place.ledger.allocations()

    def stack_of(self, digest: int) -> RawStack:
        """Only the few stacks that are asked for are ever decoded."""
        if digest not in self._decoded:
            native, python = self._exchange.records_of(digest)
            self._decoded[digest] = self._stacks.decode(native, python) if native else NO_STACK
        return self._decoded[digest]

    def switch_off(self) -> None:
        """For a process that outlives the check."""
        with contextlib.suppress(LeaktopError):  # it has just gone
            install.configure(self._subject.process, self._address, 0, 0)

    def close(self) -> None:
        self._exchange.tables.withdraw(self._table)
        self._exchange.close_place(self._place)


def _may_be_python(exports: Exports) -> bool:
    with contextlib.suppress(MalformedFile):
        return "Py_Initialize" in exports.dynamic or bool(exports.module.elf.section(".PyRuntime"))
    return False


def tap(exchange: Exchange, subject: Subject, tracee: Tracee) -> Generator[None, None, Tapped]:
    """Steps a process from its exec to just before its libraries are relocated. Raises EngineUnavailable."""
    process, modules, exports = subject
    loaders = [exports[module] for module in modules.loaded if "_dl_debug_state" in exports[module].dynamic]
    if not loaders:
        raise EngineUnavailable("It is statically linked.")
    address = yield from install.map_tap(process, tracee, loaders[0])
    yield from install.await_libraries(tracee)
    modules.refresh()
    linked: Sequence[Exports] = [exports[module] for module in modules.loaded]
    if not (allocators := [each for each in linked if each.is_c_library or each.only_allocates]):
        raise EngineUnavailable("It loads no allocator that leaktop knows.")
    install.bind(process, address, allocators)
    if not install.hook_loader(process, address, loaders[0]):
        _log.warning(
            "process %d cannot be held at a dlopen, so stacks will end at later libraries", process.pid
        )
    tapped = Tapped(exchange, subject, address)
    c_library = next((each for each in allocators if each.is_c_library and "_exit" in each.dynamic), None)
    if c_library:
        tapped.exit_diversion = install.hook_exit(process, address, c_library)
    return tapped
