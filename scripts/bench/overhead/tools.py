"""The tracers: each is a wrapper that starts the workload, or a command that attaches to it."""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from overhead import lab

_JEMALLOC = ("env", "LD_PRELOAD=libjemalloc.so.2")
_MERGED_HEADERS = Path("/usr/src/merged-headers")


class Tool(NamedTuple):
    wrapper: Sequence[str] = ()
    attach: Callable[[int], Sequence[str]] | None = None
    ready: str = ""  # what it prints once it records
    baseline: Sequence[str] = ()  # the wrapper of the runs that it is compared with
    takes_turns: bool = False  # it leaves a copy as it found it, which can then be the baseline


def _leaktop(*options: str) -> Tool:
    command = [sys.executable, "-m", "tracer", "top", "--format", "json", *options]
    return Tool(attach=lambda pid: [*command, str(pid)], ready="attached", takes_turns=True)


def _memleak(program: str, ready: str) -> Tool:
    def command(pid: int) -> Sequence[str]:
        # BCC compiles against kernel headers, which Debian splits in two. Any recent version will do.
        merged = lab.LAB / "root" / _MERGED_HEADERS.relative_to("/")
        if not merged.exists():
            for part in ("common", "amd64"):
                tree = max(merged.parent.glob(f"linux-headers-*-{part}"))
                subprocess.run(["cp", "-aT", "--remove-destination", tree, merged], check=True)
        environment = [f"BCC_KERNEL_SOURCE={_MERGED_HEADERS}", "PYTHONUNBUFFERED=1"]
        libc = "/lib/x86_64-linux-gnu/libc.so.6"  # libbpf-tools cuts a longer path short
        return lab.in_chroot([*environment, "stdbuf", "-oL", program, "-p", pid, "-O", libc, 1])

    return Tool(attach=command, ready=ready)


def _heaptrack(pid: int) -> Sequence[str]:
    # Its gdb needs to be in the target's own mount namespace.
    return f"nsenter --target {pid} --mount --root --wd heaptrack -o /tmp/heaptrack -p {pid}".split()


TOOLS = {
    "untraced": Tool(takes_turns=True),
    "gate": _leaktop("--engine", "gate"),
    "gate-20": _leaktop("--engine", "gate", "--budget", "20"),
    "gate-kept-in": _leaktop("--engine", "gate", "--budget", "100"),
    "uprobe": _leaktop("--engine", "uprobe"),
    "jemalloc": Tool(_JEMALLOC),
    "jemalloc-prof": Tool((*_JEMALLOC, "MALLOC_CONF=prof:true"), baseline=_JEMALLOC),
    "heaptrack": Tool(("heaptrack", "-o", "/tmp/heaptrack")),
    "heaptrack-p": Tool(attach=_heaptrack, ready="injection finished"),
    "libbpf-memleak": _memleak("memleak-libbpf", "Tracing outstanding"),
    "bcc-memleak": _memleak("memleak-bpfcc", "stacks with outstanding"),
    "valgrind": Tool(("valgrind", "--vgdb=no", "--num-callers=60", "--log-file=/dev/null")),
}


class Attached:
    def __init__(self, pid: int | None = None) -> None:
        self.pid = pid
        self.shown_ratio = math.nan  # leaktop's own account of its cost, once it has ended

    def cpu_seconds(self) -> float:
        return lab.family_cpu_seconds(self.pid) if self.pid else math.nan


@contextlib.contextmanager
def attached(tool: Tool, pid: int) -> Iterator[Attached]:
    if not tool.attach:
        yield Attached()
        return
    log = lab.ROOT / "build" / f"tool-{os.getpid()}.log"
    with open(log, "w") as output:
        child = subprocess.Popen(tool.attach(pid), cwd=lab.ROOT, stdout=output, stderr=output)
    try:
        while tool.ready not in log.read_text(errors="replace"):
            with contextlib.suppress(subprocess.TimeoutExpired):
                sys.exit(f"A tool ended with status {child.wait(0.05)}; see {log}.")
        yield (state := Attached(child.pid))
    finally:
        for member in list(lab.family(child.pid)) if tool.ready != "attached" else [child.pid]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(member, signal.SIGTERM)
        child.wait()
    if tool.ready == "attached":
        text = log.read_text()
        cost = json.JSONDecoder().raw_decode(text, text.index("{"))[0]["cost"]
        state.shown_ratio = 1 + cost["added_cores"] / max(cost["target_cores"], 1e-9)
