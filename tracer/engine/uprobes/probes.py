"""Chooses the probes for an allocator's functions."""

from __future__ import annotations

from collections.abc import Collection

from tracer.engine.exports import Exports, is_operator
from tracer.engine.guard import Probe
from tracer.engine.image import gate_image
from tracer.engine.x86 import cheap_probe_offset
from tracer.target.jemalloc import SLOW_PATH
from tracer.target.modules import Module, Modules
from tracer.target.symbol_table import Symbol

# The busiest come last. Their probes slow the target most, while the others are still being placed.
_HOTTEST = ("realloc", "calloc", "malloc", "free")
_OWN_OPERATORS = ("mallocx", "tc_malloc", "mi_malloc")  # allocators whose new does not call malloc

Functions = Collection[tuple[str, Symbol]]


def allocator_functions(exports: Exports, program: Module | None) -> list[tuple[str, Symbol]]:
    """Empty unless the module has an allocator that can be probed."""
    defined = exports.defined if exports.module is program else exports.dynamic
    is_loader = "_dl_debug_state" in exports.dynamic and exports.library != "musl"
    if is_loader or not any(name.endswith("malloc") for name in defined):
        return []
    return [(name, symbol) for name, symbol in defined.items() if exports.can_trace(name)]


def _shape(name: str) -> str:
    return "MALLOC" if name == SLOW_PATH else gate_image().shapes.get(name, "OPEN")


def _has_own_operators(functions: Functions) -> bool:
    return any(name in _OWN_OPERATORS for name, _ in functions)


def misses_operator_new(functions: Functions) -> bool:
    """A return probe on a function that throws ends the target, so new is seen only by what it calls."""
    return _has_own_operators(functions) and any(_shape(name).startswith("NEW") for name, _ in functions)


def probes_for(modules: Modules, module: Module, functions: Functions) -> list[Probe]:
    """In the order in which to place them. Raises MalformedFile."""
    throwing = {symbol.address for name, symbol in functions if _shape(name).startswith("NEW")}
    own_operators = _has_own_operators(functions)
    probes: dict[int, list[Probe]] = {}
    by_heat = sorted(functions, key=lambda each: _HOTTEST.index(each[0]) if each[0] in _HOTTEST else -1)
    for name, symbol in by_heat:
        shape = _shape(name)
        if (
            shape == "OPEN"
            or symbol.address in throwing
            or symbol.indirect
            or (is_operator(name) and not own_operators)
        ):
            continue
        offset = cheap_probe_offset(module.elf, symbol.address)
        path = modules.probe_path(module, symbol.address)
        probes.pop(offset, None)  # an alias
        probes[offset] = [Probe(f"enter_{shape.lower()}", path, offset)]
        if shape != "FREE":
            probes[offset].insert(0, Probe("leave", path, offset, "return"))
    found = [probe for pair in probes.values() for probe in pair]
    # A block must never be recorded before its free could be.
    return sorted(found, key=lambda probe: probe.program != "enter_free")
