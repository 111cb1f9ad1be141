#!/usr/bin/env python3
"""Records 30 simulated days of a schedd-like daemon, and measures the file, the writer and `report`."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from tests.simulated_run import DAY, SimulatedRun  # noqa: E402
from tracer.store.writer import Writer  # noqa: E402


def writer_cores(run: SimulatedRun, writer: Writer, start: float, seconds: int) -> float:
    """With a snapshot a second, as the live loop gives them."""
    used = 0.0
    for second in range(1, seconds + 1):
        snapshot = run.snapshot(start + second)
        before = time.process_time()
        writer.add(snapshot)
        writer.wait()
        used += time.process_time() - before
    return used / seconds


def time_report(path: Path, *options: str) -> str:
    command = [sys.executable, "-m", "tracer", "report", str(path), *options]
    began = time.monotonic()
    child = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return f"{time.monotonic() - began:.2f} s ({usage.ru_utime + usage.ru_stime:.2f} s of CPU time)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=5000, help="that hold something at any one time")
    parser.add_argument("--steps", type=int, default=1000, help="snapshots in the 30 days")
    parser.add_argument("--keep", type=Path, help="where to leave the recording")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        path = options.keep or Path(directory, "month.leaktop")
        run, writer = SimulatedRun(options.sites), Writer(path)
        print(f"writer, first minute: {writer_cores(run, writer, 0, 60):.2%} of a core")
        run.record(writer, 30 * DAY, options.steps)
        print(f"writer, after 30 days: {writer_cores(run, writer, 30 * DAY, 60):.2%} of a core")
        writer.close()
        print(f"file: {path.stat().st_size / 1e6:.1f} MB")
        for arguments in (
            [],
            ["--format", "json"],
            ["--format", "pprof"],
            ["--since", "1d", "--until", "20d"],
        ):
            print(f"report {' '.join(arguments)}: {time_report(path, *arguments)}")


if __name__ == "__main__":
    main()
