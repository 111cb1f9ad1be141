"""Turns a recording's tables back into the model."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence

from tracer.model import Finding, Frame, Site, Snapshot, Stack
from tracer.store import limits
from tracer.store.loading import Contents
from tracer.store.rows import records_of
from tracer.store.samples import COLUMNS, VERDICTS, Sample, unpack_sites, unpack_summary
from tracer.store.scans import StoredScan


class Decoder:
    """Builds only the stacks that are asked for: most of a long run's hold nothing by its end."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        frames, sites = contents.frames, contents.sites
        # SQLite has no unsigned integers, so a large offset was stored as a negative one.
        offsets = [None if offset is None else offset % (1 << 64) for offset in frames["offset"]]
        self._frames = dict(zip(frames["id"], records_of(Frame, frames, offset=offsets)))
        bare_stacks = records_of(Stack, sites, frames=[()] * len(sites["id"]))
        self._sites = dict(zip(sites["id"], zip(bare_stacks, sites["frames"])))
        self._pids = dict(zip(sites["id"], sites["pid"]))
        self._stacks: dict[int, Stack] = {}
        self.samples = list(map(Sample, *(contents.samples[name] for name in Sample._fields)))
        self.scans = list(map(StoredScan, *(contents.scans[name] for name in StoredScan._fields)))

    @property
    def site_count(self) -> int:
        return len(self._sites)

    def last_snapshot(self) -> Snapshot:
        totals, last = self._contents.totals, self.samples[-1]
        unpack_sites(last.sites, self.site_count, ["id"])  # to refuse a bad file before any view begins
        ids = totals["site"]
        pids = [self._pids[number] for number in ids]
        sites = records_of(
            Site, totals, id=ids, stack=list(map(self._stack, ids)), pid=pids, peak=[None] * len(ids)
        )
        summary = unpack_summary(last.summary or "")
        heap = None
        if summary.heap_seconds is not None:
            heap = {scan.seconds: scan for scan in self.scans}[summary.heap_seconds].heap()
        return summary.snapshot._replace(sites=sites, findings=self._findings(sites), heap=heap)

    def _findings(self, sites: Iterable[Site]) -> list[Finding]:
        """A finding stays, whether or not it has a site that still holds something."""
        columns, by_id = self._contents.findings, {site.id: site for site in sites}
        members = [
            tuple(by_id[number] for number in json.loads(ids) if number in by_id) for ids in columns["sites"]
        ]
        frames = list(map(self._frame_list, columns["frames"]))
        return records_of(Finding, columns, frames=frames, sites=members)

    def emptied(self) -> Sequence[Site] | None:
        if not unpack_summary(self.samples[-1].summary or "").has_emptied:
            return None
        columns = self._contents.emptied
        rows = (dict(zip(columns, row)) for row in zip(*columns.values()))
        return [
            self._site(row["site"], 0, 0)._replace(
                exact=bool(row["exact"]),
                allocated_blocks=int(row["allocated_blocks"]),
                freed_blocks=int(row["allocated_blocks"]),
                verdict="steady",
                peak=row["peak"],
            )
            for row in rows
        ]

    def sites_of(self, sample: Sample) -> list[Site]:
        """A sample has no rates, ages or scan results."""
        columns = unpack_sites(sample.sites, self.site_count)
        rows = (dict(zip(COLUMNS, row)) for row in zip(*(columns[name].tolist() for name in COLUMNS)))
        return [
            self._site(row["id"], row["live_bytes"], row["live_blocks"])._replace(
                bytes_error=float(row["bytes_error"]),
                exact=bool(row["exact"]),
                allocated_blocks=row["allocated_blocks"],
                freed_blocks=max(0, row["allocated_blocks"] - row["live_blocks"]),
                verdict=VERDICTS[row["verdict"]],
            )
            for row in rows
        ]

    def _site(self, number: int, live_bytes: int, live_blocks: int) -> Site:
        return Site(number, self._stack(number), live_bytes, live_blocks, pid=self._pids[number])

    def _stack(self, number: int) -> Stack:
        if number not in self._stacks:
            bare, frame_ids = self._sites[number]
            stack = self._stacks[number] = bare._replace(frames=self._frame_list(frame_ids))
            if not 0 <= stack.lead <= len(stack.frames):
                raise ValueError("a stack is led by a frame that it lacks")
        return self._stacks[number]

    def _frame_list(self, text: str) -> tuple[Frame, ...]:
        ids = json.loads(text)
        limits.require(len(ids), limits.MOST_FRAMES_OF_A_STACK, "frames in a stack")
        return tuple(map(self._frames.__getitem__, ids))
