"""The data that report.js draws. It names frames as text; the script escapes them for its library."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from tracer.model import LEAKING, Finding, Frame, Site, Snapshot, Source
from tracer.text import printable
from tracer.views import conclusions, names
from tracer.views.document import Json
from tracer.views.figures import HOUR, plural
from tracer.views.history import Levels, Values, moments, total_at
from tracer.views.stand_ins import with_stand_ins

_POINTS = 240  # one for every few pixels
_LAYERS = 8  # more colours cannot be told apart
_MOST_BOXES = 100_000  # of the flame graph, which a browser must still draw at once
_GRAVITY, _FIRST_AMOUNT = 2, 3  # places in a box, after its parent and its label
_GRAVITIES = {"lost": 2, "growing": 1}  # report.js picks a colour by these
_MEASURES = (("Growth of what keeps rising", "B/h"), ("Live bytes", "B"), ("Open descriptors", "descriptors"))


def _whole(values: Values) -> list[int]:
    return [round(value) for value in np.nan_to_num(values).tolist()]


def _gain(finding: Finding, seconds: Values, levels: Levels) -> Values:
    """Of a finding with no site. Like the sites beside it, it starts at zero."""
    if finding.is_unexplained:  # only its rate is known, since it is what the other figures leave over
        return finding.bytes_per_second * (seconds - float(seconds[0]))
    measured = levels.at(seconds, finding)
    return (measured - float(measured[0])).clip(0)


def timeline(source: Source, title: str = "") -> Json:
    """The findings, then the functions that hold most, then all the rest."""
    snapshot, resident = source.latest(), source.resident_history()
    clock = source.history(snapshot.sites[0].id) if snapshot.sites and not len(resident.seconds) else resident
    seconds = moments(clock, snapshot.seconds, _POINTS)

    def layer(name: str, sites: Iterable[Site], verdict: str | None = None) -> Json:
        values = total_at(seconds, (source.history(site.id) for site in sites))
        return {"name": name, "verdict": verdict, "values": _whole(values)}

    layers: list[Json] = []
    descriptors: list[Json] = []
    drawn: set[int] = set()
    levels = Levels(source)
    for number, finding in enumerate(conclusions.suspects(snapshot), 1):
        if len(panel := descriptors if finding.kind == "fd" else layers) < _LAYERS:
            panel.append(layer(f"{number}. {names.finding_name(finding)}", finding.sites, finding.verdict))
            if not finding.sites:
                panel[-1]["values"] = _whole(_gain(finding, seconds, levels))
            drawn.update(site.id for site in finding.sites)
    by_function: dict[str, list[Site]] = defaultdict(list)
    for site in snapshot.sites:
        if site.id not in drawn and site.stack.kind != "fd":
            by_function[names.call_chain(names.own_frames(site.stack)[:1], 0)].append(site)
    rest = sorted(by_function.items(), key=lambda group: -sum(site.live_bytes for site in group[1]))
    room = _LAYERS - len(layers)
    layers += [layer(name, sites) for name, sites in rest[:room]]
    if others := [site for _, sites in rest[room:] for site in sites]:
        layers.append(layer(plural(len(others), "other site"), others, "other"))
    layers = layers or [layer("no site holds memory", (), "other")]  # an empty panel would have no axes
    return {
        "title": title,
        "seconds": seconds.round(2).tolist(),
        "layers": layers,
        "descriptors": descriptors,
        "resident": _whole(total_at(seconds, [resident])) if len(resident.seconds) else None,
    }


def _amounts(site: Site) -> tuple[float, float, float]:
    """One for each measure."""
    if site.stack.kind == "fd":
        return 0, 0, site.live_blocks
    rising = site.verdict in LEAKING and 0 < site.bytes_per_second < math.inf
    return site.bytes_per_second * HOUR if rising else 0, max(0, site.live_bytes), 0


class _Tree:
    """Boxes by name, outermost first. A parent always comes before its children."""

    def __init__(self, runs: int) -> None:
        self._columns = runs * len(_MEASURES)
        self._with_modules = runs == 1  # a library's name changes with its version
        self.labels: dict[tuple[str, str], int] = {("all", ""): 0}
        self.boxes = [[-1, 0, 0, *[0] * self._columns]]  # parent, label, gravity, and its own amounts
        self._children: dict[tuple[int, int], int] = {}
        self._frame_labels: dict[Frame, int] = {}

    def _label(self, name: str, module: str = "") -> int:
        return self.labels.setdefault((name, module), len(self.labels))

    def _frame_label(self, frame: Frame) -> int:
        if frame not in self._frame_labels:
            module = names.module_name(frame.module) if self._with_modules else ""
            origin = "Python" if frame.language == "python" else module
            self._frame_labels[frame] = self._label(names.frame_label(frame), origin)
        return self._frame_labels[frame]

    def add(self, site: Site, run: int) -> None:
        """Follows its stack from the root, making boxes as needed. In a full tree it ends in a catch-all."""
        stack = site.stack
        path = [*map(self._frame_label, reversed(stack.frames)), self._label(printable(stack.allocator))]
        if not stack.complete:
            path.insert(0, self._label("[incomplete stacks]"))
        box = 0
        for label in path:
            full = len(self.boxes) >= _MOST_BOXES and (box, label) not in self._children
            key = (box, self._label("[smaller stacks]") if full else label)
            if key not in self._children:
                self._children[key] = len(self.boxes)
                self.boxes.append([*key, 0, *[0] * self._columns])
            box = self._children[key]
            if full:
                break
        row = self.boxes[box]
        row[_GRAVITY] = max(row[_GRAVITY], _GRAVITIES.get(site.verdict, 0))
        for measure, amount in enumerate(_amounts(site)):
            row[_FIRST_AMOUNT + run * len(_MEASURES) + measure] += round(amount)


def flame(snapshots: Sequence[Snapshot]) -> Json:
    """Of one run, or of two to compare."""
    tree = _Tree(len(snapshots))
    sites = [(site, run) for run, snapshot in enumerate(snapshots) for site in with_stand_ins(snapshot).sites]
    for site, run in sorted(sites, key=lambda pair: (pair[0].verdict not in LEAKING, -pair[0].live_bytes)):
        tree.add(site, run)
    return {
        "runs": len(snapshots),
        "measures": [{"name": name, "unit": unit} for name, unit in _MEASURES],
        "labels": list(tree.labels),
        "boxes": tree.boxes,
    }
