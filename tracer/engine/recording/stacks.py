"""Turns the recorder's records of new stacks into sites."""

from __future__ import annotations

import array
import struct
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from tracer.engine import layout
from tracer.engine.exports import ExportsCache
from tracer.engine.recording.callers import NO_STACK, Callers, Location, RawStack
from tracer.engine.recording.python_frames import PythonFrames
from tracer.engine.recording.system_callers import SystemCallers
from tracer.target.modules import Module, Modules

NOT_YET = -1  # the site of a key whose record has not come
_RECORD_HEAD = struct.Struct("<QHHHH")
_START_UP_CODE_BYTES = 128


def may_leave_known_code(record: bytes) -> bool:
    """Then its last frame may be in a library that has just been loaded, and may soon be unloaded."""
    return bool(_RECORD_HEAD.unpack_from(record)[2] == layout.STACK_NO_RULE)


class Stacks:
    """Several keys can share a site, as the frames inside the allocator or the interpreter are cut."""

    def __init__(
        self, modules: Modules, by_id: Sequence[Module | None], exports: ExportsCache, program: Module | None
    ) -> None:
        self.by_site = [NO_STACK]
        self.python = PythonFrames()
        self._modules, self._modules_by_id = modules, by_id
        self._callers = Callers(exports)
        self.system_callers = SystemCallers(exports, self._callers, self.python, program)
        self._site_by_stack = {NO_STACK: 0}
        self._site_by_key = array.array("q", [0])
        self._awaiting_python: dict[int, RawStack] = {}
        self._locations: dict[int, Location] = {}

    def sites_by_key(self) -> NDArray[np.int64]:
        return np.array(self._site_by_key, np.int64)

    def sites_of(self, keys: NDArray[np.uint64]) -> NDArray[np.int64]:
        """Site 0 stands in for those not yet known."""
        sites: NDArray[np.int64] = np.append(self.sites_by_key(), 0).take(keys.astype(np.int64), mode="clip")
        return np.maximum(sites, 0)

    def _locate(self, frame: int) -> Location:
        if not (location := self._locations.get(frame)):
            identity, address = divmod(frame, 1 << layout.FRAME_MODULE_SHIFT)
            module = self._modules_by_id[identity] or self._modules.at(address)
            module = module or self._modules.just_loaded_at(address)
            location = Location(module, address - module.bias if module else address)
            if identity:
                self._locations[frame] = location
        return location

    def _native(self, record: bytes, doubtful_files: Collection[int]) -> RawStack:
        _, depth, end, shape, _ = _RECORD_HEAD.unpack_from(record)
        frames = tuple(map(self._locate, struct.unpack_from(f"<{depth}Q", record, _RECORD_HEAD.size)))
        complete = end == layout.STACK_COMPLETE
        if end == layout.STACK_NO_RULE and (last := frames[-1].module):
            # The code at an entry point often has no unwind information, and nothing calls it.
            complete = bool(last.elf.entry) and 0 <= frames[-1].offset - last.elf.entry < _START_UP_CODE_BYTES
        for index, (module, _) in enumerate(frames if doubtful_files else ()):
            if module and module.code.inode in doubtful_files:
                frames, complete = (*frames[:index], Location(None, 0)), False
                break
        if shape & layout.SHAPE_SYSTEM_CALL:
            return self.system_callers.attribute(frames, shape, complete)
        return self._callers.attribute(frames, layout.SHAPES[shape], complete)

    def _assign(self, key: int, stack: RawStack) -> None:
        site = self._site_by_stack.setdefault(stack, len(self.by_site))
        if site == len(self.by_site):
            self.by_site.append(stack)
        self._site_by_key.extend([NOT_YET] * (key + 1 - len(self._site_by_key)))
        self._site_by_key[key] = site

    def admit(self, records: Iterable[bytes], doubtful_files: Collection[int]) -> None:
        """A stack is cut at its first frame in a file with one of the doubtful inodes."""
        for record in records:
            key, _, end, _, part = _RECORD_HEAD.unpack_from(record)
            if part == layout.RECORD_WHOLE:
                self._assign(key, self.python.merge(self._native(record, doubtful_files), b"", True))
            elif part == layout.RECORD_NATIVE:
                self._awaiting_python[key] = self._native(record, doubtful_files)
            else:
                native, frames = self._awaiting_python.pop(key), record[_RECORD_HEAD.size :]
                self._assign(key, self.python.merge(native, frames, end == layout.STACK_COMPLETE))
