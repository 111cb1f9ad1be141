"""Rations the CPU time that leaktop costs the target. Its own is rationed by `pace`.

As the target works, it earns a percentage of its own CPU time for tracing. Each thing that costs it time has
an account, into which a share of those earnings is paid, and from which its costs are taken. An account can
save only so much; what a full one has no room for goes to the others. Whoever spends must slow down or wait
while its account is in debt. Every amount here is in seconds of the target's CPU time, and every rate in such
seconds a second. Above the accounts stands `cap`, which bounds the sum of all costs in any minute.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol

from tracer.engine.cap import Cap, Sums
from tracer.model import Cost

DEFAULT_PERCENT = 2.0
# The rate that is earned however little the target runs, so that an idle one is traced.
QUIET_ALLOWANCE = 0.002
_SMOOTHING_SECONDS = 4.0  # a few periods: the rates are steady, yet follow a change of load
_SHORTEST_SECONDS = 0.1  # a rise in earnings over less time than this may be a mere tick of the clock
# The share of the earnings that is meant to be spent. The rest of the cap is for bursts, which draw on
# savings.
PLANNED_SHARE = 0.7
_THRIFT_SECONDS = 5.0  # the accounts are paid no faster than would use up the cap's spare in this time
# However dear it is to pass the gate, the accounts are paid this much of the plan: a gate is no use without
# samples.
_PAID_AT_LEAST = 1 / 5
# A stop takes no work from an idle target, but it may delay a request. Counting every target as at least this
# busy keeps a quiet one stopped for no more than 1% of the time.
_LEAST_BUSY = 0.2
# Other processes pay for the tracepoint on system calls, up to half as much again for the cheapest call. At
# the default budget they are charged as a quiet target is, and beyond that for one part in so many of the
# time. With their savings, which let a short burst pass, that keeps even such a process within 5% over a
# minute.
_OTHERS_PART_OF_THE_TIME, _OTHERS_SAVED_SECONDS = 20, 10.0


class Target(Protocol):
    def cpu_seconds(self) -> float: ...


class Period(NamedTuple):
    """The time since the budget was last settled."""

    seconds: float
    cpu_seconds: float  # that the target has used in it, tracing included


class Account:
    """`spend` may be called from any thread."""

    def __init__(
        self, share: float, saved_seconds: float, least_savings: float, is_limited: bool, rate: float = 0
    ) -> None:
        """It can save what it earns in `saved_seconds`, and at least `least_savings`. It starts full."""
        self.share = share
        self.is_limited = is_limited
        # What it would be paid if it spent all, given what the others spend.
        self.rate = rate or QUIET_ALLOWANCE
        self.spent = 0.0  # ever
        self._saved_seconds, self._least_savings = saved_seconds, least_savings
        self._paid = self.most_credit
        self._recently_offered = 0.0  # a sum that fades with time
        self._lock = threading.Lock()

    @property
    def most_credit(self) -> float:
        return max(self.rate * self._saved_seconds, self._least_savings)

    @property
    def credit(self) -> float:
        """Negative in debt."""
        return self._paid - self.spent

    @property
    def in_credit(self) -> bool:
        return self.credit > 0 or not self.is_limited

    def spend(self, seconds: float) -> None:
        with self._lock:
            self.spent += seconds

    def note_offer(self, amount: float, seconds: float, fade: float, recent_seconds: float) -> None:
        """A rise counts at once, since a target that wakes must be seen well from its first second."""
        self._recently_offered = self._recently_offered * fade + amount
        self.rate = max(self._recently_offered / recent_seconds, amount / max(seconds, _SHORTEST_SECONDS))

    def pay(self, amount: float) -> None:
        """Savings also shrink when the target has grown quiet."""
        self._paid = min(self._paid + amount, self.spent + self.most_credit)


def _share_out(income: float, room: Mapping[Account, float]) -> dict[Account, float]:
    """Gives each account its share, or what it has room for if that is less.

    Those that fill up soonest come first, so that what they leave is shared among the rest.
    """
    portions, shares_left = {}, sum(account.share for account in room)
    for account in sorted(room, key=lambda account: room[account] / account.share):
        portions[account] = min(income * account.share / shares_left, room[account])
        income, shares_left = income - portions[account], shares_left - account.share
    return portions


class Budget:
    def __init__(
        self, target: Target, percent: float | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """With no percentage, costs are only measured."""
        self.percent = percent
        self.cap = Cap(percent, QUIET_ALLOWANCE)
        is_limited = percent is not None
        # Samples and scouts are what a trace is for. Their savings let the first seconds of a burst be seen.
        self.sampling = Account(share=0.55, saved_seconds=5.0, least_savings=0.0, is_limited=is_limited)
        # Even a quiet target may open thousands of files at once: that takes a second's budget of a busy
        # core.
        self.system_calls = Account(
            share=0.125, saved_seconds=1.5, least_savings=(percent or 0) / 100, is_limited=is_limited
        )
        # Stops and spot checks are rare and indivisible. They go ahead on any credit, and pay off their debt.
        # They save up for a few stops of a millisecond, and for one spot check.
        self.patching = Account(share=0.15, saved_seconds=0.0, least_savings=0.005, is_limited=is_limited)
        self.scans = Account(share=0.15, saved_seconds=0.0, least_savings=0.005, is_limited=is_limited)
        self.spot_checks = Account(share=0.025, saved_seconds=0.0, least_savings=0.001, is_limited=is_limited)
        self._accounts = (self.sampling, self.system_calls, self.patching, self.scans, self.spot_checks)
        # The host's other processes earn nothing for leaktop, so their account is paid by the clock.
        generosity = (percent or DEFAULT_PERCENT) / DEFAULT_PERCENT
        self.others = Account(0.0, _OTHERS_SAVED_SECONDS, 0.0, is_limited, QUIET_ALLOWANCE * generosity)
        self.others_time_in_debt = min(generosity / _OTHERS_PART_OF_THE_TIME, 1)  # the share that may go on

        self._target, self._clock = target, clock
        self.settled_at, self._cpu_seconds = clock(), target.cpu_seconds()
        self._passing = self._doubt = 0.0  # in this period
        self._spent = dict.fromkeys(self._accounts, 0.0)  # until this period
        self._recent_seconds = self._recently_added = self._recently_own = 0.0  # sums that fade with time

    def bill_passing(self, seconds: float, doubt: float = 0) -> None:
        """What calls pay for passing the gate. It has no account: it comes off the earnings.

        They may have paid `doubt` seconds more, which only the cap counts.
        """
        self._passing += seconds
        self._doubt += doubt

    def bill_stop(self, account: Account, paused_seconds: float) -> None:
        """A stop costs the target the work that it would have done meanwhile."""
        cost = self.cost()
        account.spend(paused_seconds * max(cost.target if cost else 0, _LEAST_BUSY))

    @contextlib.contextmanager
    def settling(self, is_hurried: bool = False) -> Iterator[Period]:
        """Ends a period. Costs that are reckoned from its length are to be billed inside.

        A gate is hurried if it hunts and cannot stay. It is then there only for its samples, so they may cost
        as much as it does.
        """
        now, cpu_seconds = self._clock(), self._target.cpu_seconds()
        period = Period(max(now - self.settled_at, 1e-6), cpu_seconds - self._cpu_seconds)
        yield period
        self.settled_at, self._cpu_seconds = now, cpu_seconds
        self._pay_out(period, is_hurried)

    def settle(self) -> None:
        """Ends a period. Accounts are paid only then, so it should come about once a second."""
        with self.settling():
            pass

    def _pay_out(self, period: Period, is_hurried: bool) -> None:
        before, self._spent = self._spent, {account: account.spent for account in self._accounts}
        spent = {account: self._spent[account] - before[account] for account in self._accounts}
        passing, doubt, self._passing, self._doubt = self._passing, self._doubt, 0.0, 0.0
        added = passing + sum(spent.values())
        stopped = spent[self.patching] + spent[self.scans]  # which the target's clock does not count
        own = max(period.cpu_seconds - (added - stopped), 0.0)

        fade = math.exp(-period.seconds / _SMOOTHING_SECONDS)
        self._recent_seconds = self._recent_seconds * fade + period.seconds
        self._recently_added = self._recently_added * fade + added
        self._recently_own = self._recently_own * fade + own
        self.cap.add(Sums(period.seconds, own, added + doubt, passing + doubt))

        by_work = self.cap.earned(Sums(own=own)) if self.percent else 0
        planned = PLANNED_SHARE * max(by_work, QUIET_ALLOWANCE * period.seconds)
        affordable = self.cap.spare * min(period.seconds / _THRIFT_SECONDS, 1)
        wanted = planned + passing if is_hurried else planned - passing
        income = max(min(wanted, affordable), planned * _PAID_AT_LEAST)
        room = self._room()
        for account in self._accounts:
            offer = _share_out(income, {**room, account: math.inf})[account]
            account.note_offer(offer, period.seconds, fade, self._recent_seconds)
        # At the cap, only scans go on, as they may be all that watches. They take less than it keeps in
        # reserve.
        portions = _share_out(income, room) if self.cap.left > 0 else {self.scans: income * self.scans.share}
        for account in self._accounts:
            account.pay(portions.get(account, 0))
        # Their debt is not meant to be paid off, so it must not outlast its cause for long.
        forgiven = max(-self.others.credit - self.others.most_credit, 0)
        self.others.pay(self.others.rate * period.seconds + forgiven)

    def _room(self) -> dict[Account, float]:
        return {account: max(account.most_credit - account.credit, 0) for account in self._accounts}

    def cost(self) -> Cost | None:
        if not self._recent_seconds:
            return None
        seconds = self._recent_seconds
        return Cost(self._recently_added / seconds, self._recently_own / seconds, self.percent)
