"""Finds the interpreter in a process, and what native/heap/python_types.h needs to know of it."""

from __future__ import annotations

from typing import NamedTuple

from tracer.blind_spots import BlindSpot
from tracer.blind_spots import scan as causes
from tracer.heap.memory.base import Memory
from tracer.target import cpython
from tracer.target.modules import Module

# In the order of `struct python_setup`.
_TYPES = (
    *("PyType_Type", "PyModule_Type", "PyTuple_Type", "PyList_Type", "PySet_Type", "PyCode_Type"),
    "PyFrame_Type",
    *("_PyWeakref_RefType", "_PyWeakref_ProxyType", "_PyWeakref_CallableProxyType"),
    *("PyGen_Type", "PyCoro_Type", "PyAsyncGen_Type"),
)
_OFFSETS = ("preheader_flags", "inline_values_flag", "generator_code", "stack_top", "stack_base")


class Runtime(NamedTuple):
    module: Module
    version: int  # the minor one
    offsets: dict[str, int]
    first_interpreter: int  # this and the rest are addresses
    code_type: int
    types: tuple[int, ...]

    @property
    def setup(self) -> list[int]:
        return [
            *self.types,
            *(self.offsets[name] for name in _OFFSETS),
            self.version,
            self.module.start,
            self.module.end,
        ]


def find_runtime(memory: Memory) -> tuple[Runtime | None, list[BlindSpot]]:
    """The first interpreter that has started and can be read, and a blind spot for any other."""
    program = next(
        (each for each in memory.modules if each.elf.segment("PT_INTERP") and "libc" not in each.name), None
    )
    runtime, spots = None, []
    for module in memory.modules:
        try:
            if not (found := cpython.find_interpreter(module, program)):
                continue
            if not (first := memory.word(found.runtime + found.offsets["first_interpreter"])):
                continue
            if len(symbols := cpython.find_symbols(module.elf, _TYPES)) < len(_TYPES):
                raise cpython.Unsupported(f"a Python 3.{found.version} that hides its symbols")
            if runtime:
                raise cpython.Unsupported("a second Python in the process")
        except cpython.Unsupported as build:
            spots.append(
                causes.PYTHON_OBJECTS_UNREAD(
                    module=module.name,
                    build=build,
                    oldest=cpython.VERSIONS[0],
                    newest=cpython.VERSIONS[-1],
                )
            )
            continue
        types = tuple(cpython.address_of(name, module, symbols[name], program) for name in _TYPES)
        offsets = found.offsets | cpython.object_offsets_of(found.version)
        runtime = Runtime(module, found.version, offsets, first, found.code_type, types)
    return runtime, spots
