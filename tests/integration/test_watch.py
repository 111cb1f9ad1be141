"""`leaktop watch` on real processes, and the metrics and ads of runs that have several."""

import contextlib
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import LEAKTOP, PATIENCE, ROOT, Child, Tracer, functions, leaktop, wait_until


@pytest.fixture
def run(root, children, tmp_path):
    def start_leaktop(*arguments, said):
        files = ("--textfile", tmp_path / "host.prom", "--classad", tmp_path / "host.ad")
        children.append(tracer := Tracer(*arguments, *files, "--format", "json"))
        tracer.wait_for(said)
        return tracer

    return start_leaktop


@pytest.fixture
def unique(build, tmp_path):
    """A program under a name that no other test's process has."""
    return lambda source, word: Path(shutil.copy(build(source), tmp_path / f"{word}{os.getpid()}"))


def ad(directory, name=None):
    """Empty if there is none. leaktop replaces and removes the ads as it goes, so read each only once."""
    lines = []
    with contextlib.suppress(FileNotFoundError):
        lines = (directory / (f"host-{name}.ad" if name else "host.ad")).read_text().splitlines()
    return {key.removeprefix("Leaktop"): value.strip('"') for key, value in (x.split(" = ") for x in lines)}


def awaited_ad(directory, name, key, *values):
    """The first version of it in which `key` has one of these values."""
    return wait_until(
        lambda: (found := ad(directory, name)).get(key) in values and found, f"{key} in {values}"
    )


def metric(directory, name, **labels):
    """Its values, by process."""
    families = text_string_to_metric_families((directory / "host.prom").read_text())
    samples = [each for family in families for each in family.samples if each.name == f"leaktop_{name}"]
    return {each.labels["process"]: each.value for each in samples if labels.items() <= each.labels.items()}


def is_hooked(pid):
    return "leaktop-tables" in Path(f"/proc/{pid}/maps").read_text()


def wakeups(pid):
    return re.findall(r"ctxt_switches:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())


def test_a_leak_is_proven_and_outlives_both_leaktop_and_the_process(run, start, build, unique, tmp_path):
    program, healthy = unique("recorded.c", "leaky"), start(build("family.c"))
    leaky, alerts = start(program), tmp_path / "alerts"
    arguments = ("watch", program.name, healthy.pid, "-o", tmp_path / "folder", "--patience", "8s")
    arguments += ("--notify", f'echo "$LEAKTOP_EVENT $LEAKTOP_PID" >>{alerts}')
    watch, before = run(*arguments, said="watching"), wakeups(healthy.pid)
    assert ad(tmp_path, program.name)["Verdict"] == "undecided" and not metric(
        tmp_path, "leak_bytes_per_second"
    )
    watch.wait_for("leak:")
    (found,) = watch.finish()["investigations"]
    (finding,) = found["findings"]
    assert (found["target"]["pid"], finding["verdict"], functions(finding)[0]) == (leaky.pid, "lost", "leak")
    assert "LOST" in Path(found["summary"]).read_text() and not is_hooked(leaky.pid)
    assert wakeups(healthy.pid) == before, "a stop would have woken it"

    watch = run(*arguments, said="watching")
    assert list(metric(tmp_path, "leak_bytes_per_second", verdict="lost")) == [program.name]
    assert (ad(tmp_path)["Pid"], ad(tmp_path)["TopFunction"]) == (str(leaky.pid), "leak")
    awaited_ad(tmp_path, "family", "Verdict", "steady")
    leaky.end()
    watch.wait_for("ended:")
    wait_until(lambda: metric(tmp_path, "target_up")[program.name] == 0, "the news")
    successor = start(program)
    successor.send_signal(signal.SIGSTOP)  # or it would leak, and be investigated if this test were slow
    assert awaited_ad(tmp_path, program.name, "Pid", str(successor.pid))["LostBytesPerHour"] == "undefined"
    assert not metric(tmp_path, "leak_bytes_per_second", verdict="lost")
    assert watch.finish()["investigations"] == []
    assert alerts.read_text() == f"leak {leaky.pid}\nended {leaky.pid}\n"
    assert leaktop("report", found["recording"], "--fail-on-leak").returncode == 3


def test_a_near_limit_is_not_waited_out_and_a_killed_worker_is_cleaned_up_after(run, start, build, tmp_path):
    target = start("sh", "-c", 'ulimit -v 24000 && exec "$0"', build("recorded.c"))
    watch = run("watch", target.pid, "-o", tmp_path / "folder", said="watching")
    assert "address space" in watch.wait_for("investigating")
    watch.wait_for("attached")
    (worker,) = Path(f"/proc/{watch.pid}/task/{watch.pid}/children").read_text().split()
    os.kill(int(worker), signal.SIGKILL)
    watch.wait_for("detached from")
    assert not is_hooked(target.pid) and target.ask("keep") == "ok"
    found = watch.finish()["investigations"][0]
    assert "SIGKILL" in found["failure"] and "of it lost" in Path(found["summary"]).read_text()
    assert (
        json.loads(leaktop("report", found["recording"], "--format", "json").stdout)["heap"]["lost_bytes"] > 0
    )


def test_it_trims_where_that_helps(run, start, build, tmp_path):
    target = start(build("trimmed.c"), "ticking")
    watch = run("watch", target.pid, "-o", tmp_path / "folder", "--patience", "1s", "--trim", said="watching")
    assert " returned 6" in watch.wait_for("trimmed (pid")
    wait_until(lambda: int(ad(tmp_path)["ResidentBytes"]) < 16e6, "the new size")
    assert watch.finish()["investigations"] == [] and target.ask("") == "ok"


FAKE_POOL = """
import os, subprocess, sys
master, schedd, job, *watch = sys.argv[1:]
def start(*command): return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
start(job)
keep = start(master, "-c", f"sleep infinity | '{schedd}' & sleep infinity | setpriv --reuid 4242 '{job}'")
os.execv(watch[0], watch)
"""


def test_with_no_target_it_watches_htcondor_and_does_not_touch_a_users_process(
    root, build, children, tmp_path
):
    """In a pid namespace of its own, so that it cannot find another test's pool."""
    programs = {"condor_master": "/bin/sh", "condor_schedd": build("family.c"), "dag": build("recorded.c")}
    paths = [shutil.copy(source, tmp_path / name) for name, source in programs.items()]
    alone = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc", sys.executable, "-c", FAKE_POOL)
    options = ("-o", tmp_path / "folder", "--patience", "8s", "--classad", tmp_path / "host.ad")
    notify = ("--notify", f"cat >{tmp_path}/alert")
    children.append(Child([*alone, *paths, *LEAKTOP, "watch", *options, *notify], cwd=ROOT))
    assert "--jobs" in wait_until(
        lambda: (path := tmp_path / "alert").exists() and path.read_text(), "an alert"
    )
    first = awaited_ad(tmp_path, None, "Verdict", "growing")
    assert (first["Process"], first["BytesPerHour"]) == ("dag", "undefined")
    for daemon in ("schedd", "master"):
        assert awaited_ad(tmp_path, daemon, "Verdict", "steady", "growing", "lost")["Verdict"] == "steady"
    assert len(list(tmp_path.glob("host-dag*.ad"))) == 1 and not list((tmp_path / "folder").glob("*.case"))


def test_follow_waits_for_a_child_and_gives_it_figures_of_its_own(run, start, build, tmp_path):
    parent = start("sh", "-c", '"$0"; read line', build("recorded.c"))
    (child,) = map(int, Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split())
    recording = tmp_path / "run.leaktop"
    tracer = run("record", parent.pid, "--follow", "--when-above", "50M", "-o", recording, said="waiting")
    wait_until(lambda: ad(tmp_path, "recorded"), "the child's ad")
    assert (ad(tmp_path)["State"], ad(tmp_path)["BytesPerHour"]) == ("waiting", "undefined")
    assert metric(tmp_path, "state", state="waiting") == {"sh": 1, "recorded": 1}
    assert not metric(tmp_path, "leak_bytes_per_second")

    assert parent.ask("grow") == "ok"
    wait_until(
        lambda: "recorded" in metric(tmp_path, "site_live_bytes", function="leak"), "the leak's series"
    )
    resident = metric(tmp_path, "resident_bytes")
    assert resident["sh"] < 50e6 < resident["recorded"]
    assert "sh" not in metric(tmp_path, "site_live_bytes", function="leak")
    assert (ad(tmp_path)["Pid"], ad(tmp_path, "recorded")["Pid"]) == (str(parent.pid), str(child))

    wait_until(lambda: leaktop("report", recording).returncode == 0, "a sample")
    tracer.kill()
    tracer.wait(PATIENCE)
    assert is_hooked(child) and leaktop("detach", parent.pid).returncode == 0 and not is_hooked(child)
    report = leaktop("report", recording, "--format", "prometheus").stdout
    assert re.search(r'leaktop_resident_bytes{process="recorded"} \S+e\+07', report)
    os.kill(child, signal.SIGKILL)
