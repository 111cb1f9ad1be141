"""The Prometheus metrics of each process.

Prometheus keeps a series for every label that it has ever seen, and an alert starts afresh when a label
changes. So only a few sites and owners get labels of their own, and they keep them for as long as they can.
All the others are summed under "[other]". A site is labelled by its place: its kind, function and module.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Optional

from prometheus_client.core import GaugeMetricFamily

from tracer.model import LEAKING, Finding, Frame, Heap, Snapshot
from tracer.standing import Board, Standing
from tracer.text import printable
from tracer.views.conclusions import suspects
from tracer.views.exports.common import (
    descriptor_rate,
    function_and_module,
    is_attached,
    label_of,
    leak_rates,
    owner_label,
)
from tracer.views.names import own_frames
from tracer.views.owners import rank

MOST_SUSPECTS = 20  # labels at one time, for the places that keep rising
MOST_OWNERS = 20  # labels at one time
# The few places that hold most get labels too. They never lose them, so a whole run has only so many.
_LARGEST, MOST_HOLDERS = 3, 10

Place = tuple[str, str, str]  # kind, function, module: no address or id, so the same on every host
_PLACE_LABELS = ("kind", "function", "module")
_Values = Mapping[tuple[str, ...], float]
_Gauge = tuple[str, str, Sequence[str], _Values]  # name, meaning, the names of its own labels, and values
_Figure = tuple[str, str, Optional[float]]  # a gauge with no labels of its own; None if it is not known


class Metrics:
    """Remembers, for each process, which of its sites and owners have labels."""

    def __init__(self, **labels: str) -> None:
        self._fixed_labels = labels
        self._labels_by_pid: dict[int | None, _Labels] = {}  # by pid, so a successor starts clean

    def of(self, board: Board) -> list[GaugeMetricFamily]:
        families: dict[str, GaugeMetricFamily] = {}

        def add(common: Mapping[str, str], gauge: _Gauge) -> None:
            name, meaning, labels, values = gauge
            name = f"leaktop_{name}"
            for key, value in values.items():
                if name not in families:
                    families[name] = GaugeMetricFamily(name, meaning)
                families[name].add_sample(
                    name, {**common, **self._fixed_labels, **dict(zip(labels, key))}, value
                )

        self._labels_by_pid = {
            each.pid: self._labels_by_pid.get(each.pid) or _Labels() for each in board.standings
        }
        for standing in board.standings:
            common = _labels_of(standing)
            for gauge in _gauges(standing, board.is_running, self._labels_by_pid[standing.pid]):
                add(common, gauge)
        counts: _Values = {(verdict,): count for verdict, count in board.counts}
        add({}, ("processes", "All that are watched, with or without series.", ("verdict",), counts))
        return list(families.values())


def _labels_of(standing: Standing) -> dict[str, str]:
    """Prometheus keeps the label `job` for itself, and `owner` is that of a heap."""
    labels = {"process": standing.name}
    if not standing.is_first_of_name:
        labels["pid"] = str(standing.pid)
    named = zip(("job_id", "slot", "job_owner"), standing.job or ())
    return labels | {name: printable(value) for name, value in named if value}


class _Labels:
    """The places and owners of one process that have labels of their own."""

    def __init__(self) -> None:
        self._suspects: list[Place] = []
        self._holders: list[Place] = []
        self._owner_labels: list[str] = []

    def sites(self, snapshot: Snapshot, found: Sequence[Finding], has_every_site: bool) -> Iterator[_Gauge]:
        places = [(finding.kind, *label_of(finding)) for finding in found]
        of_finding = {site.id: place for finding, place in zip(found, places) for site in finding.sites}
        sizes: Counter[Place] = Counter()
        blocks: Counter[Place] = Counter()
        for site in snapshot.sites:
            place = of_finding.get(site.id) or _place(site.stack.kind, own_frames(site.stack)[:1])
            sizes[place] += site.live_bytes
            blocks[place] += site.live_blocks
        labelled = self._admit(places, [place for place, _ in sizes.most_common(_LARGEST)])

        def label(place: Place) -> Place:
            return place if place in labelled else (place[0], "[other]", "")

        def summed(counts: Counter[Place]) -> _Values:
            totals: dict[tuple[str, ...], float] = defaultdict(float, dict.fromkeys(labelled, 0.0))
            for place, count in counts.items():
                totals[label(place)] += count
            return totals

        rates: dict[tuple[str, ...], float] = defaultdict(float)
        rates.update({(*place, verdict): 0.0 for place in self._suspects for verdict in LEAKING})
        for finding, place in zip(found, places):
            rates[(*label(place), finding.verdict)] += finding.bytes_per_second
        if has_every_site:
            yield (
                "site_live_bytes",
                "Bytes allocated since the attach and not freed.",
                _PLACE_LABELS,
                summed(sizes),
            )
            yield (
                "site_live_blocks",
                "Blocks, FILEs, mappings or descriptors held.",
                _PLACE_LABELS,
                summed(blocks),
            )
        yield "site_leak_bytes_per_second", "Growth of what keeps rising.", (*_PLACE_LABELS, "verdict"), rates

    def owners(self, heap: Heap) -> Iterator[_Gauge]:
        """Those that grow get a label first, then those that have one, and then the largest."""
        ranked = [(owner_label(owner.path), owner) for owner in sorted(heap.owners, key=rank)]
        growing = [label for label, owner in ranked if owner.verdict in LEAKING]
        present = dict(ranked)
        wanted = dict.fromkeys([*growing, *filter(present.__contains__, self._owner_labels), *present])
        self._owner_labels = list(wanted)[:MOST_OWNERS]
        sizes: dict[tuple[str, ...], float] = defaultdict(float)
        rates: dict[tuple[str, ...], float] = defaultdict(float)
        for label, owner in ranked:
            key = (label if label in self._owner_labels else "[other]",)
            sizes[key] += owner.bytes
            rates[key] += (owner.bytes_per_second or 0) if owner.verdict in LEAKING else 0
        yield "owner_bytes", "Heap blocks of every age, by who holds them.", ("owner",), sizes
        if heap.scans > 1:
            yield (
                "owner_growth_bytes_per_second",
                "Net growth of the owners that keep rising.",
                ("owner",),
                rates,
            )

    def _admit(self, suspected: Sequence[Place], largest: Sequence[Place]) -> dict[Place, None]:
        """Gives the places that have labels now, in order. `suspected` has the most suspicious first.

        If there are too many suspects, those that have stopped rising give way first, and then the newest.
        The most suspicious one never does.
        """
        leading = list(dict.fromkeys(suspected))[:MOST_SUSPECTS]
        self._suspects += [place for place in leading if place not in self._suspects]
        excess = max(0, len(self._suspects) - MOST_SUSPECTS)
        leaving = [place for place in self._suspects if place not in suspected]
        leaving += [place for place in reversed(self._suspects) if place in suspected and place != leading[0]]
        self._suspects = [place for place in self._suspects if place not in leaving[:excess]]
        named = [place for place in largest if "+0x" not in place[1]]  # an address soon gets its name
        self._holders = list(dict.fromkeys([*self._holders, *named]))[:MOST_HOLDERS]
        return dict.fromkeys([*self._suspects, *self._holders])


@lru_cache(maxsize=4096)
def _place(kind: str, frames: tuple[Frame, ...]) -> Place:
    return (kind, *function_and_module(frames))


def _gauges(standing: Standing, is_running: bool, labels: _Labels) -> Iterator[_Gauge]:
    result = standing.result
    figures = _process_figures(standing, is_running)
    if standing.pid is not None:
        engine = printable(result.engine) if result else ""
        yield "target_info", "The process.", ("pid", "engine"), {(str(standing.pid), engine): 1}
    yield "state", "What leaktop is doing with the process.", ("state",), {(standing.state,): 1}
    yield "verdict", "That of its most suspicious finding or count.", ("verdict",), {(standing.verdict,): 1}
    rates: _Values = {(verdict,): rate for verdict, rate in leak_rates(standing).items()}
    yield "leak_bytes_per_second", "Growth of all that keeps rising.", ("verdict",), rates
    dates: _Values = {(each.limit,): standing.updated + each.seconds for each in standing.forecasts}
    yield "limit_time_seconds", "Unix time at which a limit is reached, at this rate.", ("limit",), dates
    if result:
        found = suspects(result)
        figures += _result_figures(result, standing.updated - standing.result_age)
        if rates:
            meaning = "Growth of descriptors that keep rising."
            figures.append(("leak_descriptors_per_second", meaning, descriptor_rate(found)))
        if standing.has_every_site:
            verdicts = Counter(site.verdict for site in result.sites)
            counts: _Values = {(verdict,): verdicts[verdict] for verdict in (*LEAKING, "steady", "undecided")}
            yield "sites", "Call stacks that hold something.", ("verdict",), counts
        yield from labels.sites(result, found, standing.has_every_site)
        if result.heap:
            yield from labels.owners(result.heap)
    for name, meaning, value in figures:
        if value is not None:
            yield name, meaning, (), {(): float(value)}


def _process_figures(standing: Standing, is_running: bool) -> list[_Figure]:
    memory = standing.memory
    return [
        ("attached", "1 while the process is traced or investigated.", is_attached(standing, is_running)),
        ("running", "1 while leaktop goes on, 0 once it has ended in order.", is_running),
        ("target_up", "0 if the process has ended, or has not yet appeared.", standing.is_up),
        ("update_time_seconds", "Unix time of these figures.", standing.updated),
        ("growth_bytes_per_second", "Measured growth of its own memory.", standing.growth_rate),
        ("resident_bytes", "The target's resident memory.", memory and memory.resident_bytes),
        ("swap_bytes", "The target's swapped-out memory.", memory and memory.swap_bytes),
        ("headroom_bytes", "Left until the cgroup's or the host's limit.", memory and memory.headroom_bytes),
        ("descriptors", "The target's open descriptors.", memory and memory.descriptors),
        ("descriptor_limit", "The most descriptors it may open.", memory and memory.descriptor_limit),
    ]


def _result_figures(result: Snapshot, ended_at: float) -> list[_Figure]:
    heap, cost = result.heap, result.cost
    unexplained = result.growth and result.growth.unexplained_bytes_per_second
    suppressed = sum(rule.live_bytes for rule in result.suppressed)
    return [
        ("start_time_seconds", "Unix time of the attach.", result.started),
        ("blind_spots", "Things that the run cannot see or had to drop.", len(result.blind_spots)),
        ("smallest_leak_bytes_per_second", "The slowest leak that would show.", result.smallest_leak),
        ("suppressed_bytes", "Live bytes hidden by suppressions.", suppressed),
        ("unexplained_bytes_per_second", "The part of the growth that nothing accounts for.", unexplained),
        ("heap_live_bytes", "Heap blocks in use, the lost ones included.", heap and heap.live_bytes),
        ("heap_lost_bytes", "Heap blocks to which nothing points.", heap and heap.lost_bytes),
        ("heap_free_bytes", "Free space that the allocator keeps.", heap and heap.free_bytes),
        (
            "scan_time_seconds",
            "Unix time of the last scan.",
            heap and ended_at - result.seconds + heap.seconds,
        ),
        ("added_cpu_ratio", "CPU seconds a second that tracing adds to the target.", cost and cost.added),
    ]
