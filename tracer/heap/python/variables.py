"""Lists the variables of Python's modules and running functions. Searched first, they name the owners.

They lie in memory that the scan reaches anyway, so they hardly change whether a block is held.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tracer.heap.python.objects import MODULE_DICT, Call, Objects
from tracer.heap.python.runtime import Runtime
from tracer.model import OwnerPath
from tracer.target.cpython import NO_OFFSET

_MOST_FRAMES = 4096  # of all threads together; each takes some twenty system calls
_MOST_OF_A_CHAIN = 1024  # interpreters, threads or frames, whatever a damaged list claims
_SEPARATE_LEVELS = 8  # of frames; each is a search of its own

Slots = NDArray[np.uint64]  # the addresses of variables


class Variables:
    def __init__(
        self, objects: Objects, runtime: Runtime, modules: Sequence[int], generators: Sequence[int]
    ) -> None:
        """`generators` are those of which there are few. The rest are data."""
        self._objects, self._runtime = objects, runtime
        self._names: dict[int, OwnerPath] = {}
        found = []
        for module in set(modules):
            entries = objects.entries(objects.word(module + MODULE_DICT))
            if name := objects.namespace_name(entries):
                found.append((name, entries))
                self._names[module + MODULE_DICT] = (name,)
        # An object that several modules have imported goes by its name in the script, if it has one there.
        found.sort(key=lambda each: (each[0] != "__main__", each[0]))
        self._modules = [name for name, _ in found]
        self._ends = np.cumsum([len(entries.keys) for _, entries in found])
        none = np.zeros(0, np.uint64)
        self._keys = np.concatenate([none, *(entries.keys for _, entries in found)])
        self._globals = np.concatenate([none, *(entries.slots for _, entries in found)])
        self._values = np.concatenate([none, *(entries.values for _, entries in found)])
        # The namespaces come first, or else each would belong to some function that is defined in it.
        in_modules = np.concatenate([np.array(list(self._names), np.uint64), self._globals])
        self.in_order: list[Slots] = [in_modules, *self._locals(generators)]
        self.all: Slots = np.concatenate(self.in_order)
        self._by_address = np.argsort(self._globals)

    def _chain(self, first: int, link: str) -> Iterator[int]:
        for _ in range(_MOST_OF_A_CHAIN):
            if not first:
                return
            yield first
            first = self._objects.word(first + self._runtime.offsets[link])

    def _stacks(self) -> Iterator[list[int]]:
        """The frames of each thread, the outermost first."""
        word, offsets = self._objects.word, self._runtime.offsets
        for interpreter in self._chain(self._runtime.first_interpreter, "next_interpreter"):
            for thread in self._chain(word(interpreter + offsets["first_thread"]), "next_thread"):
                frame = word(thread + offsets["frame"])
                if offsets["current_frame"] != NO_OFFSET:
                    frame = word(frame + offsets["current_frame"])
                yield list(self._chain(frame, "caller"))[::-1]

    def _locals(self, generators: Sequence[int]) -> list[Slots]:
        """An object must keep its name from scan to scan, so the variables that last longest choose first.

        Those are the outer frames of threads, and then the coroutines. A function that has made an object
        outlasts those that it is passed to. Whatever a coroutine is calling just now comes last.
        """
        outer: list[list[Call]] = [[] for _ in range(_SEPARATE_LEVELS)]
        inner: list[Call] = []
        left = _MOST_FRAMES
        for stack in self._stacks():
            calls = list(filter(None, map(self._objects.call_in, stack[:left])))
            end = next((depth for depth, call in enumerate(calls) if call.can_be_suspended), len(calls))
            for depth, call in enumerate(calls[:end]):
                outer[min(depth, _SEPARATE_LEVELS - 1)].append(call)
            inner += calls[end:]
            if (left := left - max(len(stack), 1)) <= 0:
                break
        lasting = [*outer, list(filter(None, map(self._objects.call_of_generator, generators)))]
        for call in itertools.chain(*lasting, inner):
            self._names |= call.names
        levels = [
            *(
                [slot for call in calls for slot in call.names if slot not in call.arguments]
                for calls in lasting
            ),
            *([slot for call in calls for slot in call.arguments] for calls in lasting),
            [slot for call in inner for slot in call.names],
        ]
        return [np.array(level, np.uint64) for level in levels if level]

    def name_of_value(self, address: int) -> OwnerPath | None:
        """That of a module's variable which refers to this object, if there is one."""
        found = np.flatnonzero(self._values == np.uint64(address))
        return self.name(int(self._globals[found[0]])) if len(found) else None

    def name(self, slot: int) -> OwnerPath | None:
        """None if no variable lies at this address."""
        if slot in self._names:
            return self._names[slot]
        rank = np.searchsorted(self._globals, np.uint64(slot), sorter=self._by_address)
        if rank == len(self._globals) or self._globals[(index := self._by_address[rank])] != slot:
            return None
        module = self._modules[np.searchsorted(self._ends, index, "right")]
        name = self._objects.identifier(int(self._keys[index]))
        return (module, f".{name}") if name else (module,)
