"""What a check does at each fork, exec and exit of its command's processes, and what has come of it.

A fork or an exec makes an examinee, whose every allocation the tap then reports. At its exit it is scanned,
and its losses join those of the others. That finds what is lost, but not what is hoarded. So a process that
lives long and keeps growing also gets an ordinary trace, which judges that growth.
"""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence

from tracer.blind_spots import BlindSpot, check, filters
from tracer.blind_spots.scan import HEAP_INCONSISTENT
from tracer.engine import layout
from tracer.engine.tap.exchange import Exchange
from tracer.errors import LeaktopError, NoSuchTarget, TargetGone
from tracer.libbpf import BpfUnavailable
from tracer.model import Snapshot
from tracer.pace import Pace
from tracer.scan_result import Scan
from tracer.session.check.examinee import Examinee
from tracer.session.check.losses import Losses
from tracer.session.check.objects import ObjectWatch
from tracer.session.check.sorting import Sorter
from tracer.session.check.unjudged import is_about_unjudged, unjudged_spots
from tracer.session.settings import Settings
from tracer.session.trace import Trace
from tracer.target.command import Command
from tracer.target.lookup import MOST_AT_ONCE
from tracer.target.module_files import SharedFiles
from tracer.target.ptrace import Thread
from tracer.target.supervisor import Claim
from tracer.target.tracee import Tracee

_log = logging.getLogger(__name__)

_MOST_OF_A_KIND = 5  # blind spots; a suite may meet the same one in every test
# A test of a few seconds must get enough scans of its Python objects to show a rise. So a process is due
# again after this many seconds, and all such scans together may take this share of a core.
_OBJECT_SCAN_SECONDS, _OBJECT_SCAN_SHARE = 0.5, 0.2
_GONE = (NoSuchTarget, TargetGone, ProcessLookupError, FileNotFoundError)


class Examination:
    """The supervisor's observer. All its methods are for the supervising thread."""

    def __init__(
        self,
        command: Command,
        settings: Settings,
        tell: Callable[[str], None],
        keep_going: Callable[[], bool],
    ) -> None:
        self.examinees: dict[int, Examinee] = {}
        self.losses = Losses()
        self.sorter = Sorter(self.losses, settings)
        self.traces: dict[int, Trace] = {}  # by number, from 1; also those that have ended with a result
        self.results: dict[int, Snapshot] = {}  # of the traces that have ended, by the same numbers
        self.command_line = command.name
        self.checked = 0
        self._command, self._settings, self._tell, self._keep_going = command, settings, tell, keep_going
        self._files = SharedFiles()
        self._memory_owners: dict[int, int] = {}  # for each child of vfork, the parent whose memory it uses
        self._trace_numbers: dict[int, int] = {}  # of the traces that run, by pid
        self._spots: dict[str | None, dict[BlindSpot, None]] = {}  # by code
        self._has_announced = self._has_seen_the_module = False
        self._trace_count = 0
        self._object_scan_pace = Pace(_OBJECT_SCAN_SHARE)
        self._being_scanned: ObjectWatch | None = None
        self._exchange: Exchange | None = None
        self._has_bpf = True
        try:
            self._exchange = None if settings.engine == "uprobe" else Exchange()
        except BpfUnavailable as error:  # a scan needs none, so the check still holds
            self._has_bpf = False
            self.note(check.NO_STACKS(who="all processes", reason=error, remedy=error.remedy))

    def close(self) -> None:
        for pid in list(self.examinees):
            self._switch_off_and_forget(pid)
        if self._exchange:
            for spot in self._exchange.blind_spots():
                self.note(spot)
            self._exchange.close()
        self._exchange = None

    def note(self, spot: BlindSpot) -> None:
        _log.info("blind spot %s: %s", spot.code, spot.sentence)
        self._spots.setdefault(spot.code, {})[spot] = None

    def blind_spots(self) -> list[BlindSpot]:
        spots = []
        for code, alike in self._spots.items():
            spots += list(alike)[:_MOST_OF_A_KIND]
            if len(alike) > _MOST_OF_A_KIND:
                spots.append(check.MORE_OF_THE_KIND(count=len(alike) - _MOST_OF_A_KIND, code=code))
        if self._settings.module and not self._has_seen_the_module:
            spots.append(filters.MODULE_FILTER_UNMATCHED(text=self._settings.module))
        return spots + self.losses.blind_spots

    def give_up_on(self, pid: int, reason: object, remedy: str = "") -> None:
        who = self.examinees[pid].who if pid in self.examinees else f"Process {pid}"
        self.note(check.PROCESS_NOT_CHECKED(who=who, reason=reason, remedy=remedy))
        self._switch_off_and_forget(pid)

    @contextlib.contextmanager
    def _containing_errors(self, pid: int) -> Iterator[None]:
        """What goes wrong with one process must not end the check of the others."""
        try:
            yield
        except _GONE:
            _log.debug("process %d was killed meanwhile, as its end will tell", pid, exc_info=True)
        except (LeaktopError, OSError) as error:
            _log.warning("process %d cannot be checked", pid, exc_info=True)
            self.give_up_on(pid, error, getattr(error, "remedy", ""))

    def _forget(self, pid: int) -> None:
        if (number := self._trace_numbers.pop(pid, None)) and number not in self.results:
            del self.traces[number]
        if examinee := self.examinees.pop(pid, None):
            examinee.close()

    def _switch_off_and_forget(self, pid: int) -> None:
        """For a process that may run on."""
        if (examinee := self.examinees.get(pid)) and examinee.tapped:
            examinee.tapped.switch_off()
        self._forget(pid)

    def _begin_trace(self, examinee: Examinee) -> None:
        try:
            if len(self._trace_numbers) >= MOST_AT_ONCE:
                raise LeaktopError(f"At most {MOST_AT_ONCE} processes are traced at once.")
            examinee.begin_trace(self._settings)
        except _GONE:
            raise
        except LeaktopError as error:
            cause = check.GROWTH_NOT_JUDGED if examinee.tapped else check.NO_STACKS
            self.note(cause(who=examinee.process.command, reason=error, remedy=error.remedy))
        if examinee.trace:
            self._trace_count += 1
            self._trace_numbers[examinee.process.pid] = self._trace_count
            self.traces[self._trace_count] = examinee.trace

    def _watch_from_the_start(self, examinee: Examinee) -> None:
        if examinee.wants_uprobes and self._has_bpf:
            self._begin_trace(examinee)
        elif self._exchange and (interpreter := examinee.interpreter):
            examinee.objects.await_shutdown(self._exchange, interpreter)

    def execed(self, pid: int, tracee: Tracee) -> Iterator[None]:
        """What the old program had allocated has gone with its address space."""
        self._memory_owners.pop(pid, None)
        self._forget(pid)
        with self._containing_errors(pid):
            examinee = self.examinees[pid] = Examinee(pid, self._files)
            if pid == self._command.pid:
                self.command_line = examinee.process.command
            yield from examinee.start_after_exec(tracee, self._exchange)
            self._watch_from_the_start(examinee)
            if not self._has_announced:
                self._has_announced = True
                self._tell(
                    f"attached to {examinee.process.name} (pid {pid}), to check it and all that it starts"
                )

    def forked(self, parent: int | None, child: int, shares_memory: bool) -> None:
        owner = self._memory_owners.get(parent, parent) if parent else 0  # of the memory
        if owner and shares_memory:
            self._memory_owners[child] = owner
            return
        with self._containing_errors(child):
            examinee = self.examinees[child] = Examinee(child, self._files)
            examinee.start_after_fork(self.examinees.get(owner), self._exchange)
            self._watch_from_the_start(examinee)

    def claims(self, pid: int, tracee: Tracee, number: int) -> Claim:
        """Whether a signal is the tap's own request for a hold, which the process must never see."""
        examinee = self.examinees.get(owner := self._memory_owners.get(pid, pid))
        if number != layout.TAP_SIGNAL or not (examinee and examinee.tapped):
            return Claim.NONE
        with self._containing_errors(owner):
            why = examinee.tapped.take_hold(is_own_thread=owner == pid)
            if why is None:
                return Claim.HOLD if examinee.objects.takes_hold_at(tracee.registers().rip) else Claim.NONE
            return Claim.ENDING if why == layout.TAP_EXIT else Claim.HOLD
        return Claim.HOLD

    def may_allocate_at(self, pid: int, address: int) -> bool:
        if not (examinee := self.examinees.get(pid)):
            return False
        module = examinee.subject.modules.at(address)
        return bool(module and examinee.subject.exports[module].library not in (None, "c++"))

    def exiting(self, pid: int, threads: Sequence[Thread], leaver: Thread | None) -> None:
        with self._containing_errors(pid):
            if (examinee := self.examinees.get(pid)) and examinee.has_started:
                self._take_result(examinee, examinee.scan(threads, leaver, self._keep_going), has_exited=True)
            self._forget(pid)

    def standing(self, pid: int, threads: Sequence[Thread]) -> None:
        """Scans a process that still runs at the end of the check, and has been held for that.

        One that is caught inside malloc, or inside its loader, stays to be held again.
        """
        with self._containing_errors(pid):
            if (examinee := self.examinees.get(pid)) and examinee.has_started:
                scan = examinee.scan(threads, None, self._keep_going)
                if not any(spot.code == HEAP_INCONSISTENT.code for spot in scan.blind_spots):
                    self._take_result(examinee, scan, has_exited=False)
                    self._switch_off_and_forget(pid)

    def ended(self, pid: int, wait_status: int) -> None:
        if pid == self._command.pid:
            self._command.note_end(wait_status)
        self._memory_owners.pop(pid, None)
        if pid in self.examinees and self.examinees[pid].has_started:
            self.give_up_on(pid, "it was killed before it could be scanned.")
        self._forget(pid)

    def _unjudged_spots(self, examinee: Examinee, scan: Scan) -> list[BlindSpot]:
        spots = unjudged_spots(scan)
        if examinee.interpreter and scan.python_version is None and examinee.objects.unjudged is not None:
            # Python has shut down, so its arenas now look like any memory. They were judged before that.
            spots = examinee.objects.unjudged
        if spots and examinee.process.pid != self._command.pid and examinee.system().has_all_the_code:
            return []  # a compiler has a pool of its own, and a suite's author can mend nothing in it
        return [spot if spot.could_hide_leak else spot.in_process(examinee.process.pid) for spot in spots]

    def _take_result(self, examinee: Examinee, scan: Scan, has_exited: bool) -> None:
        pid, modules, wanted = examinee.process.pid, examinee.subject.modules, self._settings.module
        others = [spot for spot in scan.blind_spots if not is_about_unjudged(spot)]
        for spot in (*others, *self._unjudged_spots(examinee, scan)):
            if spot.could_hide_leak:
                reason = spot.sentence.removeprefix("Reachability was not checked: ")
                spot = check.PROCESS_NOT_CHECKED(who=examinee.who, reason=reason, remedy=spot.remedy)
            self.note(spot)
        if examinee.tapped and examinee.tapped.weight > 1:
            self.note(check.LOSSES_SAMPLED(who=examinee.process.command))
        if wanted and any(wanted in module.name for module in (*modules.loaded, *modules.visitors)):
            self._has_seen_the_module = True
        if growth := self.sorter.sort(examinee, scan, has_exited, is_main=pid == self._command.pid):
            self.results[self._trace_numbers[pid]] = growth
        self.checked += scan.checked

    def attend(self) -> None:
        """The upkeep, several times a second."""
        if self._exchange:
            self._exchange.collect()
        must_weed = self._exchange is not None and self._exchange.needs_weeding
        for pid, examinee in list(self.examinees.items()):
            with self._containing_errors(pid):
                if examinee.tapped and must_weed:
                    examinee.tapped.publish_modules()
                if examinee.tapped and self._settings.budget_percent:
                    examinee.tapped.keep_within(self._settings.budget_percent)
                if examinee.trace and examinee.trace.running and examinee.process.alive():
                    examinee.trace.attend()
        if self._exchange and must_weed:
            self._exchange.weed()
        self._watch_objects()

    def _watch_objects(self) -> None:
        """Scans one Python process at a time, the one that has waited longest."""
        if self._being_scanned and not self._being_scanned.is_scanning:
            self._object_scan_pace.spend(self._being_scanned.cpu_seconds)
            self._being_scanned = None
        if self._being_scanned or not self._object_scan_pace.due:
            return
        due_since = time.monotonic() - _OBJECT_SCAN_SECONDS
        waiting = [
            each
            for each in self.examinees.values()
            if each.scanned_at < due_since and not each.objects.is_over and each.interpreter
        ]
        if examinee := min(waiting, key=lambda each: each.scanned_at, default=None):
            examinee.scanned_at, self._being_scanned = time.monotonic(), examinee.objects
            examinee.objects.start_scan()

    def look_for_growth(self) -> dict[int, Snapshot]:
        """About once a second. Gives what the traces see, by their numbers."""
        for pid, examinee in list(self.examinees.items()):
            with self._containing_errors(pid):
                if examinee.tapped and not examinee.was_suspected and examinee.keeps_growing():
                    examinee.was_suspected = True
                    self._begin_trace(examinee)
        return {number: self.results.get(number) or trace.snapshot() for number, trace in self.traces.items()}
