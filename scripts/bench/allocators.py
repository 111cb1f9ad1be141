#!/usr/bin/env python
"""Real programs on jemalloc. Run it as root.

  allocators.py cost SERVER [PAIRS] [SECONDS]   CPU time a command of a traced server, against its twin's
  allocators.py server SERVER                   scans it under load, and compares with its own statistics
  allocators.py frames PYTHON                   scans a Python that works with pyarrow and polars

SERVER is the path of valkey-server or redis-server, with its -cli and -benchmark beside it.
"""

from __future__ import annotations

import contextlib
import json
import math
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

LEAKTOP = [sys.executable, "-m", "tracer"]
KEYS = 50_000
FRAMES = """
import io, itertools, time, polars, pyarrow, pyarrow.compute, pyarrow.parquet
pyarrow.set_memory_pool(pyarrow.jemalloc_memory_pool())
kept = {}
for turn in itertools.count():
    table = pyarrow.table({"key": [str(n % 97) for n in range(5000)], "value": range(5000)})
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    frame = polars.read_parquet(file.getvalue())
    kept[turn % 20] = frame.join(frame.group_by("key").sum(), on="key").sort("value").to_arrow(), table
    if turn == 20:
        print("ready", flush=True)
    time.sleep(0.05)
"""


@contextlib.contextmanager
def running(*command: object, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(list(map(str, command)), **{"stdout": subprocess.DEVNULL, **options}) as child:
        try:
            yield child
        finally:
            child.kill()


class Server:
    def __init__(self, path: str, stack: contextlib.ExitStack, *prefix: str) -> None:
        self._path, self._stack = path, stack
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        options = "--bind", "127.0.0.1", "--port", self._port, "--save", ""
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        self.pid = stack.enter_context(running(*prefix, path, *options, "--dir", folder)).pid
        while not self.info():
            time.sleep(0.1)

    def _tool(self, name: str) -> list[str]:
        return [self._path.removesuffix("server") + name, "-h", "127.0.0.1", "-p", str(self._port)]

    def info(self) -> dict[str, str]:
        text = subprocess.run([*self._tool("cli"), "info"], capture_output=True, text=True).stdout
        return dict(line.split(":", 1) for line in text.splitlines() if ":" in line)

    def load(self, *options: object, prefix: tuple[str, ...] = ()) -> subprocess.Popen[bytes]:
        return self._stack.enter_context(
            running(*prefix, *self._tool("benchmark"), "-q", "-r", KEYS, *options)
        )

    def work(self) -> tuple[int, int]:
        """Nanoseconds of CPU time, and commands."""
        threads = Path(f"/proc/{self.pid}/task").glob("*/schedstat")
        spent = sum(int(each.read_text().split()[0]) for each in threads)
        return spent, int(self.info()["total_commands_processed"])


def cost_of_a_pair(path: str, seconds: int, traced: int) -> float:
    """Both share one core, and their clients the other. A list grows, so that there are bursts of probes."""
    with contextlib.ExitStack() as stack:
        servers = [Server(path, stack, "taskset", "-c", "0") for _ in range(2)]
        for server in servers:
            other_core = ("taskset", "-c", "1")
            server.load(
                "-l", "-n", 10**9, "-c", 8, "-P", 16, "set", "key:__rand_int__", "value", prefix=other_core
            )
            server.load("-l", "-n", 10**9, "-c", 1, "rpush", "list", "x" * 200, prefix=other_core)
        time.sleep(2)
        before = [server.work() for server in servers]
        command = [*LEAKTOP, "top", str(servers[traced].pid), "--format", "json", "--duration", str(seconds)]
        result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        after = [server.work() for server in servers]
    costs = [(end[0] - start[0]) / (end[1] - start[1]) for start, end in zip(before, after)]
    found = [
        (each["owner"], [frame["function"] for frame in each["frames"][:4]]) for each in result["findings"]
    ]
    print(f"{costs[traced] / costs[1 - traced]:.3f}", found[:1], flush=True)
    return costs[traced] / costs[1 - traced]


def cost(path: str, pairs: str = "10", seconds: str = "60") -> None:
    logs = [math.log(cost_of_a_pair(path, int(seconds), pair % 2)) for pair in range(int(pairs))]
    error = statistics.stdev(logs) / math.sqrt(len(logs))
    print(f"traced against untraced: {math.exp(statistics.fmean(logs)):.3f}, standard error {error:.3f}")


def scan(pid: int, when: str) -> Any:
    result = json.loads(subprocess.check_output([*LEAKTOP, "scan", str(pid), "--format", "json"]))
    lost = [(each["type"], each["size"], each["blocks"]) for each in result["groups"][:8]]
    print(f"{when}: {result['live_bytes']} B in use, {result['lost_bytes']} B lost", lost, result["judged"])
    print(*result["blind_spots"], sep="\n", end="\n" * bool(result["blind_spots"]), flush=True)
    return result


def server(path: str) -> None:
    with contextlib.ExitStack() as stack:
        target = Server(path, stack)
        load = target.load(
            "-l", "-n", 20_000, "-c", 4, "-P", 8, "-t", "set,get,lpush,lpop,sadd,hset,zadd,mset"
        )
        for _ in range(3):
            time.sleep(2)
            scan(target.pid, "under load")
        load.kill()
        time.sleep(2)
        in_use, own = scan(target.pid, "at rest")["live_bytes"], int(target.info()["allocator_allocated"])
        print(f"jemalloc counts {own} B with its caches; the scan has {in_use / own:.2%}")


def frames(python: str) -> None:
    with running(python, "-c", FRAMES, stdout=subprocess.PIPE) as child:
        assert child.stdout and child.stdout.readline()
        for _ in range(3):
            scan(child.pid, "at work")
            time.sleep(3)


if __name__ == "__main__":
    commands: dict[str, Any] = {"cost": cost, "server": server, "frames": frames}
    if len(sys.argv) < 3 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
