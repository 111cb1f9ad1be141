"""Shares the samples that the budget allows among the gate's buckets."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.engine import layout
from tracer.engine.layout import BUCKETS, CROWDING_STEPS, MAX_SHIFT

Floats = NDArray[np.float64]

_RECENT_SECONDS = 3.0
_LASTING_SECONDS = 30.0
_DISCOVERY_SHARE = 0.1  # for all buckets alike; scouts come with these samples
_SUSPECT_SHARE = 0.4  # of the rest; what remains goes by bytes
_LARGE_HOLDER = 0.1  # of all bytes; a larger one needs no more samples
_PAID_RUN_SECONDS = 6
_TYPICAL_BYTES = 64
_MOST_FAVOUR_FOR_SIZE = 32


def fit_shifts(rates: Floats, claims: Floats, samples_per_second: float) -> Floats:
    """The lowest shifts that fit. A bucket gets samples in proportion to its claim, or all its calls."""
    need = np.log2(np.maximum(rates, 1e-9) / np.maximum(claims, 1e-12))
    low, high = -40.0, 40.0
    for _ in range(11):
        level = (low + high) / 2
        shifts = np.ceil(need - level).clip(0, MAX_SHIFT)
        low, high = (low, level) if rates @ np.exp2(-shifts) > samples_per_second else (level, high)
    fitting: Floats = np.ceil(need - low).clip(0, MAX_SHIFT)
    return fitting


def _shares(amounts: Floats) -> Floats:
    shares: Floats = amounts / max(amounts.sum(), 1e-12)
    return shares


def _claims(survival: Floats, favour: Floats, bytes_held: Floats) -> Floats:
    """Equal claims let a small leak prove itself; claims by bytes make a large holder accurate."""
    shares = _shares(bytes_held)
    # One call is picked from every run, so a bucket whose blocks all survive is accurate with few samples.
    need = shares / (shares + _LARGE_HOLDER) * np.sqrt(1.1 - survival)
    return _SUSPECT_SHARE * _shares(survival * favour) + (1 - _SUSPECT_SHARE) * _shares(need)


def _best_hiding_place(
    rates: Floats, shifts: Floats, sizes: Floats, samples_per_second: float
) -> tuple[int, int]:
    """A leak among churn must first be met by scouts, and is then sampled like any large holder."""
    runs = np.exp2(shifts)
    weights = np.minimum(
        runs, np.maximum(runs / 2**layout.SCOUT_BITS, rates / (samples_per_second * _LARGE_HOLDER))
    )
    worst = int(np.argmax(weights * sizes * (weights > 1)))
    return math.ceil(weights[worst]), int(sizes[worst])


class Orders(NamedTuple):
    wishes: NDArray[np.uint8]
    overdue: NDArray[np.int64]  # the buckets that must read their wish at their next call
    samples_per_second: float  # that the wishes come to, at the present rates


class Policy:
    def __init__(self) -> None:
        self.thinned = np.zeros(BUCKETS, bool)  # has ever let a call go unrecorded
        self.heaviest_sample = (1, 0)  # the weight and size at which a leak would hide best
        self.is_learning = False  # buckets are still appearing
        self._active = np.zeros(0, np.int64)
        self._counts = np.zeros((3, BUCKETS), np.uint32)  # calls, blocks followed, and survivors among them
        # Sums that fade with time.
        self._recent_seconds = self._lasting_seconds = 0.0
        self._recent_calls = np.zeros(BUCKETS)
        self._lasting = np.zeros((3, BUCKETS))

    @property
    def active_buckets(self) -> int:
        return int(np.count_nonzero(self._recent_calls[self._active] > self._recent_seconds))

    def new_calls(self, counters: NDArray[Any]) -> int:
        """How many have passed the gate since the last observation."""
        return int((counters["calls"] - self._counts[0]).sum())

    def observe(
        self,
        elapsed: float,
        counters: NDArray[Any],
        plans: NDArray[Any],
        address_filter: NDArray[Any],
        tallies: Any,
    ) -> None:
        active = np.flatnonzero(counters["calls"] != 0)
        self._active, self.is_learning = active, len(active) > len(self._active) * 1.02
        plans = self._plans = plans.take(active)
        calls = counters["calls"][active]
        self._until_pick = (plans["pick"] - calls).astype(np.int32)
        self._until_due = (counters["due"][active] - calls).astype(np.int32)
        self._held_blocks = np.maximum(tallies["surviving_blocks"][active].astype(np.int64), 0)
        scout_lives = address_filter[plans["scout_line"] % layout.SET_LINES] >> (plans["scout_tag"] >> 28) & 1
        scout_lives &= plans["scout_tag"] != 0
        survivors = tallies["surviving_samples"][active] + plans["scouts_survived"] + scout_lives
        counts = np.array([calls, plans["recorded"] + plans["scouts"], survivors], np.uint32)
        new = (counts - self._counts[:, active]).astype(np.int32)
        self._counts[:, active] = counts

        fade, slow_fade = math.exp(-elapsed / _RECENT_SECONDS), math.exp(-elapsed / _LASTING_SECONDS)
        self._recent_seconds = self._recent_seconds * fade + elapsed
        self._lasting_seconds = self._lasting_seconds * slow_fade + elapsed
        self._recent_calls[active] = self._recent_calls[active] * fade + new[0]
        self._lasting[:, active] = self._lasting[:, active] * slow_fade + new
        self._latest_rates = new[0] / elapsed
        # A call that is under way has been counted but not yet recorded.
        self.thinned[active] = (calls - plans["recorded"]).astype(np.int32) > (new[0] > 0)

    def orders(self, samples_per_second: float, quiet_samples: float, fill: float) -> Orders:
        """`quiet_samples` a second are cheap enough to spend on churn. `fill` is the table's, from 0 to 1."""
        active, held_blocks = self._active, self._held_blocks
        calls, followed, survivors = self._lasting[:, active]
        recent = np.maximum(self._recent_calls[active] / self._recent_seconds, self._latest_rates / 2)
        # Where blocks die, one that lives may only be the latest.
        proven = survivors - (followed - survivors > 0.5)
        survival = (proven / np.maximum(followed, 1)).clip(0, 1)
        suspect = survival > 0.5
        # Churn that has paused will be back.
        rates = np.where(suspect, recent, np.maximum(recent, calls / self._lasting_seconds))
        sizes = 1.5 * np.exp2(np.minimum(self._plans["size_class"], 47).astype(np.float64))
        favour = np.sqrt(sizes / _TYPICAL_BYTES).clip(1, _MOST_FAVOUR_FOR_SIZE)

        holding = np.flatnonzero((held_blocks > 0) | (survivors > 0.5))
        bytes_held = np.maximum(held_blocks, survival * calls) * sizes
        claims = _claims(survival[holding], favour[holding], bytes_held[holding])
        for_holders = fit_shifts(rates[holding], claims, samples_per_second * (1 - _DISCOVERY_SHARE))
        left = samples_per_second - rates[holding] @ np.exp2(-for_holders)
        discovery = fit_shifts(
            rates, favour, max(samples_per_second * _DISCOVERY_SHARE, min(left, quiet_samples))
        )
        shifts = discovery.copy()
        shifts[holding] = np.minimum(shifts[holding], for_holders)

        if fill > 0.5:  # as shift_for_crowding does in the recorder
            weights = held_blocks * 2.0 ** (int((2 * fill - 1) * CROWDING_STEPS) - CROWDING_STEPS)
            shifts = np.maximum(shifts, np.floor(np.log2(np.maximum(weights, 1))).clip(0, MAX_SHIFT))
        if len(active):
            self.heaviest_sample = _best_hiding_place(rates, shifts, sizes, samples_per_second)

        runs = np.exp2(shifts)
        promoted = shifts < discovery - 2
        unscouted = promoted & ((proven > 1.5) | (recent > runs))  # its samples say enough
        # Cutting a run short costs accuracy, above all once its sample stands for calls that are yet to come.
        paid_for = self._plans["pick"] == self._plans["run_end"]
        patience = np.where(paid_for, _PAID_RUN_SECONDS, 1)
        replan = (self._plans["shift"] > shifts + 1) & (self._until_pick > patience * recent)
        late_scout = ~unscouted & (self._until_due > np.maximum(recent, runs / 2 ** (layout.SCOUT_BITS - 2)))
        wishes = np.zeros(BUCKETS, np.uint8)
        wishes[active] = (
            shifts
            + layout.WISH_FAVOURED * (suspect | (promoted & (proven > 0.5)))
            + layout.WISH_UNSCOUTED * unscouted
            + layout.WISH_REPLAN * replan
        )
        return Orders(
            wishes, active[(replan | late_scout) & (self._until_due > 1)], float(recent @ (1 / runs))
        )
