"""The Python part of one scan, once the heap has been walked."""

from __future__ import annotations

import functools

import numpy as np

from tracer.blind_spots import BlindSpot
from tracer.blind_spots import scan as causes
from tracer.heap.memory.base import Memory
from tracer.heap.native import NativeScan
from tracer.heap.python.objects import Objects
from tracer.heap.python.runtime import Runtime
from tracer.heap.python.variables import Variables
from tracer.model import Surplus

# Stacks and the variables of extensions have references too, and their pointers are not counted.
_SMALLEST_SURPLUS = 200
_MOST_SURPLUSES = 20
_MOST_GENERATORS = 1024  # whose variables are read; each takes some twenty system calls


class PythonHeap:
    def __init__(self, memory: Memory, runtime: Runtime, native: NativeScan) -> None:
        self.runtime, self._native = runtime, native
        self._modules = native.python_modules()
        self.objects = Objects(memory, runtime)
        self.version = runtime.version

    @property
    def blind_spots(self) -> list[BlindSpot]:
        """Every interpreter has modules. If none was recognised, its objects are not where they belong."""
        return [] if self._modules else [causes.PYTHON_OBJECTS_ELSEWHERE()]

    @functools.cached_property
    def variables(self) -> Variables:
        generators = np.zeros(_MOST_GENERATORS, np.uint64)
        self._native.call("scan_rare_generators", generators, len(generators))
        return Variables(self.objects, self.runtime, self._modules, generators[generators > 0].tolist())

    def surpluses(self) -> tuple[Surplus, ...]:
        rows = self._native.popular_objects().tolist()
        largest = sorted({(count - pointers, address) for address, _, count, pointers in rows}, reverse=True)
        return tuple(
            Surplus(self.objects.describe(address, self.variables.name_of_value(address)), address, surplus)
            for surplus, address in largest[:_MOST_SURPLUSES]
            if surplus >= _SMALLEST_SURPLUS
        )
