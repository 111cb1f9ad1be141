"""Turns symbols into the names that the source uses."""

from __future__ import annotations

import re
from collections.abc import Iterable

from tracer.symbols.jobs.worker import Job
from tracer.symbols.sandbox import Sandbox

# A few hundred bytes of symbol can expand without end.
_JOB = Job("tracer.symbols.jobs.demangling", seconds=60, memory_bytes=128 << 20, cpu_seconds_each=0.5)
_MOST_FAILURES = 3
# What compilers and linkers append to a function's pieces and versions. It changes from build to build.
_SUFFIX = re.compile(r"(\.(cold|isra|part|constprop|lto_priv|llvm|localalias|__uniq|\d+))*(@.*)?$")


def demangle(symbols: Iterable[str], sandbox: Sandbox | None = None) -> dict[str, str]:
    """A name for every symbol: the symbol itself if it is not mangled, or cannot be understood."""
    bare = {symbol: _SUFFIX.sub("", symbol) or symbol for symbol in symbols}
    remaining = sorted({name for name in bare.values() if name.startswith(("_Z", "_R"))})
    readable: dict[str, str | None] = {}
    for _ in range(_MOST_FAILURES):
        answers = (sandbox or Sandbox()).ask(_JOB, remaining)
        readable.update(zip(remaining, answers))
        remaining = remaining[len(answers) + 1 :]
    return {symbol: readable.get(name) or name for symbol, name in bare.items()}
