import json
import os
import re
import sys
from types import SimpleNamespace

import pytest
from pytest import approx

from tests.support import LEAKTOP, leaktop, require_tool, wait_until
from tests.terminal import Terminal
from tracer.accounting.watch import Watch
from tracer.target import lookup, table
from tracer.target.tree import Tree
from tracer.views.mem_tree import render_tree

MIB = 1 << 20


@pytest.fixture
def shapes(root, build, start):
    return lambda: start(build("mem_shapes.c"))


@pytest.fixture
def watch_while(monkeypatch):
    """Samples these processes after each of twelve steps, which the watch takes for seconds."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("tracer.accounting.watch.time", clock)

    def run(processes, step):
        members = [table.read_entry(each.pid) for each in processes]
        watch = Watch(lambda: members)
        for second in range(1, 13):
            step(second)
            clock.now = second
            watch.sample()
        watch.measure()
        return watch.report()

    return run


def verdicts(report, *processes):
    by_pid = {each.pid: each.trend.verdict for each in report.processes}
    return [by_pid[each.pid] for each in processes]


def test_the_one_that_grows_outranks_the_large_one_and_a_reader_of_files(shapes, watch_while, tmp_path):
    leaker, large, reader, stepper = processes = [shapes() for _ in range(4)]
    (data := tmp_path / "data").write_bytes(b"x" * MIB)
    large.ask("private 51200")

    def step(second):
        leaker.ask("private 1024")
        large.ask(f"blocks {200 * (second == 3)}")
        reader.ask(f"file 1024 {data}")
        stepper.ask(f"blocks {20000 * (second == 9)}")

    report = watch_while(processes, step)
    assert [each.pid for each in report.processes[:3]] == [leaker.pid, large.pid, stepper.pid]
    assert verdicts(report, *processes) == ["growing", "steady", "steady", "undecided"]
    assert report.processes[0].trend.bytes_per_second == approx(MIB, rel=0.05)
    text = render_tree(report, 20)
    assert f"sudo leaktop top {leaker.pid}" in text and "Cleared: mem_shapes x 2." in text


def test_shared_memory_counts_as_growth_only_if_nobody_else_maps_it(shapes, watch_while):
    alone, *sharers = processes = [shapes() for _ in range(3)]
    segment = os.memfd_create("segment")
    os.ftruncate(segment, 12 * MIB)
    for sharer in sharers:
        sharer.ask(f"segment 12288 /proc/{os.getpid()}/fd/{segment}")
    os.close(segment)
    report = watch_while(
        processes, lambda _: [alone.ask("shared 1024"), *(s.ask("touch 1024") for s in sharers)]
    )
    assert verdicts(report, *processes) == ["growing", "steady", "steady"]


def test_a_job_that_is_killed_while_it_grows_is_still_named(shapes, watch_while):
    job, daemon = processes = [shapes(), shapes()]
    report = watch_while(processes, lambda second: job.ask("private 1024") if second < 10 else job.end())
    assert [(each.pid, each.exited) for each in report.processes] == [(job.pid, True), (daemon.pid, False)]
    assert f"(pid {job.pid}) grew until it exited" in render_tree(report, 20)


def test_a_worker_that_grew_and_ended_does_not_hide_the_leak(shapes, watch_while):
    worker, leaker = processes = [shapes(), shapes()]

    def step(second):
        leaker.ask("private 100")
        worker.ask("private 4096") if second < 10 else worker.end()

    text = render_tree(watch_while(processes, step), 20)
    assert text.startswith(f"mem_shapes (pid {leaker.pid}) is growing")
    assert f"Grew until they exited: mem_shapes (pid {worker.pid}) +37." in text


def test_no_page_is_counted_twice(shapes):
    parent, stranger = shapes(), shapes()
    parent.ask("private 40960")
    children = [int(parent.ask("fork")) for _ in range(3)]
    parent.ask("clone 64")
    parent.ask("private 10240")
    processes = json.loads(leaktop("mem", "--tree", parent.pid, "--format", "json").stdout)["processes"]
    assert processes[0]["pid"] == parent.pid != stranger.pid
    assert sorted(each["pid"] for each in processes[1:]) == sorted(children)
    assert sum(each["private_bytes"] for each in processes) == approx(10 * MIB, abs=MIB)
    assert sum(each["proportional_bytes"] for each in processes) == approx(50 * MIB, abs=2 * MIB)


def test_newcomers_join_and_orphans_stay(root, start):
    shell = start("sh", "-c", "echo ready; read _; exec 3<&0; sh -c 'echo $$; exec cat <&3' & wait")
    family = Tree(lookup.select(str(shell.pid)).processes)
    assert [each.pid for each in family.members()] == [shell.pid]
    child = int(shell.ask(""))
    assert [each.pid for each in family.members()] == [shell.pid, child]
    shell.kill()
    shell.wait()
    assert [each.pid for each in family.members()] == [child]


def test_a_unit_has_all_its_processes_though_they_are_not_related(shapes, monkeypatch):
    inside, outside = [shapes(), shapes()], shapes()
    child = int(inside[0].ask("fork"))
    cgroups = {each.pid: b"0::/system.slice/pool.service/job\n" for each in inside}
    read = table.read_file
    monkeypatch.setattr(
        table, "read_file", lambda pid, name: cgroups.get(pid, b"") if name == "cgroup" else read(pid, name)
    )
    monkeypatch.setattr(lookup, "_main_pid", lambda unit: 0)
    unit = lookup.select("pool.service")
    pids = {each.pid for each in Tree(unit.processes, unit.unit).members()}
    assert pids == {child, *cgroups} and outside.pid not in pids


def test_a_process_whose_main_thread_has_exited_is_listed(root, start):
    script = (
        "import ctypes, threading; threading.Thread(target=input).start(); print('ready');"
        "ctypes.CDLL(None).pthread_exit(0)"
    )
    child = start(sys.executable, "-uc", script)
    wait_until(lambda: b"zombie" in table.read_file(child.pid, "status"), "the main thread's exit")
    (process,) = json.loads(leaktop("mem", "--tree", child.pid, "--format", "json").stdout)["processes"]
    assert process["private_bytes"] > MIB


def test_a_job_that_leaks_is_named_and_its_daemons_are_cleared(lab, tmp_path):
    require_tool("tmux")
    lab.start("startd")
    job = int(re.search(r"pid=(\d+)", lab.load("job"))[1])
    master = lab.schedd("pid", "master").strip()
    text = " ".join(leaktop("mem", "--tree", master, "--duration", 9).stdout.split())
    assert text.startswith(f"python3 (pid {job}) is growing") and f"sudo leaktop top {job}" in text
    assert "Cleared, above it: condor_starter, condor_startd, condor_master." in text

    terminal = Terminal(tmp_path)
    try:
        terminal.run(*LEAKTOP, "mem", "--tree", master)
        terminal.wait_for(f"python3 (pid {job}) is growing")
        terminal.press("t")
        terminal.wait_for("growing          [1.0 slot1_1 submitter] python3")
        terminal.press("Enter")
        assert terminal.wait_for("1 Findings").startswith(f"{job} [1.0 slot1_1 submitter] python3")
        terminal.press("q")
        terminal.wait_for("\nready:")
    finally:
        terminal.close()
