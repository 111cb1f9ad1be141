#!/usr/bin/env python3
"""Measures `leaktop scan`. Needs root and gcc; `schedd` needs the lab of tests/condor.

Usage: scan.py sizes [MEGABYTES...]   time over that of a bare read, and memory, for several shapes of heap
       scan.py chap PATH              the same for the chap at that path, which needs gcore
       scan.py pauses                 the longest pause, with many threads and deep stacks
       scan.py schedd [JOBS]          the real schedd with a full queue, idle and under load
       scan.py python [PYTHON...]     a million Python objects, some lost, while the program works
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.support import ROOT, compile_program

LAB = ROOT / "tests/condor"
# A block's size, and the words for scan_large.c.
SHAPES = [(120, "idle whole"), (120, "idle"), (120, ""), (120, "shuffled"), (56, ""), (24, ""), (4000, "")]
READ_BYTES = 256 << 10  # the size at which a bare read is fastest
PAIRS = 3
LOAD = r"""
while [ ! -e enough ]; do
    cluster=$(printf 'executable=/bin/true\nhold=true\nqueue 100' | condor_submit -terse - | cut -d. -f1)
    condor_qedit 1 JobPrio $RANDOM
    condor_q -af ProcId "$cluster"
    condor_rm "$cluster"
done
"""
PYTHON_SERVICE = """
import collections, ctypes, time

class Event:
    def __init__(self, number):
        self.name, self.when, self.tags = f"event-{number}", time.time(), [number]

seen = {number: Event(number) for number in range(100_000)}
recent = collections.deque(map(Event, range(100_000)), 100_000)
for number in range(1000):
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(Event(number)))
print("ready", flush=True)
while True:
    recent.extend(map(Event, range(50)))
    time.sleep(0.01)
"""


def scan(pid: int) -> dict[str, Any]:
    """The result, with what the whole command took."""
    began = time.monotonic()
    command = [sys.executable, "-m", "tracer", "scan", str(pid), "--format", "json"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as scanner:
        result = json.loads(scanner.stdout.read())
        usage = os.wait4(scanner.pid, 0)[2]
    cost = {"cpu": usage.ru_utime + usage.ru_stime, "peak": 1024 * usage.ru_maxrss}
    return result | cost | {"wall": time.monotonic() - began}


def describe(result: dict[str, Any]) -> str:
    return (
        f"{result['wall']:6.2f} s, {result['cpu']:6.2f} CPU s, {result['passes']} passes, "
        f"{result['peak'] / 1e6:4.0f} MB, pause {1000 * result['longest_pause_seconds']:.2f} ms"
        + "".join(f"\n    {spot}" for spot in result["blind_spots"])
    )


@contextlib.contextmanager
def target(*arguments: object) -> Iterator[tuple[int, Callable[[], list[int]]]]:
    """Its pid, and a way to ask for its lost blocks and the longest stall that it has felt."""
    command = [compile_program("scan_large.c"), *" ".join(map(str, arguments)).split()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def ask() -> list[int]:
            print("?", file=child.stdin, flush=True)
            return [int(word) for word in child.stdout.readline().split()]

        child.stdout.readline()
        ask()
        yield child.pid, ask


def bare_read(pid: int) -> float:
    """The seconds that it takes to read the heap once, and do nothing with it."""
    (line,) = (line for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if line.endswith("[heap]"))
    start, end = (int(word, 16) for word in line.split()[0].split("-"))
    buffer, began = bytearray(READ_BYTES), time.monotonic()
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for address in range(start, end, READ_BYTES):
            os.preadv(memory.fileno(), [buffer], address)
    return time.monotonic() - began


def sizes(*megabytes: str) -> None:
    for size in map(int, megabytes or ("1024",)):
        for block, words in SHAPES if size <= 2000 else SHAPES[2:3]:
            with target(size, block, 0, 0, words) as (pid, ask):
                pairs = [(bare_read(pid), scan(pid)) for _ in range(PAIRS if size <= 2000 else 1)]
                lost, stall = ask()
            bare, result = sorted(pairs, key=lambda pair: pair[1]["wall"] / pair[0])[len(pairs) // 2]
            print(
                f"{size:6} MiB of {block:4} B {words:10} {result['wall'] / bare:5.1f} reads, "
                f"{describe(result)}, felt {stall / 1000:.2f} ms; "
                f"memory {result['peak'] / (size << 20):.1%}, found {result['lost_blocks']} of {lost}"
            )


def chap(path: str) -> None:
    with target(1024, 120, 0, 0) as (pid, _), tempfile.TemporaryDirectory() as folder:
        bare, began = bare_read(pid), time.monotonic()
        subprocess.run(["gcore", "-o", f"{folder}/core", str(pid)], check=True, capture_output=True)
        dumped = time.monotonic()
        with subprocess.Popen([path, f"{folder}/core.{pid}"], stdin=subprocess.PIPE) as analyzer:
            analyzer.stdin.write(b"count leaked\n")
            analyzer.stdin.close()
            peak = 1024 * os.wait4(analyzer.pid, 0)[2].ru_maxrss
        reads = (time.monotonic() - dumped) / bare
    print(f"chap: {reads:.0f} reads and {peak / 1e6:.0f} MB, after a gcore of {dumped - began:.1f} s")


def pauses() -> None:
    for threads, stack_kilobytes in ((0, 0), (100, 4), (2000, 4), (50, 7000)):
        with target(100, 120, threads, stack_kilobytes) as (pid, ask):
            result = scan(pid)
            lost, stall = ask()
            time.sleep(result["wall"])
            alone = ask()[1]
        print(
            f"{threads:4} threads {stack_kilobytes:4} KiB deep {describe(result)}, "
            f"felt {stall / 1000:.2f} ms ({alone / 1000:.2f} unscanned); "
            f"found {result['lost_blocks']} of {lost}"
        )


def schedd(jobs: str = "100000") -> None:
    def report(state: str) -> None:
        for _ in range(3):
            result = scan(pid)
            print(
                f"{state:6} {result['live_blocks']} blocks, {result['lost_blocks']} lost: {describe(result)}"
            )

    pid = int(subprocess.check_output([LAB / "schedd", "start"]))
    try:
        subprocess.run([LAB / "load", "fill", jobs], check=True)
        report("idle")
        command = [LAB / "schedd", "run", "bash", "-c", LOAD]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL):
            try:
                report("loaded")
            finally:
                subprocess.run([LAB / "schedd", "run", "touch", "enough"], check=True)
    finally:
        subprocess.run([LAB / "schedd", "stop"], check=True)


def python(*interpreters: str) -> None:
    for interpreter in interpreters or (sys.executable,):
        with subprocess.Popen([interpreter, "-c", PYTHON_SERVICE], stdout=subprocess.PIPE) as child:
            try:
                child.stdout.readline()
                result = scan(child.pid)
            finally:
                child.kill()
        objects = sum(group["blocks"] for group in result["census"] if group["language"] == "python")
        print(f"{interpreter}: {objects:,} objects, {result['lost_blocks']:,} lost: {describe(result)}")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    benchmarks = {"sizes": sizes, "chap": chap, "pauses": pauses, "schedd": schedd, "python": python}
    if len(sys.argv) < 2 or sys.argv[1] not in benchmarks:
        sys.exit(__doc__)
    benchmarks[sys.argv[1]](*sys.argv[2:])
