"""Descriptors and mappings, beside either engine: polled always, and traced while they grow."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time

import numpy as np

from tracer.blind_spots import BlindSpot, resources
from tracer.engine.base import Engine
from tracer.engine.recording.system_callers import ALLOCATORS_OWN
from tracer.engine.recording.totals import Totals
from tracer.engine.resources.holdings import Account, Held
from tracer.engine.resources.ledgers import SIGMAS, Descriptors, Mappings
from tracer.engine.resources.open_files import OpenFiles
from tracer.engine.resources.tracepoint import Tracepoint
from tracer.engine.resources.trigger import LINGER_SECONDS
from tracer.errors import TargetGone
from tracer.target.maps import PAGE
from tracer.text import format_bytes

_MAPPED_BY_MALLOC = 128 << 10  # M_MMAP_THRESHOLD: blocks from this size may each have a mapping
_NOTABLE_BYTES = 64 << 10  # of unexplained mappings; less is not worth a blind spot
_ROW = np.dtype([(field.name, "f8") for field in dataclasses.fields(Account)])


class Resources:
    def __init__(self, engine: Engine, from_the_start: bool) -> None:
        """`from_the_start` is for a command that has yet to run: all that it will have is growth."""
        self._engine, self._recorder = engine, engine.recorder
        self._recorder.system_callers.find_gates(engine.process)
        self._descriptors = Descriptors(engine.process)
        self._mappings = Mappings(engine.process, engine.modules)
        self._ledgers = (self._descriptors, self._mappings)
        self._tracepoint = Tracepoint(self._recorder.system_calls, engine.budget)
        self.open_files = OpenFiles(engine.process, self._recorder, self._descriptors.holdings)
        self._identified_until = time.monotonic()
        self._missed_descriptors = self._missed_bytes = 0
        self._rows = np.zeros(0, _ROW)  # by site
        self._starting_until = self._wanted_until = time.monotonic() + LINGER_SECONDS * from_the_start
        self._tracepoint.steer(wanted=from_the_start)

    @property
    def is_watching(self) -> bool:
        """Whether it wants the system calls, even if it can afford them for only a part of the time."""
        return time.monotonic() < self._wanted_until

    def close(self) -> None:
        self._tracepoint.close()

    def _take_changes(self) -> None:
        weight, since = self._tracepoint.weight, self._tracepoint.since
        smallest, largest = self._recorder.sizes
        for change in self._recorder.take_changes():
            holdings = (self._mappings if change.is_mapping else self._descriptors).holdings
            start, end = change.start, change.start + change.size
            if not change.acquires:
                holdings.release(start, end, change.at)
            elif change.site and (smallest <= change.size <= largest or not change.is_mapping):
                held = Held(change.site, weight * change.weight, change.size, change.at, change.bucket)
                holdings.acquire(start, held, None if change.may_replace else since)
            else:  # it is not wanted, or has no stack
                holdings.remove(start, end, change.at)

    def watch(self) -> None:
        """To be called five to ten times a second, after the engine's `watch`."""
        now, tracepoint = time.monotonic(), self._tracepoint
        self._descriptors.poll(now)
        self._mappings.poll(now, may_have_changed=self._engine.modules.resized_at >= self._mappings.polled_at)
        # Where watching has proved dear, a total that only wanders is not worth it.
        rising = [
            ledger for ledger in self._ledgers if tracepoint.largest_weight == 1 or ledger.outgrows_churn
        ]
        self._wanted_until = max([self._starting_until, *(ledger.trigger.watch_until for ledger in rising)])
        if tracepoint.attached:
            self._take_changes()
            self._descriptors.identify_new_pieces()
            if not tracepoint.has_given_up:
                self._identified_until = now
            tracepoint.thin(self._descriptors.holdings.releases + self._mappings.holdings.releases)
            for ledger in self._ledgers:
                ledger.holdings.releases.clear()
        if (seen_until := tracepoint.steer(now < self._wanted_until)) is not None:
            self._take_changes()
            for ledger in self._ledgers:
                ledger.drop_young_records(seen_until, self._identified_until)
            self._descriptors.identify_new_pieces()

    def _reconcile(self, heap: Totals, last: bool) -> None:
        if last:
            for ledger in self._ledgers:
                ledger.poll(time.monotonic(), at_once=True)
        for ledger in self._ledgers:
            if last or ledger.checking.due or (ledger.has_shrunk and not self._tracepoint.attached):
                ledger.check(self._take_changes)
        self.open_files.update(heap, self._descriptors.confirmed_share, last)
        self._missed_descriptors, self._missed_bytes = self._descriptors.missed, self._unexplained_bytes(heap)

    def _unexplained_bytes(self, heap: Totals) -> int:
        """What has been mapped unseen, but for large blocks and for libraries that are still loaded.

        malloc maps a large block by itself, and the engine reports that already. So the most that such blocks
        could take is subtracted, less those of malloc's mappings that the tracepoint did see.
        """
        if (missed := self._mappings.missed) < _NOTABLE_BYTES:
            return 0
        stacks, accounts = self._recorder.stacks, self._mappings.holdings.accounts
        seen = sum(account.live_bytes for site, account in accounts.items() if stacks[site] is ALLOCATORS_OWN)
        large = heap.live_bytes >= _MAPPED_BY_MALLOC * heap.live_blocks
        variance = max((heap.variance_added - heap.variance_removed)[large].sum(), 0)
        at_most = (heap.live_bytes + PAGE * heap.live_blocks)[large].sum() + SIGMAS * math.sqrt(variance)
        return missed - int(max(at_most - seen, 0)) - self._mappings.unrecorded_libraries

    def _update_rows(self) -> None:
        stacks = self._recorder.stacks
        if missing := len(stacks) - len(self._rows):
            self._rows = np.concatenate([self._rows, np.zeros(missing, _ROW)])
        for ledger in self._ledgers:
            while ledger.holdings.changed:
                site = ledger.holdings.changed.pop()
                if stacks[site] is not ALLOCATORS_OWN:
                    self._rows[site] = dataclasses.astuple(ledger.holdings.accounts[site])
                    if ledger is self._descriptors:
                        self._rows["live_bytes"][site] = 0

    def added_to(self, heap: Totals, last: bool) -> Totals:
        """The engine's totals, with the rows of descriptors and mappings filled in."""
        self._take_changes()
        if self._engine.process.alive():
            with contextlib.suppress(TargetGone):
                self._reconcile(heap, last)
        if not any(ledger.holdings.accounts for ledger in self._ledgers):
            return heap
        self._update_rows()
        count = len(self._rows)
        totals = Totals._make(np.append(each, np.zeros(count - len(each), each.dtype)) for each in heap)
        shown = self._rows["allocated_blocks"] > 0
        shown[list(self.open_files.in_streams)] = False
        sites = np.flatnonzero(shown)
        rows = self._rows[sites]
        for field in set(Totals._fields) & set(_ROW.names or ()):
            getattr(totals, field)[sites] = rows[field]
        inferred = (rows["live_blocks"] - rows["live_samples"]) * (rows["live_bytes"] == 0)
        totals.live_blocks[sites] -= inferred * (1 - self._descriptors.confirmed_share)
        with np.errstate(invalid="ignore"):
            totals.mean_age[sites] = time.monotonic() - rows["born"] / rows["live_blocks"]
        is_whole = self._tracepoint.largest_weight == 1 and not self._recorder.system_calls.dropped
        totals.exact[sites] = (rows["variance_added"] == 0) & is_whole
        return totals

    def blind_spots(self) -> list[BlindSpot]:
        tracepoint, spots = self._tracepoint, []
        has_grown = self._missed_descriptors or self._missed_bytes >= _NOTABLE_BYTES
        if tracepoint.problem:
            # Its wish to watch is what tells a rise from a few descriptors that were opened once.
            is_rising = has_grown and self.is_watching
            cause = resources.RESOURCES_GREW_UNWATCHED if is_rising else resources.SYSTEM_CALLS_UNWATCHED
            spots.append(cause(reason=tracepoint.problem))
        if count := self._missed_descriptors:
            subject = "descriptor is" if count == 1 else "descriptors are"
            spots.append(resources.DESCRIPTORS_UNEXPLAINED(count=count, descriptors_are=subject))
        if self._missed_bytes >= _NOTABLE_BYTES:
            spots.append(resources.MAPPINGS_UNEXPLAINED(size=format_bytes(self._missed_bytes)))
        if tracepoint.largest_weight > 1:
            spots.append(resources.SYSTEM_CALLS_SAMPLED(share=1 / tracepoint.largest_weight))
        if dropped := self._recorder.system_calls.dropped:
            spots.append(resources.SYSTEM_CALLS_DROPPED(count=dropped))
        return spots
