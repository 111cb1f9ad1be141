"""Turns what a live run sees, tick by tick, into ranked sites, findings and the account of growth."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from tracer.analysis.account import Gauges, Measured
from tracer.analysis.claims import Witnesses
from tracer.analysis.columns import widened
from tracer.analysis.conclusion import Conclusion, conclude, with_account
from tracer.analysis.culprits import may_account_for_growth
from tracer.analysis.findings import Grouper, Names, suspicion, without
from tracer.analysis.forecast import forecasts
from tracer.analysis.hoards import borne_out
from tracer.analysis.lazy import Lazy
from tracer.analysis.ledger import SiteLedger
from tracer.analysis.placement import Placement, place_growth
from tracer.analysis.promises import SAMPLES_NEEDED
from tracer.analysis.scans import Scans
from tracer.analysis.teardown import Teardown, Verdicts
from tracer.analysis.tick import Opened, Tick
from tracer.engine.recording.totals import Totals, corrected
from tracer.growth import GROWING, SHORTEST_SPAN, Indices, hidden_rates, is_time_to_judge, no_judgement
from tracer.model import ON_HEAP, UNPLACED, Finding, Growth, Heap, Reachability, Series, Site, Stack
from tracer.series import Floats

_NOTHING: Mapping[int, Any] = MappingProxyType({})
# To conclude takes about a tenth of this for each site in a finding, so with very many it is done less often.
_SECONDS_A_MEMBER = 2e-4
_WARM_UP = 2.0  # seconds after the first leaking site appeared, in which start-up code may still have run


class Analyzer:
    def __init__(self) -> None:
        self.scans = Scans()  # its user adds to them
        self.rising = 0  # how many series have ever been seen to grow; a change calls for scans
        self._ledger, self._gauges = SiteLedger(), Gauges()
        self._grouper, self._names, self._teardown = Grouper(), Names(), Teardown()
        self._judged = no_judgement(0)
        self._block_rates: Floats = np.zeros(0)
        self._measured: Measured | None = None
        self._judged_at = self._concluding_at = -np.inf
        self._verdicts = Verdicts((), ())
        self._has_risen, self._process_has_risen = np.zeros(0, bool), False

    def update(
        self,
        seconds: float,
        totals: Totals,
        stacks: Sequence[Stack],
        reachability: Mapping[int, Reachability] = _NOTHING,
        shown: Callable[[Stack], bool] | None = None,
        refers_to: Opened = _NOTHING,
        *,
        placement: Placement | None = None,
        scan_is_near: bool = False,
        makers: Mapping[int, Sequence[int]] = _NOTHING,
        is_last: bool = False,
        has_exited: bool = False,
    ) -> Verdicts:
        """`reachability` is from the last scan, and `placement` from the last reading of memory.

        `makers` has, for some usable sizes, the ids of all the sites that make such blocks.
        """
        ledger = self._ledger
        now = ledger.add(seconds, totals, stacks, shown)
        if placement and not has_exited:
            self._gauges.add(ledger.seconds, placement.now)
        if seconds < self._concluding_at and not is_last:
            return self._verdicts
        self._judge(now, is_last)  # by the samples alone, whose noise is known
        now = corrected(now)
        tick = Tick(
            ledger.ids, ledger.stacks, now, self._judged, self._block_rates, reachability, dict(refers_to)
        )
        conclusion = self._conclude(tick, stacks, scan_is_near, makers)

        findings: Sequence[Finding] = conclusion.findings
        growth = placement and self._growth(placement, now, conclusion)
        if shown:
            findings, growth = without(findings, growth, lambda site: shown(site.stack), keep_siteless=False)
        findings = self._names.keep(findings)
        sites = self._ranked(tick, conclusion, shown)
        expected = forecasts(placement.now, self._measured, findings) if placement else ()
        self._verdicts = Verdicts(sites, findings, conclusion.heap, growth, expected)
        self._concluding_at = seconds + _SECONDS_A_MEMBER * len(conclusion.members)
        self._teardown.note(seconds, self._verdicts)
        return self._teardown.restore(self._verdicts) if has_exited else self._verdicts

    def history(self, site_id: int) -> Series:
        """Live bytes over time; for descriptors, their number. For any thread."""
        return self._ledger.history(site_id)

    def smallest_leak(self, weight: float, size: float) -> float | None:
        """Bytes a second from which a steady leak would have had its verdict by now, wherever it is.

        It needs enough samples, of which the heaviest stand for `weight` blocks of `size` bytes. It must also
        stand out from whatever site or owner it is part of. None while the run is too short for any verdict,
        or while the process grows and nothing says why.
        """
        seconds, kept = self._ledger.seconds, self.scans.kept
        if seconds < SHORTEST_SPAN or self._grows_with_no_finding():
            return None
        # Where scans speak for the heap, its sites' noise is no obstacle.
        kinds = ("mmap",) if len(kept) > 1 else ("mmap", *ON_HEAP)
        is_counted = np.isin(self._ledger.kinds[: len(self._block_rates)], kinds)
        sites = self._judged.only((self._judged.verdict != GROWING) & is_counted)
        owners = [
            (owner.bytes_per_second or 0, owner.rate_error, owner.evidence.falls)
            for owner in (kept[-1].owners if kept else ())
            if owner.evidence and owner.verdict != "growing" and owner.path != UNPLACED
        ]
        of_sites = np.column_stack([sites.rate, sites.error, sites.falls])
        rates, errors, falls = np.vstack([of_sites, np.array(owners, float).reshape(-1, 3)]).T
        hidden = float(hidden_rates(rates, errors, falls > 0).max(initial=0))
        return max(SAMPLES_NEEDED * weight * size / seconds, hidden)

    def _grows_with_no_finding(self) -> bool:
        growth = self._verdicts.growth
        if self._verdicts.findings or not growth or growth.verdict != "growing":
            return False
        return 2 * (growth.unexplained_bytes_per_second or 0) >= (growth.bytes_per_second or 0)

    def _judge(self, now: Totals, at_once: bool) -> None:
        seconds, count = self._ledger.seconds, len(now.exact)
        if not at_once and not is_time_to_judge(seconds, seconds - self._judged_at):
            judged = no_judgement(count)
            judged.put(np.arange(len(self._block_rates)), self._judged)
            self._judged, self._block_rates = judged, widened(self._block_rates, count)
            return
        self._judged, self._block_rates = self._ledger.judge(now)
        self._measured, self._judged_at = self._gauges.measure(self.scans.kept), seconds
        self._has_risen = widened(self._has_risen, count) | (self._judged.verdict == GROWING)
        self._process_has_risen |= bool(self._measured and self._measured.verdict == "growing")
        self.rising = int(self._has_risen.sum()) + self._process_has_risen

    def _conclude(
        self, tick: Tick, stacks: Sequence[Stack], scan_is_near: bool, makers: Mapping[int, Sequence[int]]
    ) -> Conclusion:
        ledger, kept = self._ledger, self.scans.kept
        growing = np.flatnonzero(tick.judged.verdict == GROWING)
        sites = tick.sites(growing)
        heap = borne_out(kept[-1], sites) if kept else None
        others = np.setdiff1d(self._involved(tick, heap), growing)
        sites += tick.sites(others[~tick.now.frees_missed[others]])

        def by_code(some: Sequence[Site]) -> list[list[Site]]:
            if not some:
                return []
            # Start-up code would make the event loop look like a minor branch.
            ids = [site.id for site in some]
            first_seen = float(ledger.first_seen[ledger.columns_of(ids)].min(initial=ledger.seconds))
            since = min(first_seen + _WARM_UP, ledger.seconds / 2)
            active = np.union1d(np.flatnonzero(ledger.last_active >= since), ids)
            return self._grouper.by_code(
                some, Lazy(len(active), lambda part: [stacks[n] for n in active[part]])
            )

        making = {size: [Site(site, stacks[site], 0, 0) for site in ids] for size, ids in makers.items()}
        witnesses = Witnesses(0, ledger.seconds, sites, ledger.history, by_code, heap, scan_is_near, making)
        return conclude(witnesses, self._measured)

    def _involved(self, tick: Tick, heap: Heap | None) -> Indices:
        """The columns that may be in a finding though they do not grow by themselves."""
        grows = bool(self._measured and self._measured.verdict == "growing")
        owners = heap.owners if heap else ()
        paths = {
            each.path
            for each in owners
            if each.verdict == "growing" or (grows and may_account_for_growth(each))
        }
        ids = [
            site
            for site, found in tick.reachability.items()
            if found.lost_blocks or (paths and any(path in paths for path, _ in found.owners))
        ]
        columns = self._ledger.columns_of(ids)
        if (grows or (self._measured and self._measured.is_large)) and len(tick.ids):
            largest = np.argmax(np.where(tick.judged.verdict == GROWING, 0, tick.now.live_bytes))
            columns = np.append(columns, largest)
        return columns

    def _ranked(
        self, tick: Tick, conclusion: Conclusion, shown: Callable[[Stack], bool] | None
    ) -> Sequence[Site]:
        """The sites of the findings, and then the others by size. Those are built only if they are read."""
        ledger, live = self._ledger, tick.now
        members = conclusion.members
        first = sorted((each for each in members.values() if not shown or shown(each.stack)), key=suspicion)
        listed = ledger.is_shown & (live.live_blocks > 0)
        listed[ledger.columns_of(list(members))] = False
        rest = np.flatnonzero(listed)
        rest = rest[np.argsort(-live.live_bytes[rest], kind="stable")]

        def build(part: slice) -> list[Site]:
            columns = rest[max(part.start - len(first), 0) : max(part.stop - len(first), 0)]
            return [*first[part], *map(conclusion.settled, tick.sites(columns))]

        return Lazy(len(first) + len(rest), build)

    def _growth(self, placement: Placement, now: Totals, conclusion: Conclusion) -> Growth:
        kinds, held = self._ledger.kinds, np.maximum(now.live_bytes, 0) * self._ledger.is_shown
        allocated, mapped = round(held[kinds != "mmap"].sum()), round(held[kinds == "mmap"].sum())
        is_explained = any(not each.sites and not each.is_unexplained for each in conclusion.findings)
        objects, free = round(held[kinds == "object"].sum()), conclusion.heap and conclusion.heap.free_bytes
        # The meter reads only glibc's totals. What scans saw beyond is jemalloc's, which has no trim.
        sizes = [
            each.live_bytes + (each.free_bytes or 0) + (each.overhead_bytes or 0) for each in self.scans.kept
        ]
        scanned = sizes[-1] - sizes[0] - placement.python_growth if sizes else 0
        if scanned > 2 * max(placement.heap_growth, 0):
            placement, free = placement._replace(heap_growth=scanned), 0
        growth = place_growth(placement, allocated, mapped, is_explained, objects, free or 0)
        return with_account(growth, conclusion, self._measured)
