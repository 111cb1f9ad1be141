"""Where each process stands, as the metrics and the ads know it. Its text is not yet escaped."""

from __future__ import annotations

from typing import Literal, NamedTuple

from tracer.model import Forecast, Job, Memory, Snapshot, Verdict

State = Literal[
    "absent",  # no process has the name yet
    "waiting",  # for --when-above; nothing is judged
    "watching",  # from outside, through /proc
    "investigating",
    "tracing",
    "ended",  # the process has gone
]


class Standing(NamedTuple):
    name: str
    pid: int | None
    state: State
    updated: float  # Unix time of these figures
    verdict: Verdict = "undecided"
    memory: Memory | None = None
    growth_rate: float | None = None  # measured, in bytes a second
    forecasts: tuple[Forecast, ...] = ()  # the soonest first
    result: Snapshot | None = None  # of its trace, or of its last investigation
    result_age: float = 0.0  # seconds from the end of that to `updated`
    has_every_site: bool = False  # of an investigation, only the findings are kept
    job: Job | None = None
    # One process of each name goes by that name alone, so that its series go on across restarts.
    is_first_of_name: bool = True

    @property
    def is_up(self) -> bool:
        return self.state not in ("absent", "ended")


class Board(NamedTuple):
    standings: tuple[Standing, ...]  # the first is the one that a single ad describes
    is_running: bool = True  # leaktop, that is
    counts: tuple[tuple[Verdict, int], ...] = ()  # of all that `watch` watches, which may be more
