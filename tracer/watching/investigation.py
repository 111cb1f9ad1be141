"""Finds out why one process grows: scans first, then a trace if that adds a stack.

The recording and the summary are on disk from the first scan on, and are replaced as more becomes known. So
whenever the process or this worker is killed, the best result so far stands.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable

from tracer.analysis.account import SMALLEST_GROWTH
from tracer.errors import LeaktopError, NoSuchTarget, TargetGone
from tracer.files import writing
from tracer.growth import SHORTEST_SPAN
from tracer.model import Finding, Snapshot
from tracer.session.inspection import of_process
from tracer.session.loop import Session
from tracer.session.schedule import ScanSchedule
from tracer.session.settings import Settings
from tracer.store.writer import Writer
from tracer.target.lookup import Selection
from tracer.target.memory import read_memory
from tracer.target.process import Process
from tracer.text import format_bytes, format_duration, printable
from tracer.views.conclusions import suspects
from tracer.views.layout import wrapped
from tracer.views.text import render_summary
from tracer.watching.case import MINOR_SHARE, Case, boot_seconds, brief, is_alike, strength
from tracer.watching.folder import SCANS, SUMMARY, TRACE, Folder

_LOOK_AGAIN_SECONDS = 0.2  # short beside the least gap between two scans
_SAVE_SECONDS = 10.0  # between two summaries, unless the verdict has changed
# In units of the time that the scans may take. A trace goes on after its first stack, to steady the rates.
_SHORTEST_TRACE, _LONGEST_TRACE = 0.5, 3
_FEWEST_SCANS = 8  # the test of growth proves nothing with fewer
_EXPLAINED_SHARE = 0.5  # of the measured growth: if scans account for less, a trace may find the rest


def _notable(found: list[Finding]) -> list[Finding]:
    least = MINOR_SHARE * sum(finding.bytes_per_second for finding in found)
    return [each for each in found if each.verdict == "lost" or each.bytes_per_second >= least]


def _lack_a_stack(found: list[Finding]) -> bool:
    return any(not finding.frames for finding in _notable(found))


def with_earlier_findings(snapshot: Snapshot, earlier: Case | None, now: float) -> Snapshot:
    """Findings that were traced before get the code that was found then.

    A leak that comes in bursts may be at rest just now. It is then measured from the last investigation.
    """
    if not earlier or not earlier.result:
        return snapshot
    note = f"Its stack is in the earlier {earlier.stacks_in or earlier.name}{SUMMARY}."
    findings = []
    for finding in snapshot.findings:
        known = next((each for each in earlier.findings if each.frames and is_alike(each, finding)), None)
        findings.append(finding._replace(frames=known.frames, note=note) if known else finding)
    if not any(each.verdict == "lost" for each in findings) and (
        leak := _leak_since(earlier, snapshot, now, note)
    ):
        findings.insert(0, leak)
    return snapshot._replace(findings=findings)


def _leak_since(earlier: Case, snapshot: Snapshot, now: float, where_its_stack_is: str) -> Finding | None:
    """The leak of the earlier case, if more is lost now than then."""
    leak = next((each for each in earlier.findings if each.verdict == "lost"), None)
    then, heap = earlier.result and earlier.result.heap, snapshot.heap
    if not (leak and then and heap):
        return None
    more, seconds = heap.lost_bytes - then.lost_bytes, now - earlier.updated
    if more <= min(MINOR_SHARE * then.lost_bytes, SMALLEST_GROWTH):  # two scans can differ by that much
        return None
    note = f"{format_bytes(more)} more was lost in the {format_duration(seconds)} since the last look."
    if leak.frames:
        note += f" {where_its_stack_is}"
    blocks = sum(loss.blocks for loss in heap.losses)
    again = Finding(leak.frames, (), leak.kind, "lost", heap.lost_bytes, blocks, more / seconds, 0.0, 0.0)
    return again._replace(type=leak.type, sizes=leak.sizes, note=note)


class Investigation:
    def __init__(
        self,
        case: Case,
        earlier: Case | None,
        folder: Folder,
        stop: threading.Event,
        tell: Callable[[str], None],
    ) -> None:
        """`earlier` is the last investigation of the same process."""
        self._case, self._earlier, self._folder, self._stop, self._tell = case, earlier, folder, stop, tell
        self._best: Snapshot | None = None
        self._saved_at = -math.inf

    def run(self, seconds: float, other_counts_rise: bool) -> None:
        """The scans may take `seconds`. `other_counts_rise` is of descriptors and untouched memory."""
        try:
            # Near a limit there is no time for two stages, and scans see no descriptors. A trace scans too.
            is_hurried = self._case.is_urgent or other_counts_rise
            needs_a_trace = self._scan(0 if is_hurried else seconds)
            if (needs_a_trace or is_hurried) and not self._stop.is_set():
                self._trace(seconds)
        except (NoSuchTarget, TargetGone):
            self._stop.set()
            self._case = self._case._replace(failure="The process ended meanwhile.")
        except LeaktopError as error:
            self._case = self._case._replace(failure=f"{error} {error.remedy}".strip())
        self._finish()

    def _is_explained(self, snapshot: Snapshot) -> bool:
        """A trickle that is found first must not end the search for what made the process grow."""
        rates = [finding.bytes_per_second for finding in suspects(snapshot)]
        return bool(rates) and sum(rates) >= MINOR_SHARE * self._case.measured_rate

    def _scan(self, seconds: float) -> bool:
        """Scans for so long, and says whether a trace could add anything.

        It could as soon as a finding has no stack, or the heap cannot be walked. At the end it also could if
        the scans have not settled what grows, or if most of the gain was outside the heap.
        """
        with Process(self._case.identity) as process:
            inspection, schedule = of_process(process, swap_in=False), ScanSchedule()
            first, deadline = read_memory(process), time.monotonic() + seconds
            writer, snapshot, first_heap = Writer(self._folder.file(self._case.name, SCANS)), None, None
            try:
                while True:
                    inspection.scan(lambda _: not self._stop.is_set(), contents=False)
                    if inspection.is_gone:
                        raise process.gone()
                    assert inspection.last
                    snapshot = with_earlier_findings(inspection.snapshot(), self._earlier, boot_seconds())
                    snapshot = snapshot._replace(memory=read_memory(process))
                    writer.add(snapshot)
                    writer.wait()
                    self._take_result(snapshot, SCANS)
                    schedule.spend(inspection.last.effort, has_failed=not inspection.heap)
                    if not inspection.heap or _lack_a_stack(suspects(snapshot)):
                        return True
                    first_heap = first_heap or inspection.heap
                    while not (schedule.is_due(1) or time.monotonic() >= deadline or self._stop.is_set()):
                        self._stop.wait(_LOOK_AGAIN_SECONDS)
                    if time.monotonic() >= deadline or self._stop.is_set():
                        break
            finally:
                if snapshot:
                    self._best = snapshot._replace(ended="the scans were done")
                    writer.close(self._best)
                else:
                    writer.discard()
            now, heap = read_memory(process), inspection.heap
        gain = now.anonymous_bytes + now.swap_bytes - first.anonymous_bytes - first.swap_bytes
        before, after = (each.live_bytes + (each.free_bytes or 0) for each in (first_heap, heap))
        is_undecided = not self._is_explained(snapshot) and (
            heap.scans < _FEWEST_SCANS or heap.verdict == "growing"
        )
        return is_undecided or (gain > SMALLEST_GROWTH and after - before < _EXPLAINED_SHARE * gain)

    def _trace(self, seconds: float) -> None:
        """Until every notable finding has a stack. Its result replaces the scans' unless it proves less."""
        settings = Settings(duration=_LONGEST_TRACE * seconds)
        scanned, shortest = self._best, max(_SHORTEST_TRACE * seconds, SHORTEST_SPAN)
        writer = Writer(self._folder.file(self._case.name, TRACE))

        def take(snapshot: Snapshot) -> None:
            writer.add(snapshot)
            found = suspects(snapshot)
            if found and strength(snapshot) >= strength(scanned) and not writer.problem:
                self._take_result(snapshot, TRACE)
                # A trace can take blocks for growing that the next scans prove lost.
                is_settled = snapshot.heap and snapshot.heap.scans >= _FEWEST_SCANS
                has_waited = snapshot.seconds >= (shortest if is_settled else 2 * shortest)
                has_stopped = snapshot.growth is not None and snapshot.growth.verdict == "steady"
                if has_waited and not _lack_a_stack(found) and (self._is_explained(snapshot) or has_stopped):
                    session.stop("the stacks were found")
            if self._stop.is_set():
                session.stop("interrupted")

        try:
            with contextlib.closing(
                Session(Selection((self._case.identity,)), settings, self._tell)
            ) as session:
                last = session.run(take)
        except BaseException:
            if self._case.recording != self._case.name + TRACE:
                writer.discard()
            raise
        writer.close(last)
        if writer.problem:
            self._case = self._case._replace(failure=writer.problem)
        is_better = strength(last) >= strength(scanned) and not writer.problem
        self._best = last if is_better else scanned
        self._case = self._case._replace(recording=self._case.name + (TRACE if is_better else SCANS))

    def _take_result(self, snapshot: Snapshot, suffix: str) -> None:
        """`suffix` says which of the two recordings it is from."""
        is_news = (
            strength(snapshot) != strength(self._best) or self._case.recording != self._case.name + suffix
        )
        self._best, self._case = snapshot, self._case._replace(recording=self._case.name + suffix)
        if is_news or time.monotonic() - self._saved_at >= _SAVE_SECONDS:
            self._save()

    def _save(self) -> None:
        self._saved_at, best = time.monotonic(), self._best
        self._case = case = self._case._replace(result=best and brief(best), updated=boot_seconds())
        notes = [
            f"Investigated because {case.reason}.",
            *([f"The investigation was not completed: {case.failure}"] if case.failure else []),
            *([f"The recording is {self._folder.file(case.recording)}"] if case.recording else []),
        ]
        heading = render_summary(best) if best else printable(f"leaktop: {case.command} (pid {case.pid})")
        lines = [heading, "", *(line for note in notes for line in wrapped(printable(note)))]
        writing.write(self._folder.file(case.name, SUMMARY), "\n".join([*lines, ""]).encode())
        self._folder.store(case)

    def _finish(self) -> None:
        case, earlier = self._case, self._earlier
        found, before = suspects(self._best) if self._best else [], earlier.findings if earlier else []
        if not all(any(is_alike(each, old) for old in before) for each in _notable(found)):
            case = case._replace(repeats=0, known_since=case.began)
        has_old_stacks = earlier and any(each.frames and not each.sites for each in found)
        self._case = case._replace(
            stacks_in=(earlier.stacks_in or earlier.name) if earlier and has_old_stacks else None,
            is_finished=True,
            is_cut_short=self._stop.is_set(),
        )
        self._save()
        for name in {case.name + SCANS, case.name + TRACE} - {case.recording}:
            self._folder.remove(name)
