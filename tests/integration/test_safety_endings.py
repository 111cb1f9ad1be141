"""However leaktop ends, the target runs on as it was."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests import safety
from tests.support import (
    PATIENCE,
    ROOT,
    Child,
    Tracer,
    leaktop,
    require_tool,
    sites_through,
    total,
    wait_until,
)
from tracer.engine import layout
from tracer.engine.claim import claim
from tracer.engine.guard import ANY_PROCESS, Guard

YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
# As Yama does at its strictest. That setting cannot be taken back, so it is tried only in a virtual machine.
WITHOUT_MEMORY = """
import os, runpy
def open_but_memory(path, *arguments, _open=os.open, **options):
    if str(path).endswith("/mem"):
        raise PermissionError(13, "Permission denied")
    return _open(path, *arguments, **options)
os.open = open_but_memory
runpy.run_module("tracer", run_name="__main__")
"""


@pytest.fixture
def target(root, build, start):
    return start(build("safety_moods.cpp", "-rdynamic"), env=safety.BOUND)


def test_a_blow_at_each_step_and_a_short_soak(root, children):
    """Side by side, as they mostly wait for the kernel to remove probes."""
    runs = [
        "soak-steps gate kill fault",
        "soak-steps gate stop exception",
        "soak-steps uprobe kill fault stop",
    ]
    runs += ["soak-steps run kill", "soak 30 --jobs 2"]
    for script, *arguments in map(str.split, runs):
        command = [sys.executable, ROOT / "scripts" / script, *arguments]
        children.append(Child(command, stderr=subprocess.STDOUT))
    for run in children:
        output = run.communicate(timeout=5 * PATIENCE)[0].decode()
        assert run.returncode == 0, output
        assert re.search(r"kill: ([5-9]|\d\d) steps|stop: \d\d steps|30 cycles, 0 failed", output), output


def test_a_second_leaktop_is_refused_and_detach_undoes_a_killed_one(target, attach):
    before = safety.slots(target.pid)
    first = attach(target.pid)
    patched = safety.slots_on_gate(target.pid)
    for command in ("top", "detach"):
        second = leaktop(command, target.pid)
        assert second.returncode == 1 and f"another leaktop, process {first.pid}" in second.stderr
    assert safety.slots_on_gate(target.pid) == patched > 0
    # The kernel emulates this instruction, and single-steps most others at several times the cost.
    [gate] = safety.gates(target.pid)
    code = Path(f"/proc/{target.pid}/map_files/{gate.start:x}-{gate.end:x}").read_bytes()
    assert {code[at - gate.start] for at in safety.probes(target.pid) if gate.start <= at < gate.end} == {
        0x90
    }

    first.kill()
    wait_until(lambda: not safety.probes(target.pid) and not safety.gate_is_on(target.pid), "the guard")
    assert f"restored {patched} slots, and checked" in leaktop("detach", target.pid).stderr
    assert safety.slots(target.pid) == before
    assert "nothing to undo" in leaktop("detach", target.pid).stderr


def test_attaching_again_neither_grows_the_target_nor_shows_old_blocks(target, attach):
    layouts = []
    for run in range(3):
        tracer = attach(target.pid)
        assert target.ask("leak" if run == 0 else "spawn") == "ok"
        if run == 0:
            tracer.end()
        else:
            result = tracer.finish()
            assert not sites_through(result, "leak_plainly")
            assert total(result, "leak_in_clone") == 1000
        left_by_the_kill = safety.tables(target.pid) if run == 0 else []
        regions = [region for region in safety.regions(target.pid) if region not in left_by_the_kill]
        layouts.append((regions, safety.descriptors(target.pid)))
    assert layouts[0] == layouts[1] == layouts[2]


def test_another_versions_gate_is_switched_off_and_not_reused(target, attach):
    before = safety.slots(target.pid)
    attach(target.pid).end()
    wait_until(lambda: not safety.probes(target.pid), "the guard")
    [old] = safety.gates(target.pid)
    with open(f"/proc/{target.pid}/map_files/{old.start:x}-{old.end:x}", "r+b") as code:
        code.seek(-1, os.SEEK_END)
        code.write(b"\1")
    tracer = attach(target.pid)
    assert not any(old.start <= value < old.end for value in safety.slots(target.pid).values())
    assert target.ask("leak") == "ok"
    assert total(tracer.finish(), "leak_plainly") == 10_000
    assert safety.slots(target.pid) == before and len(safety.gates(target.pid)) == 2


def test_the_gate_stops_trapping_by_itself_while_leaktop_is_suspended(target, attach):
    tracer = attach(target.pid)
    tracer.send_signal(signal.SIGSTOP)
    wait_until(lambda: safety.status(tracer.pid)["State"][0] == "T", "the stop")
    [gate] = safety.gates(target.pid)

    def credit_after(calls):
        assert target.ask(f"churn {calls}") == "ok"
        state, control = gate.start + layout.GATE_STATE_OFFSET, layout.GATE_STATE["control"]
        at = state + layout.offset_of(control, "credit")
        return int.from_bytes(safety.read(target.pid, at, 4), "little", signed=True)

    # Each trap takes one from the credit, and only leaktop gives any back.
    first, second, third = credit_after(0), credit_after(10_000_000), credit_after(10_000_000)
    assert first > second and second - third <= 1000
    tracer.send_signal(signal.SIGCONT)
    assert target.ask("leak") == "ok"
    assert tracer.finish()["engine"] == "gate"


def test_a_suspended_leaktop_loses_its_uprobes_and_says_so(target, attach):
    tracer = attach(target.pid, "--engine", "uprobe")
    assert safety.probes(target.pid)
    tracer.send_signal(signal.SIGSTOP)
    wait_until(lambda: not safety.changed_code(target.pid), "the probes to go")
    tracer.send_signal(signal.SIGCONT)
    assert any("leaktop was suspended" in spot for spot in tracer.result()["blind_spots"])


def test_a_killed_guard_ends_the_recording_and_says_so(target, attach):
    tracer = attach(target.pid)
    for guard in wait_until(lambda: safety.guards_of(tracer.pid), "the guard"):
        with contextlib.suppress(ProcessLookupError):
            os.kill(guard, signal.SIGKILL)
    assert any("was killed" in spot for spot in tracer.result()["blind_spots"])
    assert not safety.slots_on_gate(target.pid) and not safety.gate_is_on(target.pid)


def test_uprobes_work_where_ptrace_is_denied_even_to_root(target, children, monkeypatch):
    if not YAMA.exists() or YAMA.read_text() != "3\n":
        monkeypatch.setattr("tests.support.LEAKTOP", [sys.executable, "-c", WITHOUT_MEMORY])
    children.append(tracer := Tracer("top", target.pid, "--format", "json"))
    tracer.wait_for("attached")
    assert "using the uprobe engine. ptrace is not allowed" in tracer.messages
    assert target.ask("leak") == "ok"
    assert target.ask("exec") == "ready"
    assert total(tracer.result(), "leak_plainly") == 10_000
    refusal = leaktop("detach", target.pid)
    assert refusal.returncode == 1 and "ptrace_scope" in refusal.stderr


def test_a_released_guard_leaves_no_zombie_and_no_descriptor(root):
    children, descriptors = set(safety.children_of(os.getpid())), set(os.listdir("/proc/self/fd"))
    guard = Guard(None, [], ANY_PROCESS)
    [helper] = set(safety.children_of(os.getpid())) - children
    guard.release()
    wait_until(lambda: not os.path.exists(f"/proc/{helper}"), "the helper to be reaped")
    assert len(os.listdir("/proc/self/fd")) <= len(descriptors)
    guard.close()


def test_a_claim_from_another_pid_namespace_does_not_advise_kill_0(root):
    require_tool("unshare")
    code = f"""
from tracer.engine.claim import AlreadyTraced, claim
try:
    claim({os.getpid()}).__enter__()
except AlreadyTraced as error:
    print(error, error.remedy)
"""
    with claim(os.getpid()):
        command = ["unshare", "--pid", "--fork", sys.executable, "-c", code]
        advice = subprocess.check_output(command, cwd=ROOT, text=True, timeout=PATIENCE)
    assert "another container" in advice and "kill" not in advice
