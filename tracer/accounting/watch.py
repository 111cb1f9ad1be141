"""Watches the memory of a set of processes, without attaching to any."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

from tracer.analysis.account import SMALLEST_GROWTH, trend_of
from tracer.blind_spots import memory
from tracer.errors import NoSuchTarget, NotPermitted, TargetGone
from tracer.footprint import Footprint, MemoryReport
from tracer.pace import Pace
from tracer.series import Floats, History
from tracer.target.jobs import job_of, running_jobs
from tracer.target.pagemap import Sharing, read_sharing, shares_its_shared_memory
from tracer.target.process import Process
from tracer.target.table import Entry, reread
from tracer.target.tree import Counters, read_counters, share_an_address_space

_MOST_EXITED = 20  # that grew; a pool can end thousands of jobs in a day
_NEGLIGIBLE = 0.03  # of the culprit's gain; a daemon's one small step is no cause for doubt beside that
_MEASURING_SHARE = 0.005  # of a core, for each process


class _Watched:
    def __init__(self, member: Entry, counters: Counters, seconds: float) -> None:
        self.member, self.counters = member, counters
        now = reread(member.identity) or member  # it may have execed since it was first seen
        self.names = now.name(), now.command()
        self.job = job_of(member.identity)
        self.refused = False
        self.measuring = Pace(_MEASURING_SHARE)
        self._history = History()  # of its own memory, without and with the shared memory that it has gained
        self._shared_has_changed = False
        self._shares = False  # shared memory counts only if no other process maps it
        self._sharing: Sharing | None = None
        self._measured = counters
        self._first_shared_bytes = counters.shared_memory_bytes
        self.add(counters, seconds)

    def add(self, counters: Counters, seconds: float) -> None:
        self.counters = counters
        shared = counters.shared_memory_bytes - self._first_shared_bytes
        if shared and not self._shared_has_changed:
            self._shared_has_changed = True
            self.measuring.hurry()
        own = counters.anonymous_bytes + counters.swap_bytes
        self._history.append(seconds, [own, own + shared])

    @property
    def _levels(self) -> Floats:
        return self._history.levels[:, 0 if self._shares else 1]

    @property
    def has_gained(self) -> bool:
        return bool(self._levels[-1] - self._levels.min() > SMALLEST_GROWTH)

    def measure(self) -> None:
        """Which pages are shared: the one reading whose cost grows with the process."""
        try:
            with self.measuring.working(), Process(self.member.identity) as process:
                self._sharing = read_sharing(process, self.counters.resident_bytes)
                self._shares = self._shared_has_changed and shares_its_shared_memory(process)
            self._measured = self.counters
        except (NotPermitted, PermissionError):
            self.refused = True
        except (NoSuchTarget, TargetGone):
            pass

    def footprint(self, with_trend: bool, gainers: int) -> Footprint:
        """`gainers` is how many processes might be growing."""
        now = self.counters
        # Anonymous pages that came since the measurement are its own.
        since = now.anonymous_bytes - self._measured.anonymous_bytes
        private, proportional = (
            None if size is None else max(0, min(size + since, now.resident_bytes))
            for size in self._sharing or (None, None)
        )
        return Footprint(
            self.member.pid,
            *self.names,
            self.member.parent,
            now.virtual_bytes,
            now.resident_bytes,
            now.swap_bytes,
            private,
            proportional,
            trend_of(self._history.seconds, self._levels, gainers) if with_trend else None,
            start_ticks=self.member.identity.start_ticks,
            job=self.job,
        )


def _rank(process: Footprint) -> tuple[int, ...]:
    """By the gain, not the rate: a process that has only just started has the steepest."""
    gain = process.trend.change_bytes if process.trend and process.growing else 0
    return not process.growing, process.exited, -gain, -(process.private_bytes or 0), -process.resident_bytes


def _cleared_below(smallest: int, process: Footprint) -> Footprint:
    trend = process.trend
    if trend and trend.verdict == "undecided" and SMALLEST_GROWTH <= trend.change_bytes < smallest:
        return process._replace(trend=trend._replace(verdict="steady"))
    return process


class Watch:
    def __init__(self, members: Callable[[], Sequence[Entry]], is_a_tree: bool = False) -> None:
        self._members, self._is_a_tree = members, is_a_tree
        self._watched: dict[Entry, _Watched] = {}
        self._exited: list[Footprint] = []
        self._gainers = 1
        self._began = time.monotonic()
        self._seconds: float | None = None
        self.sample()
        self._seconds = None  # one reading spans no time, so a report of it has no trends

    def sample(self) -> bool:
        """Whether any process is left."""
        before, watched = self._watched, {}
        members = self._members()
        pids = {member.pid for member in members}
        for member in members:
            if counters := read_counters(member.identity):
                known = before.pop(member, None)
                if known and known.counters.name == counters.name:
                    known.add(counters, time.monotonic())
                elif member.parent in pids and share_an_address_space(member.pid, member.parent):
                    continue  # between a vfork and its exec
                else:
                    known = _Watched(member, counters, time.monotonic())
                watched[member] = known
        # The job that was killed for its size is the one that is being looked for.
        last = (gone.footprint(True, self._gainers)._replace(exited=True) for gone in before.values())
        kept = (each for each in last if each.growing or not watched)
        self._exited = sorted([*self._exited, *kept], key=_rank)
        del self._exited[_MOST_EXITED:]
        self._watched, self._seconds = watched, time.monotonic() - self._began
        return bool(watched)

    def measure(self, seconds: float = math.inf, stop: Callable[[], bool] = lambda: False) -> None:
        """With a limit, only those that are due: the unmeasured first, and of those the largest."""
        began = time.monotonic()
        due = (each for each in self._watched.values() if each.measuring.seconds_until_due <= seconds)
        for watched in sorted(due, key=lambda each: (each.measuring.due_at, -each.counters.resident_bytes)):
            if time.monotonic() - began > seconds or stop():
                return
            watched.measure()

    def report(self) -> MemoryReport:
        self._gainers = sum(each.has_gained for each in self._watched.values())
        running = [
            each.footprint(self._seconds is not None, self._gainers) for each in self._watched.values()
        ]
        spots = []
        if refused := sum(each.refused for each in self._watched.values()):
            spots.append(memory.PRIVATE_MEMORY_REFUSED(count=refused))
        in_jobs = [each.member for each in self._watched.values() if each.job and self._is_a_tree]
        if loose := sum(job.group is None for job in running_jobs(in_jobs)):
            spots.append(memory.JOBS_WITHOUT_GROUP(count=loose))
        gain = max((each.trend.change_bytes for each in running if each.trend and each.growing), default=0)
        smallest = max(SMALLEST_GROWTH, int(gain * _NEGLIGIBLE))
        running = [_cleared_below(smallest, each) for each in running]
        processes = tuple(sorted([*running, *self._exited], key=_rank))
        return MemoryReport(processes, self._seconds, smallest, tuple(spots))
