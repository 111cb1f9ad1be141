"""How the target's CPU time is shared among all that costs it some."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracer.engine.budget import PLANNED_SHARE, QUIET_ALLOWANCE, Budget

ACCOUNTS = ("sampling", "system_calls", "patching", "scans", "spot_checks")
PLANNED = 0.02 * PLANNED_SHARE
STOPS = ("patching", "scans")


class Simulated:
    """A target that works for `busy` seconds a second, and its budget."""

    def __init__(self, busy, percent=2):
        self.busy, self.now, self.used = busy, 0.0, 0.0
        self.budget = Budget(self, percent, lambda: self.now)

    def cpu_seconds(self):
        return self.used

    def run(self, seconds, greedy=(), passing=0.0):
        """Greedy accounts spend all their credit. Gives what each of them spent a second."""
        spent = dict.fromkeys(greedy, 0.0)
        for _ in range(seconds):
            for name in greedy:
                account = getattr(self.budget, name)
                amount = max(account.credit, 0)
                account.spend(amount)
                spent[name] += amount / seconds
                self.used += 0 if name in STOPS else amount
            self.budget.bill_passing(passing)
            self.now, self.used = self.now + 1, self.used + self.busy + passing
            self.budget.settle()
        return spent


@given(st.sampled_from([0, 0.3, 1, 8]), st.sets(st.sampled_from(ACCOUNTS), min_size=1))
def test_together_the_accounts_spend_no_more_than_is_earned(busy, greedy):
    target = Simulated(busy)
    target.run(120, greedy)
    earned = max(busy * 0.02, QUIET_ALLOWANCE)
    spent = sum(target.run(60, greedy).values())
    assert 0 < spent <= earned * 1.001
    assert target.budget.cost()[:3] == pytest.approx((spent, busy, 2), rel=0.01, abs=1e-9)


@pytest.mark.parametrize("name", ["sampling", "system_calls"])
def test_what_the_others_leave_goes_to_the_one_that_wants_it(name):
    target = Simulated(1)
    target.run(60, [name])
    assert target.run(60, [name])[name] == pytest.approx(PLANNED, rel=0.01)
    assert getattr(target.budget, name).rate == pytest.approx(PLANNED, rel=0.01)


def test_no_account_can_starve_another():
    target = Simulated(1)
    target.run(60, ACCOUNTS)
    shares = {name: PLANNED * getattr(target.budget, name).share for name in ACCOUNTS}
    assert target.run(60, ACCOUNTS) == pytest.approx(shares, rel=0.01)


def test_passing_the_gate_comes_off_the_earnings():
    target = Simulated(1)
    target.run(60, ["sampling"], passing=0.008)
    assert target.run(60, ["sampling"], passing=0.008)["sampling"] == pytest.approx(PLANNED - 0.008, rel=0.01)


@pytest.mark.parametrize(("busy", "seconds_in_debt"), [(0, 11), (1, 7), (4, 8)])
def test_a_long_stop_is_paid_off_before_the_next(busy, seconds_in_debt):
    target = Simulated(busy)
    target.run(60)
    budget, waited = target.budget, 0
    budget.bill_stop(budget.scans, 0.1)
    while not budget.scans.in_credit:
        target.run(1)
        waited += 1
    assert waited == seconds_in_debt


def test_savings_shrink_when_the_target_grows_quiet():
    target = Simulated(8)
    target.run(60)
    assert target.budget.sampling.credit > 0.5
    target.busy = 0
    target.run(60)
    assert target.budget.sampling.credit == pytest.approx(5 * QUIET_ALLOWANCE * PLANNED_SHARE, rel=0.01)


def test_without_a_percentage_costs_are_only_measured():
    target = Simulated(1, percent=None)
    target.budget.bill_stop(target.budget.scans, 5)
    target.run(1)
    assert target.budget.scans.in_credit and target.budget.cost().added > 0


def test_what_other_processes_pay_is_not_the_targets_cost_and_is_soon_forgotten():
    target = Simulated(1)
    others = target.budget.others
    others.spend(100)
    target.run(5)
    assert not others.in_credit and target.budget.cost().added == 0
    target.run(7)
    assert others.in_credit
