"""Holds a command before its first allocation, after each exec, and before it exits.

BPF programs stop it with SIGSTOP at those moments. Each probe's guard lets it go on should leaktop die or be
suspended, and the kernel does if a guard is killed too.
"""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import time

from tracer.engine import layout
from tracer.engine.exports import Exports
from tracer.engine.guard import Cleanup, Guard, Probe
from tracer.errors import EngineUnavailable, LeaktopError, MalformedFile, NoSuchTarget, TargetGone
from tracer.libbpf import BpfObject
from tracer.target.command import Command
from tracer.target.loader import entry_module, read_link_map
from tracer.target.modules import Modules
from tracer.target.process import Process, Stat, stat_fields
from tracer.target.table import read_file

_log = logging.getLogger(__name__)

_LOOK_AGAIN_SECONDS = 0.001  # the command stands still meanwhile
_DECIDING_SECONDS = 0.05  # for a probe that has just decided to stop the command to do so


class Launch:
    """Starts the command. `close` lets it run on by itself."""

    def __init__(self, command: Command) -> None:
        self.command = command
        self._guards: list[Guard] = []  # that of the exec's tracepoint, then those of the present program
        self._bpf = BpfObject("hold.bpf.o", {})
        self._hold = self._bpf.view("holds", layout.HOLD)[0]
        namespace = os.stat("/proc/self/ns/pid")
        self._hold["namespace_device"], self._hold["namespace_inode"] = namespace.st_dev, namespace.st_ino
        self._hold["pid"], self._hold["wanted"] = command.pid, 1 << layout.HOLD_EXEC
        try:
            with Process(command.identity) as process:
                self._place(process, Probe("at_exec", "sched_process_exec", kind="tracepoint"))
            command.start()
        except BaseException:
            self.close()
            raise

    def _place(self, process: Process, probe: Probe) -> None:
        cleanup = Cleanup("hold", self._bpf.map_descriptor("holds"))
        self._guards.append(Guard(self._bpf, [probe], process, cleanup=cleanup))

    def _has_ended(self) -> bool:
        """Without reaping it: the probes go by its pid, which must stay its own until they are gone."""
        return bool(os.waitid(os.P_PID, self.command.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))

    def held(self) -> int:
        """Why the command stands still, or HOLD_NONE."""
        if not self._hold["reason"] or self._has_ended():
            return layout.HOLD_NONE
        state = stat_fields(read_file(self.command.pid, "stat"))[Stat.STATE]
        return int(self._hold["reason"]) if state in b"TZ" else layout.HOLD_NONE

    def _check_guards(self) -> None:
        if reason := next(filter(None, (guard.gave_up() for guard in self._guards)), None):
            self._let_go()
            cause = "leaktop was suspended" if reason == "suspended" else "A helper was killed"
            raise LeaktopError(f"{cause}, so {self.command.name} ran on untraced.", "Run it again.")

    def _continue(self) -> None:
        if self._hold["reason"]:
            self._hold["reason"] = layout.HOLD_NONE
            self.command.signal(signal.SIGCONT)

    def _let_go(self) -> None:
        was_wanted, self._hold["wanted"] = bool(self._hold["wanted"]), 0
        if was_wanted and not self.held() and not self._has_ended():
            time.sleep(_DECIDING_SECONDS)
        self._continue()

    def resume(self) -> None:
        self._check_guards()
        self._continue()

    def is_execing(self) -> bool:
        """Once its address space has gone: whether that was an exec, not an exit."""
        with contextlib.suppress(LeaktopError):
            self._await_hold()
        return self.held() == layout.HOLD_EXEC

    def _await_hold(self) -> None:
        while not self.held():
            if self._has_ended():
                raise TargetGone(f"{self.command.name} ended before it could be traced.", "")
            self._check_guards()
            time.sleep(_LOOK_AGAIN_SECONDS)

    def _probe(self, process: Process, modules: Modules, program: str, exports: Exports, name: str) -> None:
        module, address = exports.module, (exports.dynamic.get(name) or exports.defined[name]).address
        self._place(
            process, Probe(program, modules.probe_path(module, address), module.elf.file_offset(address))
        )

    def _release_probes_in_the_program(self) -> None:
        while self._guards[1:]:
            self._guards.pop().release()

    def advance_to_start(self) -> None:
        """From an exec to where the libraries are relocated, and none of their code has run."""
        self._await_hold()
        self._release_probes_in_the_program()
        try:
            with Process(self.command.identity) as process:
                modules = Modules(process)
                self._run_loader(process, modules)
                self._hold["wanted"] = 1 << layout.HOLD_EXEC | 1 << layout.HOLD_EXIT
                self._probe_exits(process, modules)
        except NoSuchTarget:
            raise TargetGone(f"{self.command.name} ended before it could be traced.", "") from None

    def _probe_exits(self, process: Process, modules: Modules) -> None:
        program = entry_module(process, modules)
        for exports in map(Exports, modules.loaded):
            if "_exit" in (exports.defined if exports.module is program else exports.dynamic):
                try:
                    self._probe(process, modules, "at_exit", exports, "_exit")
                except (EngineUnavailable, MalformedFile):  # the result will say that it was not scanned
                    _log.warning("the command cannot be held at its exit", exc_info=True)

    def _run_loader(self, process: Process, modules: Modules) -> None:
        """The loader calls `_dl_debug_state` for debuggers, around each change to its list of libraries.

        The command is held at each such call, and let go again until the list is whole.
        """
        loaders = [
            exports for exports in map(Exports, modules.loaded) if "_dl_debug_state" in exports.dynamic
        ]
        if not loaders:
            return
        self._probe(process, modules, "at_loader", loaders[0], "_dl_debug_state")
        self._hold["wanted"] = 1 << layout.HOLD_LOADER | 1 << layout.HOLD_EXEC
        while not ((link_map := read_link_map(process, modules)) and link_map.consistent):
            self.resume()
            self._await_hold()
            modules.refresh()
        self._release_probes_in_the_program()

    def close(self) -> None:
        if not self._hold["pid"]:
            return
        self._let_go()
        self._hold["pid"] = 0
        for guard in self._guards:
            guard.release()
        for guard in self._guards:
            guard.close()
        self._bpf.close()
