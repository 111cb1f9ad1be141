"""Takes the snapshot of a run apart, so that no process is shown with the figures of another."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from tracer.analysis.forecast import expected
from tracer.model import SITE_BITS, Finding, Part, Site, Snapshot
from tracer.standing import Board, Standing
from tracer.views.conclusions import suspects
from tracer.views.exports.common import overall_verdict, process_name

_DEATHS = ("the target ", "the command exited")  # how `ended` begins when the process went first


def board_of(snapshot: Snapshot, now: float | None = None) -> Board:
    """A live run gives `now`, since the clock may have been set since its start."""
    if now is None:
        now = snapshot.started + snapshot.seconds
    standings = (_standing(each, now - age) for each, age in _of_each_process(snapshot))
    return Board(with_firsts_of_names(standings), is_running=snapshot.ended is None)


def with_firsts_of_names(standings: Iterable[Standing]) -> tuple[Standing, ...]:
    """A job never gets a name to itself: it could call itself after a daemon."""
    taken: set[str] = set()
    named = []
    for standing in standings:
        is_first = standing.is_first_of_name and not standing.job and standing.name not in taken
        if is_first:
            taken.add(standing.name)
        named.append(standing._replace(is_first_of_name=is_first))
    return tuple(named)


def _standing(snapshot: Snapshot, updated: float) -> Standing:
    return Standing(
        process_name(snapshot.target.command),
        snapshot.target.pid,
        "ended" if (snapshot.ended or "").startswith(_DEATHS) else "tracing",
        updated,
        overall_verdict(snapshot, suspects(snapshot)),
        snapshot.memory,
        snapshot.growth.bytes_per_second if snapshot.growth else None,
        expected(snapshot),
        snapshot,
        has_every_site=True,
        job=snapshot.target.job,
    )


def _of_each_process(run: Snapshot) -> Iterator[tuple[Snapshot, float]]:
    """A snapshot of each process alone, with the seconds since its figures were last brought up to date."""
    if not run.parts:
        yield run, 0.0
        return
    sites: dict[int, list[Site]] = defaultdict(list)
    for site in run.sites:
        sites[site.id >> SITE_BITS].append(site)
    main, *others = run.parts
    if run.heap and not main.heap:  # a recording has it only once, and in the run's time
        main = main._replace(heap=run.heap._replace(seconds=run.heap.seconds - main.began))
    for part in (main, *others):
        shared = {name: value for name, value in part._asdict().items() if name in Snapshot._fields}
        own = run._replace(
            **shared,
            started=run.started + part.began,
            sites=sites[part.number],
            findings=[finding for finding in run.findings if _is_of(part, finding)],
            suppressed=run.suppressed if part is main else (),  # they are counted for the whole run
        )
        yield own, (run.seconds - part.began - part.seconds if part.ended else 0.0)


def _is_of(part: Part, finding: Finding) -> bool:
    if finding.sites:
        return finding.sites[0].id >> SITE_BITS == part.number
    return finding.pid == part.target.pid and finding not in part.earlier_findings
