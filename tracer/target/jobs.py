"""Tells which HTCondor job a process belongs to.

A job can rewrite its environment, its name and the ads in its scratch directory, so none of those is read.
A process belongs to a job if it descends from a condor_starter that root runs, or is in the control group
that the starter made for the job. The slot is among the starter's arguments. The job's id and its owner are
in the logs that the starter and the startd hold open, where `condor_who` finds them too.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from tracer.model import Job
from tracer.target.process import Identity, status_fields
from tracer.target.table import Entry, Table, age_of, read_entry, read_file, reread
from tracer.text import decode

_STARTER, _STARTD = b"condor_starter", b"condor_startd"
_GROUP_NAME = re.compile(r"^(?:condor)?_.*_[^@]+@")  # the execute directory with _ for /, and the slot's name
_MOST_REMEMBERED = 1024  # jobs; more than a host has slots
_SETTLING_SECONDS = 1.0  # from a fork until the child has its control group and its program
_LONGEST_LOG_BYTES = 1 << 26  # more than this is not read; HTCondor rotates a log at 10 MB by default
_LOG_NAME = re.compile("/(Starter|Start|Sched)Log[^/]*$")  # the schedd starts jobs of the local universe
# The time and tags such as "(pid:7)". No free text fits, so the job's arguments cannot pass for a line.
_HEADER = rb"[\d/:.+TZ -]*((?:\([\w:|+ ]+\) )*)"
_STARTED = re.compile(_HEADER + rb"\*\* PID = (\d+)")
_JOB_ID = re.compile(_HEADER + rb"Starting a \w+ universe job with ID: (\d+\.\d+)$")
_OWNER = re.compile(_HEADER + rb"(\S+): Remote owner is (\S+)@[^@\s]+$")

_log = logging.getLogger(__name__)


class RunningJob(NamedTuple):
    job: Job
    processes: list[Entry]
    group: str | None  # the name of its control group, if it has one of its own


def _is_starter(entry: Entry) -> bool:
    if entry.comm != _STARTER or os.path.basename(entry.executable()) != _STARTER:
        return False
    return status_fields(read_file(entry.pid, "status")).get("Uid", "").split()[:1] == ["0"]


class _Log(NamedTuple):
    paths: list[str]  # the one that it was rotated from, if that can be found, and itself
    account: int  # that owns it


def _open_logs(pid: int) -> Iterator[_Log]:
    """Those that a daemon is writing."""
    with contextlib.suppress(OSError):  # it has exited
        for number in os.listdir(f"/proc/{pid}/fd"):
            held = f"/proc/{pid}/fd/{number}"
            with contextlib.suppress(OSError):  # it has been closed
                name = os.readlink(held)
                if _LOG_NAME.search(name) and stat.S_ISREG((facts := os.stat(held)).st_mode):
                    # The kernel gives the name as from our root after a chroot, and from its own otherwise.
                    found = filter(os.path.exists, (name, f"/proc/{pid}/root{name}"))
                    older = [f"{path}.old" for path in found if os.path.samestat(os.stat(path), facts)]
                    yield _Log([*older[:1], held], facts.st_uid)


def _lines_with(words: tuple[bytes, ...], logs: Iterable[_Log]) -> Iterator[bytes]:
    wanted = re.compile(b"|".join(map(re.escape, words))).search
    for path in (path for log in logs for path in log.paths):
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as log:
                log.seek(max(0, os.fstat(log.fileno()).st_size - _LONGEST_LOG_BYTES))
                yield from filter(wanted, log)
        except OSError as error:
            _log.debug("cannot read %s: %r", path, error)


def read_job_id(lines: Iterable[bytes], starter_pid: int) -> str | None:
    """From a starter's log, which also holds the slot's earlier jobs, and may be shared with other slots."""
    job_id = None
    for line in lines:
        if (started := _STARTED.match(line)) and int(started[2]) == starter_pid:
            job_id = None
        elif not job_id and (found := _JOB_ID.match(line)):
            is_ours = b"(pid:" not in found[1] or b"(pid:%d)" % starter_pid in found[1]
            job_id = found[2].decode() if is_ours else None
    return job_id


def read_owners(lines: Iterable[bytes]) -> dict[str, str]:
    """From the startd's log: who last claimed each slot."""
    return {decode(found[2]): decode(found[3]) for found in map(_OWNER.match, lines) if found}


def _slot_of(starter: Entry) -> str | None:
    """Without -slot-name, the suffix of its log that -a gives is the slot."""
    words = starter.arguments()
    option = next((each for each in (b"-slot-name", b"-a") if each in words[:-1]), None)
    return decode(words[words.index(option) + 1]) if option else None


def _starter_above(entry: Entry) -> Entry | None:
    """The outermost, as a starter forks itself to transfer files."""
    found, ancestor = None, read_entry(entry.parent)
    while ancestor:
        found = ancestor if _is_starter(ancestor) else found
        ancestor = read_entry(ancestor.parent)
    return found


def _group_named_for_a_slot(entry: Entry) -> PurePosixPath | None:
    """The outermost again: a job may make groups of any name below its own."""
    group = entry.memory_group()
    enclosing = reversed((group, *group.parents)) if group else ()
    return next((each for each in enclosing if _GROUP_NAME.search(each.name)), None)


def _is_older_than(moment: float, entry: Entry) -> bool:
    """Whether what was read at that time.monotonic() can have taken the process in."""
    return age_of(entry.identity) - _SETTLING_SECONDS > time.monotonic() - moment


class _Jobs:
    """Keeps what is dear to read: the logs, and which starter made which control group."""

    def __init__(self) -> None:
        self._known: dict[Identity, Job] = {}  # by starter
        self._owners: dict[int, tuple[float, dict[str, str]]] = {}  # by startd, with when they were read
        self._table = Table()
        self._groups: dict[PurePosixPath, Entry] = {}  # each with its starter
        self._groups_read_at = -math.inf

    def _read_groups(self) -> None:
        """A group is a job's if a starter's child is in it and the starter is not."""
        self._groups_read_at = time.monotonic()
        self._table.refresh()
        entries, groups = self._table.entries, {}
        for child in entries.values():
            # A starter that was seen before its exec has the startd's name.
            if (parent := entries.get(child.parent)) and parent.comm in (_STARTER, _STARTD):
                group = _group_named_for_a_slot(child)
                starter = _starter_above(child) if group else None
                if group and starter and group != _group_named_for_a_slot(starter):
                    groups[group] = starter
        self._groups = groups

    def starter_of(self, entry: Entry) -> Entry | None:
        if starter := _starter_above(entry):
            return None if _is_starter(entry) else starter
        if not (group := _group_named_for_a_slot(entry)):
            return None
        if not _is_older_than(self._groups_read_at, entry):
            self._read_groups()
        return self._groups.get(group)

    def job_of(self, starter: Entry) -> Job:
        if job := self._known.get(starter.identity):
            return job
        read_at, owners = self._owners.get(startd := starter.parent, (-math.inf, {}))
        if not _is_older_than(read_at, starter):
            read_at = time.monotonic()
            owners = read_owners(_lines_with((b"Remote owner is",), _open_logs(startd)))
            self._owners[startd] = read_at, owners
        own_pids = status_fields(read_file(starter.pid, "status")).get("NSpid", str(starter.pid))
        # A job can have the starter write to a file of any name, but that file is then the job's own.
        accounts = {log.account for log in _open_logs(startd)}
        logs = (log for log in _open_logs(starter.pid) if log.account in accounts)
        lines = _lines_with((b"** PID = ", b" job with ID: "), logs)
        slot = _slot_of(starter)
        job = Job(read_job_id(lines, int(own_pids.split()[-1])), slot, owners.get(slot or ""))
        if job.id:  # until the job's files have arrived, the starter has not logged it
            self._known = dict([*self._known.items(), (starter.identity, job)][-_MOST_REMEMBERED:])
        return job


_JOBS = _Jobs()


def job_of(identity: Identity) -> Job | None:
    """None for a process that is no job's, such as the starter itself."""
    entry = reread(identity)
    starter = _JOBS.starter_of(entry) if entry else None
    return _JOBS.job_of(starter) if starter else None


def running_jobs(table: Iterable[Entry]) -> list[RunningJob]:
    """The jobs that these processes belong to."""
    members: dict[Identity, tuple[Entry, list[Entry]]] = {}
    for entry in table:
        if starter := _JOBS.starter_of(entry):
            members.setdefault(starter.identity, (starter, []))[1].append(entry)
    running = []
    for starter, processes in members.values():
        groups = set(map(_group_named_for_a_slot, processes)) - {_group_named_for_a_slot(starter)}
        name = next((group.name for group in groups if group), None)
        running.append(RunningJob(_JOBS.job_of(starter), processes, name))
    return running
