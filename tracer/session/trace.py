"""One process image under trace: its engine, its names and its verdicts."""

from __future__ import annotations

import contextlib
import logging
import math
import operator
import os
import time
from collections.abc import Callable

import numpy as np

from tracer.accounting.meter import Meter
from tracer.analysis.analyzer import Analyzer
from tracer.analysis.losses import quarry_of
from tracer.analysis.placement import Placement
from tracer.blind_spots import BlindSpot, filters, gate, session
from tracer.blind_spots.stacks import STACKS_CUT_SHORT
from tracer.engine.base import STEER_SECONDS, Engine, EngineStopped, Subject
from tracer.engine.choose import start_engine
from tracer.engine.claim import claim
from tracer.engine.exports import ExportsCache
from tracer.engine.resources.watcher import Resources
from tracer.engine.uprobes.bursts import Bursts
from tracer.errors import LeaktopError, TargetGone
from tracer.model import Snapshot, Target
from tracer.pace import Pace
from tracer.session.emptied import emptied_sites
from tracer.session.naming import Namer
from tracer.session.python_heap import PythonHeap
from tracer.session.scanning import Scan, ScanResult, can_walk, holder_of
from tracer.session.schedule import ScanSchedule
from tracer.session.settings import Settings
from tracer.session.versions import own_versions
from tracer.target.ending import UNKNOWN, EndingWatch
from tracer.target.jobs import job_of
from tracer.target.modules import Modules
from tracer.target.process import Identity, Process
from tracer.target.table import age_of, read_entry

_log = logging.getLogger(__name__)

_FIRST_STEER_SECONDS = 0.1  # until then the gate records every call that its credit allows
_CALM_SECONDS = 15.0  # libraries are mostly loaded in a row, within this of one another
# Once nothing has grown for so long, leaktop saves its own time. It steers less often, and judges with this
# share of a core, though at least every few seconds.
_STEADY_SECONDS, _STEADY_STEER_SECONDS = 180.0, 3.0
_SUSPICION_SECONDS = 20.0  # in which scans can make a finding of a site that has begun to rise
_STEADY_JUDGING_SHARE, _LONGEST_JUDGING_GAP = 0.0005, 4.5
_NAMING_SECONDS = 30.0  # at the end, at most
# The lines of /proc/PID/status that explain most failures to attach.
_LOGGED_STATUS = ("State", "Uid", "NSpid", "Threads", "TracerPid", "Seccomp", "VmRSS", "VmLck")


class Trace:
    def __init__(
        self,
        target: Identity | int,
        settings: Settings,
        own_engine: Callable[[Subject], Engine] | None = None,
    ) -> None:
        """`own_engine` makes one that needs no start, in place of that of the settings."""
        self.stopped: EngineStopped | None = None
        self.gone = False
        self.is_exiting = False  # it is held at its exit, and has freed all that it will
        self.ending = UNKNOWN  # how it went, once it has
        self.scan: Scan | None = None
        self.scan_began_at = -math.inf  # the last one
        self.scan_is_near = False
        self.schedule: ScanSchedule | None = None  # which is told of its scans, and of what begins to rise
        self.analyzer = Analyzer()
        self.extra_blind_spots: list[BlindSpot] = []
        self._module = settings.module
        self._shown = operator.methodcaller("passes_through", settings.module) if settings.module else None
        self._scanned = ScanResult()
        self._suspects: set[int] = set()  # the holders that grow
        self._python_heap = PythonHeap()
        self._placement: Placement | None = None
        self._latest: Snapshot | None = None
        self._judging = Pace(_STEADY_JUDGING_SHARE, longest=_LONGEST_JUDGING_GAP)
        with contextlib.ExitStack() as undo:
            self.process = process = undo.enter_context(Process(target))
            pid = process.pid
            if pid == os.getpid():
                raise LeaktopError("leaktop cannot trace itself.", "Choose another process.")
            undo.enter_context(claim(pid))
            status = process.status()
            _log.info(
                "process %d is %s: %s", pid, process.name, {key: status.get(key) for key in _LOGGED_STATUS}
            )
            self._ending_watch = undo.enter_context(contextlib.closing(EndingWatch(pid)))
            parent = read_entry(int(status["PPid"]))
            self.parent = parent.identity if parent else None
            self._meter = Meter(process)
            self._namer = Namer(process.path("root"))
            undo.callback(self._namer.close)
            subject = Subject(process, Modules(process), ExportsCache())
            for module in subject.modules.loaded:
                _log.debug("module %s, build id %s", module.path, module.build_id)
            if own_engine:
                self.engine = own_engine(subject)
            else:
                self.engine = start_engine(
                    subject,
                    settings.engine,
                    settings.budget_percent,
                    settings.sizes,
                    lambda: settings.may_scan and can_walk(subject),
                )
            undo.callback(self.engine.close)
            self._bursts = Bursts(self.engine)
            undo.callback(self._bursts.close)
            launched = int(status["PPid"]) == os.getpid() and status["State"].startswith("T")
            self._resources = Resources(self.engine, from_the_start=launched)
            undo.callback(self._resources.close)
            self.began, self._started = time.monotonic(), time.time()
            self._age_at_attach = age_of(process.identity)
            self._read_totals()
            self._undo = undo.pop_all()
        self._steer_at, self._stirred_at = self.began + _FIRST_STEER_SECONDS, self.began
        self._steady_at = self.began + _STEADY_SECONDS
        host = os.uname().nodename
        self._target = Target(pid, process.command, host, own_versions(), job_of(process.identity))

    @property
    def running(self) -> bool:
        return not self.gone and not self.stopped

    @property
    def is_calm(self) -> bool:
        """Whether it has lately loaded no library, and had no system calls watched."""
        return time.monotonic() > self._stirred_at + _CALM_SECONDS

    @property
    def is_steady(self) -> bool:
        """Whether nothing in it has grown for minutes."""
        return time.monotonic() > self._steady_at

    def attend(self) -> None:
        """The engine's upkeep."""
        try:
            if not self.process.alive():
                raise self.process.gone()
            modules_changed = self.engine.watch()
            self._resources.watch()
            self._bursts.watch(modules_changed)
            if modules_changed or self._resources.is_watching:
                self._stirred_at = time.monotonic()
            is_due = time.monotonic() >= self._steer_at
            if is_due or self.engine.is_urgent():
                gap = self.engine.steer_seconds = (
                    _STEADY_STEER_SECONDS if is_due and self.is_calm and self.is_steady else STEER_SECONDS
                )
                self.engine.steer()
                now = time.monotonic()
                self._steer_at = now + min(now - self.began, gap)
        except TargetGone:
            if not self.gone:
                self.gone, self.ending = True, self._ending_watch.ending()
                _log.info("process %d %s", self.process.pid, self.ending.words)
        except EngineStopped as error:
            _log.warning("recording of process %d ends early", self.process.pid, exc_info=True)
            self.stopped = error

    def start_scan(self, is_automatic: bool = False) -> None:
        """Whoever asks wants to know about now, so an automatic scan that is under way gives way."""
        if not is_automatic:
            self._drop_automatic_scan()
        if not self.scan:
            self.scan, self.scan_began_at = Scan(self.engine, is_automatic), time.monotonic()

    def _drop_automatic_scan(self) -> None:
        self.collect_scan()
        if self.scan and self.scan.is_automatic:
            self.scan.cancel()
            self.scan = None

    def collect_scan(self) -> None:
        """Take in the result of a scan, if one has ended."""
        if not (scan := self.scan) or not (result := scan.result()):
            return
        self.scan, spots = None, result.blind_spots
        if self.schedule:
            self.schedule.spend(result.effort, has_failed=result.heap is None, is_steady=self.is_steady)
        self._judging.hurry()
        if scan.is_automatic:
            if not self.process.alive():  # it may have met a heap that was being torn down
                return
            # The trace saw no less than it would have without the scan.
            spots = tuple(spot._replace(could_hide_leak=False) for spot in spots)
        self._scanned = (result if result.checked_at else self._scanned)._replace(blind_spots=spots)
        if result.heap:
            heap = self.analyzer.scans.add(result.heap._replace(seconds=result.heap.seconds - self.began))
            if self._python_heap.seems_to_grow(heap, result.small_object_bytes, result.python_types):
                self.engine.trace_objects()

    def _read_totals(self, last: bool = False) -> None:
        totals = self._resources.added_to(self.engine.totals(), last)
        self._totals, self._seconds = totals, time.monotonic() - self.began

    def _blind_spots(self) -> tuple[BlindSpot, ...]:
        is_scanned = len(self.analyzer.scans.kept) > 1 and self._scanned.saw_most
        of_engine = self._bursts.blind_spots(self.engine.blind_spots(), is_scanned)
        spots = [*self.extra_blind_spots, *of_engine, *self._resources.blind_spots()]
        spots += [*self._namer.blind_spots, *self._meter.blind_spots]
        if self.stopped:
            spots.insert(
                0,
                session.RECORDING_ENDED_EARLY(
                    reason=self.stopped, remedy=self.stopped.remedy or "Attach again."
                ),
            )
        if (cost := self.engine.cost()) and cost.percent_to_see_all:
            cause = gate.GATE_STAYED_OUT if is_scanned else gate.GATE_STAYED_OUT_UNSCANNED
            spots.append(cause(share=f"{cost.seen_share:.1%}", percent=f"{cost.percent_to_see_all:g}"))
        stacks = self.engine.recorder.stacks
        holding = np.flatnonzero(self._totals.live_blocks > 0).tolist()
        if cut := sum(not stacks[site].complete for site in holding):
            spots.append(STACKS_CUT_SHORT(count=cut, total=len(holding)))
        if self._module and not any(self._module in module.name for module in self.engine.modules.loaded):
            spots.append(filters.MODULE_FILTER_UNMATCHED(text=self._module))
        return (*spots, *self._scanned.blind_spots)

    def _catch_up(self, last: bool = False) -> None:
        self.collect_scan()
        if not self.stopped:  # since then, blocks have been freed unseen
            self._read_totals(last)

    def snapshot(self) -> Snapshot:
        """Of a steady process, it may repeat figures that are a few seconds old."""
        if self._latest and self.is_steady and self.running and not self._judging.due:
            return self._latest._replace(seconds=time.monotonic() - self.began)
        with self._judging.working():
            self._catch_up()
            self._latest = self._judge(naming_seconds=0)
        return self._latest

    def _judge(self, naming_seconds: float) -> Snapshot:
        scanned, seconds, totals = self._scanned, self._seconds, self._totals
        stacks = self.engine.recorder.stacks[: len(totals.exact)]
        self._namer.update(stacks, naming_seconds, totals.live_bytes + totals.live_blocks)
        with contextlib.suppress(TargetGone):
            if self.process.alive():
                self._placement = self._meter.read(last=naming_seconds > 0)
        rising = self.analyzer.rising
        verdicts = self.analyzer.update(
            seconds,
            totals,
            self._namer.stacks,
            scanned.by_site,
            self._shown,
            self._resources.open_files.refers_to,
            placement=self._placement,
            scan_is_near=self.scan_is_near,
            makers=self.engine.makers(),
            is_last=naming_seconds > 0,
            has_exited=self.gone or self.is_exiting,
        )
        if self.schedule and self.analyzer.rising > rising:
            self.schedule.stir()
        if verdicts.findings or self.analyzer.rising > rising:
            wait = _STEADY_SECONDS if verdicts.findings else _SUSPICION_SECONDS
            self._steady_at = max(self._steady_at, time.monotonic() + wait)
        early = verdicts.heap.losses if verdicts.heap and self.engine.needs_early_warning() else ()
        quarry = quarry_of(verdicts.findings, early, scanned.by_site.values())
        self.engine.hunt(quarry, something_grows=bool(verdicts.findings))
        self._bursts.hunt(is_wanted=quarry is not None)
        owners = verdicts.heap.owners if verdicts.heap else ()
        # A young verdict can waver, and the samples that give an owner its stack must outlast that.
        self._suspects = {
            holder_of(owner)
            for owner in owners
            if owner.verdict == "growing"
            or (owner.verdict == "undecided" and holder_of(owner) in self._suspects)
        }
        self.engine.handover.suspect(self._suspects)
        spots, growth = self._blind_spots(), verdicts.growth
        # No figure is true of a leak in what could not be seen.
        is_blind = any(spot.could_hide_leak for spot in spots)
        return Snapshot(
            self._target,
            self.engine.name,
            self._started,
            seconds,
            verdicts.sites,
            verdicts.findings,
            spots,
            self._placement.now if self._placement else None,
            growth and growth._replace(process_seconds=self._age_at_attach + seconds),
            self.engine.cost(),
            None if is_blind else self.analyzer.smallest_leak(*self.engine.heaviest_sample()),
            None if scanned.checked_at is None else scanned.checked_at - self.began,
            lost_earlier=scanned.lost_earlier,
            heap=verdicts.heap,
            forecasts=verdicts.forecasts,
        )

    def finish(self) -> Snapshot:
        """Leave the target first, and only then wait for names."""
        try:
            self._drop_automatic_scan()
            self.scan_is_near = False
            if self.scan:
                self.scan.cancel()
            if self.running:
                self.attend()
            self._catch_up(last=True)
            self._resources.close()
            self._bursts.close()
            self.engine.close()
            snapshot = self._judge(_NAMING_SECONDS)
            for spot in snapshot.blind_spots:
                _log.info("blind spot %s: %s", spot.code, spot.sentence)
            emptied = emptied_sites(self._totals, self._namer.stacks, snapshot.sites, self.analyzer.history)
            return snapshot._replace(
                emptied=[site for site in emptied if not self._shown or self._shown(site.stack)]
            )
        finally:
            self.close()

    def close(self) -> None:
        if self.scan:
            self.scan.cancel()
        self._undo.close()
