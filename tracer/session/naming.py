"""Turns the recorder's stacks into the model's, and again as their names arrive."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from tracer.engine.recording.callers import Location, RawStack
from tracer.model import Frame, Stack
from tracer.symbols.runtimes import lead_index
from tracer.symbols.symbolizer import Symbolizer
from tracer.target.modules import Module

_UNKNOWN_CODE = (Frame(None, None, None),)


class Namer:
    def __init__(self, root: str) -> None:
        self.stacks: list[Stack] = []
        self._symbolizer = Symbolizer(root)
        self._frames: dict[Location | Frame, tuple[Frame, ...]] = {}

    @property
    def blind_spots(self) -> list[str]:
        return list(self._symbolizer.blind_spots)

    def close(self) -> None:
        self._symbolizer.close()

    def _request(self, stacks: Sequence[RawStack]) -> None:
        wanted: dict[Module, list[int]] = {}
        for location in set(chain.from_iterable(stack.frames for stack in stacks)) - self._frames.keys():
            if isinstance(location, Frame):
                self._frames[location] = (location,)
                continue
            module, offset = location
            self._frames[location] = _UNKNOWN_CODE
            if module:
                self._frames[location] = (Frame(None, module.path, offset, build_id=module.build_id),)
                wanted.setdefault(module, []).append(offset)
        for module, offsets in wanted.items():
            self._symbolizer.request(module, offsets)

    def _named(self, stack: RawStack) -> Stack:
        frames = tuple(chain.from_iterable(map(self._frames.__getitem__, stack.frames)))
        return Stack(stack.kind, stack.allocator, frames, stack.complete, lead_index(frames))

    def update(self, raw: Sequence[RawStack], wait: float = 0) -> None:
        """Waits up to `wait` seconds for the names that are still being looked up."""
        known = len(self.stacks)
        self._request(raw[known:])
        resolved = {Location(*key): frames for key, frames in self._symbolizer.collect(wait).items()}
        if changed := {location for location, frames in resolved.items() if frames != self._frames[location]}:
            self._frames.update(resolved.items())
            for site in range(known):
                if not changed.isdisjoint(raw[site].frames):
                    self.stacks[site] = self._named(raw[site])
        self.stacks += map(self._named, raw[known:])
