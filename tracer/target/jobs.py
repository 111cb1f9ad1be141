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

_STARTER = b"condor_starter"
_SETTLING_SECONDS = 1.0  # from a fork until the child has its control group and its program
_LONGEST_LOG_BYTES = 1 << 26  # more than this is not read; HTCondor rotates a log at 10 MB by default
# A job can ask for a copy of the starter's log, which it may then edit. That one is called .starter.log.
_LOG_NAME = re.compile("^Start(er)?Log")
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


def _open_logs(pid: int) -> Iterator[str]:
    """Paths to the logs that a daemon is writing, each after the one that it was rotated from."""
    with contextlib.suppress(OSError):  # it has exited
        for number in os.listdir(f"/proc/{pid}/fd"):
            held = f"/proc/{pid}/fd/{number}"
            with contextlib.suppress(OSError):  # it has been closed
                name, facts = os.readlink(held), os.stat(held)
                if _LOG_NAME.search(os.path.basename(name)) and stat.S_ISREG(facts.st_mode):
                    # The kernel gives the name as from our root after a chroot, and from its own otherwise.
                    for path in (name, f"/proc/{pid}/root{name}"):
                        if os.path.exists(path) and os.path.samestat(os.stat(path), facts):
                            yield f"{path}.old"
                            break
                    yield held


def _lines_with(words: tuple[bytes, ...], paths: Iterable[str]) -> Iterator[bytes]:
    wanted = re.compile(b"|".join(map(re.escape, words))).search
    for path in paths:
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


class Jobs:
    """The jobs of the host. It reads the table of processes again only for a process that is newer."""

    def __init__(self) -> None:
        self._table = Table()
        self._read_at = -math.inf
        self._starters: dict[int, Entry] = {}
        self._known: dict[Identity, Job] = {}  # by starter
        self._groups: dict[PurePosixPath, Entry] = {}  # the starter of each job's control group
        self._owners: dict[int, dict[str, str]] = {}  # by startd, as of the last reading of the table

    def _catch_up_with(self, entry: Entry) -> None:
        if time.monotonic() - self._read_at > age_of(entry.identity) - _SETTLING_SECONDS:
            self._read_starters()

    def _read_starters(self) -> None:
        self._read_at = time.monotonic()
        self._table.refresh()
        entries = self._table.entries.values()
        # The startd's fork may have been seen before it became the starter.
        daemons = (reread(each.identity) for each in entries if each.comm.startswith(b"condor_start"))
        starters = {each.pid: each for each in daemons if each and _is_starter(each)}
        self._starters = {pid: each for pid, each in starters.items() if each.parent not in starters}
        running = {starter.identity for starter in self._starters.values()}
        self._known = {starter: job for starter, job in self._known.items() if starter in running}
        self._groups = {group: each for group, each in self._groups.items() if each.identity in running}
        self._owners = {}
        placed = {starter.pid for starter in self._groups.values()}
        for child in entries:
            if (starter := self._starters.get(child.parent)) and starter.pid not in placed:
                self._note_group(starter, child)

    def _note_group(self, starter: Entry, child: Entry) -> None:
        """The group is named after the slot. The job may have moved to one that it made below it."""
        group, mark = child.memory_group(), f"_{_slot_of(starter)}@"
        if group and group != starter.memory_group():
            named = [each for each in (group, *group.parents) if mark in each.name]
            if named:
                self._groups[named[-1]] = starter

    def _starter_of(self, entry: Entry) -> Entry | None:
        ancestor: Entry | None = entry
        while ancestor and ancestor.parent not in self._starters:
            ancestor = read_entry(ancestor.parent)
        if ancestor:  # the starter forks itself to transfer files, which is not the job's work
            return None if _is_starter(entry) else self._starters[ancestor.parent]
        group = entry.memory_group() if self._groups else None
        enclosing = (group, *group.parents) if group else ()
        return next((self._groups[each] for each in enclosing if each in self._groups), None)

    def _job_of(self, starter: Entry) -> Job:
        if starter.identity in self._known:
            return self._known[starter.identity]
        startd, slot = starter.parent, _slot_of(starter)
        if startd not in self._owners:
            self._owners[startd] = read_owners(_lines_with((b"Remote owner is",), _open_logs(startd)))
        own_pids = status_fields(read_file(starter.pid, "status")).get("NSpid", str(starter.pid))
        lines = _lines_with((b"** PID = ", b" job with ID: "), _open_logs(starter.pid))
        job = Job(read_job_id(lines, int(own_pids.split()[-1])), slot, self._owners[startd].get(slot or ""))
        if job.id:  # until the job's files have arrived, the starter has not logged it
            self._known[starter.identity] = job
        return job

    def of(self, identity: Identity) -> Job | None:
        if not (entry := reread(identity)):
            return None
        self._catch_up_with(entry)
        starter = self._starter_of(entry) if self._starters else None
        return self._job_of(starter) if starter else None

    def running(self, table: Iterable[Entry]) -> list[RunningJob]:
        self._read_starters()
        members: dict[Entry, list[Entry]] = {}
        for entry in table if self._starters else ():
            if starter := self._starter_of(entry):
                members.setdefault(starter, []).append(entry)
        groups = {starter.pid: group.name for group, starter in self._groups.items()}
        return [RunningJob(self._job_of(each), own, groups.get(each.pid)) for each, own in members.items()]


_JOBS = Jobs()


def job_of(identity: Identity) -> Job | None:
    """None for a process that is no job's, such as the starter itself. The answer holds for its life."""
    return _JOBS.of(identity)


def running_jobs(table: Iterable[Entry]) -> list[RunningJob]:
    """The jobs that these processes belong to."""
    return _JOBS.running(table)
