"""Turns what the user typed (a pid, a name, a systemd unit, a job, a slot or a container) into processes.

A name can fit a server with its workers, a script that started it, a client, and anything that has chosen
to call itself so. It is tried in this order, and the first reading that fits any process wins:

1. the executable's name. If a system unit has that name too, only the processes in it count.
2. a system unit: its processes that go by the name, or else those that run its main program.
3. what a process calls itself: its comm, its argv[0] or its script.
4. a unit of a user or a container, which is not root's word.

Of several matches, those that exit within their first seconds are dropped. The rest must descend from one of
them, or share a unit.

A job, a slot or a container stands for all its lasting processes, led by the largest.
"""

from __future__ import annotations

import logging
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tracer.errors import LeaktopError, NoSuchTarget
from tracer.model import Job
from tracer.target.containers import containers_called, is_a_runtimes_helper
from tracer.target.jobs import running_jobs
from tracer.target.process import Identity, status_fields
from tracer.target.table import (
    Entry,
    age_of,
    all_processes,
    descendants,
    read_entry,
    read_file,
    reread,
)
from tracer.text import format_bytes

LASTING_SECONDS = 1.0  # most children exit or exec sooner, and are not worth an attach
MOST_AT_ONCE = 16  # each traced process has its own budget and its own tables in the kernel
_PROBATION_SHARE = 0.2  # of the oldest match's age
_LONGEST_PROBATION_SECONDS = 5.0  # a busy schedd's query workers live for one to three
_LOOK_AGAIN_SECONDS = 0.05
_MOST_LISTED, _COMMAND_WIDTH = 8, 60  # so that a message stays a few lines long
_MOST_OFFERED_PER_JOB = 3  # shadows and starters, in the list to pick from
_LONGEST_PID = 19  # digits; what fits in 64 bits
_SYSTEMCTL_SECONDS = 3  # it answers in milliseconds, unless systemd hangs
_SHELLS = frozenset(b"sh dash bash ash zsh ksh tcsh".split())
_LAUNCHERS = _SHELLS | frozenset(b"sudo su doas runuser timeout".split())
_ENCLOSURE = re.compile(r"(job|slot|container):\s*(.*?)\s*", re.IGNORECASE | re.DOTALL)
_CONTAINER_ID = re.compile(r"(?:[a-z-]+://)?([0-9a-f]{1,64})")  # Kubernetes puts the runtime before it

_log = logging.getLogger(__name__)

Test = Callable[[Entry], bool]


class AmbiguousTarget(LeaktopError):
    remedy = "Give the pid of the one that you mean."


class Selection(NamedTuple):
    """What a TARGET stands for."""

    processes: tuple[Identity, ...]  # the main one first
    fits: Test | None = None  # whether a later descendant is meant too; None where a pid was given
    unit: str | None = None  # the control group that has them: of a systemd unit, a job or a container


def other_processes() -> list[Entry]:
    """Every process but leaktop and the sudo or shell that started it."""
    table = {entry.pid: entry for entry in all_processes()}
    launcher = os.getppid()
    while launcher in table and table[launcher].comm in _LAUNCHERS:
        launcher = table.pop(launcher).parent
    return list(table.values())


def _by_number(number: int) -> Identity:
    """The id of a thread stands for its process."""
    pid = int(status_fields(read_file(number, "status")).get("Tgid", 0))
    if pid == os.getpid():
        raise NoSuchTarget(f"Process {number} is leaktop itself.")
    if not (entry := read_entry(pid)):
        raise NoSuchTarget(f"There is no process {number}.")
    return entry.identity


def _is_called(wanted: bytes, path: bytes) -> bool:
    return bool(path) and wanted in (path, os.path.basename(path))


def _is_in_system_unit(entry: Entry, unit: str) -> bool:
    """Only slices lie above such a unit. Above a user's or a container's lies a service or a scope."""
    paths = (path[1 : path.index(unit)] for path in entry.control_groups() if unit in path)
    return any(all(part.endswith(".slice") for part in above) for above in paths)


def _main_pid(unit: str) -> int:
    """0 if systemd is absent, does not answer or knows of none."""
    command = ["systemctl", "show", "--property=MainPID", "--", unit]
    try:
        answer = subprocess.run(
            command, capture_output=True, stdin=subprocess.DEVNULL, timeout=_SYSTEMCTL_SECONDS
        )
        return int(answer.stdout.removeprefix(b"MainPID="))
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        _log.debug("systemctl named no main process of %r: %r", unit, error)
        return 0


def _roots(processes: Sequence[Entry], table: Sequence[Entry]) -> list[Entry]:
    """Those that descend from none of the others, the oldest first."""
    below = {entry.pid for entry in descendants(processes, table)}
    return sorted((each for each in processes if each.pid not in below), key=lambda e: e.identity[::-1])


def _runs_the_program_of(mains: Sequence[Entry]) -> Test:
    executables = {main.executable() for main in mains} - {b""}
    identities = {main.identity for main in mains}
    return lambda entry: entry.identity in identities or entry.executable() in executables


def _readings(target: str, unit: str, table: Sequence[Entry]) -> Iterator[tuple[Test, Sequence[Entry]]]:
    """What the name may mean, the best first: a test, and the processes to apply it to."""
    wanted = os.fsencode(target)

    def is_the_executable(entry: Entry) -> bool:
        return _is_called(wanted, entry.executable())

    def calls_itself_so(entry: Entry) -> bool:
        return wanted == entry.comm or any(_is_called(wanted, name) for name in entry.aliases())

    def of_a_unit(members: Sequence[Entry], main: Sequence[Entry]) -> Iterator[tuple[Test, Sequence[Entry]]]:
        yield calls_itself_so, members
        yield _runs_the_program_of(main or _roots(members, table)), members

    real = [entry for entry in table if is_the_executable(entry)]
    yield is_the_executable, [entry for entry in real if _is_in_system_unit(entry, unit)] or real
    main_pid = _main_pid(unit)
    main = [entry for entry in table if entry.pid == main_pid]
    inside = [entry for entry in table if entry.is_in_unit(unit)]
    yield from of_a_unit([entry for entry in inside if _is_in_system_unit(entry, unit)] or main, main)
    yield calls_itself_so, table
    yield from of_a_unit(inside, ())


def _is_a_shell(entry: Entry) -> bool:
    return os.path.basename(entry.executable()) in _SHELLS


def _anything(_entry: Entry) -> bool:
    return True


def _matches(target: str, unit: str, table: Sequence[Entry]) -> tuple[list[Entry], Test]:
    """The processes of the best reading, the main one first, and the test that they passed."""
    for fits, among in _readings(target, unit, table):
        if matches := [entry for entry in among if fits(entry)]:
            break
    else:
        raise _no_match(target, table)
    roots = _roots(matches, table)
    if all(map(_is_a_shell, matches)) and os.fsencode(os.path.basename(target)) not in _SHELLS:
        # A start script stands for what it has started, whatever that is called.
        return sorted([*roots, *descendants(roots, table)], key=_is_a_shell), _anything
    return [*roots, *(entry for entry in matches if entry not in roots)], fits


def _listing(processes: Sequence[Entry]) -> str:
    largest = sorted(processes, key=lambda process: -process.resident_bytes)
    return _some(
        [
            f"{each.pid} ({each.command()[:_COMMAND_WIDTH]}, {format_bytes(each.resident_bytes)})"
            for each in largest
        ]
    )


def _no_match(target: str, table: Sequence[Entry]) -> NoSuchTarget:
    similar = sorted({name for name in map(Entry.name, table) if target and target.lower() in name.lower()})
    return NoSuchTarget(
        f"No running process or systemd unit is called '{target}'.",
        f"Did you mean {' or '.join(similar[:_MOST_LISTED])}?" if similar else None,
    )


def _see_which_last(matches: Sequence[Entry]) -> bool:
    """Waits until each has exited or has proved lasting, and says whether that took a wait.

    A server starts its pool at once. What it forks much later is more likely one job, and must prove more.
    """
    oldest = max(age_of(entry.identity) for entry in matches)
    least_age = min(max(oldest * _PROBATION_SHARE, LASTING_SECONDS), _LONGEST_PROBATION_SECONDS)
    young = [entry.identity for entry in matches if age_of(entry.identity) < least_age]
    while any(age_of(each) < least_age and reread(each) for each in young):
        time.sleep(_LOOK_AGAIN_SECONDS)
    return bool(young)


def _by_name(target: str, most: int | None) -> Selection:
    unit = target if target.endswith((".service", ".scope")) else f"{target}.service"
    table = other_processes()
    matches, fits = _matches(target, unit, table)
    if len(matches) > 1 and _see_which_last(matches):
        earlier = {entry.identity for entry in table}
        table = [entry for entry in other_processes() if entry.identity in earlier]
        matches, fits = _matches(target, unit, table)
    roots = _roots(matches, table)
    is_unit = all(root.is_in_unit(unit) for root in roots)
    if len(roots) > 1 and not is_unit:
        raise AmbiguousTarget(f"{len(roots)} unrelated processes match '{target}': {_listing(roots)}.")
    return Selection(_within(most, matches, target, roots[0].pid), fits, unit if is_unit else None)


def _within(most: int | None, matches: Sequence[Entry], target: str, tree: object) -> tuple[Identity, ...]:
    """`tree` is the TARGET whose tree has them all."""
    if most is not None and len(matches) > most:
        raise AmbiguousTarget(
            f"{len(matches)} processes match '{target}', and {most} is the most: {_listing(matches)}.",
            f"`leaktop mem --tree {tree} --duration 5m` shows which of them grows. Give its pid.",
        )
    _log.info("%r stands for %s", target, [(each.pid, each.name()) for each in matches])
    return tuple(entry.identity for entry in matches)


def _is_meant(job: Job, kind: str, name: str) -> bool:
    """A slot may have its host after it, as condor_status prints it, and a cluster stands for its one job."""
    if kind == "slot":
        return name.partition("@")[0] in ((slot := (job.slot or "?").lower()), slot.removeprefix("slot"))
    return job.id is not None and name in (job.id, job.id.partition(".")[0])


def _some(things: Sequence[object]) -> str:
    rest = [f"and {len(things) - _MOST_LISTED} more"] * (len(things) > _MOST_LISTED)
    return "; ".join([*map(str, things[:_MOST_LISTED]), *rest])


def _in_job(kind: str, name: str) -> tuple[list[Entry], str | None]:
    """Its processes, and the name of its control group."""
    running = running_jobs(other_processes())
    meant = [each for each in running if _is_meant(each.job, kind, name)]
    if len(meant) > 1:
        raise AmbiguousTarget(
            f"{len(meant)} jobs match '{kind}:{name}': {_some([each.job for each in meant])}.",
            "Name the one that you mean by its whole id, its slot or a pid.",
        )
    if meant:
        return meant[0].processes, meant[0].group
    if running:
        remedy = f"These run here: {_some([each.job for each in running])}."
    elif os.geteuid():
        remedy = "Only root can tell whose job a process is. Run leaktop with sudo."
    else:
        remedy = "No starter of root's has a job here. `condor_q -run` shows the host on which a job runs."
    raise NoSuchTarget(f"No HTCondor job on this host matches '{kind}:{name}'.", remedy)


def _in_container(name: str) -> tuple[list[Entry], str | None]:
    typed = _CONTAINER_ID.fullmatch(name)
    if not (found := containers_called(typed[1], other_processes()) if typed else {}):
        raise NoSuchTarget(
            f"No running container has an id that begins with '{name}'.",
            "Give the id, not the name: `docker ps`, `podman ps` or `crictl ps` shows it.",
        )
    if len(found) > 1:
        raise AmbiguousTarget(
            f"{len(found)} containers match '{name}': {_some([each.id for each in found])}.",
            "Give more of the id.",
        )
    ((container, processes),) = found.items()
    return processes, container.path[-1]


def _does_the_work(entry: Entry) -> bool:
    return not is_a_runtimes_helper(entry)


def _by_enclosure(kind: str, name: str, most: int | None) -> Selection:
    processes, group = _in_container(name) if kind == "container" else _in_job(kind, name)
    if len(processes) > 1:
        _see_which_last(processes)
    if not (lasting := [entry for entry in (reread(each.identity) for each in processes) if entry]):
        raise NoSuchTarget(f"The processes of {kind}:{name} have just ended.")
    working = list(filter(_does_the_work, lasting)) or lasting
    working.sort(key=lambda entry: (_is_a_shell(entry), -entry.resident_bytes))
    return Selection(_within(most, working, f"{kind}:{name}", f"{kind}:{name}"), _does_the_work, group)


def select(target: str, most: int | None = MOST_AT_ONCE) -> Selection:
    """Refuses a name that fits unrelated processes, or more than `most`."""
    if target.isascii() and target.isdigit() and len(target) <= _LONGEST_PID:
        return Selection((_by_number(int(target)),))
    if enclosure := _ENCLOSURE.fullmatch(target):
        return _by_enclosure(enclosure[1].lower(), enclosure[2].lower(), most)
    return _by_name(target, most)


def candidates(largest: int = 15) -> list[Entry]:
    """HTCondor's daemons, then the largest other processes; each group by resident size."""
    running = [process for process in other_processes() if process.resident_bytes]
    running.sort(key=lambda process: -process.resident_bytes)
    names = {process.pid: process.comm for process in running}
    htcondor = [each for each in running if each.comm.startswith(b"condor_")]
    daemons = [each for each in htcondor if names.get(each.parent) != each.comm]
    # A busy pool has a shadow or starter for every job, and those must not crowd out the schedd.
    per_job = [each for each in daemons if each.comm in (b"condor_shadow", b"condor_starter")]
    crowd = {each.pid for each in per_job[_MOST_OFFERED_PER_JOB:]}
    others = [each for each in running if not each.comm.startswith(b"condor_")]
    return [each for each in daemons if each.pid not in crowd] + others[:largest]
