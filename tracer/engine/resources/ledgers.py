"""Descriptors and mappings by /proc: how much there is, and whether what was recorded is still there.

The tracepoint is attached only part of the time, so it misses some acquisitions and some releases. /proc
misses nothing, but has no stacks. A ledger holds one against the other: a recorded range that /proc no
longer shows is dropped, and growth that no record accounts for is reported as a blind spot.
"""

from __future__ import annotations

import abc
import bisect
import math
import re
import time
from collections import deque
from collections.abc import Callable, Iterable

from tracer.engine.resources.holdings import Holdings, Piece
from tracer.engine.resources.trigger import Trigger
from tracer.pace import Pace
from tracer.target import descriptors
from tracer.target.maps import PAGE, round_up
from tracer.target.modules import Module, Modules
from tracer.target.process import Process

# A line of /proc/PID/maps, unless it is the brk heap or the stack, which grow without an mmap.
_SPAN = re.compile(rb"^(\w+)-(\w+) (?!.*\[(?:heap|stack)\]$)", re.MULTILINE)
# What is older than so many of its site's longest lives is taken to stay when the tracepoint leaves.
_LIVES_OUTLASTED = 2
SIGMAS = 3  # an estimate from samples is off by more than this about once in a thousand, in one direction
_LASTING_POLLS = 100  # ten to twenty seconds; unrecorded growth that lasts so long is no churn
_NOTABLE_SHRINKAGE = 0.01  # of the holdings; less is not worth a check ahead of its time
_POLLING_SHARE = 0.001  # of a core


class Ledger(abc.ABC):
    def __init__(self, process: Process) -> None:
        self.holdings = Holdings()
        self.checking = Pace()
        self._process, self._polling = process, Pace(_POLLING_SHARE)
        self._harmless = 0  # the part of `amount` that is known to be no leak
        self.amount = self._at_first = self._at_rest = self._measure()
        self.polled_at = time.monotonic()
        self.trigger = Trigger(self.polled_at, self.amount)
        self._unrecorded_when_checked = 0.0
        self._peak, self._deepest_fall = self.amount, 0
        self._recent = deque([0.0], _LASTING_POLLS)  # of `unrecorded`

    @abc.abstractmethod
    def _measure(self) -> int: ...

    @abc.abstractmethod
    def _gone(self) -> list[Piece]:
        """The ranges that, by /proc, are no longer what was recorded there."""

    def poll(self, now: float, may_have_changed: bool = True, at_once: bool = False) -> None:
        if at_once or (may_have_changed and self._polling.due):
            with self._polling.working():
                self.amount, self.polled_at = self._measure(), time.monotonic()
        self.trigger.update(now, self.amount - self._harmless)
        if now > self.trigger.watch_until:
            self._at_rest = self.amount
        self._peak = max(self._peak, self.amount)
        self._deepest_fall = max(self._deepest_fall, self._peak - self.amount)
        self._recent.append(self.unrecorded)

    @property
    def unrecorded(self) -> float:
        """The growth since the attach that the holdings do not account for."""
        return self.amount - self._at_first - self.holdings.size

    @property
    def missed(self) -> int:
        """The same, unless sampling or churn could be the cause.

        If the amount has ever fallen by as much, only the part that has lasted through the recent polls
        counts. That must then be larger than the error of the samples.
        """
        if (unrecorded := self.unrecorded) <= self._deepest_fall:
            unrecorded = min(unrecorded, *self._recent)
        return round(unrecorded) if unrecorded > SIGMAS * math.sqrt(self.holdings.variance) else 0

    @property
    def outgrows_churn(self) -> bool:
        return self.amount - self._at_rest > self._deepest_fall

    @property
    def has_shrunk(self) -> bool:
        return self._unrecorded_when_checked - self.unrecorded > _NOTABLE_SHRINKAGE * self.holdings.size

    def check(self, catch_up: Callable[[], None]) -> None:
        """Drop what was released unseen. `catch_up` takes in the changes that happened during the look."""
        with self.checking.working():
            gone = self._gone() if self.holdings.pieces else []
            catch_up()
            for start, end, held in gone:
                self.holdings.remove(start, end, time.monotonic(), only=held)
            self.holdings.expect_no_more_releases()
        self._unrecorded_when_checked = self.unrecorded

    def drop_young_records(self, seen_until: float, identified_until: float) -> None:
        """Drops the young records of sites that churn, as the tracepoint leaves.

        They will probably be released unseen, and the same number or address then be used for the same thing
        again. /proc could not tell the two apart, so the record would stay and look like a leak.
        """
        for start, end, held in self.holdings:
            life = self.holdings.accounts[held.site].longest_life
            is_unmistakable = held.born < identified_until and descriptors.is_unique(held.link)
            if seen_until - held.born <= _LIVES_OUTLASTED * life and not is_unmistakable:
                self.holdings.remove(start, end, None)


class Descriptors(Ledger):
    def _measure(self) -> int:
        return self._process.descriptor_count()

    def _gone(self) -> list[Piece]:
        return self._identify(self.holdings)

    def _identify(self, recorded: Iterable[Piece]) -> list[Piece]:
        """Note what each is open on. Gives those that are closed, or open on something else than before."""
        directory, gone = self._process.path("fd"), []
        for number, end, held in recorded:
            found = descriptors.inspect(directory, number)
            if not found or held.identity not in (None, found[0]):
                gone.append((number, end, held))
            elif found[1] != held.link:
                held.identity, held.link = found
                held.name = descriptors.describe(directory, number, held.link)
        if gone and self._process.path("fd") != directory:  # that thread has exited
            return []
        return gone

    @property
    def confirmed_share(self) -> float:
        """A sample stands for others that were not recorded. This share of those fits in the real count."""
        inferred = self.holdings.size - len(self.holdings.pieces)
        return min(max(1 + self.unrecorded / inferred, 0), 1) if inferred >= 1 else 1.0

    def identify_new_pieces(self) -> None:
        """At once, since a number can be reused as soon as the tracepoint is away."""
        if new_pieces := self.holdings.new_pieces():
            self._identify(new_pieces)


def _mapped_bytes(module: Module) -> int:
    return round_up(module.end) - module.start // PAGE * PAGE


class Mappings(Ledger):
    def __init__(self, process: Process, modules: Modules) -> None:
        self._modules = modules
        super().__init__(process)

    @property
    def unrecorded_libraries(self) -> int:
        """The bytes of those that were loaded while the tracepoint was away."""
        pieces = self.holdings.pieces
        return sum(_mapped_bytes(module) for module in self._modules.late if module.code.start not in pieces)

    def _measure(self) -> int:
        self._harmless = sum(map(_mapped_bytes, self._modules.late))
        spans = _SPAN.findall(self._process.read_file("maps"))
        return sum(int(end, 16) - int(start, 16) for start, end in spans)

    def _gone(self) -> list[Piece]:
        """Of each range, the parts that no mapping of the same file covers any more."""
        mappings, gone = self._process.maps(), []
        ends = [mapping.end for mapping in mappings]
        for start, end, held in self.holdings:
            at, index = start, bisect.bisect_right(ends, start)
            while index < len(mappings) and (mapping := mappings[index]).start < end:
                if held.identity in (None, mapping.inode):
                    held.identity = mapping.inode
                    gone.append((at, mapping.start, held))
                    at = mapping.end
                index += 1
            gone.append((at, end, held))
        return [(start, end, held) for start, end, held in gone if start < end]
