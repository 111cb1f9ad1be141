"""Turns what the user typed (a pid, a name or a systemd unit) into a process."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tracer.errors import LeaktopError, NoSuchTarget
from tracer.target.maps import PAGE
from tracer.target.process import stat_fields, status_fields
from tracer.text import decode, format_bytes

_COMM_LENGTH = 15
_MOST_LISTED = 8
_LAUNCHERS = frozenset(
    {"sudo", "su", "doas", "runuser", "timeout", "sh", "dash", "bash", "zsh", "ksh", "tcsh"}
)


class AmbiguousTarget(LeaktopError):
    remedy = "Give the pid of the one that you mean."


class Candidate(NamedTuple):
    pid: int
    name: str
    command: str
    resident_bytes: int
    parent: int

    @property
    def htcondor(self) -> bool:
        return self.name.startswith("condor_")


def _read(pid: int, name: str) -> bytes:
    """Empty if the process has gone."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def _comm(stat: bytes) -> bytes:
    return stat.partition(b"(")[2].rpartition(b") ")[0]


def _program_names(pid: int, command_line: bytes) -> list[bytes]:
    """What a process may be called besides its comm: its argv[0], its script and its executable."""
    words = command_line.split(b"\0")
    try:
        executable = os.readlink(b"/proc/%d/exe" % pid).removesuffix(b" (deleted)")
    except OSError:
        executable = b""
    comm = _read(pid, "comm").rstrip(b"\n")
    scripts = [word for word in words[1:3] if os.path.basename(word)[:_COMM_LENGTH] == comm]
    return [name for name in (words[0], *scripts, executable) if name]


def _describe(pid: int) -> Candidate | None:
    stat = _read(pid, "stat")
    fields = stat_fields(stat)
    if not fields or (fields[0] == b"Z" and fields[17] == b"1"):  # with more threads it is still running
        return None
    command_line = _read(pid, "cmdline")
    name = _comm(stat)
    if len(name) == _COMM_LENGTH:
        names = map(os.path.basename, _program_names(pid, command_line))
        name = next((whole for whole in names if whole.startswith(name)), name)
    command = command_line.rstrip(b"\0").replace(b"\0", b" ") or name
    return Candidate(pid, decode(name), decode(command), int(fields[21]) * PAGE, int(fields[1]))


def other_processes() -> list[Candidate]:
    """Every process but leaktop and the sudo or shell that started it."""
    pids = sorted(int(entry) for entry in os.listdir("/proc") if entry.isdigit())
    table = {pid: process for pid in pids if (process := _describe(pid))}
    own = table.pop(os.getpid(), None)
    while own and own.parent in table and table[own.parent].name in _LAUNCHERS:
        own = table.pop(own.parent)
    return list(table.values())


def _without_workers(processes: Iterable[Candidate]) -> list[Candidate]:
    by_pid = {process.pid: process for process in processes}
    return [process for process in by_pid.values() if process.parent not in by_pid]


def _by_name(target: str, processes: list[Candidate]) -> list[Candidate]:
    wanted = os.fsencode(target)
    if named := [process for process in processes if process.name == decode(wanted)]:
        return named
    return [
        process
        for process in processes
        for name in _program_names(process.pid, _read(process.pid, "cmdline"))
        if wanted in (name, os.path.basename(name))
        or (len(wanted) == _COMM_LENGTH and os.path.basename(name).startswith(wanted))
    ]


def _main_pid(unit: str) -> int:
    """0 if systemd is absent, does not answer or knows of none."""
    command = ["systemctl", "show", "--property=MainPID", "--", unit]
    try:
        answer = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=3).stdout
        return int(answer.removeprefix(b"MainPID="))
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return 0


def in_unit(cgroups: bytes, unit: str) -> bool:
    """Whether a /proc/PID/cgroup file puts its process in this unit."""
    paths = (line.split(":", 2)[-1] for line in decode(cgroups).split("\n"))
    return any(unit in Path(path).parts for path in paths)


def _by_unit(target: str, processes: list[Candidate]) -> list[Candidate]:
    unit = target if target.endswith((".service", ".scope")) else f"{target}.service"
    main = _main_pid(unit)
    return [process for process in processes if process.pid == main] or [
        process for process in processes if in_unit(_read(process.pid, "cgroup"), unit)
    ]


def _by_number(number: int) -> int:
    status = status_fields(_read(number, "status"))
    if "Tgid" not in status:
        raise NoSuchTarget(f"There is no process {number}.")
    if int(status["Tgid"]) == os.getpid():
        raise NoSuchTarget(f"Process {number} is leaktop itself.")
    return int(status["Tgid"])


def _listing(processes: list[Candidate]) -> str:
    largest = sorted(processes, key=lambda process: -process.resident_bytes)[:_MOST_LISTED]
    entries = [f"{each.pid} ({each.command[:60]}, {format_bytes(each.resident_bytes)})" for each in largest]
    if len(processes) > len(largest):
        entries.append(f"and {len(processes) - len(largest)} more")
    return "; ".join(entries)


def find_pid(target: str) -> int:
    if target.isascii() and target.isdigit() and len(target) < 20:
        return _by_number(int(target))
    processes = other_processes()
    matches = _without_workers(_by_name(target, processes) or _by_unit(target, processes))
    if len(matches) == 1:
        return matches[0].pid
    if matches:
        raise AmbiguousTarget(f"{len(matches)} processes match '{target}': {_listing(matches)}.")
    similar = sorted({each.name for each in processes if target and target.lower() in each.name.lower()})
    raise NoSuchTarget(
        f"No running process or systemd unit is called '{target}'.",
        f"Did you mean {' or '.join(similar[:_MOST_LISTED])}?" if similar else None,
    )


def candidates(largest: int = 15) -> list[Candidate]:
    """HTCondor's daemons, then the largest other processes; each group by resident size."""
    running = [process for process in other_processes() if process.resident_bytes]
    running.sort(key=lambda process: -process.resident_bytes)
    names = {process.pid: process.name for process in running}
    daemons = [each for each in running if each.htcondor and names.get(each.parent) != each.name]
    # A busy pool has a shadow or starter for every job, and those must not crowd out the schedd.
    per_job = [each for each in daemons if each.name in ("condor_shadow", "condor_starter")]
    crowd = {each.pid for each in per_job[3:]}
    others = [each for each in running if not each.htcondor]
    return [each for each in daemons if each.pid not in crowd] + others[:largest]
