"""Rations leaktop's own CPU time. The target's is rationed by `engine.budget`.

Any work that recurs, and whose cost grows with the target, has a Pace. After each turn the work rests for so
long that it takes no more than its share of a core: with a share of 0.002, a turn of 10 ms is followed by 5 s
of rest.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Union

# So small that ten kinds of work together stay within 2% of a core.
USUAL_SHARE = 0.002

# Seconds of rest, or a function that gives them for the age of the Pace. Work that is wanted soon after the
# start, and less and less often later, has bounds that grow with the age.
Bound = Union[float, Callable[[float], float]]


class Pace:
    def __init__(
        self,
        share_of_a_core: float = USUAL_SHARE,
        shortest: Bound = 0,
        longest: Bound = math.inf,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`shortest` and `longest` bound the rest. The longest wins, even over the share."""
        self._share, self._bounds, self._clock = share_of_a_core, (shortest, longest), clock
        self._began = clock()
        self.due_at = -math.inf  # the first turn need not wait

    @property
    def due(self) -> bool:
        return self._clock() >= self.due_at

    @property
    def seconds_until_due(self) -> float:
        return max(self.due_at - self._clock(), 0)

    def hurry(self, within: float = 0) -> None:
        """Cut the present rest short, since something has happened that the work must see."""
        self.due_at = min(self.due_at, self._clock() + within)

    def spend(self, cpu_seconds: float) -> None:
        """End a turn that has cost so much, in whichever threads and helpers."""
        now = self._clock()
        shortest, longest = (bound(now - self._began) if callable(bound) else bound for bound in self._bounds)
        self.due_at = now + min(max(cpu_seconds / self._share, shortest), longest)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """A turn that runs in this thread. One that fails has cost its time too."""
        began = time.thread_time()
        try:
            yield
        finally:
            self.spend(time.thread_time() - began)
