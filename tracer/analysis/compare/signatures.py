"""Recognises the same stack in two runs, across versions, rebuilds and address randomisation.

A stack is known by the names of its functions, from the program's own outwards. Code without a name is known
by its offset, which means something only within one build. Across builds an unnamed caller may still stand
for "some function of that library", but the function that allocates may not: two bugs would pass for one.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

from tracer.model import Frame, Kind, Stack
from tracer.symbols.runtimes import qualified_name
from tracer.symbols.suffixes import without_marks

_HEAD = 4  # functions that tell one bug from another; the routes to them may differ
_MOST_INLINED = 2  # functions of a head that one compiler may inline, and another not
_UNNAMED = "?"  # starts the name of code that cannot be recognised in the other run


class Builds(NamedTuple):
    """Build ids that both runs have."""

    common: Collection[str]
    named_in_one: Collection[str]  # Only one of the runs had its symbols, so both go by offsets.


class Signature(NamedTuple):
    kind: Kind
    script: str | None  # the innermost Python function
    names: tuple[str, ...]

    def head(self) -> Signature:
        return self._replace(names=self.names[:_HEAD])

    @property
    def is_vague(self) -> bool:
        """Whether its function or that one's caller is unknown. The function may be a mere wrapper."""
        return not self.names or any(name.startswith(_UNNAMED) for name in self.names[:2])

    def resembles(self, other: Signature) -> bool:
        """They differ only by functions that one lacks, as when a compiler has inlined them."""
        if (self.kind, self.script) != (other.kind, other.script) or self.is_vague or other.is_vague:
            return False
        return _within(self.names, other.names) or _within(other.names, self.names)


def _within(fewer: Sequence[str], more: Sequence[str]) -> bool:
    remaining = iter(more[: _HEAD + _MOST_INLINED])
    return len(fewer) >= 2 and fewer[0] in more[:2] and all(name in remaining for name in fewer[:_HEAD])


def signature(stack: Stack, builds: Builds) -> Signature:
    frames = [
        frame
        for frame in stack.frames[stack.lead :]
        if not (frame.inlined and frame.build_id in builds.named_in_one)
    ]
    names = (_name(frame, builds, is_own=not depth) for depth, frame in enumerate(frames))
    script = next((frame.function for frame in frames if frame.language == "python"), None)
    return Signature(stack.kind, script, tuple(name for name, _ in groupby(names)))


def _name(frame: Frame, builds: Builds, is_own: bool) -> str:
    if frame.function and frame.build_id not in builds.named_in_one:
        return frame.function if frame.language == "python" else plain_name(frame.function)
    if frame.build_id in builds.common:
        return f"{frame.build_id}+{frame.offset}"
    if is_own:
        return f"{_UNNAMED}{frame.build_id or frame.module}+{frame.offset}"
    return _UNNAMED + library_name(frame.module)


def library_name(path: str | None) -> str:
    """Without its directory and its version, as in libcondor_utils_23_9_6.so."""
    return re.sub(r"[-_.]?\d.*|\..*| \(deleted\)", "", (path or "").rpartition("/")[2])


@cache
def plain_name(function: str) -> str:
    name = without_marks(function)
    return name if name.startswith("<") else qualified_name(name) or name
