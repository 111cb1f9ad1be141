"""The processes of a run, present and past. There is one, unless the run follows children or an exec."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from tracer.analysis.analyzer import Analyzer
from tracer.blind_spots import BlindSpot, session
from tracer.errors import LeaktopError, NoSuchTarget, TargetGone
from tracer.model import Series, Snapshot
from tracer.pace import Pace
from tracer.session.family import SITE_BITS, YOUNGEST_SECONDS, Relative, find_relatives, joined, renumbered
from tracer.session.settings import Settings
from tracer.session.trace import Trace
from tracer.target.ending import UNKNOWN
from tracer.target.process import Process

_log = logging.getLogger(__name__)

_MOST_AT_ONCE = 16  # each has its own tables in the kernel
_MOST_REMEMBERED = 32  # of those that have ended with nothing leaking
_RESTART_SECONDS = 30.0
_LOADING_SECONDS = 0.2  # for the loader, after an exec
_SEARCH_SHARE = 0.003  # of a core


class _Past(NamedTuple):
    snapshot: Snapshot
    analyzer: Analyzer
    began: float


def _relative(trace: Trace) -> Relative:
    return Relative(trace.process.pid, trace.process.start_ticks, trace.parent, trace.process.name)


def _has_execed(trace: Trace) -> bool:
    try:
        with Process(trace.process.pid) as successor:
            return successor.start_ticks == trace.process.start_ticks
    except LeaktopError:
        return False


class Traces:
    def __init__(self, settings: Settings, tell: Callable[[str], None]) -> None:
        self.live: dict[int, Trace] = {}
        self.failure: LeaktopError | None = None  # why the main process's recording ended early
        self.ending = UNKNOWN  # of the main process
        self._settings, self._tell = settings, tell
        self._past: dict[int, _Past] = {}
        self._count = self._main = 0
        self._seen: set[tuple[int, int]] = set()
        self._departed: Relative | None = None
        self._restart_deadline, self._searching = 0.0, Pace(_SEARCH_SHARE, shortest=0.5, longest=10)
        self._untraced, self._why_untraced = 0, ""
        self._began = self._started = 0.0
        self._notes: list[BlindSpot] = []

    @property
    def main(self) -> Trace | None:
        return self.live.get(self._main)

    @property
    def awaits_restart(self) -> bool:
        return self._departed is not None and time.monotonic() < self._restart_deadline

    def add(self, pid: int, main: bool) -> Trace:
        trace = Trace(pid, self._settings)
        if not self._count:
            self._began, self._started = trace.began, time.time()
        if main:
            # A wrapper's memory went with its exec, and is of no interest unless it leaked.
            if not self._settings.follow and self._count and not self._past[self._main].snapshot.findings:
                del self._past[self._main]
            self._main, self._departed = self._count, None
        self.live[self._count] = trace
        self._seen.add(_relative(trace).key)
        self.relay_notices(trace)
        engine, verb = trace.engine, "following" if self._count else "attached to"
        pause = f", paused {engine.pause_seconds * 1000:.1f} ms" if engine.pause_seconds else ""
        self._count += 1
        self._tell(f"{verb} {trace.process.name} (pid {pid}) with the {engine.name} engine{pause}")
        return trace

    def relay_notices(self, trace: Trace) -> None:
        while trace.engine.notices:
            self._tell(trace.engine.notices.pop(0))

    def retire(self, number: int) -> None:
        trace = self.live[number]
        try:
            self._past[number] = _Past(trace.finish(), trace.analyzer, trace.began)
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

    def _try_adding(self, pid: int, main: bool) -> None:
        try:
            if len(self.live) >= _MOST_AT_ONCE and not main:
                raise LeaktopError(f"At most {_MOST_AT_ONCE} are traced at once.")
            self.add(pid, main).extra_blind_spots.append(session.START_MISSED())
        except (NoSuchTarget, TargetGone):
            _log.debug("process %d ended before it could be traced", pid)
        except LeaktopError as error:
            _log.warning("process %d is not traced", pid, exc_info=True)
            self._untraced, self._why_untraced = self._untraced + 1, str(error)

    def retire_ended(self, may_restart: bool) -> None:
        for number, trace in list(self.live.items()):
            if trace.running:
                continue
            self.retire(number)
            if trace.gone and self._settings.follow and _has_execed(trace):
                time.sleep(_LOADING_SECONDS)
                self._try_adding(trace.process.pid, number == self._main)
            elif trace.gone and self._settings.follow and number == self._main and may_restart:
                self._departed, self._restart_deadline = _relative(trace), time.monotonic() + _RESTART_SECONDS
                self._tell(
                    f"process {trace.process.pid} has exited; waiting {_RESTART_SECONDS:.0f} s for a restart"
                )

    def find_newcomers(self) -> None:
        if not self._searching.due:
            return
        departed = self._departed if self.awaits_restart else None
        with self._searching.working():
            relatives = find_relatives([trace.process.pid for trace in self.live.values()], departed)
        self._seen &= {each.key for each in (*relatives, *map(_relative, self.live.values()))}
        for relative in relatives:
            if relative.key not in self._seen:
                self._seen.add(relative.key)
                self._try_adding(relative.pid, main=relative.succeeds(self._departed))
                self._searching.hurry()  # the next one after the others' upkeep
                return

    def snapshot(self) -> Snapshot:
        parts = {number: past.snapshot for number, past in self._past.items()}
        parts.update((number, trace.snapshot()) for number, trace in self.live.items())
        if self._count == 1 and not self._settings.follow:
            return parts[0]._replace(blind_spots=(*parts[0].blind_spots, *self._notes))
        seconds = max(part.started - self._started + part.seconds for part in parts.values())
        parts = {number: renumbered(part, number) for number, part in parts.items()}
        snapshot = joined(parts.pop(self._main), list(parts.values()))
        spots = [*snapshot.blind_spots, *self._notes]
        if self._settings.follow:
            spots.append(session.BRIEF_CHILDREN(seconds=YOUNGEST_SECONDS + 1))
        if self._untraced:
            spots.append(session.RELATIVES_NOT_TRACED(count=self._untraced, reason=self._why_untraced))
        return snapshot._replace(started=self._started, seconds=seconds, blind_spots=tuple(spots))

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
