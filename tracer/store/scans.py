"""One scan's result, packed small."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from tracer.model import Heap, Reachability, Site
from tracer.store import codec, limits


class StoredScan(NamedTuple):
    """A row of the table `scans`."""

    seconds: float
    pid: int  # A run may go on after a restart, and the heaps of two processes are not one series.
    live_bytes: int
    lost_bytes: int
    result: bytes

    def heap(self) -> Heap:
        heap: Heap = codec.reader("Heap")(self._unpacked()["heap"])
        return heap

    def reachability(self) -> dict[int, Reachability]:
        """By the site's id."""
        return dict(codec.reader("tuple[tuple[int, Reachability], ...]")(self._unpacked()["sites"]))

    def _unpacked(self) -> Any:
        return json.loads(limits.inflate(self.result, limits.MOST_SCAN_BYTES, "a scan"))


def pack_scan(heap: Heap, pid: int, sites: Iterable[Site] = ()) -> StoredScan:
    checked = [(site.id, site.reachability) for site in sites if site.reachability]
    text = codec.dumps({"heap": codec.plain(heap), "sites": codec.plain(checked)})
    return StoredScan(heap.seconds, pid, heap.live_bytes, heap.lost_bytes, zlib.compress(text.encode()))
