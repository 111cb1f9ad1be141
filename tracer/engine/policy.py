"""Shares the samples that the budget allows among the gate's buckets."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.engine.layout import BUCKETS, CROWDING_STEPS, MAX_SHIFT, WISH_FAVOURED

Floats = NDArray[np.float64]

_RATE_SECONDS = 6.0
_SURVIVAL_SECONDS = 20.0
_DISCOVERY_SHARE = 0.4  # for buckets whose samples have always died
_TYPICAL_BYTES = 64
_MOST_FAVOUR_FOR_SIZE = 32


def fit_shifts(rates: Floats, claims: Floats, samples_per_second: float) -> Floats:
    """The lowest shifts that fit. A bucket gets samples in proportion to its claim, or all its calls."""
    with np.errstate(divide="ignore"):
        need = np.log2(np.maximum(rates, 1e-9)) - np.log2(claims)
    low, high = -40.0, 40.0
    for _ in range(12):
        level = (low + high) / 2
        shifts = np.clip(np.ceil(need - level), 0, MAX_SHIFT)
        low, high = (low, level) if (rates / np.exp2(shifts)).sum() > samples_per_second else (level, high)
    fitting: Floats = np.clip(np.ceil(need - low), 0, MAX_SHIFT)
    return fitting


def _shares(amounts: Floats) -> Floats:
    shares: Floats = amounts / max(amounts.sum(), 1e-12)
    return shares


class Policy:
    def __init__(self) -> None:
        self.thinned = np.zeros(BUCKETS, bool)  # has ever let a call go unrecorded
        self.heaviest_sample = (1, 0)  # the weight and size of the sample that stands for the most bytes
        self._active = np.zeros(0, np.int64)
        self._calls = np.zeros(BUCKETS, np.uint32)
        self._recorded = np.zeros(BUCKETS, np.uint32)
        self._surviving = np.zeros(BUCKETS, np.int32)
        # Sums that fade with time.
        self._elapsed = 0.0
        self._recent_calls, self._recent_samples, self._recent_survivors = np.zeros((3, BUCKETS))

    @property
    def active_buckets(self) -> int:
        return int(np.count_nonzero(self._recent_calls[self._active] > self._elapsed))

    def new_calls(self, counters: NDArray[Any]) -> int:
        """How many have passed the gate since the last observation."""
        return int((counters["calls"] - self._calls).sum())

    def observe(self, elapsed: float, counters: NDArray[Any], plans: NDArray[Any], tallies: Any) -> None:
        active = self._active = np.flatnonzero(counters["calls"])
        calls, recorded = counters["calls"][active], plans["recorded"][active]
        surviving = tallies["surviving_samples"][active].astype(np.int32)
        new_calls = calls - self._calls[active]
        fade, slow_fade = math.exp(-elapsed / _RATE_SECONDS), math.exp(-elapsed / _SURVIVAL_SECONDS)
        self._elapsed = self._elapsed * fade + elapsed
        for recent, factor, amount in (
            (self._recent_calls, fade, new_calls),
            (self._recent_samples, slow_fade, recorded - self._recorded[active]),
            (self._recent_survivors, slow_fade, surviving - self._surviving[active]),
        ):
            recent[active] = recent[active] * factor + amount
        self._calls[active], self._recorded[active], self._surviving[active] = calls, recorded, surviving
        # A call that is under way has been counted but not yet recorded.
        self.thinned[active] = (calls - recorded).astype(np.int32) > (new_calls > 0)

    def wishes(
        self, plans: NDArray[Any], tallies: Any, samples_per_second: float, fill: float
    ) -> NDArray[np.uint8]:
        """Each bucket's shift. `fill` is how full the table of blocks is, from 0 to 1."""
        active = self._active
        rates = self._recent_calls[active] / self._elapsed
        sizes = 1.5 * np.exp2(np.minimum(plans["size_class"][active], 47).astype(np.float64))
        held_blocks = np.maximum(tallies["surviving_blocks"][active].astype(np.int64), 0)
        held = held_blocks > 0

        favour = np.clip(np.sqrt(sizes / _TYPICAL_BYTES), 1, _MOST_FAVOUR_FOR_SIZE)
        shifts = fit_shifts(rates, favour, samples_per_second * _DISCOVERY_SHARE)
        left = samples_per_second - (rates / np.exp2(shifts))[~held].sum()

        # Equal claims make a small leak exact; claims by bytes make a large holder accurate.
        survival = np.maximum(
            self._recent_survivors[active] / np.maximum(self._recent_samples[active], 1),
            self._surviving[active] / np.maximum(self._recorded[active], 1),
        ).clip(1e-6, 1)[held]
        claims = _shares(survival * favour[held]) + _shares((held_blocks * sizes)[held])
        shifts[held] = np.minimum(shifts[held], fit_shifts(rates[held], claims, left))

        if fill > 0.5:  # as shift_for_crowding does in the recorder
            weights = held_blocks * 2.0 ** (int((2 * fill - 1) * CROWDING_STEPS) - CROWDING_STEPS)
            shifts = np.maximum(shifts, np.floor(np.log2(np.maximum(weights, 1))).clip(0, MAX_SHIFT))
        if len(active):
            heaviest = int(np.argmax(np.exp2(shifts) * sizes * (shifts > 0)))
            self.heaviest_sample = (1 << int(shifts[heaviest]), int(sizes[heaviest]))

        wishes = np.zeros(BUCKETS, np.uint8)
        wishes[active] = shifts
        wishes[active[held][survival > 0.5]] |= WISH_FAVOURED
        return wishes

    def overdue(
        self, counters: NDArray[Any], plans: NDArray[Any], wishes: NDArray[np.uint8]
    ) -> NDArray[np.int64]:
        """The buckets whose plan is thinner than wished, and would not run out within a second."""
        active = self._active
        waiting = (counters["due"][active] - counters["calls"][active]).astype(np.int32)
        too_thin = plans["shift"][active] > (wishes[active] & (WISH_FAVOURED - 1)) + 1
        return np.extract(too_thin & (waiting > self._recent_calls[active] / self._elapsed), active)
