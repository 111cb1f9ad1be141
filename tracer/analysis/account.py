"""What the kernel's counts say of a process: whether it grows, and where that growth goes."""

from __future__ import annotations

from tracer.footprint import Trend
from tracer.growth import FALSE_ALARMS, GROWING, SHORTEST_SPAN, STEADY, judge
from tracer.series import Floats

SMALLEST_GROWTH = 64 << 10  # a daemon that only answers a request touches a few new pages


def trend_of(seconds: Floats, sizes: Floats, rivals: int) -> Trend:
    """For `mem`, whose user chooses how long is long enough. `rivals` processes might be growing."""
    length = float(seconds[-1] - seconds[0])
    judged = judge(
        seconds,
        sizes[:, None],
        least=SMALLEST_GROWTH,
        shortest=min(length, SHORTEST_SPAN),
        false_alarms=FALSE_ALARMS / max(rivals, 1),
    )
    verdict = int(judged.verdict[0])
    return Trend(
        "growing" if verdict == GROWING else "steady" if verdict == STEADY else "undecided",
        float(judged.rate[0]),
        round(sizes[-1] - sizes[0]),
        length,
    )
