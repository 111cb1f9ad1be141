#!/usr/bin/env python3
"""`run --fail-on-leak` beside valgrind and a preloaded LeakSanitizer, on two clean suites. Needs root."""

from __future__ import annotations

import argparse
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.support import LEAKTOP, ROOT, compile_program

SCHEDD_MALLOCS_PER_SECOND = 1.15e6  # of its CPU time
MALLOCS_A_RECORD = 4


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float  # of the tool and all the processes


def measure(command: Sequence[object]) -> Cost:
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    done = subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True)
    seconds, after = time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        sys.exit(f"{command[0]} exited with {done.returncode}:\n{done.stderr}")
    return Cost(seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)


def short_suite(processes: int) -> list[object]:
    program = compile_program("short_test.cpp")
    return ["sh", "-c", f"i=0; while [ $i -lt {processes} ]; do {program} careful || exit; i=$((i+1)); done"]


def long_test(seconds: float) -> list[object]:
    """With as much other work as brings it down to the schedd's rate of mallocs."""
    program = compile_program(Path(__file__).with_name("check_long.cpp").resolve())
    trial, many = 200_000, 20
    bare, busy = (measure([program, trial, passes]).cpu_seconds / trial for passes in (0, many))
    wanted = MALLOCS_A_RECORD / SCHEDD_MALLOCS_PER_SECOND
    return [program, int(seconds / wanted), max(round(many * (wanted - bare) / (busy - bare)), 0)]


def compare(title: str, command: list[object], rounds: int) -> None:
    sanitizer = subprocess.check_output(["gcc", "-print-file-name=liblsan.so"], text=True).strip()
    tools = {
        "alone": [],
        "leaktop": [*LEAKTOP, "run", "--fail-on-leak", "--"],
        "valgrind": ["valgrind", "-q", "--trace-children=yes", "--leak-check=full"],
        "LeakSanitizer": ["env", f"LD_PRELOAD={sanitizer}"],
    }
    runs = [{name: measure([*tool, *command]) for name, tool in tools.items()} for _ in range(rounds)]
    print(f"{title}\n{'':14} {'seconds':>8} {'CPU':>8}   valgrind's over these (seconds, CPU)")
    for name in tools:
        costs = [statistics.median(run[name][field] for run in runs) for field in (0, 1)]
        ratios = [
            statistics.median(run["valgrind"][field] / run[name][field] for run in runs) for field in (0, 1)
        ]
        print(f"{name:14} {costs[0]:8.2f} {costs[1]:8.2f}   {ratios[0]:7.1f} {ratios[1]:7.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=200, help="in the suite of short tests")
    parser.add_argument("--seconds", type=float, default=5, help="that the long test takes alone")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.processes:
        compare(f"{options.processes} short processes", short_suite(options.processes), options.rounds)
    if options.seconds:
        compare("one long test", long_test(options.seconds), options.rounds)


if __name__ == "__main__":
    main()
