"""The recorded descriptors or mappings that are outstanding, and their totals by site."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass


@dataclass(eq=False)
class Held:
    """One descriptor, or what is left of one mapping."""

    site: int
    weight: float
    size: int  # at first
    born: float
    bucket: int
    pieces: int = 1
    identity: Hashable = None  # of its file, once /proc has been asked
    link: str = ""
    name: str = ""


Piece = tuple[int, int, Held]  # a start, an end and their owner


@dataclass
class Account:
    """A row of Totals."""

    live_bytes: float = 0.0
    live_blocks: float = 0.0
    allocated_blocks: float = 0.0
    freed_blocks: float = 0.0
    variance_added: float = 0.0
    variance_removed: float = 0.0
    live_samples: int = 0
    born: float = 0.0  # summed over the live blocks
    longest_life: float = 0.0  # of those that were released


class Holdings:
    """Ranges that do not overlap, sorted by their starts. A descriptor is a range of one number.

    A release may take any part of a mapping, and so leave it in several pieces. It counts as one block, which
    is freed when its last piece goes.
    """

    def __init__(self) -> None:
        self.accounts: defaultdict[int, Account] = defaultdict(Account)
        self.releases: Counter[int] = Counter()  # weighted, by bucket; for the caller to clear
        self.changed: set[int] = set()  # sites; likewise
        self.pieces: dict[int, tuple[int, Held]] = {}  # the end and the owner, by start
        self._starts: list[int] = []
        self._new: set[int] = set()
        self._overdue: Counter[int] = Counter()  # releases to ignore when they come, by start

    @property
    def size(self) -> float:
        return sum(account.live_bytes for account in self.accounts.values())

    @property
    def variance(self) -> float:
        return max(sum(each.variance_added - each.variance_removed for each in self.accounts.values()), 0)

    def _overlapping(self, start: int, end: int) -> slice:
        first = bisect.bisect_right(self._starts, start)
        if first and self.pieces[self._starts[first - 1]][0] > start:
            first -= 1
        return slice(first, bisect.bisect_left(self._starts, end))

    def _place(self, start: int, end: int, held: Held) -> None:
        bisect.insort(self._starts, start)
        self.pieces[start] = end, held

    def _count(self, held: Held, sign: int) -> Account:
        account = self.accounts[held.site]
        account.live_samples += sign
        account.live_blocks += sign * held.weight
        account.born += sign * held.weight * held.born
        if not account.live_samples:  # leave no rounding error
            account.live_bytes = account.live_blocks = account.born = 0.0
        return account

    def acquire(self, start: int, held: Held, watched_since: float | None) -> None:
        """`watched_since` is None if the call may replace what is there, as dup2 does."""
        end = start + held.size
        if watched_since is not None:
            # One thread's release can be reported after another thread has been given the same place.
            for old in self._starts[self._overlapping(start, end)]:
                self._overdue[old] += self.pieces[old][1].born >= watched_since
        self.remove(start, end, held.born)
        self._place(start, end, held)
        self._new.add(start)
        self.changed.add(held.site)
        account = self._count(held, 1)
        account.live_bytes += held.weight * held.size
        account.allocated_blocks += held.weight
        account.variance_added += held.weight * (held.weight - 1) * held.size**2

    def release(self, start: int, end: int, at: float) -> None:
        if self._overdue[start]:
            self._overdue[start] -= 1
        else:
            self.remove(start, end, at)

    def expect_no_more_releases(self) -> None:
        self._overdue.clear()

    def remove(self, start: int, end: int, at: float | None, only: Held | None = None) -> None:
        """`at` is None if it is not known when, or whether, it was released.

        With `only`, pieces of any other stay: they have taken the place since it was found to be gone.
        """
        if start >= end:
            return
        span = self._overlapping(start, end)
        hit, self._starts[span] = self._starts[span], []
        for first in hit:
            last, held = self.pieces.pop(first)
            if only and held is not only:
                self._place(first, last, held)
                continue
            self.accounts[held.site].live_bytes -= held.weight * (min(last, end) - max(first, start))
            self._new.discard(first)
            self.changed.add(held.site)
            held.pieces -= 1
            for left in ((first, start), (end, last)):
                if left[0] < left[1]:
                    self._place(*left, held)
                    held.pieces += 1
            if held.pieces:
                continue
            account = self._count(held, -1)
            account.freed_blocks += held.weight
            account.variance_removed += held.weight * (held.weight - 1) * held.size**2
            if at is not None:
                account.longest_life = max(account.longest_life, at - held.born)
                self.releases[held.bucket] += round(held.weight)

    def new_pieces(self) -> list[Piece]:
        """Those that have come since the last call."""
        starts, self._new = self._new, set()
        return [(start, *self.pieces[start]) for start in starts]

    def __iter__(self) -> Iterator[Piece]:
        """Over a copy."""
        return iter([(start, end, held) for start, (end, held) in self.pieces.items()])
