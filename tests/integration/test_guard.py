"""What becomes of the probes when the guard meets the same fate as leaktop, and beside another tool's."""

import contextlib
import ctypes
import os
import signal
import struct
from pathlib import Path

import pytest

from tests import safety
from tests.cgroups import cgroup
from tests.engines import Traced
from tests.support import LEAKTOP, ROOT, Child, wait_until
from tracer.engine.x86 import cheap_probe_offset

_PERF_EVENT_OPEN = 298
_FREEZERS = {1: ("freezer.state", "FROZEN", "THAWED"), 2: ("cgroup.freeze", 1, 0)}


@pytest.fixture
def target(root, build, start):
    return start(build("limited.c", "-fno-builtin"), env=safety.BOUND)


def shared_bytes(target):
    return int(safety.status(target.pid)["RssShmem"].split()[0]) * 1024


def test_the_guard_frees_the_tables_of_a_killed_leaktop(target, attach):
    tracer = attach(target.pid)
    assert shared_bytes(target) > 3_000_000
    tracer.end()
    wait_until(lambda: shared_bytes(target) < 100_000, "the guard")
    assert target.ask("churn") == "ok" and shared_bytes(target) < 100_000


@pytest.mark.kernels
def test_a_gate_that_has_lost_its_probes_switches_itself_off(target):
    with Traced(target, "gate"):
        for guard in wait_until(lambda: safety.guards_of(os.getpid()), "the guard"):
            os.kill(guard, signal.SIGKILL)
        wait_until(lambda: not safety.probes(target.pid), "the probes to go")
        assert safety.gate_is_on(target.pid)
        assert target.ask("leak") == "ok" and not safety.gate_is_on(target.pid)


@pytest.mark.parametrize("preferred", [1, 2], ids=["v1-if-mounted", "v2-if-mounted"])
def test_uprobes_go_when_leaktops_whole_cgroup_is_frozen(target, preferred):
    with cgroup("freezer", preferred) as group:
        file, frozen, thawed = _FREEZERS[group.version]
        command = group.command(*LEAKTOP, "top", target.pid, "--engine=uprobe", "--budget=2", "--format=json")
        tracer = Child(command, cwd=ROOT, stderr=-2)
        try:
            while not tracer.line().startswith("attached"):
                assert tracer.poll() is None
            assert safety.probes(target.pid)
            group.write(file, frozen)
            wait_until(lambda: target.ask("churn") and not safety.probes(target.pid), "the probes to go")
            group.write(file, thawed)
            assert b"Recording ended early" in tracer.communicate()[0]
        finally:
            group.write(file, thawed)
            tracer.end()


@contextlib.contextmanager
def counting_uprobe(pid, path, offset):
    """As `perf stat` would place it. Gives a function that reads the count."""
    kind, name = (
        Path("/sys/bus/event_source/devices/uprobe/type").read_text(),
        ctypes.create_string_buffer(path),
    )
    attributes = struct.pack("<II48xQQ", int(kind), 72, ctypes.addressof(name), offset)
    event = ctypes.CDLL(None).syscall(_PERF_EVENT_OPEN, attributes, pid, -1, -1, ctypes.c_long(0))
    assert event >= 0
    try:
        yield lambda: int.from_bytes(os.read(event, 8), "little")
    finally:
        os.close(event)


@pytest.mark.kernels
def test_another_tools_uprobe_still_fires_after_leaktops_has_gone(target):
    with contextlib.ExitStack() as later:
        with Traced(target, "uprobe") as traced:
            exports = (traced.engine.exports[module] for module in traced.engine.modules.loaded)
            libc = next(each for each in exports if each.library == "glibc")
            offset = cheap_probe_offset(libc.module.elf, libc.dynamic["malloc"].address)
            count = later.enter_context(counting_uprobe(target.pid, libc.module.path.encode(), offset))
        before = count()
        assert target.ask("leak") == "ok"
        assert count() == before + 1 and len(safety.probes(target.pid)) == 1
    assert not safety.changed_code(target.pid)
