"""Turns the recorder's stacks into the model's, and again as their names arrive.

Names come from helper processes, some time after they were asked for. Until then a frame is a module and an
offset. When names arrive, the stacks that may have those frames are marked stale, and are built again. To
find them without an index, the updates are numbered. Each location remembers the update in which it was
first seen, and each stack the one in which it first got frames. A stack that is older than a location cannot
contain it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import chain

import numpy as np

from tracer.analysis.columns import widened
from tracer.blind_spots import BlindSpot, names
from tracer.engine.recording.callers import Location, RawStack
from tracer.growth import Indices
from tracer.model import Frame, Kind, Stack
from tracer.series import Floats
from tracer.symbols.runtimes import lead_index
from tracer.symbols.symbolizer import Symbolizer
from tracer.target.modules import Module

_STACKS_AN_UPDATE = 10_000  # each takes some 15 µs, here and in the analysis
_UNKNOWN_CODE = (Frame(None, None, None),)
_NOT_YET = -1  # in place of an update's number


@functools.cache
def _frameless(kind: Kind, allocator: str) -> Stack:
    return Stack(kind, allocator, (), complete=False)


class Namer:
    def __init__(self, root: str) -> None:
        self.stacks: list[Stack] = []  # this and the next two are by site
        self._framed_in = np.zeros(0, np.int64)
        self._stale = np.zeros(0, bool)
        self._symbolizer = Symbolizer(root)
        self._frames: dict[Location | Frame, tuple[Frame, ...]] = {}
        self._asked_in: dict[Location, int] = {}
        self._update = 0
        self._timed_out_after = 0.0  # seconds, if the last wait for names did

    @property
    def blind_spots(self) -> list[BlindSpot]:
        spots = list(self._symbolizer.blind_spots)
        if (self._framed_in == _NOT_YET).any():
            spots.append(names.FRAMES_PENDING())
        if self._timed_out_after:
            spots.append(names.NAMING_TIMED_OUT(seconds=self._timed_out_after))
        return spots

    def close(self) -> None:
        self._symbolizer.close()

    def _ask_about(self, raw: Sequence[RawStack], sites: Indices) -> None:
        new = sites[self._framed_in[sites] == _NOT_YET]
        self._framed_in[new] = self._update
        locations = set(chain.from_iterable(raw[site].frames for site in new.tolist()))
        wanted: dict[Module, list[int]] = {}
        for location in locations.difference(self._frames):
            if isinstance(location, Frame):
                self._frames[location] = (location,)
            elif module := location.module:
                self._frames[location] = (
                    Frame(None, module.path, location.offset, build_id=module.build_id),
                )
                self._asked_in[location] = self._update
                wanted.setdefault(module, []).append(location.offset)
            else:
                self._frames[location] = _UNKNOWN_CODE
        for module, offsets in wanted.items():
            self._symbolizer.request(module, offsets)

    def _take_names(self, wait: float) -> None:
        asked_in = []
        for key, frames in self._symbolizer.collect(wait).items():
            location = Location(*key)
            if frames != self._frames[location]:
                self._frames[location] = frames
                asked_in.append(self._asked_in[location])
        if asked_in:
            self._stale |= self._framed_in >= min(asked_in)

    def _give_frames(self, raw: Sequence[RawStack], sites: Indices) -> None:
        self._stale[sites] = False
        for site in sites.tolist():
            kind, allocator, locations, complete = raw[site]
            frames = tuple(chain.from_iterable(map(self._frames.__getitem__, locations)))
            if (frames, complete) != (self.stacks[site].frames, self.stacks[site].complete):
                self.stacks[site] = Stack(kind, allocator, frames, complete, lead_index(frames))

    def update(self, raw: Sequence[RawStack], wait: float = 0, held: Floats | None = None) -> None:
        """Does a bounded amount, first for the sites that have `held` the most.

        With `wait`, it does everything, and waits up to so many seconds for the names.
        """
        self._update += 1
        self.stacks += [_frameless(stack.kind, stack.allocator) for stack in raw[len(self.stacks) :]]
        self._framed_in = widened(self._framed_in, len(raw), _NOT_YET)
        self._stale = widened(self._stale, len(raw), True)
        if wait:
            self._ask_about(raw, np.flatnonzero(self._stale))
        self._take_names(wait)
        sites = np.flatnonzero(self._stale)
        if wait:
            self._timed_out_after = 0 if self._symbolizer.idle else wait
        elif len(sites) > _STACKS_AN_UPDATE:
            if held is not None:  # equals stay in order, as in the ranking
                sites = sites[np.argsort(-held[sites], kind="stable")]
            sites = sites[:_STACKS_AN_UPDATE]
        self._ask_about(raw, sites)
        self._give_frames(raw, sites)
