#!/usr/bin/env python3
"""What `leaktop watch` costs on many processes, with a textfile and ads: in real time, and over a month.

For the month the service's clock jumps three hours at each step, and fifty processes are replaced each day.

Usage: watch.py [PROCESSES=1000] [SECONDS=360]
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tracer.target.memory import sizes
from tracer.views.exports.collectors import Collectors
from tracer.watching.case import boot_seconds
from tracer.watching.folder import Folder
from tracer.watching.notices import Notices
from tracer.watching.roster import Roster
from tracer.watching.service import Plan, Service

ROOT = Path(__file__).resolve().parents[2]
LEAKTOP = [sys.executable, "-m", "tracer"]
SETTLING_SECONDS = 30
STEPS_A_DAY, DAYS = 8, 30


def megabytes(pid: int, which: str) -> float:
    return sizes(Path(f"/proc/{pid}/status").read_bytes())[which] / 1e6


def cpu_seconds(pid: int) -> float:
    return (
        sum(int(task.read_text().split()[0]) for task in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    )


def in_real_time(pid: int, seconds: float, directory: Path) -> None:
    files = ["--textfile", directory / "leaktop.prom", "--classad", directory / "leaktop.ad"]
    with subprocess.Popen(
        [*LEAKTOP, "watch", str(pid), "--tree", "-o", directory / "real", *files], cwd=ROOT
    ) as watch:
        try:
            time.sleep(SETTLING_SECONDS)
            before = cpu_seconds(watch.pid)
            time.sleep(seconds)
            share = (cpu_seconds(watch.pid) - before) / seconds
            print(f"{seconds:.0f} s: {share:.3%} of a core, at most {megabytes(watch.pid, 'VmHWM'):.1f} MB")
        finally:
            watch.terminate()


def over_a_month(target: subprocess.Popen[bytes], directory: Path) -> None:
    now, folder = boot_seconds(), Folder(directory / "month")
    collectors = Collectors(directory / "leaktop.prom", None, directory / "leaktop.ad")
    with folder.claimed(), contextlib.closing(collectors):
        service = Service(
            Roster([str(target.pid)], True, False, print),
            folder,
            Plan(patience=1800, most_bytes=500e6),
            Notices(None, print),
            lambda board: collectors.offer(lambda: board, at_once=True),
            lambda: now,
        )
        for day in range(1, DAYS + 1):
            began = time.process_time()
            for _ in range(STEPS_A_DAY):
                now += 86400 / STEPS_A_DAY
                service.step()
            step_seconds = (time.process_time() - began) / STEPS_A_DAY
            target.stdin.write(b"\n")
            assert target.stdout.readline()
            if day in (1, 5, 10, 20, 25, DAYS):
                size, count = megabytes(os.getpid(), "VmRSS"), len(service.census.members)
                print(f"day {day}: {count:,} processes, {size:.1f} MB, {1000 * step_seconds:.0f} ms a step")


def main(processes: str = "1000", seconds: str = "360") -> None:
    """Nothing of the tests is imported, since pytest would count as the service's memory."""
    with tempfile.TemporaryDirectory() as directory:
        program, pipes = Path(directory, "target"), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        subprocess.run(["gcc", "-O2", Path(__file__).with_name("watch_target.c"), "-o", program], check=True)
        with subprocess.Popen([program, str(int(processes) - 1)], bufsize=0, **pipes) as target:
            assert target.stdout.readline()
            time.sleep(6)  # younger children are not watched yet
            in_real_time(target.pid, float(seconds), Path(directory))
            over_a_month(target, Path(directory))


if __name__ == "__main__":
    main(*sys.argv[1:])
