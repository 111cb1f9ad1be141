"""Says which processes are watched, and which of them may be stopped and traced.

Each target is a source of processes. It is searched for again whenever its main process has gone, and its
descendants are followed. Each process is decided on once, when it has lasted for some seconds: whether it is
meant, whether it is a user's and so must not be touched, and whether its end would be news.
"""

from __future__ import annotations

import functools
import logging
import math
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tracer.errors import LeaktopError, NoSuchTarget
from tracer.model import Job
from tracer.pace import Pace
from tracer.target.jobs import job_of
from tracer.target.lookup import Selection, select
from tracer.target.process import Identity, status_fields
from tracer.target.table import Entry, age_of, all_processes, read_entry, read_file, reread
from tracer.target.tree import Tree

_log = logging.getLogger(__name__)

MASTER = "condor_master"
# Those that last as long as HTCondor runs. Shadows, starters and helpers are found as their descendants.
_DAEMONS = frozenset(
    b"condor_" + name
    for name in b"master schedd startd collector negotiator shared_port credd job_router defrag".split()
)
_FIRST_USER = 1000  # lower uids are the system's, by the convention of login.defs
_LASTING_SECONDS = 5.0  # a schedd's query workers live for one to three, and by then a fork has execed
_SEARCH_SHARE = 0.0001  # of a core
# Seconds between two searches for a missing process. In between, the gap is a share of the time waited.
_SHORTEST_SEARCH_GAP, _LONGEST_SEARCH_GAP, _SEARCH_GAP_SHARE = 1.0, 300.0, 0.25


class Admission(NamedTuple):
    entry: Entry
    job: Job | None
    may_touch: bool
    is_expected: bool  # its end is news, unlike that of a worker or a job


def _search_pace() -> Pace:
    """A restart mostly comes within seconds, so the searches are frequent at first."""

    def longest(waited: float) -> float:
        return min(_SHORTEST_SEARCH_GAP + waited * _SEARCH_GAP_SHARE, _LONGEST_SEARCH_GAP)

    return Pace(_SEARCH_SHARE, _SHORTEST_SEARCH_GAP, longest)


def _is_a_pid(target: str) -> bool:
    return target.isascii() and target.isdigit()


def _is_a_daemon(entry: Entry) -> bool:
    return entry.comm.startswith(b"condor_") and os.path.basename(entry.executable()) in _DAEMONS


def _find_daemons() -> Selection:
    """Without those that a job runs, as a glidein does: they are watched as that job, if at all."""
    found = [each for each in all_processes() if _is_a_daemon(each) and not job_of(each.identity)]
    names = {each.pid: each.comm for each in found}
    lasting = (each.identity for each in found if names.get(each.parent) != each.comm)
    if not (daemons := sorted(lasting, key=lambda each: each.start_ticks)):
        raise NoSuchTarget("No HTCondor daemon is running.", "To watch another program, give its name.")
    return Selection(tuple(daemons))


def _is_a_users(entry: Entry) -> bool:
    """By its real uid, which stays root's in a daemon that has switched to a user for a moment."""
    uids = status_fields(read_file(entry.pid, "status")).get("Uid", "").split()
    return not uids or int(uids[0]) >= _FIRST_USER


class _Source:
    """The processes of one name, of all the pids that were given, or of HTCondor."""

    def __init__(self, name: str | None, find: Callable[[], Selection], with_tree: bool) -> None:
        """`name` is None for pids, which never come back."""
        self.name, self.selection = name, Selection(())
        self.members: list[Entry] = []
        self.was_refused = False  # since it was last found
        self.decided: dict[Identity, Admission | None] = {}  # None for a descendant that is not meant
        self._find, self._with_tree = find, with_tree
        self._tree, self._searching, self._has_main = Tree(()), _search_pace(), False

    @property
    def seconds_until_search(self) -> float:
        """A second pool may be started beside the first, whereas a name stands for one family."""
        is_sought = self.name and (not self._has_main or self._find is _find_daemons)
        return self._searching.seconds_until_due if is_sought else math.inf

    def search(self) -> bool:
        """Says whether it found anything new."""
        with self._searching.working():
            found = self._find()
        if is_new := found.processes != self.selection.processes:
            self.selection, self._has_main, self.was_refused = found, True, False
            self.decided = {identity: admission for identity, admission in self.decided.items() if admission}
            roots = [*found.processes, *(each.identity for each in self.members)]
            self._tree = Tree(roots, found.unit if self._with_tree else None)
        return is_new

    def refresh(self) -> None:
        self.members = self._tree.members() if self._has_main or self.members else []
        if self._has_main and not reread(self.selection.processes[0]):
            self._has_main, self._searching = False, _search_pace()

    def covers(self, entry: Entry) -> bool:
        fits = self.selection.fits
        return self._with_tree or entry.identity in self.selection.processes or bool(fits and fits(entry))


class Roster:
    def __init__(
        self, targets: Sequence[str], with_tree: bool, touches_jobs: bool, tell: Callable[[str], None]
    ) -> None:
        """A name that fits no process yet is waited for, since a service may start before its daemon."""
        self._touches_jobs, self._is_htcondor, self._tell = touches_jobs, not targets, tell
        self._sources = [] if targets else [_Source(MASTER, _find_daemons, with_tree=True)]
        pids = [select(each).processes[0] for each in targets if _is_a_pid(each)]
        if pids:
            self._sources.append(_Source(None, lambda: Selection(tuple(dict.fromkeys(pids))), with_tree))
        for name in dict.fromkeys(each for each in targets if not _is_a_pid(each)):
            self._sources.append(_Source(name, functools.partial(select, name, None), with_tree))
        for source in self._sources:
            try:
                source.search()
            except NoSuchTarget as error:
                tell(f"waiting for {source.name}: {error} {error.remedy}")
        self._named_jobs = set(map(job_of, pids))

    @property
    def absent(self) -> list[str]:
        return [source.name for source in self._sources if source.name and not source.members]

    @property
    def is_over(self) -> bool:
        return not any(source.name or source.members for source in self._sources)

    @property
    def seconds_until_search(self) -> float:
        return min(source.seconds_until_search for source in self._sources)

    def search_when_due(self) -> bool:
        """For the names that have no process. Says whether one has come."""
        has_found = False
        for source in self._sources:
            try:
                has_found |= source.seconds_until_search == 0 and source.search()
            except NoSuchTarget:
                _log.debug("still waiting for %s", source.name)
            except LeaktopError as error:  # such as unrelated processes that have the name
                if not source.was_refused:
                    self._tell(f"warning: {error} {error.remedy}")
                source.was_refused = True
        return has_found

    def forget(self, identity: Identity) -> None:
        """After an exec it is judged anew."""
        for source in self._sources:
            source.decided.pop(identity, None)

    def refresh(self) -> dict[Identity, Admission]:
        admitted: dict[Identity, Admission] = {}
        for source in self._sources:
            source.refresh()
            before, source.decided = source.decided, {}
            for identity in (entry.identity for entry in source.members):
                if identity in before:
                    admission = before[identity]
                elif age_of(identity) >= _LASTING_SECONDS or identity in source.selection.processes:
                    admission = self._admit(source, identity)
                else:
                    continue
                source.decided[identity] = admission
                if admission and (admission.is_expected or identity not in admitted):
                    admitted[identity] = admission
        return admitted

    def _admit(self, source: _Source, identity: Identity) -> Admission | None:
        if not (entry := reread(identity)) or not source.covers(entry):
            return None
        job = job_of(identity)
        if job:  # whoever names a job has asked, but a job can take any name
            is_ours = job in self._named_jobs or (source.name or "").startswith(("job:", "slot:"))
        else:  # a DAG's manager is a job too, and runs with no starter
            is_ours = not (self._is_htcondor and _is_a_users(entry))
        if self._is_htcondor:
            parent = read_entry(entry.parent)
            is_expected = is_ours and _is_a_daemon(entry) and not (parent and parent.comm == entry.comm)
        else:
            given = source.selection.processes  # of a name, all but the first are workers
            is_expected = identity in (given[:1] if source.name else given)
        return Admission(entry, job, is_ours or self._touches_jobs, is_expected and not job)
