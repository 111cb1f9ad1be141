"""A run that could not see says so in its exit status, and says how its target ended."""

import contextlib
import json
import os
import signal
from pathlib import Path

import pytest

from tests import sample_run
from tests.support import leaktop, require
from tracer.blind_spots import stacks, tracing
from tracer.store.writer import save
from tracer.target.ending import EndingWatch

HIDING = tracing.BLOCK_TABLE_FULL(count=9)
HARMLESS = stacks.STACKS_CUT_SHORT(count=1, total=9)


@pytest.fixture
def recording(tmp_path):
    def write(name, leaking, *spots):
        snapshot = sample_run.snapshot(blind_spots=spots, ended="the time was up")
        if not leaking:
            snapshot = snapshot._replace(sites=(sample_run.TABLE,), findings=())
        save(sample_run.Recorded(snapshot), tmp_path / name)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("leaking", "spot", "status"), [(False, HARMLESS, 0), (False, HIDING, 1), (True, HIDING, 3)]
)
def test_a_leak_wins_over_a_blind_spot_that_could_hide_one(recording, leaking, spot, status):
    clean, new = recording("clean", False), recording("new", leaking, spot)
    done = leaktop("report", new, "--fail-on-leak", "--format", "json")
    assert done.returncode == status and (spot.code in done.stderr) == (status == 1)
    document = json.loads(done.stdout)
    assert (document["blind_spots"], document["blind_spot_codes"]) == ([spot.text], [spot.code])
    assert leaktop("diff", clean, new, "--fail-on-leak").returncode == status


def test_a_filter_that_matches_no_module_fails_a_recording(recording):
    path = recording("leaking", True)
    assert leaktop("report", path, "--module", "nosuch", "--fail-on-leak").returncode == 1
    assert leaktop("diff", path, path, "--module", "nosuch", "--fail-on-leak").returncode == 1


@pytest.mark.parametrize(("module", "status"), [("family", 0), ("nosuch", 1)])
def test_a_filter_that_matches_no_module_fails_a_run(build, start, attach, module, status):
    tracer = attach(start(build("family.c")).pid, "--module", module, "--fail-on-leak")
    assert ("module-filter-unmatched" in tracer.finish(status)["blind_spot_codes"]) == bool(status)


def test_the_signal_that_ended_the_target_is_named(build, start, attach):
    target = start(build("family.c"))
    tracer = attach(target.pid)
    target.send_signal(signal.SIGSEGV)
    assert tracer.result()["ended"] == "the target was killed by SIGSEGV"
    assert f"(pid {target.pid}) was killed by SIGSEGV" in tracer.messages


@pytest.mark.parametrize(
    ("order", "words"),
    [
        ("exit 0", "exited"),
        ("exit 7", "exited with status 7"),
        ("exec cat", "replaced itself by exec"),
        ("kill -KILL $$", "was killed by SIGKILL"),
    ],
)
def test_each_ending_is_told_apart(root, start, order, words):
    shell = start("sh", ready=False)
    assert shell.ask("echo ready") == "ready"
    with contextlib.closing(EndingWatch(shell.pid)) as watch:
        assert shell.ask("sh -c 'exit 9'; echo done") == "done"  # a child's ending is not its own
        shell.send(order)
        assert watch.ending().words == words


def test_the_oom_killer_is_named(root, start):
    v1, v2 = Path("/sys/fs/cgroup/memory"), Path("/sys/fs/cgroup")
    group = (v1 if v1.is_dir() else v2) / f"leaktop-test-{os.getpid()}"
    require(os.access(group.parent, os.W_OK), "a writable cgroup")
    shell = start("sh", ready=False)
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if v1.is_dir() else "memory.max")).write_text("8M")
        swapping = group / ("memory.swappiness" if v1.is_dir() else "memory.swap.max")
        if swapping.exists():
            swapping.write_text("0")
        assert shell.ask(f"echo $$ > {group}/cgroup.procs; echo ready") == "ready"
        with contextlib.closing(EndingWatch(shell.pid)) as watch:
            shell.send("text=x; while :; do text=$text$text; done")
            shell.wait()
            assert watch.ending().words == "was killed by the OOM killer"
    finally:
        shell.end()
        group.rmdir()
