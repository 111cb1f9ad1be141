"""Tells from the stack of a system call which function the program called, or that the allocator made it."""

from __future__ import annotations

import re
from itertools import takewhile

from tracer.engine import layout
from tracer.engine.exports import ExportsCache
from tracer.engine.image import gate_image
from tracer.engine.recording.callers import NO_STACK, Callers, Location, RawStack
from tracer.engine.recording.python_frames import PythonFrames
from tracer.engine.recording.system_calls import BY_NUMBER
from tracer.target.maps import GATE_PATH
from tracer.target.modules import Module
from tracer.target.process import Process

# The one site of all that the heap's allocator, or Python's, maps for itself. It is never shown.
ALLOCATORS_OWN = RawStack("mmap", "", (), True)
_ALLOCATOR_LIBRARY = re.compile(r"lib(jemalloc|tcmalloc|mimalloc)")
_DEEPEST_ALLOCATOR = 24  # frames from an allocator's mmap up to its entry point, with room to spare


def _in_allocator(frame: Location) -> bool:
    return bool(frame.module and _ALLOCATOR_LIBRARY.match(frame.module.name))


class SystemCallers:
    def __init__(
        self, exports: ExportsCache, callers: Callers, python: PythonFrames, program: Module | None
    ) -> None:
        self._exports, self._callers, self._python, self._program = exports, callers, python, program
        self._allocating: dict[Location, bool] = {}
        self._gates: list[range] = []

    def find_gates(self, process: Process) -> None:
        """No stack is unwound past the gate's frame, but only the allocator is ever called from it."""
        self._gates = [
            range(code.start, code.end) for code in process.executable_maps() if code.path == GATE_PATH
        ]

    def _is_allocating(self, frame: Location) -> bool:
        """Whether the frame is in an allocator's function, or calls one."""
        if not frame.module:
            return any(frame.offset in gate for gate in self._gates)
        if frame not in self._allocating:
            exports = self._exports[frame.module]
            symbols = exports.defined if frame.module is self._program else exports.dynamic
            names = [name for name, at in symbols.items() if 0 <= frame.offset - at.address < at.size]
            shapes = {gate_image().shapes.get(name or "") for name in (*names, self._callers.callee(frame))}
            self._allocating[frame] = bool(shapes - {None, "OPEN"})
        return self._allocating[frame]

    def attribute(self, frames: tuple[Location, ...], shape: int, complete: bool) -> RawStack:
        """Starts the stack at the first frame outside the C library, and names the function that it called.

        What an allocator maps for itself is counted by its blocks already, so it must not count again here.
        """
        call = BY_NUMBER[shape % layout.SYSTEM_CALLS]
        beneath = list(takewhile(lambda at: self._callers.in_c_library(at) or _in_allocator(at), frames))
        first = len(beneath) % len(frames)  # 0 if all of them are beneath the program
        function = self._callers.imported_callee(frames[first]) if first else None
        is_mapping = call.effect in ("MMAP", "MREMAP")
        if is_mapping and (
            any(map(self._is_allocating, frames[:_DEEPEST_ALLOCATOR]))
            or (any(map(_in_allocator, beneath)) and function != call.name)  # tcmalloc has an mmap of its own
            or (shape & layout.SHAPE_LIKE_AN_ARENA and self._python.is_interpreter(frames[first]))
        ):
            return ALLOCATORS_OWN
        if is_mapping and beneath and not first:  # cut short in the C library, so it may be malloc's
            return NO_STACK
        # Without the function's name, the C library's frames must tell what was called.
        kept = frames[first if function or first == 1 else 0 :]
        return RawStack("mmap" if is_mapping else "fd", function or call.name, kept, complete)
