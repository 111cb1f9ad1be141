import os
import secrets
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, wait_until
from tracer.cli.completion import complete_target
from tracer.errors import NoSuchTarget
from tracer.target import lookup, table
from tracer.target.lookup import AmbiguousTarget, candidates, select


def pids_of(target, **options):
    return [identity.pid for identity in select(target, **options).processes]


def find_pid(target):
    (pid,) = pids_of(target)
    return pid


@pytest.fixture
def name():
    """As long as a comm can be, and no other process's."""
    return f"lt{secrets.token_hex(6)}_"


@pytest.fixture
def named(build, start, tmp_path):
    def start_named(name, *arguments):
        if not (tmp_path / name).exists():
            shutil.copy(build("named.c"), tmp_path / name)
        return start(tmp_path / name, *arguments)

    return start_named


def test_a_pid_and_a_thread_id_give_the_process(named, name):
    child = named(name)
    thread = child.ask("thread")
    assert int(thread) != child.pid
    assert find_pid(str(child.pid)) == find_pid(thread) == child.pid


def test_long_names_are_told_apart_beyond_the_comm(named, name, tmp_path):
    first, second = named(name + "first"), named(name + "second")
    assert (find_pid(name + "first"), find_pid(name + "second")) == (first.pid, second.pid)
    assert find_pid(str(tmp_path / (name + "first"))) == first.pid
    with pytest.raises(NoSuchTarget):
        find_pid(name + "third")
    second.end()
    assert find_pid(name) == first.pid  # as top and ps show it


def test_a_name_gives_the_parent_and_then_its_workers(named, name):
    parent = named(name, "fork")
    main, worker = pids_of(name)
    assert main == parent.pid == table.read_entry(worker).parent
    with pytest.raises(AmbiguousTarget, match=rf"1 is the most: .*{worker} \("):
        select(name, most=1)


def test_a_process_that_exits_in_its_first_seconds_is_no_ambiguity(named, name, monkeypatch):
    daemon, client = named(name), named(name)
    monkeypatch.setattr(lookup, "age_of", lambda identity: 60 if identity.pid == daemon.pid else 3)
    monkeypatch.setattr(lookup.time, "sleep", lambda seconds: client.end())
    assert find_pid(name) == daemon.pid


def test_the_executable_is_preferred_to_what_calls_itself_so(named, name, start, build):
    pretender = start(name, executable=build("named.c"))
    assert find_pid(name) == pretender.pid
    real = named(name)
    assert find_pid(name) == real.pid


@pytest.mark.parametrize("has_the_same_name", [True, False])
def test_a_start_script_stands_for_what_it_started(name, start, build, tmp_path, has_the_same_name):
    program = shutil.copy(build("named.c"), tmp_path / (name if has_the_same_name else "server"))
    (script := tmp_path / "bin" / name).parent.mkdir()
    script.write_text(f"#!/bin/sh\n{program}\nexit\n")
    script.chmod(0o755)
    shell = start(script)
    main, *others = pids_of(name)
    assert table.read_entry(main).parent == shell.pid
    assert others == ([] if has_the_same_name else [shell.pid])


def test_several_matches_are_listed(named, name):
    pids = [named(name).pid, named(name).pid]
    with pytest.raises(AmbiguousTarget) as failure:
        find_pid(name)
    assert all(f"{pid} (" in str(failure.value) for pid in pids)


def test_a_zombie_does_not_match(named, name):
    dead, living = named(name), named(name)
    dead.kill()
    wait_until(lambda: not table.read_entry(dead.pid), "a zombie")
    assert find_pid(name) == living.pid


def test_part_of_a_name_is_a_hint_and_not_a_match(named, name):
    named(name)
    with pytest.raises(NoSuchTarget) as failure:
        find_pid(name[:-2])
    assert name in failure.value.remedy


@pytest.mark.parametrize(
    "target", ["", "0", "9" * 19, "9" * 5000, "²", "no such\nthing", "--all", "a\0b", "\udcff"]
)
def test_nonsense_is_no_such_target(target):
    with pytest.raises(NoSuchTarget):
        find_pid(target)


def test_neither_leaktop_nor_its_shell_is_a_target():
    with pytest.raises(NoSuchTarget, match="itself"):
        find_pid(str(os.getpid()))
    code = "from tracer.target.lookup import *; print(os.getpid(), *(p.pid for p in other_processes()))"
    shell = subprocess.Popen(
        ["sh", "-c", '"$0" -c "$1"; true', sys.executable, code], cwd=ROOT, stdout=subprocess.PIPE
    )
    own, *others = map(int, shell.communicate()[0].split())
    assert os.getpid() in others and own not in others and shell.pid not in others


def test_a_unit_gives_its_main_process(named, name, tmp_path, monkeypatch):
    main = named(name)
    (tmp_path / "systemctl").write_text(f'#!/bin/sh\n[ "$4" = x{name}.service ] && echo MainPID={main.pid}\n')
    (tmp_path / "systemctl").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_pid(f"x{name}") == find_pid(f"x{name}.service") == main.pid


@pytest.fixture
def cgroups(monkeypatch):
    """The text of each pid's cgroup file, on a host without systemctl."""
    texts, read = {}, table.read_file
    monkeypatch.setattr(lookup, "_main_pid", lambda unit: 0)
    monkeypatch.setattr(
        table,
        "read_file",
        lambda pid, file: texts.get(pid, "").encode() if file == "cgroup" else read(pid, file),
    )
    return texts


@pytest.mark.parametrize("line", ["0::/system.slice/{}", "3:cpu:/\n1:name=systemd:/system.slice/{}/jobs"])
def test_without_systemctl_a_unit_is_found_by_cgroup(named, name, cgroups, line):
    named(name, "fork")
    family = pids_of(name)
    cgroups.update(dict.fromkeys(family, line.format(f"x{name}.service")))
    assert pids_of(f"x{name}") == family
    with pytest.raises(NoSuchTarget):
        find_pid(f"{name}.service")


def test_only_a_system_unit_is_preferred_to_what_calls_itself_so(named, name, start, build, cgroups):
    service, pretender = named("server"), start(name, executable=build("named.c"))
    cgroups[service.pid] = f"0::/system.slice/{name}.service"
    assert find_pid(name) == service.pid
    cgroups[service.pid] = f"0::/user.slice/user-1000.slice/user@1000.service/app.slice/{name}.service"
    assert find_pid(name) == pretender.pid
    assert find_pid(f"{name}.service") == service.pid


def test_a_unit_tells_its_own_processes_from_others_of_their_name(named, name, cgroups):
    inside = [named(name).pid, named(name).pid]
    named(name)
    cgroups.update(dict.fromkeys(inside, f"0::/system.slice/{name}.service"))
    assert sorted(pids_of(name)) == sorted(inside)


def test_htcondor_daemons_lead_the_candidates(named, name):
    daemon = named(f"condor_{name}", "fork")
    offered = candidates(largest=2)
    assert [each.pid for each in offered if each.name() == f"condor_{name}"] == [daemon.pid]
    htcondor = [each.name().startswith("condor_") for each in offered]
    assert htcondor == [True] * (len(offered) - 2) + [False] * 2
    assert offered[-2].resident_bytes >= offered[-1].resident_bytes > 0


def test_completion_offers_only_plain_names(named, name):
    plain = named(name + "d")
    named(name + "$(id)")
    assert complete_target(None, None, name[:10]) == [name + "d"]
    assert str(plain.pid) in complete_target(None, None, str(plain.pid)[:-1])
