"""The loop of `watch`: decides which process gets the one worker next, and passes on what that finds.

Each step reads the processes that are due, looks after the worker, and publishes the metrics. A free worker
first detaches from what a killed one has left, then investigates, and only then trims. Of those that want a
look, one near a limit goes first, then one that has had none yet, and then the fastest.
"""

from __future__ import annotations

import logging
import math
import threading
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tracer.files import writing
from tracer.files.places import CannotWrite
from tracer.pace import Pace
from tracer.standing import Board
from tracer.store import codec
from tracer.target.ending import signal_name
from tracer.target.process import Identity
from tracer.target.table import reread
from tracer.views.figures import count_processes
from tracer.watching.alerts import Alerts
from tracer.watching.case import Case, boot_seconds, event_of, strength
from tracer.watching.census import Census
from tracer.watching.folder import TRENDS, Folder, new_case_name
from tracer.watching.member import Member
from tracer.watching.notices import Notices
from tracer.watching.roster import Roster
from tracer.watching.trends import Trends
from tracer.watching.worker import LEAST_TRIM_BYTES, Worker

_log = logging.getLogger(__name__)

_WORKER_CHECK_SECONDS = 1.0  # between two looks at a worker
_LEAVING_SECONDS = 60.0  # for a worker that is asked to stop: naming its last stacks may take 30
_SAVE_SECONDS = 600.0  # between two copies of the trends, which is what a kill of the service can lose
_PUBLISHING_SHARE, _SHORTEST_PUBLISHING_GAP = 0.0003, 5.0  # of a core, and seconds; no collector reads faster
# Scans may take a third of the patience, within these bounds. The lower gives a verdict twice its time.
_SCANNING_SHARE, _SHORTEST_SCANNING, _LONGEST_SCANNING = 1 / 3, 40.0, 600.0
_URGENT_SHARE = 1 / 8  # of the time left, so that the longest trace ends well before the limit
_DEADLINE_FACTOR = 8  # times the scans' time, which is twice what an investigation takes at most
_PRUNED_SHARE = 0.9  # of the folder's size, to which it is pruned before a recording begins
_MOST_OF_A_PROGRAM = 3  # once so many processes of one program are explained, its others wait
_TRIM_SHARE, _WORKER_CPU_SECONDS = 0.0005, 1.0  # of a core, and about what a worker's start costs
_LONGEST_TRIM_GAP = 8  # patiences; up to that, the gap between two trims of a process doubles


class Plan(NamedTuple):
    """What the admin has asked for."""

    patience: float
    most_bytes: float  # in the folder
    trims: bool = False
    duration: float | None = None


class _Task(NamedTuple):
    worker: Worker
    identity: Identity
    deadline: float
    member: Member | None = None
    case: Case | None = None


class Service:
    def __init__(
        self,
        roster: Roster,
        folder: Folder,
        plan: Plan,
        notices: Notices,
        publish: Callable[[Board], None] | None,
        clock: Callable[[], float] = boot_seconds,
    ) -> None:
        self._roster, self._folder, self._plan, self._notices = roster, folder, plan, notices
        self._publish, self._clock, self.began = publish, clock, clock()
        self.boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self.census = Census(roster, self._restored_trends(), plan.patience, clock)
        self._alerts = Alerts(notices, folder)
        self._task: _Task | None = None
        self._to_detach: list[Identity] = []
        self._resumed: dict[Identity, list[Case]] = {}  # from the folder, until their process is a member
        self._publishing = Pace(_PUBLISHING_SHARE, _SHORTEST_PUBLISHING_GAP, self.census.longest_gap, clock)
        self._trimming = Pace(_TRIM_SHARE, longest=plan.patience, clock=clock)
        self._pruning = Pace(clock=clock)
        self._saved_at, self._has_announced = self.began, False
        self._resume()

    def _restored_trends(self) -> Trends:
        try:
            return Trends.restored(self._folder.read(TRENDS), self.boot)
        except (EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error):
            _log.info("there are no trends to go on from")
            return Trends()

    def _resume(self) -> None:
        """Takes up the cases of processes that still run. One that never finished may have left its hooks."""
        for case in self._folder.cases():
            is_running = case.boot == self.boot and reread(case.identity)
            if not case.is_finished:
                case = self._close_unfinished(
                    case._replace(is_cut_short=True), "leaktop was killed meanwhile."
                )
                self._alerts.report_abandoned(case)
                if is_running and case.identity not in self._to_detach:
                    self._to_detach.append(case.identity)
            if is_running:
                self._resumed.setdefault(case.identity, []).append(case)

    def _close_unfinished(self, case: Case, failure: str) -> Case:
        """For one whose worker could not."""
        case = case._replace(is_finished=True, updated=case.updated or case.began, failure=failure)
        self._write(lambda: self._folder.store(case))
        return case

    def _write(self, action: Callable[[], None]) -> bool:
        try:
            action()
        except CannotWrite as error:
            self._notices.tell(f"warning: {error}")
            return False
        return True

    def run(self, stop: threading.Event) -> None:
        end = self.began + (self._plan.duration or math.inf)
        try:
            self.step()
            self._has_announced = True
            self._notices.tell(f"watching {count_processes(len(self.census.members))}")
            while not (self._roster.is_over and not self._task) and (left := end - self._clock()) > 0:
                pause = min(
                    self.census.seconds_until_due, left, _WORKER_CHECK_SECONDS if self._task else math.inf
                )
                if stop.wait(pause):
                    break
                self.step()
        finally:
            self._leave()
            self._alerts.close()

    def step(self) -> None:
        come, gone, is_judged = self.census.attend()
        for member in come:
            self._add_member(member)
        if (task := self._task) and self._check_worker(task):
            is_judged = True
        for member in gone:
            if not (self._task and self._task.member is member):  # its investigation will tell
                self._alerts.report_end(member)
        if is_judged:
            self._assign_worker()
        if any(member.is_expected for member in (*come, *gone)):
            self._publishing.hurry()
        if self._publish and self._publishing.due:
            with self._publishing.working():
                self._publish(self.board())
        if self._clock() - self._saved_at >= _SAVE_SECONDS:
            self._save_trends()

    def board(self) -> Board:
        return self.census.board(self._task.identity if self._task and self._task.case else None)

    def _save_trends(self) -> None:
        self._saved_at = self._clock()
        self._write(lambda: writing.write(self._folder.file(TRENDS), self.census.trends.saved(self.boot)))

    def _leave(self) -> None:
        while task := self._task:
            task.worker.stop()
            if task.worker.status(_LEAVING_SECONDS) is None:
                task.worker.kill()
                task.worker.status(_LEAVING_SECONDS)
            self._conclude(task)
            if self._to_detach:
                self._start_detach()
        self._save_trends()
        self._prune(self._plan.most_bytes)
        if self._publish:
            self._publish(self.board())

    def _add_member(self, member: Member) -> None:
        member.next_trim, member.trim_gap = self._clock() + self._plan.patience, self._plan.patience
        for case in self._resumed.pop(member.identity, ()):
            if case.image == member.image:
                member.take(case)
                member.alerts.update(filter(None, [event_of(case)]))
        self._alerts.welcome(member)
        if member.is_expected and self._has_announced:
            self._notices.tell(f"watching {member}")

    def _prune(self, most_bytes: float, current: str | None = None) -> bool:
        cases = [member.case for member in self.census.members.values() if member.case]
        return self._folder.prune(
            most_bytes, {name for c in cases for name in (c.name, c.stacks_in or "")}, current
        )

    def _assign_worker(self) -> None:
        """A process that is near its limit goes first, even before one that is being investigated."""
        now, members = self._clock(), self.census.members.values()
        suspects = [each for each in members if each.case or each.growth.verdict == "growing"]
        wanted = [each for each in suspects if each.wants_a_look(now)]
        for member in wanted:
            if not member.may_touch:
                if not member.alerts:
                    self._publishing.hurry()
                self._alerts.report_untouchable(member)
        explained = Counter(each.command for each in suspects if each.case and each.case.findings)

        def priority(member: Member) -> tuple[float, bool, float]:
            near = member.near_limit()
            return near.seconds if near else math.inf, bool(member.last_look), -member.growth.rising.own_bytes

        candidates = [
            each
            for each in wanted
            if each.may_touch and not (self._task and self._task.identity == each.identity)
            if each.case or each.near_limit() or explained[each.command] < _MOST_OF_A_PROGRAM
        ]
        first = min(candidates, key=priority, default=None)
        if task := self._task:
            if first and first.near_limit() and not (task.case and task.case.is_urgent):
                task.worker.stop()
        elif self._to_detach:
            self._start_detach()
        elif first:
            self._investigate(first)
        elif self._plan.trims and self._trimming.due:
            self._start_trim()

    def _start(self, action: str, identity: Identity, member: Member | None = None) -> None:
        worker = Worker(action, {"identity": identity}, self._notices.tell)
        self._task = _Task(worker, identity, self._clock() + _DEADLINE_FACTOR * _SHORTEST_SCANNING, member)

    def _start_detach(self) -> None:
        self._start("detach", self._to_detach.pop(0))

    def _start_trim(self) -> None:
        """Free space does not show in /proc, so each large process is asked now and then."""
        now, patience = self._clock(), self._plan.patience
        due = [
            each
            for each in self.census.members.values()
            if each.may_touch and each.next_trim <= now and each.levels.own_bytes > LEAST_TRIM_BYTES
        ]
        if member := min(due, key=lambda each: (each.next_trim, -each.levels.own_bytes), default=None):
            member.trim_gap = min(2 * member.trim_gap, _LONGEST_TRIM_GAP * patience)
            member.next_trim = now + member.trim_gap
            self._trimming.spend(_WORKER_CPU_SECONDS)
            self._start("trim", member.identity, member)

    def _investigate(self, member: Member) -> None:
        now, patience = self._clock(), self._plan.patience
        near, own = member.near_limit(), member.growth.rising.own_bytes
        name, reason = new_case_name(member.name, member.identity.pid), member.describe_growth()
        case = Case(
            name, self.boot, *member.identity, member.image, member.command, reason, now, own, bool(near)
        )
        last = member.last_look  # the worker starts the count again if it finds something new
        case = case._replace(
            repeats=last.repeats + 1 if last else 0, known_since=last.known_since if last else now
        )
        self._prune(self._plan.most_bytes * _PRUNED_SHARE)
        # The case is on disk before the process is touched, so that a later service knows to detach.
        if not self._write(lambda: self._folder.store(case)):
            case = case._replace(is_finished=True, updated=now, failure="The folder cannot be written.")
            member.take(case)
            self._alerts.report(member, case)
            return
        self._notices.tell(f"investigating {member}, because {reason}")
        seconds = min(_SCANNING_SHARE * patience, _URGENT_SHARE * near.seconds if near else math.inf)
        seconds = min(max(seconds, _SHORTEST_SCANNING), _LONGEST_SCANNING)
        order = {
            "folder": str(self._folder.path),
            "case": codec.dumps(case),
            "earlier": member.case and codec.dumps(member.case),
            "seconds": seconds,
            "other_counts_rise": member.grows_unseen_by_scans,
        }
        worker = Worker("investigate", order, self._notices.tell)
        self._task = _Task(worker, member.identity, now + _DEADLINE_FACTOR * seconds, member, case)
        self._publishing.hurry()

    def _check_worker(self, task: _Task) -> bool:
        """Says whether it has ended. Until then, the best of its results so far is shown."""
        if task.worker.status() is not None:
            self._conclude(task)
            return True
        if self._clock() > task.deadline:
            task.worker.kill()
        if task.case and task.member:
            if self._pruning.due:
                with self._pruning.working():
                    if not self._prune(self._plan.most_bytes, task.case.name):
                        task.worker.stop()
            case, shown = self._folder.load(task.case.name), task.member.case
            is_same = shown is not None and shown.name == task.case.name
            if case and case.result and (is_same or strength(case.result) > strength(shown and shown.result)):
                if strength(case.result) != strength(shown and shown.result):
                    self._publishing.hurry()
                task.member.case = case
        return False

    def _conclude(self, task: _Task) -> None:
        self._task, member, worker = None, task.member, task.worker
        status = worker.status() or 0
        how = f"was killed by {signal_name(-status)}" if status < 0 else f"failed with status {status}"
        if not worker.has_failed:
            how = "could not write to the folder"  # only that keeps it from finishing its case
        else:
            self._notices.tell(f"warning: the worker for process {task.identity.pid} {how}")
            if worker.action != "detach":
                self._to_detach.append(task.identity)
        if member and worker.action == "trim" and worker.has_acted:
            self.census.start_afresh(member)
        if member and task.case:
            case = self._folder.load(task.case.name) or task.case
            if not case.is_finished:
                case = self._close_unfinished(case._replace(updated=self._clock()), f"Its worker {how}.")
            member.take(case)
            self._alerts.report(member, case)
        if member and member.ended_at is not None:
            self._alerts.report_end(member)
        self._publishing.hurry()
