"""Lets the recorders of several processes share the kernel's largest tables.

The tables of blocks and of stacks' digests are two thirds of a recorder's memory, and a server's workers use
little of theirs. So a new recorder moves in with earlier ones while those have room. Each tenant has a
number, which is the top bits of all its keys; see `own_key` in bpf/ledger.h.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.engine import layout
from tracer.libbpf import BpfObject

TENANT_BITS = 3  # no user address has these set, and eight tenants save nearly all that can be saved
_TENANT_SHIFT = np.uint64(64 - TENANT_BITS)
_MOST_FILL = 0.25  # of either table, for another to move in; the rest is room for all of them to grow
_KEYED: dict[str, np.dtype[Any]] = {"blocks": layout.BLOCK, "keys": np.dtype(np.uint64)}  # with their values
_SHARED = (*_KEYED, "walks")  # any process's probe may borrow a walk


class Tenant(NamedTuple):
    bpf: BpfObject
    fill: Callable[[], tuple[float, float]]  # the share that it takes of the blocks, and of the keys


class Tables:
    """One set of tables, which the kernel keeps for as long as it has a tenant."""

    def __init__(self) -> None:
        self._tenants: dict[int, Tenant] = {}

    def fill(self) -> tuple[float, float]:
        fills = [tenant.fill() for tenant in self._tenants.values()]
        return sum(blocks for blocks, _ in fills), sum(keys for _, keys in fills)

    @property
    def free_number(self) -> int | None:
        return next((number for number in range(1 << TENANT_BITS) if number not in self._tenants), None)

    @property
    def has_room(self) -> bool:
        return self.free_number is not None and max(self.fill()) < _MOST_FILL

    def descriptors(self) -> dict[str, int]:
        """Of the maps that a newcomer is to use. Empty for the first, which makes them."""
        first = next(iter(self._tenants.values()), None)
        return {name: first.bpf.map_descriptor(name) for name in _SHARED} if first else {}

    def move_in(self, number: int, tenant: Tenant) -> None:
        self._tenants[number] = tenant

    def move_out(self, number: int) -> None:
        """Its probes must be gone."""
        bpf = self._tenants.pop(number).bpf
        for name in _KEYED if self._tenants else ():
            keys, _ = bpf.read_all(name, _KEYED[name])
            bpf.delete(name, keys[keys >> _TENANT_SHIFT == number])


def own_entries(
    number: int, keys: NDArray[np.uint64], values: NDArray[Any]
) -> tuple[NDArray[np.uint64], NDArray[Any]]:
    """One tenant's, with its number taken out of the keys."""
    is_own = keys >> _TENANT_SHIFT == number
    return keys[is_own] ^ np.uint64(number) << _TENANT_SHIFT, values[is_own]


def own_keys(number: int, addresses: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return addresses | np.uint64(number) << _TENANT_SHIFT


_sets: dict[object, list[Tables]] = {}


def find_room(kind: object) -> Tables:
    """Among the tables that were made for this kind of recorder."""
    sets = _sets.setdefault(kind, [])
    if not any(tables.has_room for tables in sets):
        sets.append(Tables())
    return next(tables for tables in sets if tables.has_room)
