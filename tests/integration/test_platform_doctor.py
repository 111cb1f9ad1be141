"""leaktop doctor, on hosts and targets that really are at fault."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import LEAKTOP, PATIENCE, ROOT
from tracer.session.doctor import conclusion, examine
from tracer.session.doctor.target import examine_target

SYS_PTRACE, SYS_PERF_EVENT_OPEN, SYS_BPF = 101, 298, 321
CHECK = re.compile(r"^(ok|limited|failed) +(\w+) +(.*)(?:\n +(.*))?", re.MULTILINE)


def doctor(*arguments, under=()):
    """Its exit status, the finding and remedy of each failure, and all that it printed."""
    command = [str(word) for word in (*under, *LEAKTOP, "doctor", *arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    assert done.stderr == ""
    checks = CHECK.findall(done.stdout)
    assert all(remedy for state, _, _, remedy in checks if state != "ok")
    failures = {
        subject: f"{finding} {remedy}" for state, subject, finding, remedy in checks if state == "failed"
    }
    return done.returncode, failures, done.stdout


def test_everything_works_here(root):
    checks = list(examine(()))
    assert [check for check in checks if check.state != "ok"] == []
    assert {"privileges", "BPF", "ptrace", "uprobes", "gate", "lockdown", "symbols"} == {
        c.subject for c in checks
    }
    assert conclusion(checks) == (True, "Tracing works, with either engine.")


def test_a_target_is_only_read_and_its_text_stays_text(root, build, start, tmp_path):
    program = shutil.copy(build("recorded.c", "-s"), tmp_path / "a\x1b]0;b\x07\x9bc")
    target = start(program)
    status, failures, output = doctor(target.pid)
    assert (status, failures) == (0, {})
    assert "glibc, in /" in output and "Only exported functions have names in a\\x1b]0;b" in output
    assert output.replace("\n", "").isprintable()
    assert not re.search(rb"leaktop-gate|\[uprobes\]", Path(f"/proc/{target.pid}/maps").read_bytes())


def test_without_root(root, build, start):
    # It keeps the right to read, since the checkout may lie in root's home.
    reading = ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
    nobody = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", *reading)
    status, failures, output = doctor(start(build("recorded.c")).pid, under=nobody)
    assert status == 1 and "cannot work" in output
    assert "sudo" in failures["privileges"] and {"BPF", "target"} <= failures.keys()


@pytest.mark.parametrize(
    ("dropped", "failing"),
    [("-sys_ptrace", "ptrace"), ("-sys_admin,-bpf,-perfmon", "BPF"), ("-sys_admin", "uprobes")],
)
def test_without_a_capability(root, dropped, failing):
    status, failures, _ = doctor(under=("setpriv", f"--bounding-set={dropped}", f"--inh-caps={dropped}"))
    assert status == 1 and failing in failures
    assert f"CAP_{dropped[1:].partition(',')[0].upper()}" in failures["privileges"]


def test_in_a_user_namespace(root):
    status, failures, _ = doctor(under=("unshare", "--map-root-user"))
    assert status == 1 and "user namespace" in failures["privileges"] and "BPF" in failures


@pytest.mark.parametrize(
    ("number", "name", "failing", "ending"),
    [
        (SYS_BPF, "bpf", {"BPF"}, "cannot work"),
        (SYS_PERF_EVENT_OPEN, "perf_event_open", {"uprobes", "gate"}, "cannot work"),
        (SYS_PTRACE, "ptrace", {"ptrace"}, "only with the uprobe engine"),
    ],
)
def test_under_a_seccomp_filter(root, build, number, name, failing, ending):
    status, failures, output = doctor(under=(build("platform_denying.c"), number))
    assert failures.keys() == failing and all(f"must allow {name}." in words for words in failures.values())
    assert ending in output and status == (ending == "cannot work")


@pytest.mark.parametrize(
    ("flags", "state", "words", "ending"),
    [
        (("-Wl,--no-as-needed", "-ljemalloc"), "ok", "jemalloc", "either engine"),
        (("-static",), "limited", "statically linked", "only with the uprobe engine"),
        (("-static", "-s"), "limited", "without stacks", "only with the uprobe engine"),
    ],
)
def test_the_targets_allocator(root, build, start, flags, state, words, ending):
    checks = list(examine_target(start(build("recorded.c", *flags)).pid))
    [allocator] = [check for check in checks if check.subject == "allocator"]
    assert allocator.state == state and words in allocator.finding
    assert ending in conclusion(checks)[1]


def test_the_targets_sandbox(root, build, start):
    target = start(build("platform_denying.c"), SYS_BPF, build("recorded.c"))
    states = {check.subject: check.state for check in examine_target(target.pid)}
    assert states == {"target": "ok", "allocator": "ok", "sandbox": "limited", "modules": "ok", "names": "ok"}
