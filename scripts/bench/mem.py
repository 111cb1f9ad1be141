#!/usr/bin/env python3
"""What `leaktop mem` costs on a tree of many processes, and on one with a huge mapping.

Usage: mem.py [PROCESSES=10000] [RESIDENT_GB=4]
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.support import compile_program


@contextlib.contextmanager
def running(program: Path, children: int, gigabytes: float) -> Iterator[int]:
    command = [str(program), str(children), str(gigabytes)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as target:
        assert target.stdout
        try:
            assert target.stdout.readline(), "the target could not start"
            yield target.pid
        finally:
            os.killpg(target.pid, signal.SIGKILL)
        print(
            f"  the target's slowest mmap and munmap: {1000 * float(target.stdout.read().split()[-1]):.1f} ms"
        )


def measure(pid: int, *options: str) -> Any:
    began = time.monotonic()
    command = [sys.executable, "-m", "tracer", "mem", str(pid), "--format", "json", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as leaktop:
        assert leaktop.stdout
        processes = json.load(leaktop.stdout)["processes"]
        usage = os.wait4(leaktop.pid, 0)[2]
    print(
        f"  {' '.join(['mem', *options])}: {time.monotonic() - began:.1f} s, "
        f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss / 1000:.0f} MB"
    )
    return processes


def compare(program: Path, children: int, gigabytes: float) -> None:
    print(f"{gigabytes:g} GB resident in a mapping of 150 GB, and {children:,} children")
    with running(program, children, gigabytes):
        print("  left alone for 20 s")
        time.sleep(20)
    with running(program, children, gigabytes) as pid:
        assert measure(pid)[0]["private_bytes"] >= gigabytes * 1e9
        assert len(measure(pid, "--tree")) == children + 1
        ranked = measure(pid, "--tree", "--duration", "20")
        assert [each["pid"] for each in ranked if each["verdict"] == "growing"] == [pid]
        print(f"  named the one that grows, at {ranked[0]['bytes_per_second'] / 1e6:.2f} MB/s")


def main(processes: str = "10000", gigabytes: str = "4") -> None:
    program = compile_program(Path(__file__).resolve().with_name("mem_target.c"))
    compare(program, int(processes) - 1, 0)
    compare(program, 0, float(gigabytes))


if __name__ == "__main__":
    main(*sys.argv[1:])
