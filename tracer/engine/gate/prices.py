"""What the gate's work costs the target, where it cannot be timed. docs/performance.md has the method."""

from __future__ import annotations

from typing import NamedTuple


class Prices(NamedTuple):
    call: float  # seconds for a malloc and its free to pass the gate
    visit: float  # seconds for the slow path, with a scout
    hit_factor: float  # a probe's whole cost, against the part that is timed


# The gate's tables stay in the cache of a program with few call sites. In a daemon they do not, and a probe
# also evicts the target's own lines.
_CACHED = Prices(2.2e-9, 60e-9, 1.3)
_SCATTERED = Prices(8e-9, 450e-9, 2.2)
_SCATTERED_BUCKETS = 1000


def prices_at(busy_buckets: int) -> Prices:
    scatter = min(busy_buckets / _SCATTERED_BUCKETS, 1)
    return Prices._make(low + scatter * (high - low) for low, high in zip(_CACHED, _SCATTERED))
