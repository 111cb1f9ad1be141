"""top, run and their options, as a user meets them."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import LEAKTOP, ROOT, Tracer, leaktop, sites_through, total, wait_until

LEAK = "leak_on_request"


@pytest.fixture
def family(build):
    return build("family.c")


def assert_one_message(done, *words, status=1):
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    assert all(word in done.stderr for word in words), done.stderr
    assert status == 2 or len(done.stderr.splitlines()) == 2  # the cause, and its remedy


def test_without_root_it_says_to_use_sudo(root, family, start):
    # Unlike another uid, a user namespace leaves the checkout readable.
    command = ["unshare", "--user", *LEAKTOP, str(start(family).pid)]
    assert_one_message(
        subprocess.run(command, cwd=ROOT, capture_output=True, text=True), "needs root", "sudo"
    )


def test_without_bpf_it_says_so_and_leaves_the_target_alone(root, family, start):
    target = start(family)
    command = ["setpriv", "--bounding-set=-bpf,-sys_admin,-perfmon", *LEAKTOP, str(target.pid)]
    assert_one_message(subprocess.run(command, cwd=ROOT, capture_output=True, text=True), "BPF")
    assert "leaktop" not in Path(f"/proc/{target.pid}/maps").read_text().replace(str(ROOT), "")


def test_a_target_that_is_not_one_process_is_explained(root, family, start, tmp_path):
    twin = shutil.copy(family, tmp_path / f"twin{os.getpid()}")
    pids = [str(start(twin).pid) for _ in range(2)]
    assert_one_message(leaktop(twin.name), *pids)
    assert_one_message(leaktop("no-such-daemon"), "no-such-daemon")
    assert_one_message(leaktop(2**22 + 1), str(2**22 + 1))
    if Path("/proc/2/comm").exists() and Path("/proc/2/comm").read_text() == "kthreadd\n":
        assert_one_message(leaktop(2), "kernel thread")


@pytest.mark.parametrize(
    "option",
    ["--duration=-1", "--duration=soon", "--duration=nan", "--budget=0", "--engine=x", "--interval=0"],
)
def test_a_bad_option_is_wrong_usage(option):
    assert_one_message(leaktop("top", os.getpid(), option), option.partition("=")[0], status=2)


@pytest.mark.parametrize("engine", ["gate", "uprobe"])
@pytest.mark.parametrize("ending", ["exit 0", "exec", signal.SIGTERM, signal.SIGHUP])
def test_every_ending_gives_the_result(family, start, attach, engine, ending):
    target = start(family)
    tracer = attach(target.pid, "--engine", engine)
    target.ask("leak 7")
    target.send(ending) if isinstance(ending, str) else tracer.send_signal(ending)
    [site] = sites_through(tracer.result(), LEAK)
    assert (site["live_blocks"], site["live_bytes"], site["exact"]) == (7, 700, True)


def test_without_a_terminal_it_prints_tables_and_a_summary(root, family, start, children):
    target = start(family)
    children.append(tracer := Tracer(target.pid, "--interval", 0.2))
    tracer.wait_for("attached")
    target.ask("leak 7")
    wait_until(lambda: LEAK in tracer.line(), "a table with the leak")
    tracer.send_signal(signal.SIGINT)
    output, _ = tracer.communicate()
    assert tracer.returncode == 0 and b"\x1b" not in output and b"leaktop 0." in output


@pytest.mark.parametrize(("module", "blocks"), [("famil", 7), ("libnothing", 0)])
def test_module_keeps_the_stacks_that_pass_through_it(family, start, attach, module, blocks):
    target = start(family)
    tracer = attach(target.pid, "--module", module)
    target.ask("leak 7")
    document = tracer.finish()
    assert total(document, LEAK, "live_blocks") == blocks
    assert any(module in spot for spot in document["blind_spots"]) == (not blocks)


@pytest.mark.parametrize("engine", ["gate", "uprobe"])
def test_run_sees_the_first_allocation_through_a_shell(root, family, engine):
    done = leaktop(
        "run", "--engine", engine, "--format", "json", "--", "sh", "-c", f"exec {family}", input="exit 5\n"
    )
    document = json.loads(done.stdout)
    assert done.returncode == 5 and "status 5" in done.stderr
    assert [site["live_bytes"] for site in sites_through(document, "before_main")] == [4321]
    assert all(any(frame["module"] == str(family) for frame in site["frames"]) for site in document["sites"])


@pytest.mark.parametrize(("blocks", "status"), [(0, 0), (50, 3)])
def test_run_is_a_regression_test_however_short_the_command(root, family, blocks, status):
    done = leaktop("run", "--fail-on-leak", "--format", "json", "--", family, input=f"leak {blocks}\n")
    assert done.returncode == status
    assert [site["verdict"] for site in sites_through(json.loads(done.stdout), LEAK)] == ["lost"][:blocks]


def test_run_names_what_was_lost_once(root, family):
    done = leaktop("run", "--", family, input="leak 1\n")
    assert done.returncode == 0 and f"100 B in 1 block: {LEAK} < main" in done.stderr


def test_run_gives_the_command_the_users_environment_and_no_more(root):
    given = {"PATH": os.environ["PATH"], "LANG": "C", "ODD": "a=b"}
    output = leaktop("run", "--", "env", env=given).stdout
    assert dict(re.findall(r"(?m)^(\w+)=(.*)", output)) == given


def test_run_explains_a_command_that_cannot_start(root):
    assert_one_message(leaktop("run", "--", "/no/such/program"), "/no/such/program")


def test_follow_traces_a_child_and_goes_on_through_its_exec(family, start, attach):
    target = start(family)
    tracer = attach(target.pid, "--follow")
    target.ask("leak 3")
    child = int(target.ask("fork"))
    assert f"pid {child}" in tracer.wait_for("following")
    target.ask("leak 5")
    target.ask("exec")
    assert f"pid {child}" in tracer.wait_for("following")
    target.ask("leak 8")
    found = {(site["pid"], site["live_blocks"]) for site in sites_through(tracer.finish(), LEAK)}
    assert found == {(target.pid, 3), (child, 5), (child, 8)}


def test_follow_finds_a_daemon_that_its_master_restarts(family, start, attach):
    master = start("sh", "-c", f"until {family}; do :; done")
    tracer = attach(master.ask("leak 0"), "--follow")
    master.ask("exit 1")
    successor = int(master.ask("leak 0"))
    assert f"pid {successor}" in tracer.wait_for("following")
    master.ask("leak 4")
    document = tracer.finish()
    assert (document["target"]["pid"], total(document, LEAK, "live_blocks")) == (successor, 4)
