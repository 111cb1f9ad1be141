"""Cheap runs of leaktop, and the checks after each, for scripts/soak and scripts/soak-steps.

Each leaktop is the real command line. To save time it is forked from a warm process, and names no frames.
"""

import contextlib
import ctypes
import fcntl
import functools
import gc
import importlib
import os
import pkgutil
import select
import signal
import subprocess
import sys
import tempfile
import termios
import traceback
from pathlib import Path

import tracer.cli
from tests import safety
from tests.support import PATIENCE, PROGRAMS, Child, wait_until
from tracer.accounting.meter import Meter
from tracer.engine.exports import Exports
from tracer.engine.recording import tables
from tracer.symbols.symbolizer import Symbolizer
from tracer.target import module_files, modules
from tracer.target.process import Process

_PR_SET_CHILD_SUBREAPER = 36


def parse_once(pid):
    """Has the leaktops that this process forks reuse what it has read from the files of `pid`."""
    parse, survey, files, surveys = module_files.Elf, Exports.__init__, {}, {}
    module_files.Elf = lambda stream, path: files.get(path) or parse(stream, path)
    tables.compile_table = functools.cache(tables.compile_table)
    with Process(pid) as process:
        for module in modules.Modules(process).loaded:
            files[module.path], surveys[module.elf] = module.elf, vars(Exports(module))
            tables.compile_table(module.elf)

    def recall(exports, module):
        if module.elf in surveys:
            vars(exports).update(surveys[module.elf], module=module)
        else:
            survey(exports, module)

    Exports.__init__ = recall
    Meter._heap_bytes = lambda _: 0  # it would close the files


def raise_exception(*_):
    raise RuntimeError("injected")


class Leaktop:
    """A process group of its own, or with `terminal` a session whose terminal we can close."""

    def __init__(self, *arguments, terminal=False, prepare=lambda: None):
        self._log = os.memfd_create("messages")
        self.master, slave = os.openpty()
        started, starting = os.pipe()
        if not (pid := os.fork()):
            try:
                os.close(self.master)
                if terminal:
                    os.setsid()
                    fcntl.ioctl(slave, termios.TIOCSCTTY, 0)
                else:
                    os.setpgid(0, 0)
                os.dup2(slave, 0)
                os.dup2(slave if terminal else os.open(os.devnull, os.O_WRONLY), 1)
                os.dup2(self._log, 2)
                signal.signal(signal.SIGUSR1, raise_exception)
                for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTSTP):
                    signal.signal(number, signal.SIG_DFL)
                os.close(starting)
                sys.argv = ["leaktop", *map(str, arguments)]
                prepare()
                tracer.cli.main()
            except SystemExit as end:
                os._exit(end.code or 0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(99)
        os.close(slave)
        os.close(starting)
        os.read(started, 1)
        os.close(started)
        self.pid, self._handle = pid, os.pidfd_open(pid)

    def has_ended(self, seconds):
        return bool(select.select([self._handle], [], [], seconds)[0])

    def await_stop(self):
        """While it starts a helper, it cannot stop before that does."""
        wait_until(lambda: safety.status(self.pid)["State"][0] in "TZD", "leaktop to stop")

    def close_terminal(self):
        if self.master is not None:
            os.close(self.master)
        self.master = None

    def reap(self, spared=None):
        """Waits for it and for its orphans. Gives its status and its messages."""
        assert self.has_ended(PATIENCE), "leaktop hangs"
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

        def orphans():
            left = set(safety.children_of(os.getpid())) - {spared}
            return [pid for pid in left if not os.waitpid(pid, os.WNOHANG)[0]] or left

        wait_until(lambda: not orphans(), "leaktop's helpers to end")
        self.close_terminal()
        messages = os.pread(self._log, 1 << 16, 0).decode()
        os.close(self._log)
        os.close(self._handle)
        return code, messages


class Target:
    def __init__(self, program, pid):
        self._child = None if pid else Child([program], env=safety.BOUND)
        assert pid or self._child.line() == "ready"
        self.pid = pid or self._child.pid
        self._slots, self._descriptors = safety.slots(self.pid), safety.descriptors(self.pid)
        self.helper_was_killed = False

    def check_running(self):
        wait_until(lambda: not safety.is_held(self.pid), "the target to run")
        if self._child:
            answer = self._child.ask("")
            assert answer == "ok 0" or (self.helper_was_killed and answer.startswith("ok")), answer
        else:
            assert "VmSize" in safety.status(self.pid), "the target died"

    def check_left_alone(self):
        assert not safety.is_held(self.pid), "the target is held"
        self.check_running()
        assert not safety.probes(self.pid), "a probe is left"
        if not self.helper_was_killed:
            assert not safety.changed_code(self.pid), "code is changed"
            assert len(safety.gates(self.pid)) <= 1, "the target grows"
            assert not safety.gate_is_on(self.pid), "the gate is left on"
        if self._child:
            assert safety.descriptors(self.pid) == self._descriptors, "a descriptor is left"

    def check_suspended(self, engine):
        self.check_running()
        if engine == "uprobe":
            wait_until(lambda: not safety.probes(self.pid), "the probes to go")

    def undo(self):
        assert Leaktop("detach", self.pid).reap(self.pid)[0] == 0, "detach failed"
        assert not safety.tables(self.pid), "the tables are still mapped"
        self.check_slots()

    def check_slots(self):
        assert not safety.slots_on_gate(self.pid), "a slot still points at the gate"
        assert not self._child or safety.slots(self.pid) == self._slots, "a slot has changed"

    def close(self):
        if self._child:
            self._child.end()
            end_children()


def adopt_orphans():
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_children():
    while children := safety.children_of(os.getpid()):
        for pid in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


@contextlib.contextmanager
def warmed_up():
    """Gives the self-checking program."""
    for package in ("engine", "session", "analysis", "symbols", "cli", "views", "views.exports"):
        for module in pkgutil.iter_modules(importlib.import_module(f"tracer.{package}").__path__):
            importlib.import_module(f"tracer.{package}.{module.name}")
    Symbolizer.request = lambda *_: None
    importlib.import_module("numpy.ma")
    gc.freeze()
    with tempfile.TemporaryDirectory() as directory:
        program, flags = (
            Path(directory, "watchful"),
            ["-O2", "-pthread", "-D_GNU_SOURCE", "-DNAP_MILLISECONDS=20"],
        )
        subprocess.run(["gcc", *flags, PROGRAMS / "safety_watchful.c", "-o", program], check=True)
        yield program
