"""Starts a command, and holds it before its first allocation, after each exec, and before it exits."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from typing import Any

from tracer.engine import layout
from tracer.engine.exports import Exports
from tracer.engine.guard import ANY_PROCESS, Guard, Legacy, Probe
from tracer.engine.libbpf import BpfObject
from tracer.errors import EngineUnavailable, LeaktopError, MalformedFile, NoSuchTarget, TargetGone
from tracer.target.loader import entry_module, read_link_map
from tracer.target.modules import Modules
from tracer.target.process import Identity, Process, stat_fields
from tracer.target.table import read_file

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 5


class Launch:
    def __init__(self, command: Sequence[str], **streams: Any) -> None:
        self._name = command[0]
        self._guards: list[Guard] = []
        self._bpf = BpfObject("hold.bpf.o", {})
        self._hold = self._bpf.view("holds", layout.HOLD)[0]
        namespace = os.stat("/proc/self/ns/pid")
        self._hold["namespace_device"], self._hold["namespace_inode"] = namespace.st_dev, namespace.st_ino
        self._hold["wanted"] = 1 << layout.HOLD_EXEC
        at_exec = Probe("at_exec", "sched_process_exec", kind="tracepoint")
        legacy = Legacy("hold", self._bpf.map_descriptor("holds"))
        self._keeper = Guard(self._bpf, [at_exec], ANY_PROCESS, legacy=legacy)
        prctl = ctypes.CDLL(None).prctl

        def introduce() -> None:
            self._hold["pid"] = os.getpid()
            prctl(_PR_SET_PDEATHSIG, signal.SIGCONT, 0, 0, 0)  # should the guard be killed with us

        try:
            self.child = subprocess.Popen(command, preexec_fn=introduce, **streams)
        except OSError as error:
            self._hold["pid"] = 0
            self._keeper.close()
            self._bpf.close()
            raise LeaktopError(
                f"Cannot run {self._name}: {error.strerror}.", "Check its path and mode."
            ) from None
        stat = stat_fields(read_file(self.child.pid, "stat"))  # ours until it is waited for
        self.identity = Identity(self.child.pid, int(stat[19]))

    def held(self) -> int:
        """Why the command stands still, or HOLD_NONE."""
        if not self._hold["reason"] or self.child.poll() is not None:
            return layout.HOLD_NONE
        with open(f"/proc/{self.child.pid}/stat", "rb") as stat:
            return int(self._hold["reason"]) if stat_fields(stat.read())[0] in b"TZ" else layout.HOLD_NONE

    def _check_keeper(self) -> None:
        if reason := self._keeper.gave_up():
            self._hold["wanted"] = 0
            self.child.send_signal(signal.SIGCONT)
            cause = "leaktop was suspended" if reason == "suspended" else "A helper was killed"
            raise LeaktopError(f"{cause}, so {self._name} ran on untraced.", "Run it again.")

    def resume(self) -> None:
        self._check_keeper()
        if self._hold["reason"]:
            self._hold["reason"] = layout.HOLD_NONE
            self.child.send_signal(signal.SIGCONT)

    def is_execing(self) -> bool:
        """Once its address space has gone: whether that was an exec, not an exit."""
        with contextlib.suppress(LeaktopError):
            self._await_hold()
        return self.held() == layout.HOLD_EXEC

    def _await_hold(self) -> None:
        while not self.held():
            if (status := self.child.poll()) is not None:
                raise TargetGone(f"{self._name} ended, with status {status}, before it could be traced.", "")
            self._check_keeper()
            time.sleep(0.001)

    def _probe(self, program: str, exports: Exports, address: int) -> Guard:
        module = exports.module
        probe = Probe(program, module.open_path or "", module.elf.file_offset(address))
        self._guards.append(guard := Guard(self._bpf, [probe], self.child.pid))
        return guard

    def advance_to_start(self) -> None:
        """From an exec to where the libraries are relocated, and none of their code has run."""
        self._await_hold()
        for guard in self._guards:
            guard.release()
        try:
            with Process(self.child.pid) as process:
                modules = Modules(process)
                self._run_loader(process, modules)
                self._hold["wanted"] = 1 << layout.HOLD_EXEC | 1 << layout.HOLD_EXIT
                self._probe_exits(process, modules)
        except NoSuchTarget:
            raise TargetGone(f"{self._name} ended before it could be traced.", "") from None

    def _probe_exits(self, process: Process, modules: Modules) -> None:
        program = entry_module(process, modules)
        for exports in map(Exports, modules.loaded):
            if symbol := (exports.defined if exports.module is program else exports.dynamic).get("_exit"):
                # Without the probe, the result says that it was not scanned.
                with contextlib.suppress(EngineUnavailable, MalformedFile):
                    self._probe("at_exit", exports, symbol.address)

    def _run_loader(self, process: Process, modules: Modules) -> None:
        loaders = [
            exports for exports in map(Exports, modules.loaded) if "_dl_debug_state" in exports.dynamic
        ]
        if not loaders:
            return
        guard = self._probe("at_loader", loaders[0], loaders[0].dynamic["_dl_debug_state"].address)
        self._hold["wanted"] = 1 << layout.HOLD_LOADER | 1 << layout.HOLD_EXEC
        while not ((link_map := read_link_map(process, modules)) and link_map.consistent):
            self.resume()
            self._await_hold()
            modules.refresh()
        guard.release()

    def close(self) -> int:
        """End the command if it still runs. Gives its status."""
        self._hold["wanted"] = 0
        exiting = self.held() == layout.HOLD_EXIT
        if not exiting:
            self.child.terminate()
        self.child.send_signal(signal.SIGCONT)
        try:
            self.child.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self.child.kill()
        self._hold["pid"] = 0  # it may be another process's soon
        guards = [*self._guards, self._keeper]
        for guard in guards:
            guard.release()
        for guard in guards:
            guard.close()
        self._bpf.close()
        return self.child.wait()
