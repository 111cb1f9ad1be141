#!/usr/bin/env python3
"""CPU time of the views on made-up runs whose every site changes at every refresh.

Usage: views.py [SITES...]
"""

from __future__ import annotations

import asyncio
import random
import sys
import time
from collections.abc import Callable, Sequence

from tracer.model import Block, Frame, Series, Site, Snapshot, Stack, Target
from tracer.views.document import document, render_json
from tracer.views.html import render_html
from tracer.views.live.app import LiveView

DEPTH = 19  # as the schedd's
REFRESHES = 10


class MadeUp:
    def __init__(self, count: int) -> None:
        choose = random.Random(1).choice
        frames = [Frame(f"Class{n % 90}::method{n}(int)", f"/lib/lib{n % 5}.so", n) for n in range(3000)]
        paths = (tuple(choose(frames[: 3000 >> depth or 1]) for depth in range(DEPTH)) for _ in range(count))
        self._stacks = [Stack("heap", "malloc", path, True) for path in paths]
        self._seconds = 60
        self.advance()

    def advance(self) -> None:
        self._seconds += 1
        sites = [
            Site(n, stack, 1000 + n + self._seconds, 10, age=5.0) for n, stack in enumerate(self._stacks)
        ]
        self._latest = Snapshot(Target(1, "made-up"), "gate", 0, self._seconds, sites)

    def latest(self) -> Snapshot:
        return self._latest

    def history(self, site_id: int) -> Series:
        return self.resident_history()

    def resident_history(self) -> Series:
        return Series(list(range(60)), list(range(60)))

    def blocks(self, site_id: int) -> Sequence[Block]:
        return ()

    def request_scan(self) -> None:
        pass

    def scan_progress(self) -> float | None:
        return None


def cpu_seconds(work: Callable[[], object]) -> float:
    before = time.process_time()
    work()
    return time.process_time() - before


async def refresh_times(source: MadeUp) -> list[float]:
    """One for each tab, at 120x40."""
    times = []
    async with (view := LiveView(source, interval=3600)).run_test(size=(120, 40)) as pilot:
        for key in "1234":
            await pilot.press(key)
            spent = 0.0
            for _ in range(REFRESHES):
                source.advance()
                before = time.process_time()
                view.refresh_now()
                await asyncio.sleep(0.05)  # Textual paints meanwhile
                spent += time.process_time() - before
            times.append(spent / REFRESHES)
    return times


def measure(count: int) -> None:
    source = MadeUp(count)
    tabs = ", ".join(f"{1000 * seconds:.0f}" for seconds in asyncio.run(refresh_times(source)))
    print(f"{count:,} sites\n  a refresh of findings, stacks, modules, callers: {tabs} ms")
    print(f"  JSON: {cpu_seconds(lambda: render_json(document(source.latest()))):.1f} s")
    pages: list[str] = []
    seconds = cpu_seconds(lambda: pages.append(render_html(source)))
    print(f"  HTML: {seconds:.1f} s, {len(pages[0]) / 1e6:.1f} MB")


if __name__ == "__main__":
    for argument in sys.argv[1:] or ("5000", "100000"):
        measure(int(argument))
