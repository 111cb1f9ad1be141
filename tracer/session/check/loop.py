"""Supervises a checked command from a thread of its own, and decides when the check is over.

ptrace ties the command's processes to the thread that seized them. So when that thread ends, for whatever
reason, they all run on by themselves.
"""

from __future__ import annotations

import os
import resource
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from tracer.blind_spots import check
from tracer.errors import LeaktopError
from tracer.model import SITE_BITS, Block, BlockGroup, Heap, Series, Snapshot, Target
from tracer.pace import Pace
from tracer.session.check.examination import Examination
from tracer.session.joining import joined, renumbered
from tracer.session.settings import Settings
from tracer.session.versions import own_versions
from tracer.target.command import Command
from tracer.target.supervisor import Supervisor
from tracer.text import format_bytes

_UPKEEP_SECONDS = 0.05  # a busy process sends about two megabytes of reports in this time
_LOOKING_SHARE = 0.05  # of a core, for the look at growth
_LINGER_SECONDS = 10.0  # for a daemon that the command has told to end, or that is about to
_STARTING_SECONDS = 0.5  # for a left-over tool such as `nohup`, which may be about to exec something else
_MOST_HOLDS = 100  # of a process that runs on, an upkeep apart; each may find it inside malloc
_ECHO_SECONDS = 1.0  # a signal often comes twice: from the terminal, and again from sudo
_MOST_NAMED = 5  # programs, so that the note of what was let pass stays short
_THREAD_EXIT_SECONDS = 0.001


class Check:
    """Starts the command when it is made. To its user it is like a `Session`."""

    failure: LeaktopError | None = None  # what a check could not do is among its blind spots

    def __init__(
        self,
        command: Command,
        settings: Settings,
        tell: Callable[[str], None],
        refine: Callable[[Snapshot], Snapshot],
    ) -> None:
        self._command, self._settings, self._tell, self._refine = command, settings, tell, refine
        self._stop_requests: list[tuple[float, str]] = []
        self._must_leave = False
        self._seized: Future[None] = Future()  # done once the supervisor has the command under ptrace
        self._reason: Future[str] = Future()  # why the check is over
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])  # the supervisor waits for it
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each process takes a few
        self._examination = Examination(command, settings, tell, self._may_go_on)
        self._began, self._started = time.monotonic(), time.time()
        self._latest = self._snapshot({})
        self._thread = threading.Thread(target=self._work, name="supervisor", daemon=True)
        self._thread.start()
        try:
            self._seized.result()
            command.start()
        except BaseException:
            self.close()
            raise

    def stop(self, reason: str = "stopped") -> None:
        """Safe in a signal handler. A second call also cancels the scans of what still runs."""
        self._stop_requests.append((time.monotonic(), reason))

    def _may_go_on(self) -> bool:
        requests = self._stop_requests
        return not self._must_leave and not (requests and requests[-1][0] > requests[0][0] + _ECHO_SECONDS)

    def close(self) -> None:
        self._must_leave = True
        self._thread.join()
        # The kernel lets go of the processes a moment after Python has done with the thread.
        while os.path.exists(f"/proc/self/task/{self._thread.native_id}"):
            time.sleep(_THREAD_EXIT_SECONDS)
        self._examination.losses.close()

    def _work(self) -> None:
        try:
            try:
                supervisor = Supervisor(self._command.pid, self._examination)
                self._seized.set_result(None)
                reason = self._supervise(supervisor)
                self._examine_the_rest(supervisor)
            finally:
                self._examination.close()
        except BaseException as error:
            (self._reason if self._seized.done() else self._seized).set_exception(error)
        else:
            self._reason.set_result(reason)

    def _supervise(self, supervisor: Supervisor) -> str:
        """Gives the reason why the check is over."""
        looking = Pace(_LOOKING_SHARE, shortest=self._settings.tick_seconds)
        duration, ended_at = self._settings.duration, None
        while supervisor.processes and not self._must_leave:
            supervisor.attend(_UPKEEP_SECONDS)
            self._examination.attend()
            now = time.monotonic()
            if looking.due:
                with looking.working():
                    self._latest = self._snapshot(self._examination.look_for_growth())
            if self._stop_requests:
                return self._stop_requests[0][1]
            if duration is not None and now - self._began >= duration:
                return "the time was up"
            if self._command.status is not None:
                ended_at = ended_at or now
                if not self._awaits_descendants(now - ended_at):
                    break
        return "the command exited"

    def _awaits_descendants(self, waited: float) -> bool:
        """A system tool that is left over, as a watchdog's `sleep` is, will not run the code under test."""
        awaited = [each for each in self._examination.examinees.values() if not each.is_a_plain_tool()]
        if waited > _LINGER_SECONDS:
            for examinee in awaited:
                self._examination.note(check.STILL_RUNNING(who=examinee.who, seconds=_LINGER_SECONDS))
            return False
        return bool(awaited) or waited < _STARTING_SECONDS

    def _examine_the_rest(self, supervisor: Supervisor) -> None:
        """Scans the processes that still run, as they stand."""
        examinees = self._examination.examinees
        if examinees and self._stop_requests:
            self._tell("checking reachability; interrupt to skip")
        for _ in range(_MOST_HOLDS):
            if not (examinees and self._may_go_on()):
                break
            for pid in examinees:
                supervisor.hold(pid)
            supervisor.attend(_UPKEEP_SECONDS)
        reason = "it could not be held outside malloc." if self._may_go_on() else "the scan was interrupted."
        for pid in list(examinees):
            self._examination.give_up_on(pid, reason)

    def _snapshot(self, traced: dict[int, Snapshot]) -> Snapshot:
        """The header is that of the command's own trace, if it has one."""
        target = Target(
            self._command.pid, self._examination.command_line, os.uname().nodename, own_versions()
        )
        parts = [renumbered(part, number) for number, part in traced.items()]
        own = next((part for part in parts if part.target.pid == target.pid), None)
        whole = joined(own or Snapshot(target, "", 0, 0, ()), [part for part in parts if part is not own])
        return whole._replace(
            engine="uprobe" if self._settings.engine == "uprobe" else "tap",
            started=self._started,
            seconds=time.monotonic() - self._began,
            checked_processes=self._examination.checked,
        )

    def _tell_what_was_let_pass(self) -> None:
        if let_pass := +self._examination.sorter.let_pass:  # the plus drops the zeros
            names = ", ".join(name for name, _ in let_pass.most_common(_MOST_NAMED))
            self._tell(
                f"note: the system's own code lost {format_bytes(sum(let_pass.values()))} once, "
                f"in {names}{' and others' * (len(let_pass) > _MOST_NAMED)}; "
                "--fail-on-leak lets that pass, --fail-on-lost does not"
            )

    def _conclude(self, reason: str) -> Snapshot:
        growth = self._snapshot(self._examination.results)
        sites, findings = self._examination.losses.conclude(self._settings.module)
        self._tell_what_was_let_pass()
        sorter = self._examination.sorter
        losses = growth._replace(
            sites=sites,
            findings=[*findings, *sorter.object_findings],
            lost_earlier=tuple(BlockGroup(*shape, count) for shape, count in sorter.lost_objects.items()),
            blind_spots=(),
            forecasts=(),
        )
        whole = joined(growth, [losses])
        spots = (*self._examination.blind_spots(), *whole.blind_spots)
        return whole._replace(blind_spots=spots, scanned=whole.seconds, ended=reason)

    def run(self, on_snapshot: Callable[[Snapshot], None] = lambda _: None) -> Snapshot:
        """Gives the last snapshot, which is not passed to `on_snapshot`."""
        try:
            shown = None
            while self._thread.is_alive():
                if shown is not self._latest:
                    shown = self._latest
                    on_snapshot(self._refine(shown))
                self._thread.join(self._settings.tick_seconds / 2)
            self._latest = self._refine(self._conclude(self._reason.result()))
            return self._latest
        except BaseException:
            self._latest = self._latest._replace(ended="leaktop failed")
            raise
        finally:
            self.close()

    def latest(self) -> Snapshot:
        return self._latest

    def history(self, site_id: int) -> Series:
        number, site = divmod(site_id, 1 << SITE_BITS)
        if not (trace := self._examination.traces.get(number)):
            return Series((), ())
        series = trace.analyzer.history(site)
        return Series([at + trace.began - self._began for at in series.seconds], series.values)

    def resident_history(self) -> Series:
        return Series((), ())

    def scans(self) -> Sequence[Heap]:
        return ()

    def blocks(self, site_id: int) -> Sequence[Block]:
        return ()
