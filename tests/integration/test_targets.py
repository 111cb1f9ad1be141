"""Every command acts on the processes that its TARGET stood for, on all of them, and on no other."""

import contextlib
import json
import os
import secrets
import shutil
import signal
from pathlib import Path

import pytest

from tests.support import Tracer, leaktop, sites_through
from tracer.engine.gate.engine import GateEngine
from tracer.engine.guard import Guard
from tracer.errors import NoSuchTarget, TargetGone
from tracer.session import relatives
from tracer.session.relatives import Relatives
from tracer.target.lookup import select
from tracer.target.process import Process
from tracer.target.tree import Tree

HASH_MAP = 1


@pytest.fixture
def server(root, build, start, tmp_path):
    """A master under a name that no other process has."""
    program = shutil.copy(build("prefork.c"), tmp_path / f"lt{secrets.token_hex(5)}")
    master = start(program)
    master.name = program.name
    return master


def identity(pid):
    return select(str(pid)).processes[0]


def test_a_stranger_with_the_pid_is_not_opened_for_the_target(server):
    worker = identity(server.ask("worker"))
    tree = Tree([worker])
    assert [each.identity for each in tree.members()] == [worker]
    assert int(server.ask(f"reuse {worker.pid}")) == worker.pid
    with pytest.raises(NoSuchTarget, match="another process now has its pid"):
        Process(worker)
    assert tree.members() == []


def test_nothing_of_an_open_process_leads_to_a_stranger(server):
    with Process(identity(server.ask("worker"))) as process:
        path = process.path("comm")
        server.ask(f"reuse {process.pid}")
        with pytest.raises(OSError):
            Path(path).read_text()
        for reading in (process.cpu_seconds, process.descriptor_count, process.virtual_pages, process.maps):
            with pytest.raises(TargetGone):
                reading()
        with pytest.raises(TargetGone):
            Guard(None, [], process)
        assert not process.alive() and process.read_thread_file(process.pid, "status") == b""


def test_when_above_leaves_a_stranger_alone(server, children, tmp_path):
    worker = server.ask("worker")
    children.append(tracer := Tracer("record", worker, "--when-above", "20M", "-o", tmp_path / "run"))
    tracer.wait_for("waiting")
    server.ask(f"reuse {worker}")
    assert "ended before it was that large" in tracer.wait_for("leaktop:")
    assert tracer.wait() == 1 and "leaktop-gate" not in Path(f"/proc/{worker}/maps").read_text()


def test_when_above_watches_a_worker_that_comes_later(server, children, tmp_path):
    arguments = ("--when-above", "20M", "-o", tmp_path / "run")
    children.append(tracer := Tracer("record", server.name, *arguments))
    tracer.wait_for("waiting")
    worker = int(server.ask("worker"))
    os.kill(worker, signal.SIGUSR2)
    assert f"pid {server.pid}" in tracer.wait_for("attached")
    assert f"pid {worker}" in tracer.wait_for("attached")


def test_a_name_traces_the_workers_that_last_and_those_that_come_later(server, attach):
    first = int(server.ask("worker"))
    server.ask("brief")
    tracer = attach(server.name)
    os.kill(first, signal.SIGUSR1)
    assert server.line() == "leaked"
    later = int(server.ask("worker"))
    while f"pid {later}" not in tracer.wait_for("following"):
        pass  # on a loaded machine, a brief one can last
    os.kill(later, signal.SIGUSR1)
    assert server.line() == "leaked"
    sites = sites_through(document := tracer.finish(), "leak_in_worker")
    assert document["target"]["pid"] == server.pid
    assert {site["pid"]: site["live_blocks"] for site in sites} == pytest.approx(
        {first: 50, later: 50}, abs=20
    )


def test_the_commands_that_do_not_trace_take_every_process_of_the_name(server):
    worker = int(server.ask("worker"))
    os.kill(worker, signal.SIGUSR1)
    assert server.line() == "leaked"
    processes = json.loads(leaktop("mem", server.name, "--format", "json").stdout)["processes"]
    assert {each["pid"] for each in processes} == {server.pid, worker}
    assert max(each["heap_in_use_bytes"] for each in processes) > 5000
    for text in (leaktop("mem", server.name).stdout, leaktop("detach", server.name).stderr):
        assert str(server.pid) in text and str(worker) in text


def test_a_child_must_outlive_the_brief_ones_before_it(server, monkeypatch):
    ages = {}
    monkeypatch.setattr(relatives, "age_of", lambda identity: ages[identity.pid])
    found = Relatives([identity(server.pid)], lambda entry: True)
    brief = int(server.ask("worker"))
    ages[brief] = 0.5
    assert found.take_lasting() is None
    ages[brief] = 3
    assert found.take_lasting().pid == brief
    server.ask(f"end {brief}")
    lasting = int(server.ask("worker"))
    ages[lasting] = 5
    assert found.take_lasting() is None and found.longest_wait == 6
    ages[lasting] = 6
    assert found.take_lasting().pid == lasting and found.take_lasting() is None


def test_of_a_stream_of_children_only_one_is_taken_until_it_ends(server, monkeypatch):
    ages = {int(server.ask("worker")): age for age in (8, 7, 6, 0.5)}
    monkeypatch.setattr(relatives, "age_of", lambda identity: ages[identity.pid])
    found = Relatives([identity(server.pid)], lambda entry: True)
    assert len(list(iter(found.take_lasting, None))) == 1
    ages = {pid: age + 3 for pid, age in ages.items()}
    assert len(list(iter(found.take_lasting, None))) == 3


def test_workers_share_the_large_tables_and_one_that_ends_takes_only_its_own(server, attach):
    """They are forks, so the same addresses and stacks occur in each."""
    ending, staying = int(server.ask("worker")), int(server.ask("worker"))
    tracer = attach(server.name, "--budget", 100, "--no-scan")
    maps = {}
    for path in Path(f"/proc/{tracer.pid}/fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):
            fields = dict(line.split(":", 1) for line in path.read_text().splitlines())
            maps[fields.get("map_id")] = int(fields.get("max_entries", 0)), int(fields.get("map_type", 0))
    assert list(maps.values()).count((GateEngine.capacity.blocks, HASH_MAP)) == 1
    for worker in (ending, staying):
        os.kill(worker, signal.SIGUSR1)
        assert server.line() == "leaked"
    server.ask(f"end {ending}")
    tracer.wait_for(f"{server.name} (pid {ending}) was killed")
    document = tracer.finish()
    blocks = {site["pid"]: site["live_blocks"] for site in sites_through(document, "leak_in_worker")}
    assert blocks[staying] == pytest.approx(50, abs=20) and "frees-missed" not in document["blind_spot_codes"]
