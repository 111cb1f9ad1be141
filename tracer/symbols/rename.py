"""Names a recording's frames again, from the debug files on this machine."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tracer.blind_spots import BlindSpot
from tracer.model import Frame, Stack
from tracer.symbols.files import Wanted
from tracer.symbols.resolver import Place, Resolver, to_frames
from tracer.symbols.runtimes import lead_index
from tracer.symbols.sandbox import Sandbox


def _bare(frame: Frame) -> Frame:
    return Frame(None, frame.module, frame.offset, build_id=frame.build_id)


class Renaming(NamedTuple):
    found: dict[Frame, tuple[Frame, ...]]
    blind_spots: tuple[BlindSpot, ...]
    offered: dict[str | None, list[str]]  # the files in the directories, by build id

    def frames(self, frames: Sequence[Frame]) -> tuple[Frame, ...]:
        """A frame that had a line keeps it, with what was inlined into it."""
        renamed: list[Frame] = []
        for frame in frames:
            known = frame.inlined or frame.line is not None or bool(renamed and renamed[-1].inlined)
            *inlined, outermost = (frame,) if known else self.found.get(_bare(frame), (frame,))
            if frame.function:
                outermost = outermost._replace(function=frame.function, symbol=frame.symbol)
            renamed += [*inlined, outermost]
        return tuple(renamed)

    def stack(self, stack: Stack) -> Stack:
        frames = self.frames(stack.frames)
        return stack if frames == stack.frames else stack._replace(frames=frames, lead=lead_index(frames))


def rename(frames: Iterable[Frame], debug_directories: Sequence[str] = ()) -> Renaming:
    """Looks up, by build id, every native frame that lacks a line. Give it all of a recording's at once."""
    offsets = defaultdict(set)
    for frame in frames:
        if frame.module and frame.build_id and frame.offset is not None and frame.line is None:
            offsets[Wanted(frame.module, frame.build_id)].add(frame.offset)
    places: dict[Frame, list[Place]] = {}
    sandbox = Sandbox()
    with contextlib.closing(Resolver(None, debug_directories)) as resolver:
        for module, wanted in offsets.items():
            for offset, found in resolver.details(module, wanted, sandbox).items():
                places[Frame(None, module.path, offset, build_id=module.build_id)] = found
    return Renaming(to_frames(places, sandbox), resolver.blind_spots, resolver.offered)
