"""The gate engine: samples inside the target, so that only a few calls pay for a trap."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import struct
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tracer.blind_spots import BlindSpot
from tracer.blind_spots import gate as causes
from tracer.engine import layout
from tracer.engine.base import ALLOCATOR_PROGRAMS, STEER_SECONDS, Engine, EngineStopped
from tracer.engine.budget import QUIET_ALLOWANCE
from tracer.engine.gate.audit import Audit
from tracer.engine.gate.buckets import Buckets, Observation
from tracer.engine.gate.children import detach_children
from tracer.engine.gate.detach import TOKEN_AT, NotDetached, detach_gate
from tracer.engine.gate.hunt import Allocated, Hunt
from tracer.engine.gate.objects import ObjectWindows
from tracer.engine.gate.overlaps import Overlaps
from tracer.engine.gate.patcher import Patcher
from tracer.engine.gate.policy import Allowance, orders_for
from tracer.engine.gate.presence import Presence
from tracer.engine.guard import Cleanup, Probe
from tracer.engine.image import gate_image
from tracer.engine.prices import GatePrices
from tracer.engine.recording.recorder import Capacity
from tracer.engine.recording.shared import Counts
from tracer.engine.recording.totals import Quarry, Thinning, Totals
from tracer.engine.room import Needs
from tracer.errors import EngineUnavailable, TargetGone
from tracer.model import ON_HEAP, Cost
from tracer.target.maps import GATE_BYTES

_log = logging.getLogger(__name__)

# A watchful gate looks at every allocation, to notice blocks that were freed behind its back. That is dear,
# so it lasts a second for each missed free, up to the first figure, and the second after a library is loaded.
_WATCHFUL_SECONDS, _WATCHFUL_AFTER_LOAD_SECONDS = 30, 1
_LATE_SECONDS = 4  # after a steer was due; a busy host does not delay it so long
_LEARNING_STEER_SECONDS = 0.35  # new buckets record every call until they are steered, so that comes sooner
_SCOUTS_SHARE = 0.2  # of the allowance
# Of each busy core. That is tens of thousands a second, and a larger budget needs no more.
_MOST_FOR_SCOUTS = 0.003
_MOST_SURPLUS = 0.005  # seconds of savings that one steer may give away: some hundred samples
# The gate counts its credit in samples. It always gets a few, for rare calls, and a third of the savings, for
# a burst before the next steer. Beyond that it halves its sampling with each step of debt, which is a quarter
# of that credit, so the debt stays within about the savings.
_LEAST_CREDIT, _SAVINGS_IN_CREDIT, _DEBT_STEPS_IN_CREDIT = 16, 1 / 3, 4
_MOST_CREDIT = 1 << 30  # the gate has 32 bits for it
_RETRY_SECONDS = 5.0  # after the slots could not be restored
# Into a split, or a stay that cannot last. The later scans come at twice that, and so on. A split can use up
# the cap in half a second, and samples that no scan has seen by then are of no use.
_FIRST_SCAN_SECONDS = 0.3
_MOST_SECONDS_BEFORE_A_SPLIT = 1.2  # two such scans have then seen the plain samples
# Wishes come to this share of the earnings when there are no savings, and to no less than the second in debt.
# They reach all of it well before the account is full.
_THRIFT_WITHOUT_SAVINGS, _MOST_THRIFT, _THRIFT_SLOPE = 0.7, 0.3, 0.5

_SPLIT_AT = layout.offset_of(layout.GATE_STATE, "split")


class GateEngine(Engine):
    name = "gate"
    capacity = Capacity(blocks=1 << 18, stacks=1 << 17, may_share=True)
    needs = Needs(own_bytes=90 << 20, address_bytes=GATE_BYTES)
    unused_programs = ALLOCATOR_PROGRAMS

    def start(self) -> None:
        self._buckets, self._overlaps = Buckets(), Overlaps(self.recorder)
        self._gate_prices, self._heaviest_sample = GatePrices(), (1, 0)
        self._epoch = self._missed_frees = self._overflows = self._visits = 0
        self._watchful_until = self._unsteered_seconds = 0.0
        self._superseded = self._something_grows = False
        self._hunt = Hunt(self.budget, self.recorder.stacks)
        self._presence, self._new_samples_at = Presence(self.budget.cap), time.monotonic()
        self._restore_at = math.inf  # when to try taking the gate out of the slots
        self._restored_slots = 0
        self._objects: ObjectWindows | None = None
        self._sampled = 0, 0  # hits and visits
        self._patcher = patcher = Patcher(self.process, self.modules, self.exports)
        helpers = self._undo.enter_context(contextlib.ExitStack())  # they stay until the gate is off
        self._undo.callback(self._detach)
        self._tables = patcher.map_tables()
        self._room.tables = self._tables.mapping.start
        self._state = patcher.gate.start + layout.GATE_STATE_OFFSET
        self._reset()

        path, offsets = self.process.mapped_file(patcher.gate), gate_image().offsets
        probes = [
            Probe(f"gate_{event}", path, offsets[f"probe_{event}"]) for event in ("released", "allocated")
        ]
        untimed = offsets["past_probes"]  # the code before this has the traps, which are timed instead
        profiled = patcher.gate.start + untimed, layout.GATE_CODE_BYTES - untimed
        cleanup = Cleanup(
            "gate", self.process.memory_descriptor, self._state, self.recorder.token, self._tables.path
        )
        self._guard = self.recorder.probe_gate(probes, profiled, cleanup)
        helpers.callback(self._guard.close)
        self._audit = Audit(self.process, self.modules, self.recorder.spot_check, self.budget.spot_checks)
        helpers.callback(self._audit.close)
        patcher.patch()
        self.pause_seconds = patcher.pause_seconds
        self._renew_credit()

    def _detach(self) -> None:
        if tables := self._patcher.tables:
            tables.close()
        if self._superseded:
            return
        try:
            detached = detach_gate(self._patcher.subject)
            detached = detached._replace(slots=detached.slots or self._restored_slots)
            self.notices.append(f"detached: {detached}")
        except TargetGone:
            pass  # its children may live on, as when a daemon forks into the background
        except NotDetached as error:
            self.notices.append(f"warning: {error} {error.remedy}")
        if tables:
            self.notices += detach_children(self.process.identity, [tables.mapping])

    def _read_state(self) -> Any:
        data = self.process.read(self._state, layout.GATE_STATE.itemsize)
        if len(data) < layout.GATE_STATE.itemsize:
            raise EngineStopped("The target has unmapped the gate.")
        return np.frombuffer(data, layout.GATE_STATE)[0]

    def _reset(self) -> None:
        """Clear what an earlier run left. The gate stays off."""
        state = np.zeros(1, layout.GATE_STATE)
        state["control"]["token"], state["random"] = self.recorder.token, int.from_bytes(os.urandom(8), "big")
        self.process.write(self._state, state.tobytes())

    def _renew_credit(self, expected: float = 0) -> None:
        """`expected` is how many samples the wishes come to before the next renewal."""
        self._epoch += 1
        watchful = self._audit.wants_watchful_gate or time.monotonic() < self._watchful_until
        saved = max(self.budget.sampling.credit / self._probe_prices.sample_seconds, 0)
        mode = layout.GATE_WATCHFUL if watchful else layout.GATE_ON
        # Debt is paid off through the wishes: carried into the gate, it would thin rare calls too.
        least = _LEAST_CREDIT if self.budget.cap.left > 0 else 1
        for_a_burst = saved * _SAVINGS_IN_CREDIT
        credit = int(least + expected + for_a_burst)
        debt_step = int((_LEAST_CREDIT + for_a_burst) / _DEBT_STEPS_IN_CREDIT)
        credit, debt_step = min(credit, _MOST_CREDIT), min(debt_step, _MOST_CREDIT)
        # The mode comes last, so that a gate is never on without its token.
        order = struct.pack("<IIiI", self.recorder.token, self._epoch, credit, debt_step)
        self.process.write(self._state + TOKEN_AT, order)
        self.process.write(self._state, struct.pack("<I", mode))

    def _follow_modules(self, changed: bool) -> None:
        if changed:  # until its slots are patched, a new library frees unseen
            self._watchful_until = max(self._watchful_until, time.monotonic() + _WATCHFUL_AFTER_LOAD_SECONDS)
            self._patcher.note_new_modules()
        if self._patcher.wants_repatch:
            account = self.budget.patching
            self.budget.bill_stop(account, self._patcher.repatch(may_stop=account.in_credit))
        if self._objects_wanted and self._presence.is_in:
            self._objects = self._objects or ObjectWindows(
                self.process, self.budget, self._patcher.gate.start, self._sampling_seconds
            )
            self._objects.step(self.recorder.interpreter, self._patcher.loader_state)

    def _sampling_seconds(self) -> float:
        """What samples and scouts have cost the target since this was last asked."""
        hits, visits = self.recorder.counts().hits, int(self._read_state()["visits"])
        (hits_before, visits_before), self._sampled = self._sampled, (hits, visits)
        probing = (hits - hits_before) * self._probe_prices.hit_seconds
        return probing + (visits - visits_before) * self._gate_prices.visit_seconds

    def is_urgent(self) -> bool:
        if not self._presence.is_in:
            return False
        if self._gate_prices.unbilled(self.recorder.ticks_in_gate()) > max(self.budget.cap.left / 2, 0):
            return True
        waited = time.monotonic() - self.budget.settled_at
        if self._buckets.is_learning and waited > _LEARNING_STEER_SECONDS:
            return True
        if 0 < self._seconds_until_a_split() <= waited:
            return True
        return bool(self._read_state()["control"]["credit"] < 0 < self.budget.sampling.credit)

    def steer(self) -> None:
        state = self._read_state()
        if state["control"]["token"] != self.recorder.token:
            self._superseded = True
            raise EngineStopped("Another leaktop has taken over the gate.")
        if self._guard.gave_up():
            raise EngineStopped("The helper that held the probes was killed.")
        self._overflows = int(state["set_overflows"])
        if self._presence.is_in:
            self._steer_samples(state)
        else:
            self._stay_out(state)

    def _steer_samples(self, state: Any) -> None:
        tables, recorded = self._tables.read(), self.recorder.counts()
        calls = self._buckets.new_calls(tables["counters"])
        elapsed = self._settle_up(state, calls, recorded)
        seen = self._buckets.observe(elapsed, tables, self.recorder)
        if self._presence.must_leave(is_wanted=self._something_grows or self._hunt.quarry is not None):
            self._leave(seen, int(state["split"]["calls_left"]))
            return
        hunted = self._hunt.hunted(seen)
        orders = orders_for(seen, self._allowance(), self.recorder.fill(), hunted)
        self._order_splits(seen, int(state["split"]["calls_left"]))
        self._heaviest_sample = orders.heaviest_sample
        self._tables.write("wishes", orders.wishes.tobytes())
        self._look_for_bypasses(calls / elapsed, recorded.missed_frees)
        self._renew_credit(orders.samples_per_second * self.steer_seconds)
        due = layout.offset_of(layout.COUNTER, "due")
        counts = tables["counters"]["calls"]
        overdue = np.union1d(orders.overdue, seen.buckets[hunted & self._hunt.is_splitting])
        for bucket in overdue.tolist():
            self._tables.write("counters", counts[bucket].tobytes(), bucket * layout.COUNTER.itemsize + due)

    def _leave(self, seen: Observation, calls_left: int) -> None:
        """The gate holds no sample by the time that a free can go past it."""
        _log.info("the gate leaves, after %s", self.budget.cap.minute)
        self.process.write(self._state, struct.pack("<I", layout.GATE_OFF))
        self.totals()  # for the hunt
        self._hunt.end_round(seen, calls_left, is_cut_short=True)
        self._withdraw_split()
        self.handover.take(self.recorder.give_up_samples)
        self._overlaps.forget()
        self._objects = None
        self._presence.leave()
        self._gate_prices.start_afresh()
        self._audit.close()  # it would take every call for a bypass
        self._restore_slots()

    def _restore_slots(self) -> None:
        try:
            slots, pause = self._patcher.take_out()
        except NotDetached as error:
            _log.warning("the gate is off, but cannot leave: %s", error)
            self._restore_at = time.monotonic() + _RETRY_SECONDS
        else:
            self._restore_at, self._restored_slots = math.inf, slots or self._restored_slots
            self.budget.bill_stop(self.budget.patching, pause)
        self.recorder.publish_modules()  # it has looked for new ones

    def _stay_out(self, state: Any) -> None:
        recorded = self.recorder.counts()
        self._settle_up(state, 0, recorded)  # the program may have copied a pointer to the gate
        if recorded.live_samples:
            self.recorder.give_up_samples()
        if self._restore_at < math.inf:
            if time.monotonic() >= self._restore_at:
                self._restore_slots()
        elif self._presence.may_come_back(is_wanted=self._hunt.quarry is not None):
            self._come_back()

    def _come_back(self) -> None:
        """With empty tables, as at an attach."""
        try:
            self.budget.bill_stop(self.budget.patching, self._patcher.put_back())
        except EngineUnavailable as error:
            _log.info("the gate cannot come back yet: %s", error)
            self._restore_at = time.monotonic() + _RETRY_SECONDS
            return
        _log.info("the gate is back")
        self._tables.clear()
        self._buckets, self._new_samples_at = Buckets(), time.monotonic()
        self._buckets.is_learning = True
        self._presence.come_back()
        self._gate_prices.start_afresh()
        self._renew_credit()

    def awaits_a_scan(self, last_began_at: float) -> bool:
        waited, scanned = time.monotonic() - self._new_samples_at, last_began_at - self._new_samples_at
        return waited >= max(_FIRST_SCAN_SECONDS, 2 * scanned) and self._presence.is_dear

    def cost(self) -> Cost | None:
        cost, presence = self.budget.cost(), self._presence
        if not cost or not presence.departures:
            return cost
        return cost._replace(seen_share=presence.share_in, percent_to_see_all=presence.percent_to_stay)

    def _withdraw_split(self) -> None:
        self.process.write(self._state + _SPLIT_AT, bytes(layout.SPLIT_ORDER.itemsize))

    def _seconds_until_a_split(self) -> float:
        """From the last steer. Plain samples find most leaks, and a split would halve a short stay."""
        if not self._hunt.quarry or not self._presence.is_dear:
            return 0
        patience = min(self._hunt.seconds_to_meet + _FIRST_SCAN_SECONDS, _MOST_SECONDS_BEFORE_A_SPLIT)
        return max(patience - self._presence.seconds, 0)

    def _order_splits(self, seen: Observation, calls_left: int) -> None:
        if self._hunt.end_round(seen, calls_left):
            self._withdraw_split()
        elif not self._seconds_until_a_split() and (order := self._hunt.begin_round(seen)):
            self.process.write(self._state + _SPLIT_AT, order)
            self._audit.hurry()
            self._new_samples_at = time.monotonic()

    def needs_early_warning(self) -> bool:
        return self._presence.is_dear or self._presence.departures > 0

    def hunt(self, quarry: Quarry | None, something_grows: bool) -> None:
        self._hunt.quarry, self._something_grows = quarry, something_grows

    def makers(self) -> Mapping[int, Sequence[int]]:
        return self._hunt.makers

    def _settle_up(self, state: Any, calls: int, recorded: Counts) -> float:
        """Bills the budget for the time since the last steer, and gives that time."""
        visits, self._visits = int(state["visits"]) - self._visits, int(state["visits"])
        is_hurried = self._presence.is_dear and self._hunt.quarry is not None
        with self.budget.settling(is_hurried) as period:
            passing, visiting, doubt = self._gate_prices.costs(period, recorded, calls, visits)
            self.budget.bill_passing(passing, doubt)
            self.budget.sampling.spend(visiting + self._probe_prices.cost(period, recorded))
        if period.seconds > self.steer_seconds + _LATE_SECONDS:
            self._unsteered_seconds += period.seconds
        return period.seconds

    def _allowance(self) -> Allowance:
        account, sample_seconds = self.budget.sampling, self._probe_prices.sample_seconds
        # Spend less than is earned while the credit is low, so that bursts find some.
        savings = account.credit / account.most_credit
        thrift = min(max(_THRIFT_WITHOUT_SAVINGS + _THRIFT_SLOPE * savings, _MOST_THRIFT), 1)
        # A quiet target's savings buy exact counts for a while.
        surplus = min(account.credit - account.most_credit / 2, _MOST_SURPLUS) / self.steer_seconds
        cost = self.budget.cost()
        for_scouts = min(account.rate * _SCOUTS_SHARE, _MOST_FOR_SCOUTS * max(cost.target if cost else 0, 1))
        return Allowance(
            max(thrift * account.rate * (1 - _SCOUTS_SHARE), surplus) / sample_seconds,
            thrift * QUIET_ALLOWANCE / 2 / sample_seconds,
            thrift * for_scouts / self._gate_prices.visit_seconds,
        )

    def _look_for_bypasses(self, call_rate: float, missed: int) -> None:
        if missed > self._missed_frees:
            self._missed_frees = missed
            # A few may be a new library's, from before its slots were patched.
            self._watchful_until = time.monotonic() + min(missed, _WATCHFUL_SECONDS)
        allocator, innocent = self._patcher.hooks.allocator, self._patcher.innocent_callers()
        # A watchful gate costs several times as much, and would use up a short stay.
        may_begin, may_last = not self._presence.is_dear, self.steer_seconds <= STEER_SECONDS
        calls = self._audit.step(allocator, innocent, call_rate, may_begin, may_last)
        self.budget.spot_checks.spend(calls * self._probe_prices.trap_seconds)

    def totals(self) -> Totals:
        thinning = Thinning(self._buckets.thinned | self._hunt.parts, self._buckets.gaps)
        totals = self._overlaps.without_stale(self.recorder.totals(thinning))
        self._hunt.allocated = Allocated(totals.allocated_blocks, self.recorder.allocated_bytes)
        if self._presence.departures:
            totals.exact[self._of_kinds(totals, ON_HEAP)] = False
        if self._objects and self._objects.has_gaps:
            of_objects = self._of_kinds(totals, ("object",))
            totals.exact[of_objects] = False
            totals.unsampled_bytes[of_objects] = 0  # the gate counts their calls only during windows
        return self.handover.added_to(totals)

    def _of_kinds(self, totals: Totals, kinds: Collection[str]) -> list[bool]:
        return [stack.kind in kinds for stack in self.recorder.stacks[: len(totals.exact)]]

    def heaviest_sample(self) -> tuple[int, int]:
        return self._heaviest_sample

    def blind_spots(self) -> list[BlindSpot]:
        spots = super().blind_spots() + self._patcher.blind_spots() + self._overlaps.blind_spots
        spots += self._audit.blind_spots() + (self._objects.blind_spots() if self._objects else [])
        if self._overflows:
            spots.append(causes.GATE_SET_FULL(count=self._overflows))
        if self._unsteered_seconds:
            spots.append(causes.LEAKTOP_SUSPENDED(seconds=self._unsteered_seconds))
        return spots
