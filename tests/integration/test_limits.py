"""leaktop uses up no limit of the target's, and gives back what it took."""

import re
import resource
from pathlib import Path

import pytest

from tests import safety
from tests.cgroups import cgroup
from tests.engines import ENGINES, Traced
from tests.support import LEAKTOP, ROOT, Child, leaktop
from tracer.engine.base import EngineStopped
from tracer.errors import EngineUnavailable

MB, MIB, PAGE = 1_000_000, 1 << 20, 4096


@pytest.fixture
def program(root, build):
    return build("limited.c", "-fno-builtin")


@pytest.fixture
def memory_cgroup(root):
    """Ask for it before `start`, so that it outlasts the processes."""
    with cgroup("memory") as group:
        yield group


def do(target, *requests):
    for request in requests:
        assert target.ask(request) == "ok", request


def size(target, name):
    return int(safety.status(target.pid)[name].split()[0]) * 1024


def steer_until_stopped(traced, words):
    with pytest.raises(EngineStopped, match=words):
        traced.until(lambda: False)


@pytest.mark.kernels
def test_a_target_1_mb_below_its_limit_lives_through_a_trace_and_a_scan(memory_cgroup, program, start):
    target = start(*memory_cgroup.command(program))
    do(target, "churn", f"fill {16 * MB}")
    memory_cgroup.leave_room(MB)
    for engine in ENGINES:
        with Traced(target, engine, 100 if engine == "gate" else None) as traced:  # or the gate would leave
            for _ in range(3 if engine == "gate" else 0):
                do(target, "churn")
                traced.engine.steer()
            # After such churn the gate samples, so one call may pass unseen.
            traced.until(lambda: "site_leak" in traced.held(), "leak")
    scan = leaktop("scan", target.pid)
    assert scan.returncode == 0, scan.stderr
    do(target, "churn")


def test_a_target_without_room_for_the_few_pages_is_refused(memory_cgroup, program, start, monkeypatch):
    """A cgroup's usage is exact only to some hundred kB, so the test raises the need."""
    target = start(*memory_cgroup.command(program))
    do(target, "churn")
    memory_cgroup.write("memory.swappiness" if memory_cgroup.version == 1 else "memory.swap.max", 0)
    memory_cgroup.leave_room(MB)
    monkeypatch.setattr("tracer.engine.room._TARGET_BYTES", 10 * MB)
    with pytest.raises(EngineUnavailable, match="below its cgroup's memory limit"):
        Traced(target)
    assert not safety.gates(target.pid)


def test_leaktop_leaves_a_cgroup_that_it_shares_before_that_is_full(memory_cgroup, program, start, children):
    memory_cgroup.leave_room(500 * MB)
    target = start(*memory_cgroup.command(program))
    command = memory_cgroup.command(*LEAKTOP, "top", target.pid, "--format", "json")
    children.append(tracer := Child(command, cwd=ROOT, stderr=-2))
    while not tracer.line().startswith("attached"):
        assert tracer.poll() is None
    assert Path(f"/proc/{tracer.pid}/oom_score_adj").read_text() == "1000\n"
    cache = sum(map(int, re.findall(r"^(?:in)?active_file (\d+)", memory_cgroup.read("memory.stat"), re.M)))
    memory_cgroup.leave_room(25 * MB - cache)
    assert b"shares the target's cgroup" in tracer.communicate()[0]
    assert not safety.tables(target.pid)
    do(target, "leak")
    memory_cgroup.leave_room(150 * MB - cache)
    children.append(refused := Child(command, cwd=ROOT, stderr=-2))
    assert b"outside that cgroup" in refused.communicate()[0] and refused.returncode == 1


@pytest.mark.kernels
def test_locked_memory_is_not_spent_and_address_space_comes_back(program, start):
    target = start(program)
    do(target, "churn", f"lock-future {2 * MIB}")
    locked, mapped = size(target, "VmLck"), size(target, "VmSize")
    for _ in range(2):
        with Traced(target, "gate") as traced:
            do(target, f"borrow {MIB}", "leak")
            assert "site_leak" in traced.held() and size(target, "VmLck") == locked
        assert size(target, "VmLck") == locked and size(target, "VmSize") - mapped <= 5 * PAGE


def test_a_detach_leaves_two_pages_of_the_targets_own(program, start):
    target = start(program)
    with Traced(target, "gate"):
        do(target, "churn")
    [gate], smaps = safety.gates(target.pid), Path(f"/proc/{target.pid}/smaps").read_text()
    own = [re.search(rf"(?s){at:x}-.*?Anonymous: +(\d+)", smaps)[1] for at in (gate.start, gate.end)]
    assert own == ["4", "4"] and not safety.tables(target.pid)


def test_the_tables_stay_for_a_signal_handler_that_will_return_into_the_gate(program, start):
    target = start(program)
    with Traced(target, "gate") as traced:
        assert target.ask(f"get-caught {safety.gates(target.pid)[0].start}") == "caught"
    assert "stays inside the gate" in traced.engine.notices[0] and not safety.slots_on_gate(target.pid)
    do(target, "", "churn")
    with Traced(target, "gate") as traced:
        do(target, "leak")
        assert "site_leak" in traced.held()


def test_leaktop_leaves_a_target_that_locks_the_gate(program, start):
    target = start(program)
    do(target, f"lock-limit {8 * MIB}")
    with Traced(target, "gate") as traced:
        do(target, "lock-all")
        locked = size(target, "VmLck")
        steer_until_stopped(traced, "locked the gate's memory")
    assert size(target, "VmLck") < locked - 3 * MIB


def test_address_space_is_checked_first_and_throughout(program, start):
    target = start(program)

    def leave_room(room):
        resource.prlimit(
            target.pid, resource.RLIMIT_AS, (size(target, "VmSize") + room, resource.RLIM_INFINITY)
        )

    leave_room(6 * MIB)
    with Traced(target) as traced:
        assert traced.engine.name == "uprobe" and "address space" in traced.engine.notices[0]
    leave_room(40 * MIB)
    with Traced(target, "gate") as traced:
        traced.engine.steer()
        do(target, f"reserve {30 * MIB}")
        steer_until_stopped(traced, "address space")
    do(target, f"reserve {10 * MIB - 5 * PAGE}")


def test_the_count_of_mappings_is_checked_first_and_throughout(program, start, monkeypatch):
    """Some hosts allow millions of mappings, so the test moves the limit by lying about it."""
    target = start(program)
    most = int(Path("/proc/sys/vm/max_map_count").read_text())
    monkeypatch.setattr("tracer.engine.room._MARGIN_MAPPINGS", most - len(safety.regions(target.pid)) - 100)
    with Traced(target, "gate") as traced:
        traced.engine.steer()
        do(target, "mappings 200")
        steer_until_stopped(traced, "more mappings")
    with pytest.raises(EngineUnavailable, match="more mappings"):
        Traced(target)
