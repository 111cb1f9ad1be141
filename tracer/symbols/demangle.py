"""Turns symbols into the names that the source uses."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Sequence

from tracer.built import built
from tracer.symbols.jobs.worker import Job
from tracer.symbols.sandbox import Sandbox
from tracer.symbols.suffixes import split_suffix
from tracer.text import decode

# A few hundred bytes of symbol can expand without end.
_SECONDS, _MEMORY_BYTES, _CPU_SECONDS_EACH = 60, 128 << 20, 0.5
_MOST_FAILURES = 3  # in one batch, since each can cost a worker all of its CPU limit
_RUST = re.compile(r"_R.*|_ZN.*17h[0-9a-f]{16}E")
_CPP = re.compile(r"_Z[^\n\0]*")

_Demangler = Callable[[Sequence[str], Sandbox], Sequence["str | None"]]


def _cpp(names: Sequence[str], sandbox: Sandbox) -> list[str]:
    command = [built("leaktop-demangle"), os.getpid(), _SECONDS, _MEMORY_BYTES, _CPU_SECONDS_EACH]
    return [decode(line) for line in sandbox.run(list(map(str, command)), "\n".join(names).encode())]


def _rust(names: Sequence[str], sandbox: Sandbox) -> list[str | None]:
    return sandbox.ask(Job("tracer.symbols.jobs.rust", _SECONDS, _MEMORY_BYTES, _CPU_SECONDS_EACH), names)


def _readable(demangler: _Demangler, names: set[str], sandbox: Sandbox) -> dict[str, str | None]:
    """Goes on past a name that ends the worker."""
    readable: dict[str, str | None] = {}
    remaining = sorted(names)
    for _ in range(_MOST_FAILURES):
        if remaining:
            answers = demangler(remaining, sandbox)
            readable.update(zip(remaining, answers))
            remaining = remaining[len(answers) + 1 :]
    return readable


def demangle(symbols: Iterable[str], sandbox: Sandbox | None = None) -> dict[str, str]:
    """A name for every symbol: the symbol itself if it is not mangled, or cannot be understood."""
    sandbox = sandbox or Sandbox()
    bare = {symbol: split_suffix(symbol)[0] for symbol in symbols}
    rust = set(filter(_RUST.fullmatch, bare.values()))
    cpp = set(filter(_CPP.fullmatch, bare.values())) - rust
    readable = _readable(_cpp, cpp, sandbox) | _readable(_rust, rust, sandbox)
    return {symbol: readable.get(name) or name for symbol, name in bare.items()}
