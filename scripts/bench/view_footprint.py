#!/usr/bin/env python3
"""Measures leaktop in a real terminal on the lab's schedd, under `load throughput`. Needs root and tmux.

The live view is reached through the list of processes, and scans once before its memory is read.
"""

from __future__ import annotations

import argparse
import functools
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

from footprint import work_for
from overhead import lab
from overhead.workloads import WORKLOADS

from tests.support import LEAKTOP, wait_until
from tests.terminal import Terminal


def seconds_by_thread(pid: int) -> Counter[int]:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return Counter({int(task.name): int((task / "schedstat").read_text().split()[0]) / 1e9 for task in tasks})


def open_view(terminal: Terminal, pid: int, batch: bool) -> int:
    """Gives leaktop's pid."""
    if batch:
        terminal.run(*LEAKTOP, "top", pid, "--batch")
    else:
        terminal.run(*LEAKTOP)
        terminal.wait_for("Choose a process")
        terminal.press("-l", f"/{pid} condor_schedd\r")
        wait_until(lambda: re.search(rf"COMMAND *\n +{pid} .*filter: ", terminal.screen(), re.DOTALL), "it")
        terminal.press("Enter")
    terminal.wait_for("FUNCTION")
    _shell, leaktop, *_ = lab.family(int(terminal.tmux("display", "-p", "#{pane_pid}")))
    return leaktop


def measure(terminal: Terminal, options: argparse.Namespace) -> None:
    with WORKLOADS["schedd"].start([]) as schedd:
        leaktop = open_view(terminal, schedd.pid, options.batch)
        pass_time = time.sleep if options.idle else functools.partial(work_for, schedd)
        pass_time(options.settle)
        began, before = time.monotonic(), lab.family_cpu_seconds(leaktop)
        threads = seconds_by_thread(leaktop)
        pass_time(options.seconds)
        span = time.monotonic() - began
        print(f"CPU: {(lab.family_cpu_seconds(leaktop) - before) / span:.2%} of a core")
        shares = [f"{used / span:.2%}" for used in (seconds_by_thread(leaktop) - threads).values()]
        print(f"by thread, the oldest first: {', '.join(shares)}")
        if not options.batch:
            terminal.press("s")
            terminal.wait_for("scanning")
            wait_until(lambda: "scanning" not in terminal.screen(), "the scan")
        status = Path(f"/proc/{leaktop}/status").read_text()
        for name, field in (("resident", "VmRSS"), ("peak", "VmHWM")):
            kilobytes = int(re.findall(rf"{field}:\s*(\d+)", status)[0])
            print(f"{name}: {kilobytes * 1024 / 1e6:.1f} MB")
        terminal.press("C-c")
        wait_until(lambda: terminal.screen().rstrip().endswith("ready:"), "leaktop to detach")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", action="store_true", help="the plain table instead")
    parser.add_argument("--idle", action="store_true", help="give the schedd no work")
    parser.add_argument("--settle", type=float, default=20, metavar="SECONDS", help="before measuring")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--size", type=int, nargs=2, default=(120, 40), metavar=("COLUMNS", "LINES"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        terminal = Terminal(Path(directory), *options.size)
        try:
            measure(terminal, options)
        finally:
            terminal.close()


if __name__ == "__main__":
    main()
