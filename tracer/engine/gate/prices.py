"""What the gate's work costs the target, where it cannot be timed. docs/performance.md has the method."""

from __future__ import annotations

import math
from typing import NamedTuple

from tracer.engine.budget import COLD_HIT_FACTOR

WATCHFUL_CALL = 8e-9  # seconds more for a call, while the gate looks at every result


class Prices(NamedTuple):
    call: float  # seconds for a malloc and its free to pass the gate
    visit: float  # seconds for the slow path, with a scout
    hit_factor: float  # a probe's whole cost, against the part that is timed


# The more call sites a program has, the less of the gate stays in the cache, and the more of the program's
# own lines a probe evicts. Between these two, each price follows a power law.
_ONE_BUCKET = Prices(1.7e-9, 40e-9, 1.6)
_MANY_BUCKETS, _MANY = Prices(13e-9, 450e-9, COLD_HIT_FACTOR), 4000


def prices_at(busy_buckets: int) -> Prices:
    scatter = math.log(min(max(busy_buckets, 1), _MANY), _MANY)
    return Prices._make(low * (high / low) ** scatter for low, high in zip(_ONE_BUCKET, _MANY_BUCKETS))
