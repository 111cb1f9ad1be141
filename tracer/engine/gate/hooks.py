"""Decides which functions the gate stands in for, and finds the real ones as the loader would."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracer.engine import layout
from tracer.engine.exports import FOR_TRIMS, Exports, is_operator
from tracer.engine.image import gate_image
from tracer.errors import EngineUnavailable

_LINKED_IN = ("malloc", "mi_malloc", "tc_malloc")


class Hook(NamedTuple):
    definition: int  # what the loader binds the name to
    real: int  # what the gate passes calls on to
    runtime: Exports | None  # for operator new: the C++ runtime whose call of malloc the gate makes instead


class Hooks:
    def __init__(self, linked: Sequence[Exports]) -> None:
        program = linked[0]
        if any(function in program.defined for function in _LINKED_IN):
            raise EngineUnavailable(
                f"{program.module.name} has its allocator linked in, and calls it directly."
            )
        self._definers = {
            function: found
            for function in gate_image().shapes
            if (found := [exports for exports in linked if function in exports.dynamic])
        }
        if "malloc" not in self._definers:
            raise EngineUnavailable("The target loads no library that defines malloc.")
        self.allocator = self._definers["malloc"][0]
        if self.allocator.indirect:
            raise EngineUnavailable(self.allocator.problem or "")
        _check_version(self.allocator, self._definers["malloc"][1:])
        self._libc = next((exports for exports in linked if exports.is_c_library), None)
        self.by_function = {
            function: self._hook(function) for function in self._definers if self._fits(function)
        }

    def _fits(self, function: str) -> bool:
        """Whether the gate can stand in for the first definition of this function."""
        definer, shape = self._definers[function][0], gate_image().shapes[function]
        if not definer.can_trace(function):
            return False
        if not is_operator(function) and not shape.startswith("NEW"):
            return True
        # The gate answers new with malloc. That is only right where new is known to do the same.
        if definer.library == "c++":
            return shape != "FREE" and self._first(_scalar(function)) is definer
        checks_pairs = "debug" in definer.module.name
        return definer is self.allocator and definer.library is not None and not checks_pairs

    def _first(self, function: str) -> Exports | None:
        return self._definers[function][0] if function in self._definers else None

    def _hook(self, function: str) -> Hook:
        definer = self._definers[function][0]
        runtime = definer if definer.library == "c++" else None
        # The runtime's new[] jumps to new through a slot, and would be counted twice.
        real = _scalar(function) if runtime else function
        return Hook(definer.span(function)[0], definer.span(real)[0], runtime)

    @functools.cached_property
    def allocator_ranges(self) -> list[tuple[int, int]]:
        """Code whose calls to the allocator are part of an outer one."""
        ranges: set[tuple[int, int]] = set()
        for function in self.by_function:
            definer = self._definers[function][0]
            if is_operator(function) and definer.library == "c++":
                continue
            if definer.only_allocates or (definer is self.allocator and definer is not self._libc):
                ranges.update((start, end - start) for start, end in definer.module.code_spans)
            elif gate_image().shapes[function] not in ("FREE", "OPEN"):
                ranges.add(definer.span(function))
        return sorted(span for span in ranges if span[1])

    @property
    def can_trim(self) -> bool:
        return self.allocator.library == "glibc" and all(name in self.allocator.dynamic for name in FOR_TRIMS)

    def config(self, gate: int) -> bytes:
        config = np.zeros(1, layout.GATE_CONFIG)
        aligned = next(
            (name for name in ("aligned_alloc", "memalign") if name in self.allocator.dynamic), None
        )
        config["memalign"] = self.allocator.span(aligned)[0] if aligned else 0
        if self._libc:
            code = self._libc.module.code
            config["c_library"] = code.start, code.end - code.start
        if self.can_trim:
            for name in FOR_TRIMS:
                config[name.lstrip("_")] = self.allocator.span(name)[0]
        operators = [
            definer.span(function)
            for function in self.by_function
            if is_operator(function) and (definer := self._definers[function][0]).library == "c++"
        ]
        inner = [(gate, layout.GATE_CODE_BYTES), *operators, *self.allocator_ranges]
        config["inner"][0, : len(inner)] = inner[: layout.INNER_RANGES]
        return config.tobytes()


def _check_version(allocator: Exports, others: Sequence[Exports]) -> None:
    """The loader passes over a malloc of another version than was asked for, so the order does not decide."""
    if not (entry := allocator.entries.get(allocator.dynamic["malloc"].entry)):
        raise EngineUnavailable(allocator.problem or "")
    if others and (version := entry.version.name) and not version.startswith("GLIBC_"):
        raise EngineUnavailable(
            f"The target uses two mallocs: that of {allocator.module.name} serves only some modules."
        )


def _scalar(function: str) -> str:
    """The mangled name of operator new, for that of operator new[]."""
    return function.replace("_Zna", "_Znw", 1)
