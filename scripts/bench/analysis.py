#!/usr/bin/env python3
"""Measures the verdicts on seeded simulations: false alarms, delay, stated errors and CPU time."""

import argparse
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests import simulation
from tests.simulated_process import Process, a_healthy_week, at_its_peak, healthy_daemon, scan_times
from tests.simulation import blocks, poisson, stack_of, thinned, ticks, totals_at, watch
from tracer.analysis.analyzer import Analyzer
from tracer.engine.recording.totals import Totals


def alarms(options):
    print(f"runs of 5,000 steady sites, {options.seconds} s from the attach, with an alarm at any tick")
    for life in options.life:
        raised = at_end = 0
        for seed in range(options.first_seed, options.first_seed + options.runs):
            random = np.random.default_rng(seed)
            program = simulation.steady_program(random, options.seconds, longest_life=life)
            found = [len(findings) for _, _, findings in watch(ticks(random, options.seconds), *program)]
            raised += any(found)
            at_end += bool(found[-1])
        print(f"  mean lifetimes up to {life:g} s: {raised} of {options.runs} ({at_end} at the last tick)")


def caches(options):
    raised = 0
    for seed in range(options.first_seed, options.first_seed + options.runs):
        random = np.random.default_rng(seed)
        parts = healthy_daemon(random, options.seconds)
        resident = at_its_peak(parts) if seed % 2 else None  # malloc may or may not give memory back
        process = Process(random, parts, scan_times(options.seconds), resident)
        raised += any(seen.findings for _, seen in process.watch(ticks(random, options.seconds)))
    print(f"scanned daemons with 8 full caches that raise an alarm at any tick: {raised} of {options.runs}")


def weeks(options):
    seeds = range(options.first_seed, options.first_seed + max(options.runs // 15, 1))
    raised = sum(any(a_healthy_week(np.random.default_rng(seed))) for seed in seeds)
    print(f"healthy weeks that raise an alarm: {raised} of {len(seeds)}")


def leaks(random, seconds, regular, weight):
    """500 leaks that are recorded 0.2 to 20 times a second, and their true rates in bytes."""
    rates = weight * 10 ** random.uniform(-0.7, 1.3, 500)
    calls = (
        np.arange(random.uniform(0, 1 / rate), seconds, 1 / rate)
        if regular
        else poisson(random, rate, seconds)
        for rate in rates
    )
    return [thinned(random, blocks(born), weight) for born in calls], 100 * rates


def accuracy(_):
    print("leak                 in time  rate within 1, 2 errors  bytes within 1, 2 errors")
    for regular, weight in ((True, 1), (True, 16), (False, 1), (False, 16)):
        random = np.random.default_rng(0)
        sites, rates = leaks(random, 120, regular, weight)
        times, first = ticks(random, 120), np.full(len(sites), np.inf)
        for now, judged, _ in watch(times, sites):
            growing = [site.id for site in judged if site.verdict == "growing"]
            first[growing] = np.minimum(first[growing], now)
        due = np.array([max(19, samples.born[min(14, len(samples.born) - 1)]) + 1 for samples in sites])
        judged = [site for site in judged if site.verdict == "growing"]
        off = np.array([abs(site.bytes_per_second - rates[site.id]) / site.rate_error for site in judged])
        line = f"{'regular' if regular else 'random':8}1 in {weight:<6}{np.mean(first <= due):8.1%}"
        line += f"{np.mean(off <= 1):16.0%}{np.mean(off <= 2):8.0%}"
        if regular and weight > 1:
            off = np.array(
                [abs(site.live_bytes - rates[site.id] * now) / site.bytes_error for site in judged]
            )
            line += f"{np.mean(off <= 1):18.0%}{np.mean(off <= 2):8.0%}"
        print(line)


def time_updates(label, updates, stacks):
    """Each update reads what a screen shows."""
    analyzer, spent = Analyzer(), []
    for seconds, totals in updates():
        start = time.process_time()
        sites, findings, *_ = analyzer.update(seconds, totals, stacks)
        sites[:50], findings[:3]
        spent.append(1000 * (time.process_time() - start))
    print(f"{label:42}{np.mean(spent):8.1f}{max(spent):8.0f}", flush=True)


def cost(_):
    print(f"{'CPU ms an update':42}    mean    most")
    random = np.random.default_rng(0)
    sites, stacks = simulation.steady_program(random, 200)
    times = ticks(random, 200)
    recorded = list(zip(times, totals_at(times, sites)))
    time_updates("5,000 noisy sites, 200 s", lambda: recorded, stacks)

    def month_of(count, leaking, moments):
        rates, nothing = (np.arange(count) < leaking) * 2.0, np.zeros(count)
        for seconds in moments:
            live = 3 + np.floor(rates * seconds)
            yield (
                seconds,
                Totals(100 * live, live, live, *[nothing] * 3, live, nothing, live > 0, live < 0, nothing),
            )

    month = np.concatenate([np.arange(1.0, 60, 3), np.geomspace(60, 30 * 86400, 30)])
    then_seconds = np.concatenate([month, month[-1] + np.arange(1.0, 500)])
    time_updates("5,000 sites, 100 leaking, after 30 days", lambda: month_of(5000, 100, then_seconds), stacks)

    count = 100_000
    stacks = [stack_of(f"place{n % 2000}", f"caller{n}", *map(str, range(16)), "main") for n in range(count)]
    for leaking in (100, count):
        label = f"100,000 sites, {leaking:,} leaking, 30 days"
        time_updates(label, partial(month_of, count, leaking, month), stacks)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (alarms, caches, weeks, accuracy, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--seconds", type=int, default=90)
    parser.add_argument(
        "--life", type=float, nargs="+", default=[5], help="longest mean lifetime, in seconds"
    )
    arguments = parser.parse_args()
    for name, part in parts.items():
        if arguments.only in (None, name):
            part(arguments)
