"""Simulated programs, sampled as the gate samples, for the tests and the benchmark of verdicts."""

from typing import NamedTuple

import numpy as np

from tracer.analysis.analyzer import Analyzer
from tracer.engine.recording.totals import Totals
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


def steady_sites(random, count, seconds, longest_life):
    """Calls come singly or in bursts, and blocks live for a fixed, exponential or log-normal time."""
    rate, samples_per_second = 10 ** random.uniform(-2, 4, count), 10 ** random.uniform(-1, 1, count)
    burst = random.choice([1, 1, 3, 10, 30], count)
    life = longest_life * 10 ** random.uniform(-3, 0, count)
    shape, spread = random.integers(3, size=count), random.choice([0, 0, 0.7], count)
    weight = 2 ** np.maximum(np.ceil(np.log2(rate / samples_per_second)), 0)
    # The sampling rate changes once, in either direction. So a site has two parts, side by side.
    change, later = random.uniform(0, seconds, count), weight * random.choice([0.125, 1, 1, 4], count)
    start, end, run = (
        np.column_stack(pair).ravel()
        for pair in ((0 * change, change), (change, 0 * change + seconds), (weight, np.maximum(later, 1)))
    )
    runs = (np.repeat(rate, 2) * (end - start) / run * 1.3).astype(int) + 3 * np.repeat(burst, 2) + 8

    part, first = np.repeat(np.arange(2 * count), runs), np.cumsum(runs) - runs
    site, number = part // 2, np.arange(len(part)) - first[part]
    bursts = np.floor((number + random.random(len(part))) * run[part]) // burst[site]
    waits = np.where(number == 0, bursts + 1, np.diff(bursts, prepend=0))
    elapsed = np.cumsum(random.gamma(waits, (burst / rate)[site]))
    born = start[part] + elapsed - np.append(0, elapsed)[first][part]
    leader = np.maximum.accumulate(np.arange(len(part)) * (waits > 0))  # a burst's blocks die together
    draws = [np.ones(len(part)), random.exponential(1, len(part)), random.lognormal(-0.5, 1, len(part))]
    died = born + life[site] * np.choose(shape[site], draws)[leader]
    sizes = np.ceil(100 * np.exp(spread[site] * random.normal(size=len(part))))
    kept = born < end[part]
    cuts = np.searchsorted(site[kept], np.arange(1, count))
    return list(map(Samples, *(np.split(field[kept], cuts) for field in (born, died, sizes, run[part]))))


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
            np.zeros(len(sites)),
        )


def watch(times, sites, stacks=None, last_scan=None):
    """Yield the time, sites and findings of each tick."""
    stacks = stacks or [stack_of(f"site{index}", "main") for index in range(len(sites))]
    analyzer = Analyzer()
    for time, totals in zip(times, totals_at(times, sites)):
        yield time, *analyzer.update(time, totals, stacks, (time == times[-1] and last_scan) or {})[:2]


def steady_program(random, seconds, sites=5000, longest_life=5.0):
    """Sites and their stacks. They allocate at 500 places, so that families are judged too."""
    samples = steady_sites(random, sites, seconds, longest_life)
    places = (500 * random.random(sites) ** 3).astype(int)
    return samples, [
        stack_of(f"place{place}", f"caller{index}", "main") for index, place in enumerate(places)
    ]
