"""Runs a reachability scan beside the loop, and ties its result to the traced sites."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tracer.blind_spots import BlindSpot, session
from tracer.blind_spots.scan import from_sentences
from tracer.engine.base import Engine
from tracer.engine.recording.totals import Blocks
from tracer.errors import TargetGone
from tracer.model import BlockGroup, Reachability


class ScanResult(NamedTuple):
    by_site: Mapping[int, Reachability] = {}
    lost_earlier: tuple[BlockGroup, ...] = ()
    blind_spots: tuple[BlindSpot, ...] = ()
    checked_at: float | None = None  # time.monotonic()


class Scan:
    def __init__(self, engine: Engine) -> None:
        self.progress = 0.0
        self._engine = engine
        self._began = time.monotonic()
        self._cancelled = threading.Event()
        self._result = ScanResult(blind_spots=(session.SCAN_FAILED(),))
        self._thread = threading.Thread(target=self._run, name="scan", daemon=True)
        self._thread.start()

    def _lasting_blocks(self) -> Blocks:
        """Those that were outstanding throughout: any other address may have changed hands."""
        blocks = self._engine.recorder.blocks()
        stacks = self._engine.recorder.stacks
        on_heap = [site for site, stack in enumerate(stacks) if stack.kind in ("heap", "file")]
        lasting = (blocks.age >= time.monotonic() - self._began - 0.002) & np.isin(blocks.site, on_heap)
        return Blocks._make(column[lasting] for column in blocks)

    def _run(self) -> None:
        from tracer.analysis.heap import scan_heap

        def advance(share: float) -> None:
            self.progress = share

        try:
            scan = scan_heap(
                self._engine.process,
                self._engine.modules.loaded,
                advance,
                self._cancelled.is_set,
                holders=True,
            )
            blocks, at = self._lasting_blocks(), self._began if scan.checked else None
            self._result = ScanResult(
                scan.by_site(blocks),
                scan.lost_earlier(blocks),
                from_sentences(scan.blind_spots, scan.checked),
                at,
            )
        except TargetGone:
            self._result = ScanResult(blind_spots=(session.SCAN_TOO_LATE(reason="the target ended first"),))

    def result(self, wait: float = 0) -> ScanResult | None:
        self._thread.join(wait)
        return None if self._thread.is_alive() else self._result

    def cancel(self) -> None:
        self._cancelled.set()
        self._thread.join()
