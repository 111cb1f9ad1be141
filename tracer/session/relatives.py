"""Finds the processes that join a run after its start: new workers, descendants, and a restarted daemon."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tracer.target.lookup import LASTING_SECONDS
from tracer.target.process import Identity
from tracer.target.table import Entry, age_of, all_processes, reread
from tracer.target.tree import Tree
from tracer.text import decode

# A child that ends sooner than this did one job. One that lasted longer says nothing of the next.
_BRIEF_SECONDS = 30.0
# A child counts as lasting at this many times the longest brief life of its name.
_OUTLIVING_FACTOR = 2
_STREAM_SECONDS = 3.0  # a name's children are a stream while the youngest is younger than this
_MOST_ON_TRIAL = 1  # children of a stream that are traced though they may yet prove brief


class Relatives:
    """The descendants of the first processes that `fits` accepts, each once it has shown that it lasts.

    An attach stops a process and costs tenths of a second, which is wasted on one that is about to exit.
    So a child must first have lived for a second. If earlier children of its name came and went, as a
    schedd's query workers do, it must also have clearly outlived them. And while more of its name keep
    coming, they are a stream of jobs rather than a pool, so only one is taken before it proves
    lasting.
    """

    def __init__(
        self, first: Iterable[Identity], fits: Callable[[Entry], bool], unit: str | None = None
    ) -> None:
        self._first = set(first)
        self._tree, self._fits, self._unit = Tree(self._first, unit), fits, unit
        self._decided = set(self._first)  # taken already, or not wanted
        self._last_seen: dict[Identity, tuple[bytes, float]] = {}  # the name and age of each that fits
        self._least_age: dict[bytes, float] = {}  # by name
        self._taken: set[Identity] = set()
        self._longest_put_off = 0.0  # the age of the oldest that was left waiting in a stream
        self.has_seen_brief_ones = False

    @property
    def longest_wait(self) -> float:
        """The age below which a process may have been passed over."""
        return max([LASTING_SECONDS, self._longest_put_off, *self._least_age.values()])

    def adopt(self, identity: Identity) -> None:
        """Take in a process that is traced though it is no descendant, and look for its descendants too."""
        self._first.add(identity)
        self._decided.add(identity)
        self._tree = Tree([identity, *(entry.identity for entry in self._tree.members())], self._unit)

    def _learn_from_exits(self, present: set[Identity]) -> None:
        for identity in self._last_seen.keys() - present:
            name, age = self._last_seen.pop(identity)
            if age < _BRIEF_SECONDS and identity not in self._first:
                self._least_age[name] = max(self._least_age.get(name, 0), _OUTLIVING_FACTOR * age)
                self.has_seen_brief_ones = True

    def _must_wait_its_turn(self, name: bytes, age: float) -> bool:
        alike = {each: age for each, (other, age) in self._last_seen.items() if other == name}
        on_trial = sum(each in self._taken and age < _BRIEF_SECONDS for each, age in alike.items())
        if age >= _BRIEF_SECONDS or on_trial < _MOST_ON_TRIAL or min(alike.values()) >= _STREAM_SECONDS:
            return False
        self._longest_put_off = max(self._longest_put_off, age)
        return True

    def take_lasting(self) -> Identity | None:
        """A lasting process that has not been taken before, if there is one."""
        members = [entry.identity for entry in self._tree.members()]
        self._learn_from_exits(set(members))
        self._decided.intersection_update(members)
        self._taken.intersection_update(members)
        self._last_seen = {each: (name, age_of(each)) for each, (name, _) in self._last_seen.items()}
        waiting = []
        for entry in filter(None, (reread(each) for each in members if each not in self._decided)):
            age = age_of(entry.identity)
            if self._fits(entry):
                self._last_seen[entry.identity] = entry.comm, age
                waiting.append((entry, age))
                continue
            self._last_seen.pop(entry.identity, None)
            if age >= LASTING_SECONDS:  # by now it has execed, if it was going to
                self._decided.add(entry.identity)
        for entry, age in waiting:
            is_old_enough = age >= max(self._least_age.get(entry.comm, 0), LASTING_SECONDS)
            if is_old_enough and not self._must_wait_its_turn(entry.comm, age):
                self._decided.add(entry.identity)
                self._taken.add(entry.identity)
                return entry.identity
        return None


class Departed(NamedTuple):
    """A target that has exited, and that its parent may start again."""

    identity: Identity
    name: str
    parent: Identity | None

    def successor(self) -> Identity | None:
        """A lasting process of the same name and parent that was started later."""
        if not self.parent:
            return None
        siblings = [entry for entry in all_processes() if entry.parent == self.parent.pid]
        later = [entry for entry in siblings if entry.identity.start_ticks > self.identity.start_ticks]
        lasting = [entry for entry in later if age_of(entry.identity) >= LASTING_SECONDS]
        found = next((entry.identity for entry in lasting if decode(entry.comm) == self.name), None)
        return found if reread(self.parent) else None  # or the parent's pid may be a stranger's by now
