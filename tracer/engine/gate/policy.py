"""Shares the samples and the scouts that the budget allows among the gate's buckets.

A bucket stands for the calls from one place and of about one size. It records one call from each run of
2**shift calls. Most buckets only churn, and a sample of those teaches nothing. So nearly all samples go to
the holders: the buckets in which blocks have been seen to survive. Those are found by scouts, which are
blocks that the gate follows by itself with no trap, and by the few samples that every bucket gets.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.engine import layout
from tracer.engine.gate.buckets import MOSTLY_SURVIVING, Floats, Observation
from tracer.engine.layout import BUCKETS, CROWDING_STEPS, MAX_SHIFT

# How the samples are divided.
_HUNTS_SHARE = 0.5  # while there is a quarry. The shares below are of what that leaves.
_DISCOVERY_SHARE = 0.1  # for all buckets alike
_SUSPECTS_SHARE = 0.3  # of the rest, by survival and not by bytes, so that a small leak can prove itself
_BYTES_SHARE = 0.5  # of the rest, by the bytes held, so that the large figures are accurate
# From those two shares, a holder takes only so many samples in the time in which its blocks could double.
_ENOUGH_TO_DOUBLE = 100
_ENOUGH_SAMPLES = (2, 20)  # a second: the bounds of that
_LARGE_HOLDER = 0.01  # of all bytes; a larger one needs no more samples
_LARGE_HOLDERS_SHARE = 0.1  # of the samples, that one can count on
# The need for samples goes as (1 - survival) / survival. These keep it from zero and from infinity.
_LEAST_CHURN, _LEAST_SURVIVAL = 0.15, 0.3

# Large blocks are favoured, by the root of their size over a typical one's, as one of them hides more bytes.
_TYPICAL_BYTES = 64
_MOST_FAVOUR_FOR_SIZE = 32
_MEAN_OF_A_CLASS = 1.5  # times its smallest size; a class reaches to twice that
_LARGEST_CLASS = 47  # no block is larger than the address space

# Counts fade with time, so they are not whole numbers.
_ONE, _TWO = 0.5, 1.5  # more than this is at least one, or at least two
_LATEST_BLOCK = 0.75  # where others have died, this much of one survivor is explained by its being the latest
_PROMOTED_SHIFTS = 2  # a bucket is promoted if it gets over four times the samples of discovery
_PAID_RUN_SECONDS = 6  # a run whose sample is taken may last this much longer before it is planned anew
_LATE_SCOUT_GAPS = 4  # a scout is late after so many of its usual gaps

# fit_shifts tries every level at once, in eighths of a halving.
_STEPS = 8
_LEVELS = 80 * _STEPS
_KEPT = np.exp2(-np.ceil(np.arange(1 - _LEVELS, _LEVELS) / _STEPS).clip(0, MAX_SHIFT))


class Allowance(NamedTuple):
    """What can be afforded, a second."""

    samples: float
    samples_of_churn: float  # so cheap that they may be spent without need
    scouts: float


class Orders(NamedTuple):
    wishes: NDArray[np.uint16]
    overdue: NDArray[np.int64]  # the buckets that must read their wish at their next call
    samples_per_second: float  # that the wishes come to, at the present rates
    heaviest_sample: tuple[int, int]  # the weight and size at which a leak would hide best


def fit_shifts(rates: Floats, claims: Floats, samples_per_second: float) -> Floats:
    """The lowest shifts that fit. A bucket gets samples in proportion to its claim, or all its calls.

    There is one level, the samples that a unit of claim gets, and each bucket's shift follows from it. A
    histogram of the buckets' calls by their need, correlated with the share that each shift keeps, gives the
    total at every level at once. The highest level that fits is taken.
    """
    need = np.log2(np.maximum(rates, 1e-9) / np.maximum(claims, 1e-12))
    steps = (need * _STEPS + _LEVELS / 2).clip(0, _LEVELS - 1).astype(np.int64)
    samples = np.correlate(_KEPT, np.bincount(steps, rates, _LEVELS))[::-1]  # at each level, rising
    level = int(np.searchsorted(samples, samples_per_second, "right")) - 1
    shifts: Floats = np.ceil((steps - level) / _STEPS).clip(0, MAX_SHIFT)
    return shifts


def _shares(amounts: Floats) -> Floats:
    shares: Floats = amounts / max(amounts.sum(), 1e-12)
    return shares


def _claims(survival: Floats, favour: Floats, bytes_held: Floats, enough: Floats) -> Floats:
    """The holders' shares of the samples: by survival, by bytes, and what is left by need."""
    shares = _shares(bytes_held)
    claims: Floats = np.minimum(_SUSPECTS_SHARE * _shares(survival * favour) + _BYTES_SHARE * shares, enough)
    # One call is picked from every run, so only where survivors are mixed with churn does accuracy take more.
    need = shares / (shares + _LARGE_HOLDER) * (1 + _LEAST_CHURN - survival) / (survival + _LEAST_SURVIVAL)
    claims += (1 - claims.sum()) * _shares(need)
    return claims


def _best_hiding_place(
    rates: Floats, runs: Floats, scout_gaps: Floats, sizes: Floats, samples_per_second: float
) -> tuple[int, int]:
    """A leak among churn must first be met by scouts, and is then sampled like any large holder."""
    if not len(rates):
        return 1, 0
    weights = np.minimum(runs, np.maximum(scout_gaps, rates / (samples_per_second * _LARGE_HOLDERS_SHARE)))
    worst = int(np.argmax(weights * sizes * (weights > 1)))
    return math.ceil(weights[worst]), int(sizes[worst])


def orders_for(
    seen: Observation, allowance: Allowance, fill: float, hunted: NDArray[np.bool_] | None = None
) -> Orders:
    """`fill` is that of the table of blocks, from 0 to 1. `hunted` marks the buckets of a quarry's sizes.

    Each bucket gets the lowest of three shifts: that of discovery, its own as a holder, and that of the hunt.
    A table that is filling up raises them again. Scouts then go to the buckets that have few samples.
    """
    hunted = np.zeros(len(seen.buckets), bool) if hunted is None else hunted
    for_the_hunt = _HUNTS_SHARE * allowance.samples * hunted.any()
    allowance = allowance._replace(samples=allowance.samples - for_the_hunt)
    plans, recent, survivors = seen.plans, seen.recent_rates, seen.survivors
    proven = survivors - _LATEST_BLOCK * (seen.followed - survivors > _ONE)
    survival = (proven / np.maximum(seen.followed, 1)).clip(0, 1)
    suspect = survival > MOSTLY_SURVIVING
    rates = np.where(suspect, recent, np.maximum(recent, seen.lasting_rates))  # paused churn will be back
    sizes = _MEAN_OF_A_CLASS * np.exp2(np.minimum(plans["size_class"], _LARGEST_CLASS).astype(np.float64))
    favour = np.sqrt(sizes / _TYPICAL_BYTES).clip(1, _MOST_FAVOUR_FOR_SIZE)

    holds = (seen.held_blocks > 0) | (survivors > _ONE)
    holding = np.flatnonzero(holds)
    bytes_held = np.maximum(seen.held_blocks, survival * seen.calls) * sizes
    doublings = rates[holding] / np.maximum(seen.held_blocks[holding], 1)  # a second, if all survived
    enough = (_ENOUGH_TO_DOUBLE * doublings).clip(*_ENOUGH_SAMPLES) / max(allowance.samples, 1)
    claims = _claims(survival[holding], favour[holding], bytes_held[holding], enough)
    for_holders = fit_shifts(rates[holding], claims, allowance.samples * (1 - _DISCOVERY_SHARE))
    left = allowance.samples - rates[holding] @ np.exp2(-for_holders)
    for_discovery = max(allowance.samples * _DISCOVERY_SHARE, min(left, allowance.samples_of_churn))
    discovery = fit_shifts(rates, favour, for_discovery)
    shifts = discovery.copy()
    shifts[holding] = np.minimum(shifts[holding], for_holders)
    if for_the_hunt:
        shifts[hunted] = np.minimum(shifts[hunted], fit_shifts(rates[hunted], favour[hunted], for_the_hunt))

    if fill > 0.5:  # as shift_for_crowding does in the recorder
        weights = seen.held_blocks * 2.0 ** (int((2 * fill - 1) * CROWDING_STEPS) - CROWDING_STEPS)
        shifts = np.maximum(shifts, np.floor(np.log2(np.maximum(weights, 1))).clip(0, MAX_SHIFT))

    runs = np.exp2(shifts)
    promoted = shifts < discovery - _PROMOTED_SHIFTS
    unscouted = promoted & ((proven > _TWO) | (recent > runs))  # its samples say enough
    scout_shifts = fit_shifts(rates * ~unscouted, favour, allowance.scouts)
    scout_shifts = np.where(unscouted, MAX_SHIFT, np.maximum(scout_shifts, shifts - layout.SCOUT_BITS))
    scout_gaps = np.exp2(scout_shifts)

    # Where all blocks survive, a run that is cut short costs accuracy: above all once its sample has been
    # taken, and stands for calls that are yet to come.
    paid_for = (plans["pick"] == plans["run_end"]) & suspect
    patience = np.where(paid_for, _PAID_RUN_SECONDS, suspect)
    replan = (plans["shift"] > shifts + 1) & (seen.until_pick > patience * recent)
    late_scout = seen.until_due > np.maximum(recent, _LATE_SCOUT_GAPS * scout_gaps)
    wishes = np.zeros(BUCKETS, np.uint16)
    wishes[seen.buckets] = (
        shifts
        + layout.WISH_FAVOURED * (suspect | (promoted & (proven > _ONE)))
        + layout.WISH_HOLDER * (holds | hunted)
        + layout.WISH_REPLAN * replan
        + scout_shifts * (1 << layout.WISH_SCOUT_SHIFT_AT)
    )
    return Orders(
        wishes,
        seen.buckets[(replan | late_scout) & (seen.until_due > 1)],
        float(recent @ (1 / runs)),
        _best_hiding_place(rates, runs, np.where(unscouted, 1, scout_gaps), sizes, allowance.samples),
    )
