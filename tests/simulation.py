"""Simulated programs, sampled as the gate samples, for the tests and the benchmark of verdicts."""

from typing import NamedTuple

import numpy as np

from tracer.analysis.analyzer import Analyzer
from tracer.engine.totals import Totals
from tracer.model import Frame, Stack


def stack_of(*functions, kind="heap", module="/usr/bin/daemon"):
    """`name+3` is another call in the function `name`."""
    frames = []
    for function in functions:
        name, _, call = function.partition("+")
        offset = int.from_bytes(name.encode(), "little") % 1_000_000_007 * 256 + int(call or 0)
        frames.append(Frame(name, module, offset))
    return Stack(kind, "malloc", tuple(frames), True)


class Samples(NamedTuple):
    """One site's recorded blocks."""

    born: np.ndarray
    died: np.ndarray
    size: np.ndarray
    weight: np.ndarray


def blocks(born, life=np.inf, size=100, weight=1):
    born = np.asarray(born, float)
    return Samples(born, born + life, np.broadcast_to(size, born.shape), np.broadcast_to(weight, born.shape))


def joined(*parts):
    return Samples(*map(np.concatenate, zip(*parts)))


def thinned(random, calls, weight):
    """One random call of each run of `weight`."""
    order = np.argsort(calls.born, kind="stable")
    runs = np.arange(0, len(order), weight)
    picks = runs + random.integers(0, weight, len(runs))
    picks = order[picks[picks < len(order)]]
    return Samples(calls.born[picks], calls.died[picks], calls.size[picks], np.full(len(picks), weight))


def poisson(random, rate, end, start=0.0):
    return np.sort(random.uniform(start, end, random.poisson(rate * (end - start))))


def steady_site(random, seconds, samples_per_second, longest_life):
    """Calls come singly or in bursts, and blocks live for a fixed, exponential or log-normal time."""
    rate = 10 ** random.uniform(-2, 4)
    burst = int(random.choice([1, 1, 3, 10, 30]))
    life = longest_life * 10 ** random.uniform(-3, 0)
    shape, spread = random.integers(3), random.choice([0, 0, 0.7])
    weight = 2 ** max(int(np.ceil(np.log2(rate / samples_per_second))), 0)
    # The sampling rate changes once, in either direction.
    change, later = random.uniform(0, seconds), max(int(weight * random.choice([0.125, 1, 1, 4])), 1)
    parts = []
    for start, end, run in ((0, change, weight), (change, seconds, later)):
        runs = int(rate * (end - start) / run * 1.3) + 3 * burst + 8
        bursts = (np.arange(runs) * run + random.integers(0, run, runs)) // burst
        born = start + np.cumsum(random.gamma(np.diff(bursts, prepend=-1), burst / rate))
        _, which = np.unique(bursts[born < end], return_inverse=True)
        draws = [
            np.ones(len(which)),
            random.exponential(1, len(which)),
            random.lognormal(-0.5, 1, len(which)),
        ]
        sizes = np.ceil(100 * random.lognormal(0, spread, len(which)))
        parts.append(blocks(born[born < end], life * draws[shape][which], sizes, run))
    return joined(*parts)


def ticks(random, seconds):
    return np.cumsum(random.uniform(0.95, 1.1, int(seconds / 1.025)))


def totals_at(times, sites):
    """What the recorder would have counted at each of `times`."""
    every = joined(*sites)
    site = np.repeat(np.arange(len(sites)), [len(samples.born) for samples in sites])
    shape = (len(times) + 1, len(sites))
    born, died = (np.searchsorted(times, when) * len(sites) + site for when in (every.born, every.died))

    def running(cells, amounts):
        return np.bincount(cells, amounts, shape[0] * shape[1]).reshape(shape).cumsum(axis=0)

    weight = every.weight.astype(float)
    amounts = (
        weight * every.size,
        weight,
        weight * (weight - 1) * every.size**2,
        np.ones(len(weight)),
        weight * every.born,
    )
    added, removed = ([running(cells, amount) for amount in amounts] for cells in (born, died))
    for tick in range(len(times)):
        size, count, variance, samples, birth = ((new[tick], old[tick]) for new, old in zip(added, removed))
        yield Totals(
            size[0] - size[1],
            count[0] - count[1],
            *count,
            *variance,
            samples[0] - samples[1],
            times[tick] - (birth[0] - birth[1]) / np.where(count[0] > count[1], count[0] - count[1], np.nan),
            variance[0] == 0,
            np.zeros(len(sites), bool),
        )


def watch(times, sites, stacks=None, last_scan=None):
    """Yield the time, sites and findings of each tick."""
    stacks = stacks or [stack_of(f"site{index}", "main") for index in range(len(sites))]
    analyzer = Analyzer()
    for time, totals in zip(times, totals_at(times, sites)):
        yield time, *analyzer.update(time, totals, stacks, (time == times[-1] and last_scan) or {})


def steady_program(random, seconds, sites=5000, longest_life=5.0):
    """Sites and their stacks. They allocate at 500 places, so that families are judged too."""
    samples = [steady_site(random, seconds, 10 ** random.uniform(-1, 1), longest_life) for _ in range(sites)]
    places = (500 * random.random(sites) ** 3).astype(int)
    return samples, [
        stack_of(f"place{place}", f"caller{index}", "main") for index, place in enumerate(places)
    ]
