#!/usr/bin/env python3
"""Times `report` on many leaking stacks with as many rules, as a multiple of its time with none."""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from tests import sample_run  # noqa: E402
from tracer.analysis.findings import group  # noqa: E402
from tracer.analysis.suppressions import write  # noqa: E402
from tracer.model import Frame, Site, Snapshot, Stack  # noqa: E402
from tracer.store.writer import save  # noqa: E402

MOST_RATIO = 5
DEPTH = 14


def frame(number: int, prefix: str) -> Frame:
    name = f"{prefix}_request_{number}"
    function = f"Subsystem{number % 97}::{name}(classad::ClassAd const&, int)"
    symbol = f"_ZN11Subsystem{number % 97}{len(name)}{name}ERKN7classad7ClassAdEi"
    return Frame(
        function, "/usr/lib/libdaemon.so", 57 * number, f"unit{number % 300}.cpp", number, symbol=symbol
    )


def leaks(count: int, prefix: str) -> Snapshot:
    """Every stack has a function of its own, and random callers among a thousand."""
    chance, callers = random.Random(1), [frame(count + number, prefix) for number in range(1000)]
    stacks = ((frame(number, prefix), *chance.choices(callers, k=DEPTH)) for number in range(count))
    sites = [
        Site(number, Stack("heap", "malloc", frames, True), 2000, 10, verdict="lost", bytes_per_second=10)
        for number, frames in enumerate(stacks)
    ]
    return sample_run.snapshot(sites=sites, findings=group(sites), ended="the time was up")


def rule_sets(count: int, snapshot: Snapshot) -> dict[str, str]:
    strangers = leaks(count, "other")
    block = "{{\nrule\nMemcheck:Leak\n...\nfun:*request_{}E*\n...\nfun:{}\n}}\n"
    return {
        "valgrind, written from the run": write(snapshot, "valgrind"),
        "valgrind, none matches": write(strangers, "valgrind"),
        "valgrind, with ... and *": "".join(block.format(n, "*" if n % 2 else "main") for n in range(count)),
        "LeakSanitizer, written from the run": write(snapshot, "lsan"),
        "LeakSanitizer, none matches": write(strangers, "lsan"),
        "LeakSanitizer, with *": "".join(f"leak:Subsystem*::handle*_{2 * n}(\n" for n in range(count)),
    }


def cpu_seconds(*arguments: object) -> float:
    command = [sys.executable, "-m", "tracer", "report", *map(str, arguments)]
    child = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000, help="of stacks, and of rules")
    parser.add_argument("--pairs", type=int, default=3, help="of runs, with and without the rules")
    options = parser.parse_args()
    worst = 0.0
    with tempfile.TemporaryDirectory() as directory:
        recording, rules = Path(directory, "run.leaktop"), Path(directory, "rules")
        save(sample_run.Recorded(snapshot := leaks(options.count, "handle")), recording)
        for name, text in rule_sets(options.count, snapshot).items():
            rules.write_text(text)
            pairs = [
                (cpu_seconds(recording), cpu_seconds(recording, "--suppressions", rules))
                for _ in range(options.pairs)
            ]
            ratio = statistics.median(with_rules / without for without, with_rules in pairs)
            print(f"{name:38} {ratio:4.1f} times {min(pairs)[0]:.2f} s of CPU time", flush=True)
            worst = max(worst, ratio)
    if worst > MOST_RATIO:
        sys.exit(f"That is more than {MOST_RATIO} times.")


if __name__ == "__main__":
    main()
