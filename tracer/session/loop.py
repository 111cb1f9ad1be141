"""Owns the loop of a run, and is the source that views read."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence

import numpy as np

from tracer.blind_spots.session import SCAN_TOO_LATE
from tracer.engine import layout
from tracer.engine.launch import Launch
from tracer.engine.recording.totals import Blocks
from tracer.errors import LeaktopError
from tracer.model import SITE_BITS, Block, Heap, Series, Snapshot
from tracer.series import History
from tracer.session.settings import Settings
from tracer.session.traces import Traces
from tracer.session.versions import Versions, package_of, system_of
from tracer.target.lookup import Selection
from tracer.target.process import Identity, Process

# Each wake finds the caches cold.
_UPKEEP_SECONDS, _CALM_UPKEEP_SECONDS, _STEADY_UPKEEP_SECONDS = 0.1, 0.2, 0.5


class Session:
    """Attaches when it is made. `run` then loops in one thread; the other methods are for any."""

    def __init__(
        self,
        target: Selection | Launch,
        settings: Settings,
        tell: Callable[[str], None],
        refine: Callable[[Snapshot], Snapshot] = lambda snapshot: snapshot,
    ) -> None:
        self._settings, self._tell, self._refine = settings, tell, refine
        self._launch = target if isinstance(target, Launch) else None
        self._stop_requests: list[str] = []
        self._scan_wanted = False
        self._resident, self._resident_copy = History(), Series((), ())  # the copy is for other threads
        self._blocks: dict[int, Blocks] = {}
        self._traces = Traces(settings, tell)
        self._versions: dict[int, Versions] = {}  # by pid: a successor may be of a newer package
        try:
            if isinstance(target, Launch):
                self._note_versions(target.command.identity, with_package=False)  # it may be a wrapper
                self._trace_new_image(target)
            else:
                self._note_versions(target.processes[0], with_package=True)
                self._traces.begin(target)
            self._began = time.monotonic()
            self._publish()
        except BaseException:
            self.close()
            raise

    @property
    def failure(self) -> LeaktopError | None:
        """Why recording ended early, if it did."""
        return self._traces.failure

    def stop(self, reason: str = "stopped") -> None:
        """Safe in a signal handler. A second call also cancels the final scan."""
        self._stop_requests.append(reason)

    def close(self) -> None:
        try:
            self._traces.close()
        finally:
            if self._launch:
                self._launch.close()

    def _note_versions(self, identity: Identity, with_package: bool) -> None:
        """Before the attach, as the engine must not wait for a package manager."""
        with (
            contextlib.suppress(LeaktopError),
            Process(identity) as process,
        ):  # the attach will say what is wrong
            self._versions[process.pid] = system_of(process) + (package_of(process) if with_package else ())

    def _trace_new_image(self, launch: Launch) -> None:
        launch.advance_to_start()
        if self._traces.has_begun:
            self._traces.follow_exec(launch.command.identity)
        else:
            self._traces.begin(Selection((launch.command.identity,)))
        launch.resume()

    def _publish(self, ended: str | None = None) -> Snapshot:
        snapshot = self._refine(self._traces.snapshot())._replace(ended=ended)
        versions = snapshot.target.versions + self._versions.get(snapshot.target.pid, ())
        snapshot = snapshot._replace(target=snapshot.target._replace(versions=versions))
        if snapshot.memory:
            self._resident.append(snapshot.seconds, [snapshot.memory.resident_bytes])
            self._resident_copy = Series(
                self._resident.seconds.tolist(), self._resident.levels[:, 0].tolist()
            )
        self._latest, self._blocks = snapshot, {}
        return snapshot

    def _attend(self) -> None:
        traces, launch = self._traces, self._launch
        for trace in traces.live.values():
            trace.attend()
            traces.relay_notices(trace)
            if self._scan_wanted and trace.running:
                trace.start_scan()
        self._scan_wanted = False
        traces.scan_when_due()
        if launch and traces.main and traces.main.gone and launch.is_execing():
            traces.retire_main()
            try:
                self._trace_new_image(launch)
            except LeaktopError as error:
                traces.give_up(error)
        traces.retire_ended(may_restart=not launch)
        traces.find_newcomers()

    def _reason_to_end(self) -> str | None:
        duration = self._settings.duration
        if self._stop_requests:
            return self._stop_requests[0]
        if self._launch and self._launch.held() == layout.HOLD_EXIT:
            return "the command exited"
        if duration is not None and time.monotonic() - self._began >= duration:
            return "the time was up"
        if self._traces.live or self._traces.awaits_restart:
            return None
        return "recording had to end" if self.failure else f"the target {self._traces.ending.words}"

    def _upkeep_seconds(self) -> float:
        traces = self._traces.live.values()
        if self._launch or not all(trace.is_calm for trace in traces):
            return _UPKEEP_SECONDS
        is_steady = traces and all(trace.is_steady for trace in traces)
        return _STEADY_UPKEEP_SECONDS if is_steady else _CALM_UPKEEP_SECONDS

    def _final_scan(self) -> None:
        traces, requests = self._traces.live.values(), len(self._stop_requests)
        if not traces:
            self._traces.note(SCAN_TOO_LATE(reason="the run was over before it could be"))
            return
        self._tell("checking reachability; interrupt to skip")
        for trace in traces:
            trace.start_scan()
        # A signal often comes twice: from the terminal, and again from sudo.
        patient_until = time.monotonic() + 1
        for trace in traces:
            while trace.scan and not trace.scan.result(_UPKEEP_SECONDS):
                if time.monotonic() < patient_until:
                    requests = len(self._stop_requests)
                elif len(self._stop_requests) > requests:
                    return
                for each in traces:
                    each.attend()

    def run(self, on_snapshot: Callable[[Snapshot], None] = lambda _: None) -> Snapshot:
        """Gives the last snapshot, which is not passed to `on_snapshot`. The target is left before that."""
        tick = self._settings.tick_seconds
        next_tick = self._began + tick
        try:
            while not (reason := self._reason_to_end()):
                time.sleep(min(max(next_tick - time.monotonic(), 0), self._upkeep_seconds()))
                self._attend()
                if (now := time.monotonic()) >= next_tick:
                    next_tick = max(next_tick + tick, now + tick / 2)
                    on_snapshot(self._publish())
            if self._launch and self._traces.main:
                self._traces.main.is_exiting = self._launch.held() == layout.HOLD_EXIT
            if self._settings.scan:
                self._final_scan()
            for number in list(self._traces.live):
                self._traces.retire(number)
            return self._publish(reason)
        except BaseException:
            self._latest = self._latest._replace(ended="leaktop failed")
            raise
        finally:
            self.close()

    def latest(self) -> Snapshot:
        return self._latest

    def history(self, site_id: int) -> Series:
        return self._traces.history(site_id)

    def resident_history(self) -> Series:
        return self._resident_copy

    def scans(self) -> Sequence[Heap]:
        return self._traces.scans()

    def blocks(self, site_id: int) -> Sequence[Block]:
        number, site = divmod(site_id, 1 << SITE_BITS)
        if not (trace := self._traces.live.get(number)):
            return ()
        if not (blocks := (cache := self._blocks).get(number)):
            unsorted = trace.engine.handover.blocks()
            order = np.argsort(unsorted.site)
            blocks = cache[number] = unsorted.only(order)
        rows = slice(*np.searchsorted(blocks.site, [site, site + 1]))
        columns = (blocks.address, blocks.size, blocks.age, blocks.weight)
        return list(map(Block, *(column[rows].tolist() for column in columns)))

    def request_scan(self) -> None:
        if self._settings.may_scan:
            self._scan_wanted = True
        else:
            self._tell("--no-scan forbids scans")

    def scan_progress(self) -> float | None:
        running = (trace.scan for trace in list(self._traces.live.values()))
        scans = [scan.progress for scan in running if scan and not scan.is_automatic]
        return min(scans, default=0.0 if self._scan_wanted else None)
