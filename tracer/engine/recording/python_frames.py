"""Tells the recorder where the target's Python is, and merges its frames with the native ones."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from tracer.blind_spots import BlindSpot, stacks
from tracer.engine import layout
from tracer.engine.recording.callers import Location, RawStack
from tracer.engine.recording.python_lines import line_at
from tracer.model import Frame
from tracer.target.cpython import VERSIONS, Interpreter, Unsupported, find_interpreter
from tracer.target.modules import Module
from tracer.text import decode

_CODE_HEAD = struct.Struct("<QiIII")  # of layout.CODE_RECORD
_FRAME = struct.Struct("<QiI")  # layout.PYTHON_FRAME
_ENCODINGS = {1: "latin-1", 4: "utf-32-le"}  # by the bytes that a string has for each character
_THREAD_ID_GLIBC, _THREAD_ID_MUSL = 720, 48  # in struct pthread
# Any other module that holds an interpreter also holds a program, whose frames must stay.
_ONLY_AN_INTERPRETER = re.compile(r"(lib|platform-)?python[\d.]*(\.so[\d.]*)?$")


def _text(data: bytes, width: int) -> str | None:
    if width == 2:  # UCS-2, in which a surrogate stands for itself
        data, width = b"".join(data[at : at + 2] + b"\0\0" for at in range(0, len(data), 2)), 4
    if width not in _ENCODINGS:
        return None
    try:
        return decode(data.decode(_ENCODINGS[width], "surrogatepass").encode("utf-8", "surrogateescape"))
    except UnicodeError:
        return None


class _Code:
    def __init__(self) -> None:
        self.name: str | None = None
        self.file: str | None = None
        self.lines: bytes | None = None
        self.first_line = 0
        self.frames: dict[int, Frame] = {}  # by instruction


class Codes(dict[int, _Code]):
    """The code objects that the recorder has sent, by a digest of their contents, in any process."""

    def __missing__(self, identity: int) -> _Code:
        code = self[identity] = _Code()
        return code

    def learn(self, record: bytes) -> None:
        """Take in a part of a code object."""
        identity, first_line, size, part, width = _CODE_HEAD.unpack_from(record)
        code, data = self[identity], record[_CODE_HEAD.size : _CODE_HEAD.size + size]
        code.first_line = first_line
        code.frames.clear()
        if part == layout.CODE_NAME:
            code.name = _text(data, width)
        elif part == layout.CODE_FILE:
            code.file = _text(data, width)
        elif width:
            code.lines = data


class PythonFrames:
    def __init__(self, codes: Codes) -> None:
        self.interpreter: Interpreter | None = None
        self._examined: set[Module] = set()
        self._codes = codes
        self._spots: dict[BlindSpot, None] = {}

    @property
    def blind_spots(self) -> list[BlindSpot]:
        return list(self._spots)

    def _examine(self, module: Module, program: Module | None) -> Interpreter | None:
        try:
            return find_interpreter(module, program)
        except Unsupported as which:
            spot = stacks.PYTHON_UNSUPPORTED(
                module=module.name, build=which, oldest=VERSIONS[0], newest=VERSIONS[-1]
            )
            self._spots[spot] = None
            return None

    def publish(
        self, python: NDArray[Any], loaded: Sequence[Module], program: Module | None, musl: bool
    ) -> None:
        """Of several interpreters, the one that was found last is followed."""
        fresh = [module for module in loaded if module not in self._examined]
        self._examined = set(loaded)
        for found in filter(None, (self._examine(module, program) for module in fresh)):
            module = found.module
            if self.interpreter and self.interpreter.module in loaded:
                self._spots[stacks.PYTHON_SEVERAL(path=module.path)] = None
            self.interpreter = found
            python["runtime"] = 0
            python["module"] = module.start, module.end - module.start
            python["thread_id"] = _THREAD_ID_MUSL if musl else _THREAD_ID_GLIBC
            python["version"], python["code_type"] = found.version, found.code_type
            for name, offset in found.offsets.items():
                python[name] = offset
            python["runtime"] = found.runtime

    def is_interpreter(self, at: Location | Frame) -> bool:
        if not self.interpreter or not isinstance(at, Location) or not at.module:
            return False
        return at.module.code.inode == self.interpreter.module.code.inode

    def _frame(self, version: int, identity: int, instruction: int) -> Frame:
        code = self._codes[identity]
        if instruction not in code.frames:
            line = None if code.lines is None else line_at(version, code.lines, code.first_line, instruction)
            code.frames[instruction] = Frame(code.name, None, None, code.file, line, "python")
            if code.name is None or code.file is None or code.lines is None:
                self._spots[stacks.PYTHON_FRAMES_UNNAMED()] = None
        return code.frames[instruction]

    def _runs(self, version: int, frames: bytes) -> Iterator[list[Frame]]:
        """The frames of each call of the evaluation loop, innermost first."""
        run: list[Frame] = []
        for identity, instruction, is_entry in _FRAME.iter_unpack(frames):
            if identity:
                run.append(self._frame(version, identity, instruction))
            if is_entry:
                yield run
                run = []
        yield run

    def merge(self, stack: RawStack, frames: bytes, complete: bool) -> RawStack:
        """Put the recorder's Python `frames` in the place of the interpreter's native ones.

        Each native frame of the evaluation loop runs one or more Python frames, of which the outermost is
        marked as an entry. So the Python frames are cut into runs at those marks, and each run takes the
        place of the next such native frame. The interpreter's other frames are left out.
        """
        if not (interpreter := self.interpreter) or not stack.frames:  # a site that stands for many stacks
            return stack
        own = list(map(self.is_interpreter, stack.frames))
        loops = [
            is_own and any(at.offset in part for part in interpreter.loop)
            for is_own, at in zip(own, stack.frames)
        ]
        runs = list(self._runs(interpreter.version, frames))
        if not any(runs):
            if any(loops) and not frames:
                self._spots[stacks.PYTHON_FRAMES_MISSING()] = None
            return stack
        hides_own_frames = bool(_ONLY_AN_INTERPRETER.match(interpreter.module.name))
        merged: list[Location | Frame] = []
        rest_at = len(stack.frames)
        for at, is_own, is_loop in zip(stack.frames, own, loops):
            if is_loop and not runs and not complete:
                break  # the Python frames end here, so the stack does
            if is_loop:
                merged += runs.pop(0) if runs else ()
                rest_at = len(merged)
            elif not (is_own and hides_own_frames):
                merged.append(at)
        # What the native stack was too short for. Code compiled by Cython can add frames of its own, too.
        rest = [frame for run in runs for frame in run]
        rest_at = rest_at if stack.complete else len(merged)
        merged[rest_at:rest_at] = rest
        return stack._replace(frames=tuple(merged), complete=stack.complete and complete)
