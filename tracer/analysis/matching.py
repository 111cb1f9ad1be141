"""Recognises the same stack in two runs, across versions, rebuilds and address randomisation."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

from tracer.model import Frame, Kind, Site, Stack
from tracer.symbols.runtimes import qualified_name
from tracer.symbols.suffixes import without_marks

_HEAD = 4  # functions that tell one bug from another; the routes to them may differ
UNNAMED = "?"


class Signature(NamedTuple):
    kind: Kind
    script: str | None  # the innermost Python function
    names: tuple[str, ...]

    def head(self) -> Signature:
        return self._replace(names=self.names[:_HEAD])

    def resembles(self, other: Signature) -> bool:
        """They differ only by functions that one lacks, as when a compiler has inlined them."""
        return self[:2] == other[:2] and (
            _within(self.names, other.names) or _within(other.names, self.names)
        )


def _within(fewer: Sequence[str], more: Sequence[str]) -> bool:
    remaining = iter(more[: _HEAD + 2])
    return len(fewer) >= 2 and fewer[0] in more[:2] and all(name in remaining for name in fewer[:_HEAD])


def build_ids(sites: Iterable[Site]) -> set[str]:
    return {frame.build_id for site in sites for frame in site.stack.frames if frame.build_id}


def signature(stack: Stack, common_builds: set[str]) -> Signature:
    """Offsets identify unnamed code only in a build that both runs have."""
    frames = stack.frames[stack.lead :]
    names = (_name(frame, frame.build_id in common_builds) for frame in frames)
    script = next((frame.function for frame in frames if frame.language == "python"), None)
    return Signature(stack.kind, script, tuple(name for name, _ in groupby(names)))


def _name(frame: Frame, same_build: bool) -> str:
    if frame.function:
        return frame.function if frame.language == "python" else _plain(frame.function)
    if same_build:
        return f"{frame.build_id}+{frame.offset}"
    library = (frame.module or "").rpartition("/")[2]
    return UNNAMED + re.sub(r"[-_.]?\d.*|\..*| \(deleted\)", "", library)  # libcondor_utils_23_9_6.so


@cache
def _plain(function: str) -> str:
    name = without_marks(function)
    return name if name.startswith("<") else qualified_name(name) or name
