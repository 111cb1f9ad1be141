#!/usr/bin/env python3
"""Measures leaktop's start, its BPF maps and the gate on the lab's schedd. view_footprint.py has the rest.

Usage: footprint.py [OPTION OF top...]
"""

from __future__ import annotations

import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from overhead import lab
from overhead.workloads import WORKLOADS, Running

from tests.support import Tracer


def attach(pid: int, options: list[str]) -> tuple[Tracer, float]:
    began = time.monotonic()
    tracer = Tracer("top", pid, *options, stdout=subprocess.DEVNULL)
    tracer.wait_for("attached")
    return tracer, time.monotonic() - began


def leave(tracer: Tracer) -> None:
    tracer.terminate()
    tracer.communicate()


def work_for(schedd: Running, seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        schedd.work(left)


def drop_cached_pages(paths: list[Path]) -> None:
    for path in filter(Path.is_file, paths):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def megabytes(pattern: str, path: Path, unit: int = 1024) -> float:
    return sum(map(int, re.findall(pattern, path.read_text(), re.DOTALL))) * unit / 1e6


def main(options: list[str]) -> None:
    with WORKLOADS["schedd"].start([]) as schedd:
        place = Path(f"/proc/{schedd.pid}")
        for state in ("cold", "cached"):
            starts = []
            for _ in range(5):
                if state == "cold":
                    trees = (place / "map_files", Path(sys.prefix, "lib"), lab.ROOT / "tracer")
                    drop_cached_pages([path for tree in trees for path in tree.rglob("*")])
                tracer, seconds = attach(schedd.pid, options)
                starts.append(seconds)
                leave(tracer)
            print(f"start to attached, {state}: {statistics.median(starts):.2f} s")

        tracer, _ = attach(schedd.pid, options)
        work_for(schedd, 20)
        maps = [path for path in Path(f"/proc/{tracer.pid}/fdinfo").iterdir() if "map_id" in path.read_text()]
        kernel = {
            re.search(r"map_id:.*", path.read_text())[0]: megabytes(r"memlock:\s*(\d+)", path, 1)
            for path in maps
        }
        print(f"BPF maps: {sum(kernel.values()):.1f} MB")
        gate = re.search(r"memfd:leaktop.*?\n(.*?\nRss:.*?\n){3}", (place / "smaps").read_text(), re.DOTALL)[
            0
        ]
        resident = sum(map(int, re.findall(r"\nRss:\s*(\d+)", gate)))
        print(f"the gate: {resident * 1024 / 1e6:.1f} MB resident")
        leave(tracer)


if __name__ == "__main__":
    main(sys.argv[1:])
