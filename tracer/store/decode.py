"""Turns a recording's rows back into the model."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any, get_args

from tracer.model import Finding, Frame, Kind, Reachability, Site, Snapshot, Stack
from tracer.store.loading import Rows
from tracer.store.samples import COLUMNS, VERDICTS, Sample, from_json, unpack_sites, unpack_summary

_KINDS = get_args(Kind)


class Decoder:
    """Builds only the stacks that are asked for: most of a long run's hold nothing by its end."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._frames = {row[0]: _frame(*row[1:]) for row in rows.frames}
        self._sites = {row[0]: row[1:] for row in rows.sites}

    def last_snapshot(self) -> Snapshot:
        sites = {row[1]: self._last_site(*row[1:]) for row in self._rows.totals}
        findings = []
        for _, frames, ids, *figures in self._rows.findings:
            if members := tuple(sites[number] for number in json.loads(ids) if number in sites):
                findings.append(_checked(Finding(self._frame_list(frames), members, *figures)))
        summary = unpack_summary(self._rows.samples[-1][2])
        return summary._replace(sites=list(sites.values()), findings=findings)

    def sites_of(self, sample: Sample) -> list[Site]:
        """A sample has no rates, ages or scan results."""
        columns = (column.tolist() for column in unpack_sites(sample.sites, *COLUMNS))
        return [
            self._site(number, size, blocks, error, exact, allocated, max(0, allocated - blocks))._replace(
                verdict=VERDICTS[verdict]
            )
            for number, size, blocks, error, allocated, exact, verdict in zip(*columns)
        ]

    def _last_site(self, number: int, *row: Any) -> Site:
        *figures, reachability, refers_to = row
        site: Site = _checked(self._site(number, *figures))
        if not (reachability or refers_to):
            return site
        return site._replace(
            reachability=from_json(Reachability, json.loads(reachability or "null")),
            refers_to=tuple((str(name), int(count)) for name, count in json.loads(refers_to or "[]")),
        )

    def _site(self, number: int, size: int, blocks: int, error: float | None, exact: int, *rest: Any) -> Site:
        kind, allocator, ids, complete, lead, pid = self._sites[number]
        frames = self._frame_list(ids)
        if not 0 <= lead <= len(frames):
            raise ValueError("a stack is led by a frame that it lacks")
        stack = Stack(_one_of(_KINDS, kind), allocator, frames, bool(complete), lead)
        site = Site(number, stack, size, blocks, error or 0.0, bool(exact), *rest)
        return site if pid is None else site._replace(pid=pid)

    def _frame_list(self, ids: str) -> tuple[Frame, ...]:
        return tuple(map(self._frames.__getitem__, json.loads(ids)))


def _frame(function: str | None, module: str | None, offset: int | None, *rest: Any) -> Frame:
    file, line, language, inlined, build_id, symbol = rest
    offset = None if offset is None else offset % (1 << 64)
    return Frame(function, module, offset, file, line, language, bool(inlined), build_id, symbol)


def _one_of(words: Sequence[Any], word: str) -> Any:
    if word not in words:
        raise ValueError(f"{word!r} is not one of {', '.join(words)}")
    return word


def _checked(judged: Any) -> Any:
    """A site or a finding. SQLite stores NaN as NULL."""
    _one_of(VERDICTS, judged.verdict)
    names = ("bytes_per_second", "rate_error", "blocks_per_second")
    missing = {name: math.nan for name in names if getattr(judged, name) is None}
    return judged._replace(**missing) if missing else judged
