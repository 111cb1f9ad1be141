"""`leaktop trim` gives free memory back, only when asked, and leaves the target as it was."""

import glob
import json
import os
import signal
import time

import pytest

from tests import safety
from tests.blocked_calls import subject_of
from tests.support import Tracer, leaktop, require, wait_until
from tracer.engine import layout
from tracer.engine.gate.trim import trim

pytestmark = pytest.mark.usefixtures("root")
FREED = 64_000_000


@pytest.fixture
def trimmed(build, start):
    return lambda kind, **options: start(build("trimmed.c"), kind, **options)


def own_bytes(pid):
    return int(safety.status(pid)["RssAnon"].split()[0]) * 1024


def is_ordered(pid):
    offset = layout.GATE_STATE_OFFSET + layout.offset_of(layout.GATE_STATE, "trim")
    return any(any(safety.read(pid, gate.start + offset, 4)) for gate in safety.gates(pid))


def test_it_returns_what_mem_expects(trimmed):
    target = trimmed("ticking", env=safety.BOUND)
    slots, before = safety.slots(target.pid), own_bytes(target.pid)
    [footprint] = json.loads(leaktop("mem", target.pid, "--format", "json").stdout)["processes"]
    assert f"leaktop trim {target.pid}" in footprint["meaning"] and own_bytes(target.pid) >= before > FREED

    done = leaktop("trim", target.pid, "--format", "json")
    [report] = json.loads(done.stdout)["processes"]
    returned = before - own_bytes(target.pid)
    assert returned > 0.98 * FREED and report["returned_bytes"] == pytest.approx(returned, rel=0.01)
    assert footprint["trimmable_bytes"] == pytest.approx(returned, rel=0.01)
    assert report["expected_bytes"] == pytest.approx(returned, rel=0.01) and report["seconds"] > 0
    assert "can return about 6" in done.stderr
    assert target.ask("") == "ok" and safety.slots(target.pid) == slots
    assert f"(pid {target.pid}) returned " in leaktop("trim", target.pid).stdout


def test_a_target_that_does_not_allocate_is_left_alone(trimmed):
    target = trimmed("idle")
    done = leaktop("trim", target.pid, "--wait", "0.2")
    assert done.returncode == 1 and "allocated nothing" in done.stderr and "--wait" in done.stderr
    assert not safety.slots_on_gate(target.pid) and not is_ordered(target.pid)
    assert target.ask("") == "ok" and own_bytes(target.pid) > FREED


def test_an_interrupt_withdraws_the_order(trimmed, children):
    target = trimmed("idle")
    children.append(command := Tracer("trim", target.pid, "--wait", "1h"))
    wait_until(lambda: is_ordered(target.pid), "the order")
    command.send_signal(signal.SIGINT)
    assert "it was not trimmed" in command.wait_for("leaktop:") and command.wait() == 1
    assert not safety.slots_on_gate(target.pid) and not is_ordered(target.pid)


def test_an_order_that_a_killed_leaktop_left_expires(trimmed, children):
    target, wait = trimmed("idle"), 3
    children.append(command := Tracer("trim", target.pid, "--wait", wait))
    wait_until(lambda: is_ordered(target.pid), "the order")
    command.kill()
    time.sleep(wait)
    assert is_ordered(target.pid) and target.ask("") == "ok"
    assert not is_ordered(target.pid) and own_bytes(target.pid) > FREED


def test_many_trims_of_a_threaded_forking_target(trimmed):
    target = trimmed("churning", env=safety.BOUND)
    slots = safety.slots(target.pid)
    with subject_of(target.pid) as subject:
        for _ in range(20):
            assert trim(subject, 60, lambda: True, print).seconds > 0
            assert target.ask("") == "ok"
    assert safety.slots(target.pid) == slots and own_bytes(target.pid) < FREED / 2


def test_one_threads_sandbox_forbids_it(trimmed):
    target = trimmed("sandboxed")
    assert target.ask("") == "ok"
    done = leaktop("trim", target.pid)
    assert done.returncode == 1 and "may forbid madvise" in done.stderr
    assert target.ask("") == "ok" and not safety.gates(target.pid)


def test_another_allocator_is_refused(trimmed):
    require(found := glob.glob("/usr/lib/*/libjemalloc.so.2"), "jemalloc")
    target = trimmed("ticking", env={**os.environ, "LD_PRELOAD": found[0]})
    done = leaktop("trim", target.pid)
    assert done.returncode == 1 and "only glibc's" in done.stderr and not safety.gates(target.pid)
