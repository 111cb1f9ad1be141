"""A stop is not noticeable: each blocking call has the same result, errno and duration as untraced."""

import contextlib
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests import safety
from tests.blocked_calls import STOPS, attach, differences, every_call, outcomes, program, scan, subject_of
from tests.support import ROOT, Tracer, require, wait_until
from tracer.engine.gate.detach import detach_gate
from tracer.engine.gate.patcher import Patcher
from tracer.target import kernel_threads, ptrace
from tracer.target.cgroups import groups_of

pytestmark = pytest.mark.usefixtures("root")
MILLISECONDS = 4000
# No thread can be borrowed from these without its noticing. A process that has no other is left alone.
NEVER_STOPPED = {
    *("accept_timed", "connect_timed", "epoll_inline", "io_uring_submit_and_wait", "open_fuse", "recv_all"),
    *("read_socket_timed", "read_terminal_timed", "read_terminal_two", "recv_timed", "recvmmsg", "send_long"),
    *("send_timed", "sendfile", "write_pipe_long", "write_terminal_long", "writev_long"),
}
# Old kernels have these, and they are quick to prepare in an emulator.
OF_EACH_KIND = "epoll_wait select sigtimedwait sandboxed_poll recv_timed write_pipe_long open_fuse".split()  # noqa: SIM905
MARK = 0x123456789A0


@pytest.fixture
def blocked(start):
    """blocked(call...) gives a target that has just entered those calls."""

    def start_target(*calls, milliseconds=MILLISECONDS):
        pin = safety.on_one_cpu() if len(calls) == 1 else None  # no other thread could be borrowed
        target = start(program(), milliseconds, *calls, env=safety.BOUND, preexec_fn=pin)
        target.began = time.monotonic()
        return target

    return start_target


@pytest.fixture
def obstacle(build, start):
    return lambda kind: start(build("stop_obstacles.c"), kind, env=safety.BOUND)


@pytest.fixture
def without_bpf(monkeypatch):
    monkeypatch.setattr(kernel_threads, "_reader", lambda _: None)


def sleep_until(target, share, milliseconds=MILLISECONDS):
    """A stop at the start of a wait would hide a timeout that starts anew."""
    time.sleep(max(0, target.began + share * milliseconds / 1000 - time.monotonic()))


def stop_again_and_again(blocked, calls, stops, milliseconds=MILLISECONDS):
    """Each way to stop has a target of its own."""
    twin, *targets = (blocked(*calls, milliseconds=milliseconds) for _ in range(len(stops) + 1))

    def pester(target, stop):
        with subject_of(target.pid) as subject:
            sleep_until(target, 0.4, milliseconds)
            stop(subject)
            while time.monotonic() < target.began + 0.9 * milliseconds / 1000:
                stop(subject)
                time.sleep(0.03)  # the gates that pile up would fill the room behind the loader

    with ThreadPoolExecutor(len(stops)) as pool:
        list(pool.map(pester, targets, stops))
    untouched = outcomes(twin, len(calls))
    assert min(each.milliseconds for each in untouched.values()) > 0.9 * milliseconds, "a call did not block"
    for target, stop in zip(targets, stops):
        assert differences(outcomes(target, len(calls)), untouched, milliseconds) == {}, stop.__name__


def read_by_bpf(subject):
    """A thread that is on a CPU must be stopped instead, so this may take several scans."""
    return wait_until(lambda: (each := scan(subject)).pause_seconds == 0 and each, "a read by BPF")


def test_every_call_ends_as_untraced_however_often_it_is_stopped(blocked):
    stop_again_and_again(blocked, every_call(), STOPS.values())


@pytest.mark.kernels
def test_a_call_of_each_kind_ends_as_untraced(blocked):
    def all_stops(subject):
        for stop in STOPS.values():
            stop(subject)

    stop_again_and_again(blocked, OF_EACH_KIND, [all_stops], milliseconds=6000)


def test_a_scan_without_bpf_disturbs_no_call_either(blocked, without_bpf):
    stop_again_and_again(blocked, every_call(), [scan])


def test_the_only_thread_is_borrowed_if_its_call_can_go_on(blocked, monkeypatch):
    monkeypatch.setattr(ptrace, "_WAITING_SECONDS", 0)
    monkeypatch.setattr(ptrace, "_WAITING_FOR_TIMEOUT_SECONDS", 0)
    milliseconds, twin = 8000, blocked(*every_call(), milliseconds=8000)
    targets = {call: blocked(call, milliseconds=milliseconds) for call in every_call()}

    def is_refused(subject):
        try:
            attach(subject)
        except ptrace.CannotStop as error:
            assert "a stop would disturb" in str(error)
            return True
        return False

    def is_refused_in_its_call(target):
        """The helpers keep each other off a target's CPU, and then one try cannot time its wait."""
        with subject_of(target.pid) as subject:
            sleep_until(target, 0.3, milliseconds)
            if all(is_refused(subject) for _ in range(3)):
                return True
        return False if time.monotonic() < target.began + 0.95 * milliseconds / 1000 else None

    with ThreadPoolExecutor(len(NEVER_STOPPED)) as pool:
        refused = dict(zip(targets, pool.map(is_refused_in_its_call, targets.values())))
    stopped = {call: outcomes(target, 1)[call] for call, target in targets.items()}
    assert differences(stopped, outcomes(twin, len(targets)), milliseconds) == {}
    in_time = {call: answer for call, answer in refused.items() if answer is not None}
    assert in_time and in_time == {call: call in NEVER_STOPPED for call in in_time}


def test_a_daemon_that_waits_for_an_hour_is_traced_at_once(blocked, children):
    target = blocked("epoll_wait", milliseconds=3_600_000)
    before = safety.slots(target.pid)
    children.append(tracer := Tracer("top", target.pid, "--format", "json", "--scan"))
    tracer.wait_for("attached")
    assert tracer.finish()["engine"] == "gate" and safety.slots(target.pid) == before
    wait_until(lambda: Path(f"/proc/{target.pid}/syscall").read_text().startswith("232 "), "the same wait")
    timeout = int(Path(f"/proc/{target.pid}/syscall").read_text().split()[4], 16) & 0xFFFFFFFF
    assert 3_600_000 - 1000 * (time.monotonic() - target.began + 5) < timeout < 3_600_000


def test_a_socket_with_a_timeout_is_stopped_as_its_next_wait_begins(obstacle):
    target = obstacle("receiving")
    with subject_of(target.pid) as subject:
        attach(subject)
    assert safety.gates(target.pid) and target.ask("") == "ok"


def test_a_scan_wakes_no_sleeping_thread_and_knows_their_registers(blocked):
    target = blocked(*every_call(), milliseconds=25_000)  # a terminal's longest timeout

    def switches():
        every = safety.statuses(target.pid)
        return all(each["State"][0] == "S" for each in every) and [
            each["voluntary_ctxt_switches"] for each in every
        ]

    with subject_of(target.pid) as subject:
        wait_until(
            lambda: (before := switches()) and (time.sleep(0.2) or switches() == before), "all to sleep"
        )
        before, capture = switches(), scan(subject)
    assert switches() == before and capture.pause_seconds == 0
    assert [thread.tid for thread in capture.threads] == sorted(safety.threads(target.pid))
    assert all(thread.registers_known for thread in capture.threads)


@pytest.mark.kernels
def test_bpf_and_ptrace_read_the_same_registers(obstacle, monkeypatch):
    require(os.path.exists("/sys/kernel/btf/vmlinux"), "a kernel with BTF")
    target = obstacle("vector")
    wait_until(lambda: safety.status(target.pid)["State"][0] == "S", "its sleep")
    with subject_of(target.pid) as subject:
        by_bpf = read_by_bpf(subject)
        monkeypatch.setattr(kernel_threads, "_reader", lambda _: None)
        by_ptrace = scan(subject)
    [ours], [theirs] = by_bpf.threads, by_ptrace.threads
    assert by_ptrace.pause_seconds > 0 and ours[:3] == theirs[:3]
    assert {MARK, MARK + 1} <= set(ours.registers) & set(theirs.registers)


def test_a_register_that_was_reset_no_longer_holds_its_pointer(obstacle):
    target = obstacle("wiped")
    wait_until(lambda: Path(f"/proc/{target.pid}/syscall").read_text().startswith("34 "), "its pause")
    with subject_of(target.pid) as subject:
        by_bpf = read_by_bpf(subject)
    assert MARK not in by_bpf.threads[0].registers


def test_without_bpf_a_spared_thread_has_unknown_registers(blocked, without_bpf):
    target = blocked("poll", "recv_timed", milliseconds=3_600_000)
    wait_until(lambda: all(each["State"][0] == "S" for each in safety.statuses(target.pid)), "both to sleep")
    with subject_of(target.pid) as subject:
        capture = scan(subject)
    known = {thread.tid == target.pid: thread.registers_known for thread in capture.threads}
    assert known == {True: True, False: False} and "a stop might disturb" in capture.obstacle
    assert all(thread.stack_pointer for thread in capture.threads)


def test_a_stream_of_long_writes_is_not_cut_short(obstacle):
    target = obstacle("streaming")
    with subject_of(target.pid) as subject:
        for _ in range(10):
            for stop in STOPS.values():
                stop(subject)
    assert target.ask("") == "ok"


def test_a_running_thread_is_not_stopped_inside_a_long_write(obstacle):
    """A plain stop hits about one in twelve. The thread can still slip in by moving to another CPU."""
    target = obstacle("bursting")
    with subject_of(target.pid) as subject:
        for _ in range(60):
            ptrace.write_words(subject.process, [])
            scan(subject)
    assert target.ask("") in ("ok", "a write was short")


def test_the_kernels_io_uring_worker_is_never_borrowed(obstacle):
    target = obstacle("sqpoll")
    assert len(safety.threads(target.pid)) == 2
    with subject_of(target.pid) as subject:
        for _ in range(5):
            attach(subject)
        assert [thread.tid for thread in scan(subject).threads] == [target.pid]
    assert target.ask("") == "ok" and not safety.changed_code(target.pid)


def test_leaktop_under_seccomp_keeps_a_poll_on_time_and_blames_itself(blocked, build, start):
    """It cannot read the target's filter, so it must not count on restart_syscall."""
    script = (
        "import sys; from tests.blocked_calls import *\n"
        "with subject_of(int(sys.argv[1])) as subject:\n"
        "    print('ready', flush=True); input()\n"
        "    try: attach(subject)\n"
        "    except Exception as error: print(error)"
    )
    twin, target = blocked("sandboxed_poll"), blocked("sandboxed_poll")
    leaktop = start(
        build("stop_obstacles.c"), "sandboxed", sys.executable, "-c", script, target.pid, cwd=ROOT
    )
    sleep_until(target, 0.5)
    assert "leaktop has no seccomp filter of its own" in leaktop.ask("")
    assert differences(outcomes(target, 1), outcomes(twin, 1), MILLISECONDS) == {}


@pytest.mark.parametrize("call", ["sandboxed_poll", "sandboxed_sleep", "sandboxed_futex", "epoll_wait"])
def test_a_wait_ends_on_time_though_the_scheduler_does_not_tell_when_it_began(blocked, start, call):
    script = (
        "import subprocess, sys; from tests.blocked_calls import *; from tracer.target import ptrace\n"
        "pid = sys.argv[1]\n"
        "subprocess.run(['mount', '--bind', '/dev/null', f'/proc/{pid}/task/{pid}/sched'], check=True)\n"
        "with subject_of(int(pid)) as subject:\n"
        "    print('ready', flush=True); input()\n"
        "    ptrace.write_words(subject.process, []); print('stopped')"
    )
    twin, target = blocked(call, "poll"), blocked(call, "poll")
    leaktop = start("unshare", "--mount", sys.executable, "-c", script, target.pid, cwd=ROOT)
    sleep_until(target, 0.5)
    assert leaktop.ask("") == "stopped"
    assert differences(outcomes(target, 2), outcomes(twin, 2), MILLISECONDS) == {}


@contextlib.contextmanager
def frozen(pid, version):
    """In a new cgroup of that version."""
    roots = [group.directory for group in groups_of(None, "freezer") if group.version == version]
    group = roots[-1] / f"leaktop-test-{pid}"
    switch, on, off = ("freezer.state", "FROZEN", "THAWED") if version == 1 else ("cgroup.freeze", "1", "0")
    state, done = (switch, "FROZEN") if version == 1 else ("cgroup.events", "frozen 1")
    group.mkdir()
    try:
        (group / "cgroup.procs").write_text(str(pid))
        (group / switch).write_text(on)
        wait_until(lambda: done in (group / state).read_text(), "the freeze")
        yield
    finally:
        (group / switch).write_text(off)
        (roots[0] / "cgroup.procs").write_text(str(pid))
        group.rmdir()


@pytest.mark.kernels
def test_a_frozen_target_is_read_and_detached_but_lends_no_thread(obstacle):
    versions = {group.version for group in groups_of(None, "freezer")}
    assert versions
    for version in versions:
        target = obstacle("computing")
        slots, blocked_signals = safety.slots(target.pid), safety.status(target.pid)["SigBlk"]
        with subject_of(target.pid) as subject:
            Patcher(*subject).patch()
            with frozen(target.pid, version):
                with pytest.raises(ptrace.CannotStop, match="frozen cgroup"):
                    attach(subject)
                [thread] = scan(subject).threads
                assert thread.stack_pointer
                detach_gate(subject)
                assert safety.slots(target.pid) == slots
                assert safety.status(target.pid)["SigBlk"] == blocked_signals and not safety.is_held(
                    target.pid
                )
        assert target.ask("") == "ok"
