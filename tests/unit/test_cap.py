"""The budget holds over any minute, whatever it costs to pass the gate."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tracer.engine.budget import QUIET_ALLOWANCE, Budget
from tracer.engine.gate.presence import Presence
from tracer.engine.handover import NO_HOLDER, NOT_IN_USE, Handover
from tracer.engine.recording.totals import NO_BLOCKS, Blocks

STEP = 0.2


class Simulated:
    """A target whose gate, while it is in, adds `passing` of its time and takes every sample that it can."""

    def __init__(self, busy, passing, percent=2, billed=1):
        """Only the `billed` share of its passing is taken to be likely."""
        self.billed = billed
        self.busy, self.passing, self.now, self.used = busy, passing, 0.0, 0.0
        self.budget = Budget(self, percent, lambda: self.now)
        self.presence, self.added = Presence(self.budget.cap), []

    def cpu_seconds(self):
        return self.used

    def run(self, seconds, is_wanted=False):
        budget, presence = self.budget, self.presence
        for _ in range(round(seconds / STEP)):
            passing = self.busy * self.passing * STEP * presence.is_in
            samples = min(max(budget.sampling.credit, 0), 2 * budget.sampling.rate * STEP) * presence.is_in
            budget.bill_passing(self.billed * passing, (1 - self.billed) * passing)
            budget.sampling.spend(samples)
            self.added.append(passing + samples)
            self.now, self.used = self.now + STEP, self.used + self.busy * STEP + passing + samples
            with budget.settling(is_hurried=is_wanted and presence.is_dear):
                pass
            if presence.must_leave(is_wanted):
                presence.leave()
            elif presence.may_come_back(is_wanted):
                presence.come_back()

    def dearest_minute(self):
        return np.convolve(self.added, np.ones(round(60 / STEP))).max()


@settings(max_examples=12, deadline=None)
@given(st.sampled_from([0.03, 0.2, 1, 8]), st.floats(0, 0.4), st.booleans(), st.sampled_from([0.5, 1]))
def test_no_minute_costs_more_than_the_budget(busy, passing, is_wanted, billed):
    target = Simulated(busy, passing, billed=billed)
    target.run(130, is_wanted)
    assert 0 < target.dearest_minute() <= 60 * max(0.02 * busy, QUIET_ALLOWANCE)


@pytest.mark.parametrize(("busy", "passing"), [(1, 0.013), (0.01, 0.1)])
def test_a_gate_that_can_be_afforded_never_leaves(busy, passing):
    target = Simulated(busy, passing)
    target.run(200)
    assert target.presence.share_in == 1


def test_the_cap_holds_though_passing_costs_twice_what_is_likely():
    target = Simulated(1, 0.026, billed=0.5)
    target.run(130, is_wanted=True)
    assert target.dearest_minute() <= 60 * 0.02


def test_a_short_burst_does_not_drive_it_out():
    target = Simulated(0.01, 0.04)
    target.run(100)
    target.busy = 1
    target.run(0.4)
    target.busy = 0.01
    target.run(100)
    assert target.presence.share_in == 1


@pytest.mark.parametrize("burst_seconds", [2, 5, 10])
def test_nor_do_the_bursts_of_a_daemon_that_can_afford_it(burst_seconds):
    target = Simulated(0.01, 0.013)
    for _ in range(4):
        target.busy = 1
        target.run(burst_seconds)
        target.busy = 0.01
        target.run(45)
    assert target.presence.share_in == 1


def test_a_stay_that_nothing_asks_for_does_not_use_up_the_cap_with_its_samples():
    target = Simulated(1, 0.02)
    for _ in range(30):
        target.busy = 1
        target.run(0.2)
        target.busy = 0.0001
        target.run(1.8)
    assert target.dearest_minute() <= 0.8 * 60 * QUIET_ALLOWANCE


def test_it_saves_up_for_when_it_is_wanted():
    target = Simulated(1, 0.2)
    target.run(18)
    assert not target.presence.is_in
    target.run(STEP, is_wanted=True)
    target.run(0.8, is_wanted=True)
    assert target.presence.is_in


def test_the_budget_that_it_asks_for_keeps_it_in():
    target = Simulated(1, 0.2)
    target.run(10)
    generous = Simulated(1, 0.2, target.presence.percent_to_stay)
    generous.run(200)
    assert target.presence.share_in < 0.2 and generous.presence.share_in == 1


def test_at_the_cap_only_scans_are_paid():
    target = Simulated(0.1, 0)
    budget = target.budget
    budget.bill_passing(1)
    for account in (budget.scans, budget.patching):
        account.spend(account.credit + 0.0001)
    target.run(10)
    assert budget.cap.left < 0 and budget.scans.in_credit and not budget.patching.in_credit


def blocks(*addresses, age=100.0):
    ones = np.ones(len(addresses), np.uint64)
    return Blocks(np.array(addresses, np.uint64), ones, ones, np.zeros(len(ones), np.int64), ones * age)


def test_scans_take_over_only_the_samples_of_findings_and_drop_those_that_change_hands(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 1000.0)
    handover, growing, steady = Handover(lambda: NO_BLOCKS), 7, 8

    def scan(addresses, holders):
        return handover.note_scan(blocks(*addresses), np.array(holders), began=990)

    scan([1, 2, 3, 4, 5, 6], [NO_HOLDER, growing, growing, growing, steady, NO_HOLDER])
    handover.suspect([growing])
    # 6 is a newer block at the address of one that was scanned, and 9 was never scanned.
    handover.take(lambda: blocks(1, 2, 3, 4, 5, 9).joined(blocks(6, age=1.0)))
    assert handover.blocks().address.tolist() == [1, 2, 3, 4]
    assert scan([1, 2, 3, 4], [NO_HOLDER, growing, NO_HOLDER, NOT_IN_USE]).weight.tolist() == [1, 1, 0, 0]
    assert handover.blocks().address.tolist() == [1, 2]
    handover.suspect([])
    assert handover.blocks().address.tolist() == [1]
