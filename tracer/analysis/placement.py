"""Divides the resident growth since the attach by where it lies, and advises on what no site explains."""

from __future__ import annotations

from typing import NamedTuple

from tracer.analysis.account import WARM_UP_BYTES
from tracer.model import Growth, Memory
from tracer.text import format_bytes

# Advice is given on a part that is half of the growth, and more than a warm-up. Python's arenas grow only
# with its objects, so there this much is enough.
_NOTABLE_IN_PYTHON = 64 << 10

_PYTHON = "Python's object arenas"
_HEAP = "malloc's heap beyond the sites"
_ANONYMOUS = "other anonymous memory"
_ADVICE = {
    _PYTHON: "{} of the growth is in Python's object arenas but in no listed site. `leaktop scan {pid}` "
    "shows which objects those are, and who holds them.",
    _HEAP: "{} of the growth is in malloc's heap but in no listed site. `leaktop mem {pid}` shows whether "
    "it is free space that malloc keeps.",
    _ANONYMOUS: "{} of the growth is outside malloc's heap, or in memory that was reserved before the "
    "attach and is only now being touched. `leaktop mem {pid}` shows where.",
}
_COLLECTED = (
    "{} of the growth is outside malloc's heap, most likely in the garbage collector's, which leaktop cannot "
    "read. A collector fills the space that it has even if nothing leaks; the runtime's own heap dump tells."
)
_KEPT_FREE = (
    "{} of the growth is in malloc's heap, and a scan found most of that free. `leaktop trim {pid}` gives "
    "free space back."
)


class Placement(NamedTuple):
    """Two readings of a process's memory, and what was found of the growth between them."""

    pid: int
    first: Memory
    now: Memory
    heap_growth: int = 0  # of what malloc has taken from the system
    python_growth: int = 0
    gate_growth: int = 0  # of its state, which is anonymous memory
    table_growth: int = 0  # of the gate's tables, which are shared memory


def _between(value: int, most: int) -> int:
    return max(0, min(value, most))


def place_growth(
    placement: Placement,
    allocated: int,
    mapped: int,
    heap_is_explained: bool,
    objects: int = 0,
    free: int = 0,
) -> Growth:
    """The sites hold `allocated` and `mapped` bytes. Scans may have explained what else the heap gained.

    Of the allocated bytes, `objects` are Python's small objects, which lie in its arenas. The last scan
    found `free` bytes that malloc keeps.

    Sites count the bytes asked for, which may be untouched or may replace older blocks. So each part explains
    no more than the growth that is left.
    """
    pid, first, now, heap_growth, python_growth, in_gate, in_tables = placement
    resident = now.resident_bytes - first.resident_bytes
    anonymous = now.anonymous_bytes - first.anonymous_bytes
    swapped = now.swap_bytes - first.swap_bytes
    left = own = anonymous + swapped - in_gate
    left -= (in_python := _between(python_growth, left))
    in_python -= (in_objects := _between(objects, in_python))
    left -= (in_blocks := _between(allocated - in_objects, left))
    left -= (in_heap := _between(heap_growth - in_blocks, left))
    arenas_listed = min(mapped, in_python)  # an arena is a mapping, and may have a site
    left -= (in_mappings := _between(mapped - arenas_listed, left))
    files = resident - anonymous - in_tables
    files -= (in_files := _between(mapped - arenas_listed - in_mappings, files))
    rest = {
        _PYTHON: in_python - arenas_listed,
        _HEAP: in_heap,
        _ANONYMOUS: left,
        "mapped files and shared memory": files,
        "leaktop's gate": in_gate + in_tables,
        "swapped out" if swapped > 0 else "swapped in": -swapped,
    }
    in_doubt = {} if heap_is_explained else {_PYTHON: in_python, _HEAP: in_heap}
    in_doubt[_ANONYMOUS] = left
    return Growth(
        resident,
        in_objects + in_blocks + arenas_listed + in_mappings + in_files,
        tuple((name, size) for name, size in rest.items() if size),
        advice=_advice(in_doubt, own, pid, free, now.has_collector),
    )


def _advice(parts: dict[str, int], growth: int, pid: int, free: int, has_collector: bool) -> str | None:
    for name, size in parts.items():
        if size >= max(_NOTABLE_IN_PYTHON if name == _PYTHON else WARM_UP_BYTES, growth / 2):
            advice = _KEPT_FREE if name == _HEAP and free > size / 2 else _ADVICE[name]
            advice = _COLLECTED if name == _ANONYMOUS and has_collector else advice
            return advice.format(format_bytes(size), pid=pid)
    return None
