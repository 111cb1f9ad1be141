"""A set of probes, kept by a helper process that takes them away whatever becomes of leaktop."""

from __future__ import annotations

import contextlib
import logging
import os
import select
import subprocess
import threading
from collections.abc import Sequence
from typing import Literal, NamedTuple

from tracer.built import built
from tracer.engine import layout
from tracer.errors import EngineUnavailable
from tracer.libbpf import BpfObject
from tracer.target.cgroups import groups_of
from tracer.target.maps import Mapping
from tracer.target.process import Process

_log = logging.getLogger(__name__)

ANY_PROCESS = None
_CLOSING_SECONDS = 10  # the kernel can take seconds to remove a few dozen uprobes


class Probe(NamedTuple):
    program: str
    path: str  # or a raw tracepoint's name
    offset: int = 0  # in the file
    kind: Literal["entry", "return", "tracepoint"] = "entry"


class Cleanup(NamedTuple):
    """What the guard puts right should leaktop die. See native/guard/main.c."""

    kind: Literal["none", "gate", "hold"] = "none"
    descriptor: int = -1
    offset: int = 0
    token: int = 0
    tables: str = ""


_NO_CLEANUP = Cleanup()


def _address(probe: Probe, code: Sequence[Mapping]) -> int:
    """Where its breakpoint will be, or 0. The guard checks that one does appear there."""
    with contextlib.suppress(OSError):
        inode = os.stat(probe.path).st_ino
        for each in code:
            if each.inode == inode and 0 <= probe.offset - each.offset < each.end - each.start:
                return each.start + probe.offset - each.offset
    return 0


def _keep_from_freezing(helper: int) -> None:
    """A guard that is frozen with leaktop is ended by its own deadline, except by the freezer of cgroup v1.

    That freezer has a hierarchy of its own, so moving the guard to its top changes no accounting or limit.
    """
    groups = [group for group in groups_of(None, "freezer") if group.version == 1]
    if len(groups) > 1:
        try:
            (groups[-1].directory / "cgroup.procs").write_text(str(helper))
        except OSError as error:
            _log.info("helper %d can be frozen together with leaktop: %s", helper, error)


class Guard:
    """Probes are placed in the order given, so the hottest should come last.

    The kernel knows `process` by its `live_thread`, and falls silent if that one exits.
    """

    def __init__(
        self,
        bpf: BpfObject,
        probes: Sequence[Probe],
        process: Process | None,
        allowance: Literal["recording", "audit", "system_calls"] | None = None,
        cleanup: Cleanup = _NO_CLEANUP,
    ) -> None:
        programs = {probe.program: bpf.program_descriptor(probe.program) for probe in probes}
        tallies, index = -1, -1
        if allowance:
            tallies = bpf.map_descriptor("tallies")
            index = layout.offset_of(layout.TALLIES, allowance) // layout.ALLOWANCE.itemsize
        thread, directory = process.thread_directory() if process else (-1, -1)
        command: list[object] = [built("leaktop-guard"), tallies, index, thread, directory, *cleanup]
        code = process.executable_maps() if process else []
        descriptors = (tallies, directory, cleanup.descriptor, *programs.values())
        for probe in probes:
            command += [programs[probe.program], probe.kind, probe.path, probe.offset, _address(probe, code)]
        try:
            self._helper = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                pass_fds=[each for each in descriptors if each >= 0],
                start_new_session=True,
            )
        except OSError as error:
            raise EngineUnavailable(f"Cannot start the helper that holds probes: {error.strerror}.") from None
        self._gave_up: str | None = None
        if allowance:
            _keep_from_freezing(self._helper.pid)
        answer = self._answer()
        _log.info("helper %d was to place %d probes: %s", self._helper.pid, len(probes), " ".join(answer))
        if answer[0] == "spent":
            self._gave_up = "spent"
        elif answer != ["ready"]:
            self.close()
            for probe in probes:
                _log.debug("among them: %s", probe)
            cause = os.strerror(int(answer[1])) if answer[0] == "failed" else "the helper died"
            raise EngineUnavailable(f"Cannot place probes: {cause}.")

    def _answer(self) -> list[str]:
        assert self._helper.stdout
        return self._helper.stdout.readline().decode().split() or ["killed"]

    def gave_up(self) -> str | None:
        """Why the probes are gone: "spent", "suspended" or "killed"."""
        assert self._helper.stdout
        if not self._gave_up and not self._helper.stdout.closed:
            news = select.poll()  # select() cannot take a descriptor above 1023
            news.register(self._helper.stdout, select.POLLIN)
            if news.poll(0):
                self._gave_up = self._answer()[0]
                _log.info("helper %d took its probes away: %s", self._helper.pid, self._gave_up)
        return self._gave_up

    def release(self) -> None:
        """Start taking the probes away. That can take seconds, so a thread waits for the helper's end."""
        assert self._helper.stdin and self._helper.stdout
        if self._helper.stdin.closed:
            return
        with contextlib.suppress(BrokenPipeError):  # it has gone already
            self._helper.stdin.write(b".")  # tells it from leaktop's death
        self._helper.stdin.close()
        self._helper.stdout.close()
        with contextlib.suppress(RuntimeError):  # no thread is to be had, and `close` will do it
            threading.Thread(target=self._helper.wait, name="reaper", daemon=True).start()

    def close(self) -> None:
        """Wait until the probes are gone."""
        self.release()
        try:
            self._helper.wait(_CLOSING_SECONDS)
        except subprocess.TimeoutExpired:  # someone has stopped it
            _log.warning("helper %d does not end, and is killed", self._helper.pid)
            self._helper.kill()
