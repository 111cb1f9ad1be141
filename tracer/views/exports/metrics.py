"""The Prometheus metrics of a snapshot, with few and lasting site labels."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from prometheus_client.core import GaugeMetricFamily

from tracer.analysis.forecast import expected
from tracer.model import LEAKING, Finding, Frame, Heap, Snapshot
from tracer.text import printable
from tracer.views.conclusions import suspects
from tracer.views.exports.common import function_and_module, label_of, owner_label, process_name
from tracer.views.names import own_frames
from tracer.views.owners import rank

MOST_SUSPECTS = 20  # labels at one time; one gives way only to a suspect that has none
MOST_HOLDERS = 10  # labels in a whole run, for what was at some time among the largest
MOST_OWNERS = 20  # labels at one time
_LARGEST = 3

Place = tuple[str, str, str]  # kind, function, module: no address or id, so the same on every host
_PLACE = ("kind", "function", "module")
_Values = Mapping[tuple[str, ...], float]


class Metrics:
    """Remembers which places have labels of their own. All others are summed under "[other]"."""

    def __init__(self, **labels: str) -> None:
        self._labels = labels
        self._suspects: list[Place] = []
        self._holders: list[Place] = []
        self._owner_labels: list[str] = []

    def of(self, snapshot: Snapshot) -> list[GaugeMetricFamily]:
        common = {"process": process_name(snapshot), **self._labels}
        found = suspects(snapshot)
        families = []
        owners = self._owners(snapshot.heap) if snapshot.heap else ()
        for name, meaning, labels, values in (*_run(snapshot, found), *self._sites(snapshot, found), *owners):
            families.append(
                family := GaugeMetricFamily(f"leaktop_{name}", meaning, labels=[*common, *labels])
            )
            for key, value in values.items():
                family.add_metric([*common.values(), *key], value)
        return [family for family in families if family.samples]

    def _sites(
        self, snapshot: Snapshot, found: Sequence[Finding]
    ) -> Iterator[tuple[str, str, Sequence[str], _Values]]:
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
        yield "site_live_bytes", "Bytes allocated since the attach and not freed.", _PLACE, summed(sizes)
        yield "site_live_blocks", "Blocks, FILEs, mappings or descriptors held.", _PLACE, summed(blocks)
        yield "site_leak_bytes_per_second", "Growth of what keeps rising.", (*_PLACE, "verdict"), rates

    def _owners(self, heap: Heap) -> Iterator[tuple[str, str, Sequence[str], _Values]]:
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
            rates[key] += owner.bytes_per_second or 0 if owner.verdict in LEAKING else 0
        yield "owner_bytes", "Heap blocks of every age, by who holds them.", ("owner",), sizes
        if heap.scans > 1:
            yield (
                "owner_growth_bytes_per_second",
                "Net growth of the owners that keep rising.",
                ("owner",),
                rates,
            )

    def _admit(self, suspected: Sequence[Place], largest: Sequence[Place]) -> dict[Place, None]:
        leading = list(dict.fromkeys(suspected))[:MOST_SUSPECTS]
        self._suspects += [place for place in leading if place not in self._suspects]
        excess = max(0, len(self._suspects) - MOST_SUSPECTS)
        # Those that stopped rising go first. The rest keep their labels, unless one is first of all.
        leaving = [place for place in self._suspects if place not in suspected]
        leaving += [place for place in reversed(self._suspects) if place in suspected and place != leading[0]]
        self._suspects = [place for place in self._suspects if place not in leaving[:excess]]
        named = [place for place in largest if "+0x" not in place[1]]  # an address soon gets its name
        self._holders = list(dict.fromkeys([*self._holders, *named]))[:MOST_HOLDERS]
        return dict.fromkeys([*self._suspects, *self._holders])


@lru_cache(maxsize=4096)
def _place(kind: str, frames: tuple[Frame, ...]) -> Place:
    return (kind, *function_and_module(frames))


def _run(snapshot: Snapshot, found: Sequence[Finding]) -> Iterator[tuple[str, str, Sequence[str], _Values]]:
    memory, cost, heap, growth = snapshot.memory, snapshot.cost, snapshot.heap, snapshot.growth
    now = snapshot.started + snapshot.seconds
    identity = (str(snapshot.target.pid), printable(snapshot.engine))
    yield "target_info", "The traced process.", ("pid", "engine"), {identity: 1}
    rates: _Values = {
        (verdict,): sum(f.bytes_per_second for f in found if f.verdict == verdict) for verdict in LEAKING
    }
    yield "leak_bytes_per_second", "Growth of all that keeps rising.", ("verdict",), rates
    verdicts = Counter(site.verdict for site in snapshot.sites)
    counts: _Values = {(verdict,): verdicts[verdict] for verdict in (*LEAKING, "steady", "undecided")}
    yield "sites", "Call stacks that hold something.", ("verdict",), counts
    dates: _Values = {(forecast.limit,): now + forecast.seconds for forecast in expected(snapshot)}
    yield (
        "limit_time_seconds",
        "Unix time at which a limit is reached, at the present rate.",
        ("limit",),
        dates,
    )
    unexplained = growth and growth.unexplained_bytes_per_second
    descriptor_rate = sum(finding.blocks_per_second for finding in found if finding.kind == "fd")
    suppressed = sum(rule.live_bytes for rule in snapshot.suppressed)
    for name, meaning, value in (
        ("attached", "1 while the run goes on, 0 once it has ended.", snapshot.ended is None),
        ("start_time_seconds", "Unix time of the attach.", snapshot.started),
        ("update_time_seconds", "Unix time of these figures.", now),
        ("blind_spots", "Things that the run cannot see or had to drop.", len(snapshot.blind_spots)),
        ("smallest_leak_bytes_per_second", "The slowest leak that would show.", snapshot.smallest_leak),
        ("leak_descriptors_per_second", "Growth of descriptors that keep rising.", descriptor_rate),
        ("suppressed_bytes", "Live bytes hidden by suppressions.", suppressed),
        ("resident_bytes", "The target's resident memory.", memory and memory.resident_bytes),
        ("growth_bytes_per_second", "Measured growth of its own memory.", growth and growth.bytes_per_second),
        ("unexplained_bytes_per_second", "The part of that which nothing accounts for.", unexplained),
        ("heap_live_bytes", "Heap blocks in use, the lost ones included.", heap and heap.live_bytes),
        ("heap_lost_bytes", "Heap blocks to which nothing points.", heap and heap.lost_bytes),
        ("heap_free_bytes", "Free space that the allocator keeps.", heap and heap.free_bytes),
        ("scan_time_seconds", "Unix time of the last scan.", heap and snapshot.started + heap.seconds),
        ("swap_bytes", "The target's swapped-out memory.", memory and memory.swap_bytes),
        ("headroom_bytes", "Left until the cgroup's or the host's limit.", memory and memory.headroom_bytes),
        ("descriptors", "The target's open descriptors.", memory and memory.descriptors),
        ("descriptor_limit", "The most descriptors it may open.", memory and memory.descriptor_limit),
        ("added_cpu_ratio", "CPU seconds a second that tracing adds to the target.", cost and cost.added),
    ):
        yield name, meaning, (), {} if value is None else {(): float(value)}
