"""The ptrace helper leaves a target as it was, wherever the target is and whatever befalls the helper."""

import contextlib
import itertools
import os
import signal
from pathlib import Path

import pytest

from tests import safety
from tests.support import wait_until
from tracer.built import built
from tracer.engine.base import Subject
from tracer.engine.exports import ExportsCache
from tracer.engine.gate import mapping
from tracer.engine.gate.detach import NotDetached, detach_gate
from tracer.engine.gate.mapping import whole_gates
from tracer.engine.gate.patcher import Patcher
from tracer.engine.image import gate_image
from tracer.errors import EngineUnavailable
from tracer.target import kernel_threads, ptrace
from tracer.target.memory_file import memory_file
from tracer.target.modules import Modules
from tracer.target.process import Process
from tracer.target.stop_facts import gather_facts

pytestmark = pytest.mark.usefixtures("root")
WAITS = "read recv accept poll ppoll select epoll_wait epoll_pwait sigsuspend sigtimedwait futex nanosleep"


@pytest.fixture
def subject_of():
    with contextlib.ExitStack() as stack:

        def open_subject(target):
            process = stack.enter_context(Process(target.pid))
            return Subject(process, Modules(process), ExportsCache())

        yield open_subject


def map_gate(subject):
    return mapping.map_gate(subject.process, gate_image().code, subject.modules.loaded)


@pytest.fixture
def sabotage(build, tmp_path, monkeypatch):
    """sabotage(how, step, action) strikes the first helper of `action`, and tells whether it got so far."""
    saboteur, mark, wrapper = build("safety_saboteur.c"), tmp_path / "struck", tmp_path / "helper"
    wrapper.write_text(f'#!/bin/sh\nexec {saboteur} $HOW $STEP {mark} {built("leaktop-ptrace")} "$@"\n')
    wrapper.chmod(0o755)

    def strike(how, step, action):
        mark.unlink(missing_ok=True)
        with monkeypatch.context() as patch, contextlib.suppress(ptrace.CannotStop, NotDetached):
            patch.setattr(ptrace, "built", lambda _: wrapper)
            patch.setenv("HOW", how)
            patch.setenv("STEP", str(step))
            action()
        return mark.exists()

    return strike


def each_step(sabotage, how, action, target):
    """Yields after each blow, once the target has passed its own checks."""
    descriptors = safety.descriptors(target.pid)
    for step in itertools.count(1):
        struck = sabotage(how, step, action)
        assert not safety.is_held(target.pid), f"step {step}"
        assert target.ask("").startswith("ok"), f"step {step}"
        assert safety.descriptors(target.pid) == descriptors, f"step {step}"
        yield step
        if not struck:
            assert step > 10
            return


@pytest.mark.parametrize("how", ["kill", "fail"])
@pytest.mark.parametrize("mode", [[], ["spin"]], ids=["sleeping", "computing"])
def test_a_blow_at_each_step_of_mapping(build, start, subject_of, sabotage, how, mode):
    target = start(build("safety_watchful.c"), *mode)
    subject = subject_of(target)
    for _ in each_step(sabotage, how, lambda: map_gate(subject), target):
        pass
    whole = whole_gates(subject.process)
    assert whole
    for gate in whole:
        assert subject.process.read(gate.start, gate.end - gate.start) == gate_image().code
    # Only a blow between the thread's return and the seal strands a gate. The count of steps can waver.
    assert len(safety.gates(target.pid)) - len(whole) <= 5


@pytest.mark.parametrize("how", ["kill", "fail"])
@pytest.mark.parametrize("struck", ["patch", "detach"])
def test_a_blow_at_each_step_of_writing_slots(build, start, subject_of, sabotage, how, struck):
    target = start(build("safety_watchful.c"), env=safety.BOUND)
    subject, before = subject_of(target), safety.slots(target.pid)
    patcher = Patcher(*subject)
    action = patcher.patch if struck == "patch" else lambda: detach_gate(subject)
    if struck == "detach":
        patcher.patch()
    for _ in each_step(sabotage, how, action, target):
        assert how == "fail" or struck == "patch" or safety.slots(target.pid) == before
        detach_gate(subject)
        assert safety.slots(target.pid) == before
        if struck == "detach":
            patcher.patch()
            assert safety.slots(target.pid) != before


@pytest.mark.parametrize("struck", ["map", "unmap"])
def test_a_kill_at_each_step_of_mapping_the_tables_and_unmapping_them(
    build, start, subject_of, sabotage, struck
):
    target = start(build("safety_watchful.c"))
    subject = subject_of(target)
    patcher = Patcher(*subject)

    def map_tables():
        patcher.map_tables().close()

    if struck == "unmap":
        map_tables()
    for _ in each_step(
        sabotage, "kill", map_tables if struck == "map" else lambda: detach_gate(subject), target
    ):
        detach_gate(subject)
        assert not safety.tables(target.pid)
        if struck == "unmap":
            map_tables()


def test_a_kill_at_each_step_of_reading_registers(build, start, subject_of, sabotage, monkeypatch):
    monkeypatch.setattr(kernel_threads, "_reader", lambda _: None)  # so that every thread is stopped
    target = start(build("safety_watchful.c"))
    process = subject_of(target).process
    for _ in each_step(sabotage, "kill", lambda: ptrace.capture_threads(process), target):
        pass
    assert len(ptrace.capture_threads(process).threads) >= 7


def test_a_helper_that_stalls_inside_the_stub_is_ended_by_its_deadline(build, start, subject_of, sabotage):
    target = start(build("safety_watchful.c"), "spin")
    subject = subject_of(target)
    assert sabotage("stall", 20, lambda: map_gate(subject))
    assert target.ask("") == "ok 0"
    assert safety.changed_code(target.pid), "the stall came outside the stub"
    assert not safety.gates(target.pid) and not safety.is_held(target.pid)


def test_a_gate_that_the_stub_has_yet_to_unmap_is_never_used(build, start, subject_of, sabotage):
    target = start(build("safety_watchful.c"), "spin")
    subject, doomed = subject_of(target), 0
    for step in range(22, 40):
        target.send_signal(signal.SIGSTOP)  # so that the stub goes no further once its helper is dead
        wait_until(lambda: safety.is_held(target.pid), "the stop")
        sabotage("kill", step, lambda: map_gate(subject))
        usable = whole_gates(subject.process)
        doomed += len(safety.gates(target.pid)) > len(usable)
        target.send_signal(signal.SIGCONT)
        assert target.ask("") == "ok 0"
        assert whole_gates(subject.process) == usable
    assert doomed


@pytest.mark.parametrize(
    "call", [*WAITS.split(), "sandboxed_sleep", pytest.param("rseq", marks=pytest.mark.kernels)]
)
def test_a_wait_is_not_cut_short_and_a_signal_still_ends_it(build, start, subject_of, call):
    target = start(build("safety_waiter.c"), call, preexec_fn=safety.on_one_cpu())
    subject = subject_of(target)
    for action in (map_gate, lambda _: ptrace.write_words(subject.process, []), map_gate):
        wait_until(lambda: call == "rseq" or safety.status(target.pid)["State"][0] in "SZ", "the wait")
        action(subject)
        os.sched_setaffinity(target.pid, os.sched_getaffinity(0))  # the call now carries its own deadline
    wait_until(lambda: call == "rseq" or safety.status(target.pid)["State"][0] in "SZ", "the wait")
    target.send_signal(signal.SIGUSR1)
    assert target.line() == "-1 EINTR, handled 1"


def test_signals_and_threads_keep_coming_during_many_attaches(build, start, subject_of):
    target = start(build("safety_watchful.c"), env=safety.BOUND)
    subject, before = subject_of(target), safety.slots(target.pid)
    for _ in range(100):
        map_gate(subject)
    assert target.ask("") == "ok 0"
    assert safety.slots(target.pid) == before and not safety.changed_code(target.pid)


def test_a_starved_thread_sees_no_eintr(build, start, subject_of, monkeypatch):
    """The helper runs out of patience before the thread, which it has woken, has stopped."""
    target = start(build("safety_watchful.c"))
    subject = subject_of(target)
    monkeypatch.setattr(ptrace, "_PATIENCE_SECONDS", [-0.001])
    monkeypatch.setattr(ptrace, "_PATIENCE_PER_THREAD", 0)
    refusals = 0
    for _ in range(20):
        try:
            map_gate(subject)
        except ptrace.CannotStop as error:
            refusals += "did not stop" in str(error)
    assert refusals and target.ask("") == "ok 0"


def test_slots_are_safe_to_write_while_a_library_comes_and_goes(build, start, subject_of):
    target = start(build("safety_moods.cpp", "-rdynamic"))
    subject = subject_of(target)
    patcher = Patcher(*subject)
    assert target.ask(f"reload {build('safety_plugin.c', '-shared', '-fPIC')}") == "ok"
    restored = set()
    for _ in range(40):
        subject.modules.refresh()
        with contextlib.suppress(EngineUnavailable):
            Patcher(*subject).patch()
        restored.add(detach_gate(subject).slots)
    assert target.ask("leak") == "ok"
    assert max(restored) > 0 and [gate.start for gate in safety.gates(target.pid)] == [patcher.gate.start]


def test_an_exec_from_a_second_thread_never_deadlocks_with_the_helper(build, start, subject_of, tmp_path):
    """The exec begins when the helper has seized two threads, and is about to seize the third."""
    target = start(build("safety_moods.cpp", "-rdynamic"))
    assert target.ask("second_thread") == "ok"
    process, mark = subject_of(target).process, tmp_path / "struck"
    files = [process.directory, process.memory_descriptor]
    with memory_file("facts") as facts, memory_file("no edits") as edits:
        facts.write(gather_facts(process, None))
        facts.flush()
        inputs = [edits.fileno(), facts.fileno()]
        command = [built("leaktop-ptrace"), *files, 1_000_000, "write", *inputs]
        saboteur = [build("safety_saboteur.c"), "wait", 5, mark]  # each thread takes a seize and an interrupt
        helper = start(*saboteur, *command, ready=False, pass_fds=files + inputs)
    wait_until(mark.exists, "the first seizes")
    target.send("exec")
    wait_until(lambda: safety.status(target.pid)["State"][0] == "Z", "the exec to end the first thread")
    mark.unlink()
    assert helper.line().startswith("failed"), "only its deadline ended the helper"
    assert target.line() == "ready"


def test_the_helper_is_out_of_reach_of_leaktops_terminal(build, start, subject_of, tmp_path, monkeypatch):
    wrapper, report = tmp_path / "helper", tmp_path / "stat"
    wrapper.write_text(f'#!/bin/sh\ncat /proc/$$/stat >{report}\nexec {built("leaktop-ptrace")} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setattr(ptrace, "built", lambda _: wrapper)
    ptrace.write_words(subject_of(start(build("safety_watchful.c"))).process, [])
    pid, _, _, _, group, session, terminal = Path(report).read_text().split()[:7]
    assert pid == group == session != str(os.getsid(0)) and terminal == "0"
