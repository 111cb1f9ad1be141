"""Children that are forked during a trace are not counted, and are taken off the gate with their parent."""

import contextlib
import os
import signal

import pytest

from tests import safety
from tests.engines import Traced
from tests.support import Child, leaktop, wait_until
from tracer.errors import EngineUnavailable


@pytest.fixture
def target(root, build):
    """With its children, which are in its process group."""
    parent = Child([build("limited.c", "-fno-builtin")], env=safety.BOUND, start_new_session=True)
    assert parent.line() == "ready"
    yield parent
    with contextlib.suppress(ProcessLookupError):
        os.killpg(parent.pid, signal.SIGKILL)
    parent.end()


def leak_in(child, target):
    os.kill(child, signal.SIGUSR1)
    assert target.line() == "leaked"


def assert_left_alone(pid, slots):
    assert safety.slots(pid) == slots and not safety.tables(pid) and not safety.changed_code(pid)


@pytest.mark.parametrize("orphaned", [False, True])
def test_children_are_detached_with_their_parent(target, orphaned):
    before = safety.slots(target.pid)
    with Traced(target, "gate") as traced:
        children = [int(target.ask("fork")) for _ in range(2)]
        calls = traced.engine._tables.read()["counters"]["calls"].sum()
        leak_in(children[0], target)
        assert safety.slots_on_gate(children[0]) and not traced.held()
        assert traced.engine._tables.read()["counters"]["calls"].sum() == calls
        if orphaned:
            target.stdin.close()
            wait_until(lambda: not traced.process.alive(), "the parent's exit")
    assert "also detached from 2 processes that were forked during the trace" in traced.engine.notices
    for child in children:
        assert_left_alone(child, before)
        leak_in(child, target)


def test_detach_finds_the_children_of_a_killed_trace(target, attach):
    before, tracer = safety.slots(target.pid), attach(target.pid)
    child = int(target.ask("fork"))
    tracer.end()
    wait_until(lambda: not safety.probes(child), "the guard")
    assert "also detached from 1 process" in leaktop("detach", target.pid).stderr
    assert_left_alone(target.pid, before)
    assert_left_alone(child, before)


def test_a_child_can_be_traced_beside_its_parent_and_outlasts_that_trace(target):
    class Forked:
        pid = None

    with contextlib.ExitStack() as later:
        with Traced(target, "gate") as parents:
            Forked.pid = int(target.ask("fork"))
            childs = later.enter_context(Traced(Forked, "gate"))
            assert target.ask("leak") == "ok"
            assert parents.held() == {"site_leak": (1, 100)} and not childs.held()
        leak_in(Forked.pid, target)
        assert childs.held()["site_leak"] == (1, 100)
    assert not safety.slots_on_gate(Forked.pid) and len(safety.gates(Forked.pid)) == 1


def test_the_tables_stay_while_another_process_runs_in_the_same_memory(target):
    class Sharer:
        pid = int(target.ask("share"))

    with Traced(target, "gate") as traced:
        with pytest.raises(EngineUnavailable, match="Another leaktop uses the gate"):
            Traced(Sharer, "gate")
        assert target.ask("leak") == "ok" and traced.held() == {"site_leak": (1, 100)}
    assert "keeps 4 MiB" in traced.engine.notices[0] and safety.tables(target.pid)
    os.kill(Sharer.pid, signal.SIGKILL)
    assert leaktop("detach", target.pid).returncode == 0 and not safety.tables(target.pid)
