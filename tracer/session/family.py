"""For --follow: finds the target's children and its successor, and joins their snapshots into one."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tracer.analysis.findings import suspicion
from tracer.model import Site, Snapshot
from tracer.target.process import stat_fields
from tracer.text import decode

SITE_BITS = 20  # a joined site's id has its trace's number above these
YOUNGEST_SECONDS = 1.0  # most children exit or exec sooner, and are not worth an attach


class Relative(NamedTuple):
    pid: int
    start_ticks: int
    parent: int
    name: str

    @property
    def key(self) -> tuple[int, int]:
        """Tells it from a later process with its pid."""
        return self.pid, self.start_ticks

    def succeeds(self, departed: Relative | None) -> bool:
        if departed is None or (self.parent, self.name) != (departed.parent, departed.name):
            return False
        return self.start_ticks > departed.start_ticks


def _settled_processes() -> Iterator[Relative]:
    latest = (time.clock_gettime(time.CLOCK_BOOTTIME) - YOUNGEST_SECONDS) * os.sysconf("SC_CLK_TCK")
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{entry}/stat", "rb") as file:
            stat = file.read()
            fields = stat_fields(stat)
            if int(fields[19]) <= latest and fields[0] != b"Z":
                name = decode(stat.partition(b"(")[2].rpartition(b")")[0])
                yield Relative(int(entry), int(fields[19]), int(fields[1]), name)


def find_relatives(ancestors: Collection[int], departed: Relative | None) -> list[Relative]:
    """The descendants of these processes, and what has been started in the place of one that has gone."""
    by_parent: dict[int, list[Relative]] = {}
    for process in _settled_processes():
        if process.pid != os.getpid():
            by_parent.setdefault(process.parent, []).append(process)
    found = (
        [each for each in by_parent.get(departed.parent, []) if each.succeeds(departed)] if departed else []
    )
    waiting = list(ancestors)
    while waiting:
        children = by_parent.pop(waiting.pop(), [])
        found += children
        waiting += [child.pid for child in children]
    return found


def renumbered(snapshot: Snapshot, number: int) -> Snapshot:
    def moved(sites: Sequence[Site]) -> tuple[Site, ...]:
        return tuple(
            site._replace(id=number << SITE_BITS | site.id, pid=snapshot.target.pid) for site in sites
        )

    return snapshot._replace(
        sites=moved(snapshot.sites),
        findings=[finding._replace(sites=moved(finding.sites)) for finding in snapshot.findings],
        lost_earlier=tuple(
            group if group.origin is None else group._replace(origin=number << SITE_BITS | group.origin)
            for group in snapshot.lost_earlier
        ),
    )


def joined(main: Snapshot, others: Sequence[Snapshot]) -> Snapshot:
    """The header is the main process's."""
    parts = [main, *others]
    spots = [spot.in_process(part.target.pid) for part in others for spot in part.blind_spots]
    return main._replace(
        sites=sorted((site for part in parts for site in part.sites), key=suspicion),
        findings=sorted((finding for part in parts for finding in part.findings), key=suspicion),
        blind_spots=(*main.blind_spots, *spots),
        lost_earlier=tuple(sorted((g for part in parts for g in part.lost_earlier), key=lambda g: -g.bytes)),
        smallest_leak=max(filter(None, (part.smallest_leak for part in parts)), default=None),
    )
