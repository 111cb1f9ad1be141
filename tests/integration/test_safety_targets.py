"""Whatever the target does, it is traced correctly or refused with a remedy, and is never changed."""

import contextlib
import ctypes
import fcntl
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests import safety
from tests.support import LEAKTOP, PATIENCE, ROOT, leaktop, sites_through, total, wait_until

ENGINES = ["gate", "uprobe"]
MEMFD_CREATE, URETPROBE, SOCKET = 319, 335, 41
PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT = 17, 0x4206, 0x4207
CHECKED = "checked that each holds its old value"


@pytest.fixture
def plugin(build):
    return build("safety_plugin.c", "-shared", "-fPIC")


@pytest.fixture
def moods(root, build, start):
    """moods(command...) starts the target and puts it in that mood."""

    def start_target(*commands, prefix=(), env=safety.BOUND, **options):
        target = start(*prefix, build("safety_moods.cpp", "-rdynamic"), env=env, **options)
        do(target, *commands)
        return target

    return start_target


def do(target, *commands):
    for command in commands:
        assert target.ask(command) == "ok", command


def blocks(result, function):
    return total(result, function, "live_blocks")


def assert_left_alone(pid):
    assert not safety.is_held(pid) and not safety.changed_code(pid)
    assert not safety.slots_on_gate(pid) and not safety.gate_is_on(pid)


def finish(tracer, target, engine, pid=None):
    """Ends a trace in which the target has yet to leak, and checks all that every trace must get right."""
    do(target, "leak")
    result = tracer.finish()
    assert result["engine"] == engine, tracer.messages
    assert (blocks(result, "leak_plainly"), total(result, "leak_plainly")) == (10, 10_000)
    assert engine == "uprobe" or CHECKED in tracer.messages
    do(target, "leak")
    assert_left_alone(pid or target.pid)
    return result


@pytest.mark.parametrize("engine", [pytest.param("gate", marks=pytest.mark.kernels), "uprobe"])
def test_exceptions_jumps_coroutines_cancellation_and_children(moods, attach, engine):
    target = moods()
    before = safety.slots(target.pid)
    # Emulated traps are so dear that the default budget could thin even these few calls.
    tracer = attach(target.pid, "--engine", engine, *["--budget=100"] * (engine == "gate"))
    do(target, "throw", "longjmp", "coroutine", "fork", "spawn", "spawn", "nest", "cancel")
    result = finish(tracer, target, engine)
    assert blocks(result, "leak_in_coroutine") == 10
    assert blocks(result, "leak_in_clone") == 2, "a child that shares the heap counts"
    assert not sites_through(result, "leak_in_fork"), "a forked child does not"
    assert (blocks(result, "leak_nested"), total(result, "leak_nested")) == (3, 2000 + (1 << 26))
    assert not blocks(result, "throw_bad_alloc") + blocks(result, "jump_out_of_new")
    assert safety.slots(target.pid) == before


def test_the_gate_takes_little_stack(moods, attach):
    target = moods()
    untraced = int(target.ask("measure_stack").split()[0])
    tracer = attach(target.pid)
    traced = int(target.ask("measure_stack").split()[0])
    assert total(tracer.finish(), "measure_stack") == 1000, "the call was not sampled"
    assert untraced < traced <= untraced + 256


def test_a_target_inside_a_constructor(moods, attach, plugin):
    target = moods(f"load_slowly {plugin}")
    finish(attach(target.pid), target, "gate")


def test_a_jailed_and_sandboxed_target_inside_a_signal_handler(moods, attach, tmp_path):
    target = moods("handler", "deny_write_execute", f"kill_on {SOCKET}", f"jail {tmp_path}")
    finish(attach(target.pid), target, "gate")


def test_a_target_that_holds_mallocs_lock(moods, attach):
    target = moods("inside_malloc")
    tracer = attach(target.pid)
    do(target, "return")
    finish(tracer, target, "gate")


@pytest.mark.parametrize(
    ("mood", "reason", "remedy"),
    [
        ("no_descriptors", "no file descriptor left", "--nofile"),
        ("no_address_space", "no address space left", "--as="),
        (f"kill_on {MEMFD_CREATE}", "seccomp filter may forbid system call 319", "--engine uprobe"),
        ("kill_on_executable", "seccomp filter may forbid system call 9", "--engine uprobe"),
        ("strict", "seccomp", "--engine uprobe"),
        ("dispatch", "intercepts its own system calls", "--engine uprobe"),
    ],
)
def test_the_gate_is_refused_and_nothing_is_left(moods, mood, reason, remedy):
    target = moods("leak", mood)
    before = safety.regions(target.pid), safety.descriptors(target.pid)
    refusal = leaktop("top", target.pid, "--engine", "gate", "-d", "0.1")
    assert refusal.returncode == 1 and reason in refusal.stderr and remedy in refusal.stderr, refusal.stderr
    assert (safety.regions(target.pid), safety.descriptors(target.pid)) == before
    do(target, "leak")
    assert_left_alone(target.pid)


@pytest.mark.parametrize(
    ("mood", "reason"),
    [
        (["no_descriptors"], "no file descriptor left"),
        (["no_address_space"], "no address space left"),
        ([f"kill_on {MEMFD_CREATE}", f"kill_on {URETPROBE}"], "seccomp"),
    ],
)
def test_auto_turns_to_uprobes_and_says_why(moods, attach, mood, reason):
    target = moods("leak", *mood)
    tracer = attach(target.pid)
    finish(tracer, target, "uprobe")
    assert "using the uprobe engine" in tracer.messages and reason in tracer.messages


def test_a_long_write_is_not_cut_short(moods, attach):
    target = moods(stderr=subprocess.PIPE)
    target.send("long_write")
    wait_until(lambda: Path(f"/proc/{target.pid}/syscall").read_text().startswith("1 0x2 "), "the write")
    tracer = attach(target.pid)
    assert "long write" in tracer.messages
    for _ in range(256):
        assert len(target.stderr.read(4096)) == 4096
    assert target.line() == "ok"
    finish(tracer, target, "uprobe")


def test_a_target_that_waits_for_its_vfork_child(moods, attach):
    target = moods("spawn_slowly")
    tracer = attach(target.pid)
    assert "did not stop" in tracer.messages
    assert target.ask("") == "ok"
    finish(tracer, target, "uprobe")


def test_a_stopped_target_stays_stopped(moods, attach):
    target = moods()

    def is_stopped():
        return safety.status(target.pid)["State"][0] == "T"

    target.send_signal(signal.SIGSTOP)
    wait_until(is_stopped, "the stop")
    target.send("leak")
    tracer = attach(target.pid)
    wait_until(is_stopped, "the stop to resume")
    target.send_signal(signal.SIGCONT)
    assert target.line() == "ok"
    target.send_signal(signal.SIGSTOP)
    wait_until(is_stopped, "the stop")
    assert blocks(tracer.finish(), "leak_plainly") == 10 and CHECKED in tracer.messages
    wait_until(is_stopped, "the stop to resume")
    target.send_signal(signal.SIGCONT)
    do(target, "leak")
    assert_left_alone(target.pid)


@contextlib.contextmanager
def debugged(pid):
    def ptrace(request):
        assert ctypes.CDLL(None).ptrace(request, pid, None, None) == 0

    ptrace(PTRACE_SEIZE)
    yield
    ptrace(PTRACE_INTERRUPT)
    os.waitpid(pid, 0)
    ptrace(PTRACE_DETACH)


def test_a_debugged_target_is_traced_by_uprobes(moods, attach):
    target = moods()
    with debugged(target.pid):
        tracer = attach(target.pid)
    assert f"being debugged, by process {os.getpid()}" in tracer.messages
    finish(tracer, target, "uprobe")


def test_a_debugger_that_comes_later_delays_the_detach(moods, attach):
    target = moods()
    tracer = attach(target.pid)
    with debugged(target.pid):
        tracer.finish()
    assert f"leaktop detach {target.pid}" in tracer.messages and CHECKED not in tracer.messages
    assert safety.slots_on_gate(target.pid) and not safety.gate_is_on(target.pid)
    assert CHECKED in leaktop("detach", target.pid).stderr
    assert_left_alone(target.pid)


@pytest.mark.parametrize("engine", ENGINES)
def test_an_exec_ends_the_trace(moods, attach, engine):
    target = moods()
    tracer = attach(target.pid, "--engine", engine)
    do(target, "leak")
    assert target.ask("exec") == "ready"
    assert blocks(tracer.result(), "leak_plainly") == 10
    do(target, "leak")
    assert not safety.gates(target.pid)
    assert_left_alone(target.pid)


@pytest.mark.parametrize("engine", ENGINES)
def test_five_hundred_threads_that_come_and_go_and_no_main_thread(moods, attach, engine):
    target = moods("lose_main", "crowd 500")
    wait_until(lambda: safety.status(target.pid)["State"][0] == "Z", "the main thread's exit")
    finish(attach(target.pid, "--engine", engine), target, engine)
    assert int(safety.status(target.pid)["Threads"]) > 500


@pytest.mark.parametrize("engine", ENGINES)
def test_a_main_thread_that_exits_during_the_trace(moods, attach, engine):
    target = moods()
    tracer = attach(target.pid, "--engine", engine)
    guards = set(wait_until(lambda: safety.guards_of(tracer.pid), "the first guard"))
    do(target, "lose_main")
    if engine == "uprobe":  # the kernel falls silent, so the probes are placed anew
        wait_until(lambda: set(safety.guards_of(tracer.pid)) - guards, "a new guard")
    result = finish(tracer, target, engine)
    assert engine == "gate" or any("thread's exit" in spot for spot in result["blind_spots"])


@pytest.mark.parametrize("engine", ENGINES)
def test_other_namespaces_and_a_changing_uid(moods, attach, engine):
    namespaces = ["unshare", "--map-root-user", "--pid", "--mount-proc", "--net", "--kill-child"]
    for target, changes in (
        (moods(prefix=namespaces), []),
        (moods(), ["seteuid 1", "seteuid 0", "jail /var"]),
    ):
        [pid] = safety.children_of(target.pid) or [target.pid]
        tracer = attach(pid, "--engine", engine)
        do(target, *changes)
        finish(tracer, target, engine, pid)


@pytest.fixture
def half_loaded(build, tmp_path):
    """A library that stays mapped but unrelocated until `release`: its dependency cannot be opened yet."""
    dependency = tmp_path / "libslow.so"
    dependency.write_bytes(
        build("safety_plugin.c", "-shared", "-fPIC", "-Wl,-soname,libslow.so").read_bytes()
    )
    needs = ("-Wl,--no-as-needed", build("safety_plugin.c", "-shared", "-fPIC", "-Wl,-soname,libslow.so"))
    library = build("safety_plugin.c", "-shared", "-fPIC", *needs)
    with dependency.open("rb") as lease:
        fcntl.fcntl(lease, fcntl.F_SETSIG, signal.SIGURG)  # which is ignored
        fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_WRLCK)

        def load(target):
            target.send(f"load {library}")
            wait_until(lambda: fcntl.fcntl(lease, fcntl.F_GETLEASE) != fcntl.F_WRLCK, "the loader")
            return lambda: fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_UNLCK)

        yield load, {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}, library


def test_no_slot_is_written_while_the_loader_is_busy(moods, half_loaded):
    load, environment, _ = half_loaded
    target = moods(env=environment)
    release = load(target)
    before = safety.slots(target.pid)
    refusal = leaktop("top", target.pid, "--engine", "gate", "-d", "0.1")
    assert refusal.returncode == 1 and "loading or unloading a library" in refusal.stderr
    assert safety.slots(target.pid) == before
    release()
    assert target.line() == "ok"
    do(target, "plugin", "leak")


def test_a_library_that_loads_slowly_is_patched_only_afterwards(moods, attach, half_loaded):
    load, environment, library = half_loaded
    target = moods(env=environment)
    tracer = attach(target.pid)
    patched = safety.slots_on_gate(target.pid)
    release = load(target)
    wait_until(lambda: safety.has_read(tracer.pid, library), "leaktop to notice the library")
    assert safety.slots_on_gate(target.pid) == patched
    release()
    assert target.line() == "ok"
    wait_until(lambda: safety.slots_on_gate(target.pid) > patched, "its slots to be patched")
    do(target, "plugin")
    assert total(finish(tracer, target, "gate"), "plugin_allocate") == 1000


def test_another_tools_probe_on_malloc_is_left_in_place(moods, attach):
    """The other tool is a leaktop that, in a mount namespace of its own, does not see our claim."""
    target = moods()
    other = attach(target.pid, "--engine", "uprobe")
    apart = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /run && exec "$@"', "sh"]
    ours = [*apart, *LEAKTOP, "top", str(target.pid), "--engine", "uprobe", "-d", "0.1"]
    subprocess.run(ours, cwd=ROOT, check=True, capture_output=True, timeout=PATIENCE)
    finish(other, target, "uprobe")


def test_auto_refuses_uprobes_on_a_busy_target(moods):
    target = moods("churn_for_ever", "no_descriptors")
    refusal = leaktop("top", target.pid, "-d", "5", "--no-scan")  # or else scans take over
    assert refusal.returncode == 1 and "attached" not in refusal.stderr
    assert "no file descriptor left" in refusal.stderr and "--budget" in refusal.stderr
    assert_left_alone(target.pid)


def test_auto_takes_uprobes_away_from_a_target_that_turns_busy(moods, attach):
    target = moods("no_descriptors")
    tracer = attach(target.pid, "--no-scan")
    # The allowance is some thousands of calls. Left to the kernel, the probes stay for hundreds of thousands.
    assert 100 < int(target.ask("outrun 100000000").split()[0]) < 100_000
    result = tracer.result()
    assert any("ended early" in spot and "budget" in spot for spot in result["blind_spots"])
    assert_left_alone(target.pid)
