"""A simulated process as all three witnesses see it: the trace, the scans and the kernel."""

from collections import Counter
from functools import partial
from itertools import takewhile
from typing import NamedTuple, Optional

import numpy as np

from tests.simulation import Samples, stack_of, thinned, totals_at
from tracer.analysis.analyzer import Analyzer
from tracer.analysis.placement import Placement
from tracer.engine.recording.totals import Totals
from tracer.model import Heap, Loss, Memory, Owner, Reachability

DAY = 86_400
HEADER = 8  # bytes that malloc adds to each block
LOST = None  # in place of an owner's name


class Part(NamedTuple):
    """Blocks of one size that one function makes and one owner holds. Some may be born before the attach."""

    function: str
    owner: Optional[str]
    calls: Samples
    weight: int = 1  # one call in so many is recorded; 0 for none
    callers: tuple = ("main",)


def scan_times(seconds, shortest=1.5):
    """As a run has them: often at first, and then more rarely."""
    times = [1.0]
    while times[-1] < seconds:
        times.append(times[-1] + max(shortest, times[-1] / 12))
    return times


def _alive(blocks, moment):
    return (blocks.born <= moment) & (moment < blocks.died)


def _scan(moment, parts, traced, functions):
    held, blocks, lost = Counter(), Counter(), Counter()
    reachability = {}
    for part, samples in zip(parts, traced):
        alive, recorded = _alive(part.calls, moment), _alive(samples, moment)
        count, size = (
            int(samples.weight[recorded].sum()),
            int((samples.weight * samples.size)[recorded].sum()),
        )
        site = functions.index(part.function)
        found = reachability.get(site, Reachability(0, 0, 0, 0))
        found = found._replace(usable_bytes=found.usable_bytes + size)
        if part.owner is LOST:
            lost[int(part.calls.size[0])] += int(alive.sum())
            groups = ((None, int(part.calls.size[0]), count),)
            found = found._replace(direct_bytes=size, lost_blocks=count, lost_groups=groups)
        else:
            path = (part.owner,)
            held[path] += int(part.calls.size[alive].sum())
            blocks[path] += int(alive.sum())
            found = found._replace(
                held_bytes=found.held_bytes + size,
                holder=found.holder or path,
                owners=(*found.owners, (path, size)),
            )
        if count:
            reachability[site] = found
    owners = tuple(Owner(path, size, blocks[path]) for path, size in held.most_common() if size)
    losses = tuple(Loss(None, size, count) for size, count in lost.items() if count)
    live_blocks = sum(blocks.values()) + sum(lost.values())
    live_bytes = sum(each.bytes for each in (*owners, *losses))
    return Heap(moment, live_bytes, live_blocks, owners, losses, 0, HEADER * live_blocks), reachability


def _in_blocks(parts, moment):
    return sum((part.calls.size + HEADER)[_alive(part.calls, moment)].sum() for part in parts)


def at_its_peak(parts):
    """Resident memory as malloc has it, which keeps what it once had. The peak counts from the attach."""
    peak = 0

    def resident(moment):
        nonlocal peak
        peak = max(peak, _in_blocks(parts, moment))
        return peak

    return resident


class Process:
    """`resident` gives its own memory at a time; by default that is its blocks."""

    def __init__(self, random, parts, scans, resident=None):
        self.analyzer, self.memories = Analyzer(), []
        self._parts, self._scans, self._resident = parts, list(scans), resident or partial(_in_blocks, parts)
        self._functions = list(dict.fromkeys(part.function for part in parts))
        callers = {part.function: part.callers for part in parts}
        self._stacks = [stack_of(*name.split("<"), *callers[name]) for name in self._functions]
        self._traced = []
        for part in parts:
            new = Samples(*(field[(part.calls.born >= 0) & (part.weight > 0)] for field in part.calls))
            self._traced.append(thinned(random, new, part.weight or 1))

    def memory_at(self, moment):
        size = 10**7 + int(self._resident(moment)) // 4096 * 4096
        return Memory(size, size, size, 0, 10**10, "host")

    def watch(self, times, exits=False, **options):
        """Yields the time and the verdicts of each tick."""
        of_site = [
            [samples for part, samples in zip(self._parts, self._traced) if part.function == name]
            for name in self._functions
        ]
        sites = [Samples(*map(np.concatenate, zip(*each))) for each in of_site]
        first, reachability = self.memory_at(0), {}
        for time, totals in zip(times, totals_at(times, sites)):
            while self._scans and self._scans[0] <= time:
                heap, reachability = _scan(self._scans.pop(0), self._parts, self._traced, self._functions)
                self.analyzer.scans.add(heap)
            self.memories.append((time, self.memory_at(time)))
            options |= {
                "placement": Placement(1, first, self.memories[-1][1], 0, 0),
                "has_exited": exits and time == times[-1],
            }
            yield time, self.analyzer.update(time, totals, self._stacks, reachability, **options)


def full_cache(random, seconds, life, name="cache"):
    """Entries come singly or in bursts, evenly or at random, and live for a fixed or a random time."""
    burst, weight = random.choice([1, 1, 3, 20]), random.choice([1, 1, 4, 16])
    rate = min(10 ** random.uniform(-0.5, 2), 20_000 / (seconds + 5 * life))
    count = int(rate * (seconds + 5 * life) / burst) + 1
    gaps = (
        random.exponential(burst / rate, 2 * count)
        if random.random() < 0.7
        else np.full(2 * count, burst / rate)
    )
    born = np.cumsum(gaps) - 5 * life
    lives = random.exponential(life, len(born)) if random.random() < 0.5 else np.full(len(born), life)
    born, lives = np.repeat(born[born < seconds], burst), np.repeat(lives[born < seconds], burst)
    calls = Samples(
        born, born + lives, np.full(len(born), random.choice([40, 200, 3000])), np.ones(len(born))
    )
    return Part(f"fill_{name}", name, calls, weight)


def healthy_daemon(random, seconds, caches=8):
    """Full caches whose entries live from a second to ten minutes."""
    return [full_cache(random, seconds, 600 ** random.random(), f"cache{number}") for number in range(caches)]


def a_healthy_week(random, scan_gap=600.0, caches=12):
    """Yields the findings after each scan of a daemon whose load follows the day, and is lower at the
    weekend.

    It is first seen as its load falls. No test can tell the very first rise to a new height from a leak.
    """
    times = np.array(
        [
            *takewhile(lambda time: time < 12 * scan_gap, scan_times(DAY)),
            *np.arange(12 * scan_gap, 7 * DAY, scan_gap),
        ]
    )
    load = (1.5 + np.cos(2 * np.pi * times / DAY)) * np.where(
        (times > 3.5 * DAY) & (times < 5.5 * DAY), 0.5, 1
    )
    lives, entries = 600 ** random.random(caches), 10 ** random.uniform(0.5, 4, caches)
    stacks = [stack_of(f"fill{number}", "main") for number in range(caches)]
    analyzer, first, peak = Analyzer(), None, 0
    old, new, freed = random.poisson(entries * load[0]), np.zeros(caches, int), np.zeros(caches)
    for time, gap, busy in zip(times, np.diff(times, prepend=0), load):
        kept = np.exp(-gap / lives)
        old, stayed = random.binomial(old, kept), random.binomial(new, kept)
        freed, new = freed + new - stayed, stayed + random.poisson(entries * busy * (1 - kept))
        owners = tuple(
            Owner((f"cache{n}",), 200 * int(count), int(count)) for n, count in enumerate(old + new)
        )
        size = sum(owner.bytes for owner in owners)
        peak = max(peak, size)  # malloc keeps what it once had
        analyzer.scans.add(Heap(time, size, size // 200, owners, (), peak - size, 0))
        found = {
            n: Reachability(0, 0, 0, 200 * count, owners[n].path, owners=((owners[n].path, 200 * count),))
            for n, count in enumerate(new.tolist())
            if count
        }
        blocks, nothing, ages = new * 1.0, np.zeros(caches), np.minimum(lives, time / 2)
        totals = Totals(
            200 * blocks,
            blocks,
            blocks + freed,
            freed,
            nothing,
            nothing,
            blocks,
            ages,
            new >= 0,
            new < 0,
            nothing,
        )
        memory = Memory(peak, peak, peak, 0)
        first = first or memory
        yield analyzer.update(time, totals, stacks, found, placement=Placement(1, first, memory)).findings
