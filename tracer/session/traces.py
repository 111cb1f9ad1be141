"""The processes of a run, present and past. There are several where it takes in workers or follows.

Each trace gets a number as it begins, and one of them is the main one, which heads the result. A trace that
has ended is kept with its last snapshot. After an exec or a restart, a new trace becomes the main one.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tracer.analysis.analyzer import Analyzer
from tracer.blind_spots import BlindSpot, session
from tracer.errors import LeaktopError, NoSuchTarget, TargetGone
from tracer.growth import SHORTEST_SPAN
from tracer.model import SITE_BITS, Heap, Part, Series, Snapshot
from tracer.pace import Pace
from tracer.session.joining import joined, part_of, renumbered
from tracer.session.relatives import Departed, Relatives
from tracer.session.schedule import ScanSchedule
from tracer.session.settings import Settings
from tracer.session.trace import Trace
from tracer.target.ending import UNKNOWN
from tracer.target.lookup import MOST_AT_ONCE, Selection
from tracer.target.process import Identity
from tracer.target.table import reread
from tracer.target.tree import read_counters

_log = logging.getLogger(__name__)

_MOST_REMEMBERED = 32  # traces that have ended with nothing leaking; a server may start workers for ever
_RESTART_SECONDS = 30.0  # enough for condor_master or systemd to start a daemon again
_LOADING_SECONDS = 0.2  # for the loader, after an exec
_FINDING_SECONDS = 1.0  # to notice a new process, and to attach to it
# The search for new processes reads /proc, which takes long on a crowded host. So it is paced.
_SEARCH_SHARE, _SHORTEST_SEARCH_GAP, _LONGEST_SEARCH_GAP = 0.003, 0.5, 10.0


class _Past(NamedTuple):
    snapshot: Snapshot
    analyzer: Analyzer
    began: float
    ended: str | None  # why, unless it was traced to the end of the run
    was_killed: bool


def _has_execed(identity: Identity) -> bool:
    """Of a process whose address space has gone: whether it has another."""
    return read_counters(identity) is not None and reread(identity) is not None


class Traces:
    def __init__(self, settings: Settings, tell: Callable[[str], None]) -> None:
        self.live: dict[int, Trace] = {}
        self.failure: LeaktopError | None = None  # why the main process's recording ended early
        self.ending = UNKNOWN  # of the main process
        self._settings, self._tell = settings, tell
        self._past: dict[int, _Past] = {}
        self._count = 0  # of the traces that have begun, and so the number of the next
        self._main = 0  # the number of the main one
        self._relatives: Relatives | None = None
        self._departed: Departed | None = None
        self._restart_deadline = 0.0
        self._searching = Pace(_SEARCH_SHARE, _SHORTEST_SEARCH_GAP, _LONGEST_SEARCH_GAP)
        self._untraced, self._why_untraced = 0, ""
        self._began = self._started = 0.0  # the first attach, by the monotonic clock and in Unix time
        self._notes: list[BlindSpot] = []
        self._schedule: ScanSchedule | None = None

    @property
    def main(self) -> Trace | None:
        return self.live.get(self._main)

    @property
    def awaits_restart(self) -> bool:
        return self._departed is not None and time.monotonic() < self._restart_deadline

    @property
    def has_begun(self) -> bool:
        return self._count > 0

    def _add(self, identity: Identity, main: bool) -> Trace:
        trace = Trace(identity, self._settings)
        if not self._count:
            self._began, self._started = trace.began, time.time()
        if main:
            # A wrapper's memory went with its exec, and is of no interest unless it leaked.
            if not self._settings.follow and self._count and not self._past[self._main].snapshot.findings:
                del self._past[self._main]
            self._main, self._departed = self._count, None
        if self._settings.may_scan:
            if not self._schedule or not self.live:
                self._schedule = ScanSchedule()
            else:
                self._schedule.stir()
            trace.schedule = self._schedule
        self.live[self._count] = trace
        self._count += 1
        self.relay_notices(trace)
        return trace

    def _announce(self, verb: str, trace: Trace) -> None:
        engine, process = trace.engine, trace.process
        pause = f", paused {engine.pause_seconds * 1000:.1f} ms" if engine.pause_seconds else ""
        self._tell(f"{verb} {process.name} (pid {process.pid}) with the {engine.name} engine{pause}")

    def begin(self, selection: Selection) -> None:
        main, *workers = selection.processes
        self._add(main, main=True)
        for worker in workers:
            self._try_adding(worker, main=False)
        for trace in self.live.values():  # only now: scripts take the first such line to mean all of them
            self._announce("attached to", trace)
        if fits := (lambda _: True) if self._settings.follow else selection.fits:
            self._relatives = Relatives(selection.processes, fits, selection.unit)

    def follow_exec(self, identity: Identity) -> None:
        """Trace the main process again, while it is held at the start of its new program."""
        self._announce("following", self._add(identity, main=True))

    def relay_notices(self, trace: Trace) -> None:
        while trace.engine.notices:
            self._tell(trace.engine.notices.pop(0))

    def scan_when_due(self) -> None:
        """Start an automatic scan of the process that has waited longest, if its budget allows the stops."""
        traces, schedule = [trace for trace in self.live.values() if trace.running], self._schedule
        if not schedule or not traces:
            return
        for trace in traces:
            trace.collect_scan()
        affordable = [trace for trace in traces if trace.engine.budget.scans.in_credit]
        if affordable and not any(trace.scan for trace in traces):
            urgent = [trace for trace in affordable if trace.engine.awaits_a_scan(trace.scan_began_at)]
            if urgent or schedule.is_due(len(traces)):
                min(urgent or affordable, key=lambda trace: trace.scan_began_at).start_scan(is_automatic=True)
        for trace in traces:
            account = trace.engine.budget.scans
            is_affordable = account.in_credit or -account.credit < account.rate * SHORTEST_SPAN
            trace.scan_is_near = is_affordable and schedule.is_near(len(traces))

    def retire(self, number: int) -> None:
        trace = self.live[number]
        try:
            snapshot = trace.finish()
            early = f"the target {trace.ending.words}" if trace.gone else "recording had to end"
            ended = None if trace.running else early
            self._past[number] = _Past(snapshot, trace.analyzer, trace.began, ended, trace.ending.was_killed)
        finally:
            del self.live[number]
            self.relay_notices(trace)
        if number == self._main:
            self.failure, self.ending = trace.stopped, trace.ending
        if trace.ending.was_killed:
            self._tell(f"{trace.process.name} (pid {trace.process.pid}) {trace.ending.words}")
        clean = [key for key, past in self._past.items() if key != self._main and not past.snapshot.findings]
        for key in clean[:-_MOST_REMEMBERED]:
            del self._past[key]

    def retire_main(self) -> None:
        self.retire(self._main)

    def note(self, blind_spot: BlindSpot) -> None:
        self._notes.append(blind_spot)

    def give_up(self, error: LeaktopError) -> None:
        self.failure = error
        self.note(session.EXEC_NOT_FOLLOWED(reason=error))

    def _try_adding(self, identity: Identity, main: bool) -> Trace | None:
        try:
            if len(self.live) >= MOST_AT_ONCE and not main:
                raise LeaktopError(f"At most {MOST_AT_ONCE} are traced at once.")
            return self._add(identity, main)
        except (NoSuchTarget, TargetGone):
            _log.debug("process %d ended before it could be traced", identity.pid)
        except LeaktopError as error:
            _log.warning("process %d is not traced", identity.pid, exc_info=True)
            self._untraced, self._why_untraced = self._untraced + 1, str(error)
        return None

    def _follow(self, identity: Identity, main: bool) -> None:
        if trace := self._try_adding(identity, main):
            trace.extra_blind_spots.append(session.START_MISSED())
            self._announce("following", trace)

    def retire_ended(self, may_restart: bool) -> None:
        for number, trace in list(self.live.items()):
            if trace.running:
                continue
            self.retire(number)
            process = trace.process
            if not (trace.gone and self._settings.follow):
                continue
            if _has_execed(process.identity):
                time.sleep(_LOADING_SECONDS)
                self._follow(process.identity, number == self._main)
            elif number == self._main and may_restart:
                self._departed = Departed(process.identity, process.name, trace.parent)
                self._restart_deadline = time.monotonic() + _RESTART_SECONDS
                self._tell(
                    f"process {process.pid} has exited; waiting {_RESTART_SECONDS:.0f} s for a restart"
                )

    def find_newcomers(self) -> None:
        """Takes in one at a time, so that the others' upkeep comes in between."""
        if not (self._relatives and self._searching.due):
            return
        with self._searching.working():
            successor = self._departed.successor() if self._departed and self.awaits_restart else None
            newcomer = successor or self._relatives.take_lasting()
        if successor:
            self._relatives.adopt(successor)
            self._departed = None
        if newcomer:
            self._follow(newcomer, main=bool(successor))
            self._searching.hurry()

    def _blind_spots(self) -> list[BlindSpot]:
        spots, relatives = list(self._notes), self._relatives
        if relatives and (self._settings.follow or relatives.has_seen_brief_ones):
            spots.append(session.BRIEF_CHILDREN(seconds=relatives.longest_wait + _FINDING_SECONDS))
        if self._untraced:
            spots.append(session.RELATIVES_NOT_TRACED(count=self._untraced, reason=self._why_untraced))
        return spots

    def snapshot(self) -> Snapshot:
        parts = {number: past.snapshot for number, past in self._past.items()}
        parts.update((number, trace.snapshot()) for number, trace in self.live.items())
        if self._count == 1 and not self._settings.follow:
            return parts[0]._replace(blind_spots=(*parts[0].blind_spots, *self._blind_spots()))
        seconds = max(self._start_of(number) + part.seconds for number, part in parts.items())
        parts = {number: renumbered(part, number) for number, part in parts.items()}
        listed = self._listed(parts)
        snapshot = joined(parts.pop(self._main), list(parts.values()))
        spots = [*snapshot.blind_spots, *self._blind_spots()]
        heap = snapshot.heap and self._in_run_time(snapshot.heap)
        return snapshot._replace(
            started=self._started, seconds=seconds, blind_spots=tuple(spots), heap=heap, parts=listed
        )

    def _start_of(self, number: int) -> float:
        return (self.live.get(number) or self._past[number]).began - self._began

    def _listed(self, snapshots: Mapping[int, Snapshot]) -> tuple[Part, ...]:
        """The main process, those that run, and the last few that leaked or were killed and have no heir."""
        ended = {number: past for number, past in self._past.items() if past.ended}
        running = sorted(snapshots.keys() - ended.keys())
        programs = {snapshots[number].target.command for number in running}
        missed = [
            number
            for number, past in reversed(ended.items())
            if (past.was_killed or past.snapshot.findings) and past.snapshot.target.command not in programs
        ]
        return tuple(
            part_of(
                snapshots[number]._replace(ended=ended[number].ended if number in ended else None),
                number,
                self._start_of(number),
                [snapshots[other] for other in ended if other < number],
            )
            for number in dict.fromkeys([self._main, *running, *missed[:MOST_AT_ONCE]])
        )

    def _in_run_time(self, heap: Heap) -> Heap:
        """A scan is dated from its own process's attach, which after a restart is not the run's."""
        main = self.live.get(self._main) or self._past.get(self._main)
        return heap._replace(seconds=heap.seconds + main.began - self._began) if main else heap

    def scans(self) -> Sequence[Heap]:
        main = self.live.get(self._main) or self._past.get(self._main)
        return [self._in_run_time(heap) for heap in main.analyzer.scans.kept] if main else ()

    def history(self, site_id: int) -> Series:
        number, site = divmod(site_id, 1 << SITE_BITS)
        if not (owner := self.live.get(number) or self._past.get(number)):
            return Series((), ())
        series, offset = owner.analyzer.history(site), owner.began - self._began
        return Series([at + offset for at in series.seconds], series.values) if offset else series

    def close(self) -> None:
        while self.live:
            trace = self.live.popitem()[1]
            trace.close()
            self.relay_notices(trace)
