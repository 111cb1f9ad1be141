"""Turns the recorder's records of new stacks into sites."""

from __future__ import annotations

import array
import struct
from collections.abc import Iterable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tracer.engine import layout
from tracer.engine.exports import ExportsCache
from tracer.engine.recording.callers import NO_STACK, Callers, Location, RawStack
from tracer.engine.recording.python_frames import Codes, PythonFrames
from tracer.engine.recording.system_callers import SystemCallers
from tracer.engine.recording.tables import fingerprint_of
from tracer.target.modules import Module, Modules

NOT_YET = -1  # the site of a key whose record has not come
_RECORD_HEAD = struct.Struct("<QHHHHQQ")  # of layout.STACK_RECORD
_START_UP_CODE_BYTES = 128  # glibc's _start takes about 40


def key_and_part(record: bytes) -> tuple[int, int]:
    key, _, _, _, part, *_ = _RECORD_HEAD.unpack_from(record)
    return key, part


def ends_in_a_new_library(record: bytes) -> bool:
    """Then it should be admitted at once, as the library may soon be unloaded."""
    *_, fingerprint = _RECORD_HEAD.unpack_from(record)
    return bool(fingerprint)


class ModuleIds(Protocol):
    by_id: dict[int, Module]
    by_fingerprint: dict[int, Module]


class Stacks:
    """Several keys can share a site, as the frames inside the allocator or the interpreter are cut."""

    def __init__(
        self, modules: Modules, tables: ModuleIds, exports: ExportsCache, program: Module | None, codes: Codes
    ) -> None:
        self.by_site = [NO_STACK]
        self.python = PythonFrames(codes)
        self._modules, self._tables = modules, tables
        self._callers = Callers(exports)
        self.system_callers = SystemCallers(exports, self._callers, self.python, program)
        self._site_by_stack = {NO_STACK: 0}
        self._site_by_key = array.array("q", [0])
        self._awaiting_python: dict[int, bytes] = {}
        self._locations: dict[int, Location] = {}
        # Those of this batch of records, by bias and fingerprint.
        self._new_libraries: dict[tuple[int, int], Module | None] = {}

    def sites_by_key(self) -> NDArray[np.int64]:
        return np.array(self._site_by_key, np.int64)

    def sites_of(self, keys: NDArray[np.uint64]) -> NDArray[np.int64]:
        """Site 0 stands in for those not yet known."""
        sites: NDArray[np.int64] = np.append(self.sites_by_key(), 0).take(keys.astype(np.int64), mode="clip")
        return np.maximum(sites, 0)

    def _locate(self, frame: int) -> Location:
        """A recorded frame is an address, with the id of its module in the bits above."""
        identity, address = divmod(frame, 1 << layout.FRAME_MODULE_SHIFT)
        if not identity:
            return Location(None, address)
        if frame not in self._locations:
            module = self._tables.by_id[identity]
            self._locations[frame] = Location(module, address - module.bias)
        return self._locations[frame]

    def _locate_in_new_library(self, address: int, bias: int, fingerprint: int) -> Location:
        """A frame in a library that the recorder had not been told of. It may have gone again since."""
        if (bias, fingerprint) not in self._new_libraries:
            module = self._modules.mapped_now_at(address)
            if not module or fingerprint_of(module) != fingerprint:
                module = self._tables.by_fingerprint.get(fingerprint)
            self._new_libraries[bias, fingerprint] = module
        module = self._new_libraries[bias, fingerprint]
        return Location(module, address - bias if module else address)

    def _native(self, record: bytes) -> RawStack:
        _, depth, end, shape, _, bias, fingerprint = _RECORD_HEAD.unpack_from(record)
        frames = tuple(map(self._locate, struct.unpack_from(f"<{depth}Q", record, _RECORD_HEAD.size)))
        if fingerprint:
            frames = (*frames[:-1], self._locate_in_new_library(frames[-1].offset, bias, fingerprint))
        complete = end == layout.STACK_COMPLETE
        if end == layout.STACK_NO_RULE and not fingerprint and (last := frames[-1].module):
            # The code at an entry point often has no unwind information, and nothing calls it.
            complete = bool(last.elf.entry) and 0 <= frames[-1].offset - last.elf.entry < _START_UP_CODE_BYTES
        if shape & layout.SHAPE_SYSTEM_CALL:
            return self.system_callers.attribute(frames, shape, complete)
        return self._callers.attribute(frames, layout.SHAPES[shape], complete)

    def decode(self, native: bytes, python: bytes | None = None) -> RawStack:
        """From a stack's one record, or from its two."""
        if not python:
            return self.python.merge(self._native(native), b"", True)
        is_complete = _RECORD_HEAD.unpack_from(python)[2] == layout.STACK_COMPLETE
        return self.python.merge(self._native(native), python[_RECORD_HEAD.size :], is_complete)

    def site_of(self, stack: RawStack) -> int:
        site = self._site_by_stack.setdefault(stack, len(self.by_site))
        if site == len(self.by_site):
            self.by_site.append(stack)
        return site

    def _assign(self, key: int, stack: RawStack) -> None:
        site = self.site_of(stack)
        self._site_by_key.extend([NOT_YET] * (key + 1 - len(self._site_by_key)))
        self._site_by_key[key] = site

    def admit(self, records: Iterable[bytes]) -> None:
        """A stack with Python frames comes as two records, the native one first."""
        self._new_libraries.clear()
        for record in records:
            key, part = key_and_part(record)
            if part == layout.RECORD_WHOLE:
                self._assign(key, self.decode(record))
            elif part == layout.RECORD_NATIVE:
                self._awaiting_python[key] = record
            else:
                self._assign(key, self.decode(self._awaiting_python.pop(key), record))
