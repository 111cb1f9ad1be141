"""Tells the system's own tools and interpreters from the code under test.

`sort`, a shell and a compiler all leave memory to the kernel at their exit, and a suite's author can mend
none of that. So a one-off is let pass if its whole stack lies in what the distribution installed, or in a
Python interpreter and its standard library, wherever that was installed.

Python code alone cannot lose a block. Its lines therefore matter only where they call an extension module,
or a C function through ctypes: such a call is the test's, unless all the Python code is the system's too.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from tracer.engine.recording.callers import Location, RawStack
from tracer.target.modules import Module

_SYSTEM_PATH = re.compile(r"(/usr)?/(s?bin|lib(32|64|exec)?|share)/|\[vdso]$")
_INTERPRETER = re.compile(r"(.*/)(?:bin|lib|lib64)/(?:lib|platform-)?python[\d.]*(?:\.so[\d.]*)?$")
_STANDARD_LIBRARY = re.compile(r"<frozen |.*/lib(64)?/python[\d.]+/(?!.*-packages/)")
_EXTENSION = re.compile(r"-packages/|\.(cpython-[^/]*|abi3)\.so$")
_FOREIGN_CALL = re.compile(r"/(libffi|_ctypes)[^/]*$")


class System:
    """As one process sees it. `root` is what comes before its paths, if it is in a chroot."""

    def __init__(self, root: str, program: Module | None, modules: Iterable[Module]) -> None:
        self._root = root.rstrip("/")
        paths = [self._without_root(module.path) for module in modules]
        self._python_prefixes = tuple(found[1] for found in map(_INTERPRETER.match, paths) if found)
        self.has_the_program = bool(program and self._has_file(self._without_root(program.path)))
        # If the system has every module and there is no Python, no stack need be looked at.
        self.has_all_the_code = not self._python_prefixes and all(map(self._has_file, paths))

    def _without_root(self, path: str) -> str:
        return path.removeprefix(self._root) if path.startswith(f"{self._root}/") else path

    def _has_file(self, path: str) -> bool:
        if _SYSTEM_PATH.match(path) or _STANDARD_LIBRARY.match(path) or _INTERPRETER.match(path):
            return True
        # The libraries that came with an interpreter, as conda's readline does.
        is_beside_it = os.path.dirname(path) in (f"{prefix}lib" for prefix in self._python_prefixes)
        return is_beside_it and not _EXTENSION.search(path)

    def has(self, stack: RawStack, python_lines_matter: bool = False) -> bool:
        """Whether it lies wholly in the system. What is missing of it is taken to be the program's."""
        modules = (at.module for at in stack.frames if isinstance(at, Location))
        native = [self._without_root(module.path) for module in modules if module]
        if not all(map(self._has_file, native)) or not (stack.complete or self.has_the_program):
            return False
        if not python_lines_matter and not any(map(_is_extension_or_foreign_call, native)):
            return True
        files = (frame.file or "" for frame in stack.frames if not isinstance(frame, Location))
        return all(_SYSTEM_PATH.match(file) or _STANDARD_LIBRARY.match(file) for file in files)


def _is_extension_or_foreign_call(path: str) -> bool:
    """Whether a script must have asked for this module's code by name."""
    return bool(_FOREIGN_CALL.search(path) or (_EXTENSION.search(path) and "/lib-dynload/" not in path))
