"""Says what each site's descriptors are open on, and whose belong to recorded FILEs and DIRs."""

from __future__ import annotations

import os
from collections import Counter, defaultdict

import numpy as np

from tracer.engine.recording.recorder import Recorder
from tracer.engine.recording.totals import Totals
from tracer.engine.resources.holdings import Holdings
from tracer.engine.resources.streams import descriptor_of_dir, descriptor_of_file, sites_sized_like_dirs
from tracer.pace import Pace
from tracer.target import descriptors
from tracer.target.process import Process

Names = tuple[tuple[str, int], ...]

_STREAMS_SHARE = 0.0002  # of a core; it takes reading the whole table of blocks
_LONGEST_STREAMS_REST_SECONDS = 60
_MOST_NAMES = 20  # of one site, which fill a screen
_FEWEST_GROUPED = 4  # files of one directory that go under one name
# A site of descriptors is that of streams if they own this share of it. Sampling keeps that from being all.
_NEARLY_ALL = 0.75


def _summary(counts: dict[str, float]) -> Names:
    """The commonest first. Many files of one directory go under one name."""
    if len(counts) > _MOST_NAMES:
        neighbours = Counter(map(os.path.dirname, counts))
        grouped: defaultdict[str, float] = defaultdict(float)
        for name, count in counts.items():
            directory = os.path.dirname(name)
            is_grouped = directory and neighbours[directory] >= _FEWEST_GROUPED
            grouped[os.path.join(directory, "*") if is_grouped else name] += count
        counts = grouped
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    if rest := ranked[_MOST_NAMES:]:
        ranked[_MOST_NAMES:] = [("others", sum(count for _, count in rest))]
    return tuple((name, round(count)) for name, count in ranked)


class OpenFiles:
    def __init__(self, process: Process, recorder: Recorder, holdings: Holdings) -> None:
        self.in_streams: set[int] = set()  # sites of kind fd that the site of their FILE or DIR already shows
        self._process, self._recorder, self._holdings = process, recorder, holdings
        self._file_sites: list[int] = []
        self._sites_seen = self._accounts_seen = 0
        self._of_descriptors: dict[int, Names] = {}
        self._of_streams: dict[int, Names] = {}
        self._connections: dict[str, str] = {}  # by link
        self._naming, self._reading_connections = Pace(), Pace()
        self._reading_streams = Pace(_STREAMS_SHARE, longest=_LONGEST_STREAMS_REST_SECONDS)

    @property
    def refers_to(self) -> dict[int, Names]:
        return self._of_descriptors | self._of_streams

    def _streams(self, sites: list[int]) -> dict[int, list[tuple[int, int]]]:
        """The descriptor and weight of each recorded FILE or DIR, by site."""
        blocks = self._recorder.blocks()
        is_stream = np.isin(blocks.site, sites)
        streams = defaultdict(list)
        columns = (blocks.address, blocks.size, blocks.weight, blocks.site)
        for address, size, weight, site in zip(*(column[is_stream].tolist() for column in columns)):
            if self._recorder.stacks[site].kind == "file":
                descriptor = descriptor_of_file(self._process, address)
            else:
                descriptor = descriptor_of_dir(self._process, address, size)
            if descriptor is not None:
                streams[site].append((descriptor, weight))
        return streams

    def _read_streams(self, sites: list[int]) -> None:
        """A leaked FILE leaks its descriptor too. That is one bug, so the descriptor's own site is hidden."""
        directory = self._process.path("fd")
        owned: Counter[int] = Counter()
        self._of_streams = {}
        for site, streams in self._streams(sites).items():
            weights = dict(streams)
            if 2 * len(weights) < len(streams):  # FILE after FILE on one descriptor uses up no descriptors
                continue
            counts: defaultdict[str, float] = defaultdict(float)
            for number, weight in weights.items():
                if found := descriptors.inspect(directory, number):
                    _, link = found
                    name = self._connections.get(link) or descriptors.describe(directory, number, link)
                    counts[name] += weight
                if piece := self._holdings.pieces.get(number):
                    owned[piece[1].site] += weight
            self._of_streams[site] = _summary(counts)
        for site, account in self._holdings.accounts.items():
            if owned[site] >= _NEARLY_ALL * account.live_samples > 0:
                self.in_streams.add(site)
            elif account.live_samples:
                self.in_streams.discard(site)

    def _name_descriptors(self, confirmed_share: float, last: bool) -> None:
        links = {held.link for _, _, held in self._holdings if held.name.startswith("TCP")}
        if links and (last or self._reading_connections.due):
            with self._reading_connections.working():
                self._connections = descriptors.tcp_connections(self._process, links)
        with self._naming.working():
            counts: defaultdict[int, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
            for _, _, held in self._holdings:
                if held.name:
                    name = self._connections.get(held.link, held.name)
                    counts[held.site][name] += 1 + (held.weight - 1) * confirmed_share
            self._of_descriptors = {site: _summary(names) for site, names in counts.items()}

    def update(self, heap: Totals, confirmed_share: float, last: bool) -> None:
        stacks, sites = self._recorder.stacks, range(self._sites_seen, len(heap.live_blocks))
        self._file_sites += [site for site in sites if stacks[site].kind == "file"]
        self._sites_seen = sites.stop
        if len(self._holdings.accounts) > self._accounts_seen:  # the new site may be a stream's
            self._accounts_seen = len(self._holdings.accounts)
            self._reading_streams.hurry()
        if last or self._naming.due:
            self._name_descriptors(confirmed_share, last)
        stream_sites = self._file_sites + sites_sized_like_dirs(heap).tolist()
        if not heap.live_blocks[stream_sites].any():
            self._of_streams = {}
            self.in_streams.clear()
        elif last or self._reading_streams.due:
            with self._reading_streams.working():
                self._read_streams(stream_sites)
