"""The interactive view of a run, live or recorded."""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import Callable
from typing import ClassVar, cast

from rich.text import Text
from textual.binding import BindingType

from tracer.errors import LeaktopError
from tracer.model import LiveSource, Snapshot, Source
from tracer.pace import Pace
from tracer.text import format_duration, printable
from tracer.views import evidence
from tracer.views.formats import new_recording_name
from tracer.views.live import look, pages, table
from tracer.views.live.detail import Detail, read_blocks
from tracer.views.live.header import Header
from tracer.views.live.prompt import Prompt
from tracer.views.live.rows import ORDERS, TABS, Listing, Row
from tracer.views.live.terminal import TerminalApp
from tracer.views.live.trends import Trends
from tracer.views.live.widgets import MOVES, Cursor, keys

_SHARE_OF_A_CORE = 0.003  # a refresh that costs more is done less often,
_LONGEST_WAIT = 4.0  # but at least this often
_POLL_SECONDS = 0.5  # how soon the end of a run or of a scan shows
_FEWEST_LINES_TO_SPLIT = 10  # between the rows and the details of one; fewer would serve neither
_FILTER_WIDTH = 20  # in the footer
_HINTS = (  # the last ones give way on a narrow screen
    *(("?", "help"), ("q", "quit"), ("Enter", "details"), ("s", "scan"), ("/", "filter"), ("o", "order")),
    *(("→", "unfold"), ("b", "baseline"), ("p", "pause"), ("i", "summary"), ("w", "save"), ("e", "expand")),
)
_ONLY_LIVE = ("s", "b", "p", "w")


def show(
    source: Source | LiveSource, save: Callable[[str], None] | None = None, interval: float = 1.0
) -> None:
    """Returns when the user quits or a live run ends."""
    LiveView(source, save, interval).take_terminal()


def _scan_outcome(snapshot: Snapshot) -> str:
    scans = [site.reachability for site in snapshot.sites if site.reachability]
    return f"Scanned these rows: {evidence.scan_result(scans)}." if scans else "Scanned."


class LiveView(TerminalApp[None]):
    BINDINGS: ClassVar[list[BindingType]] = MOVES + keys(
        *((str(number + 1), f"tab({number})") for number in range(len(TABS))),
        ("tab", "next_tab(1)"),
        ("shift+tab", "next_tab(-1)"),
        ("right,l", "unfold"),
        ("left,h", "fold"),
        ("enter", "details"),
        ("escape", "escape"),
        ("q", "leave"),
        ("o", "order"),
        ("slash", "filter"),
        ("b", "baseline"),
        ("p,space", "pause"),
        ("e", "expand"),
        ("s", "scan"),
        ("w", "save"),
        ("i", "summary"),
        ("question_mark,f1", "help"),
    )

    def __init__(
        self, source: Source, save: Callable[[str], None] | None = None, interval: float = 1.0
    ) -> None:
        super().__init__()
        self._source = source
        self._live = cast(LiveSource, source) if hasattr(source, "request_scan") else None
        self._save = save
        self._interval = interval
        self._listing = Listing()
        self._trends = Trends(source)
        self._cursor = Cursor()
        self._page: Callable[[int], list[Text]] | None = None
        self._page_name = ""
        self._page_top = 0
        self._paused = False
        self._short = True
        self._message = ""
        self._scan_progress: float | None = None
        self._awaits_scan = False
        self._pace = Pace(_SHARE_OF_A_CORE, interval - _POLL_SECONDS, max(interval, _LONGEST_WAIT))
        self._take_snapshot()
        self._scanned = self._snapshot.scanned

    def on_mount(self) -> None:
        if self._live:
            self.run_worker(self._follow(self._live))

    async def _follow(self, live: LiveSource) -> None:
        while (latest := live.latest()).ended is None:
            progress, self._scan_progress = self._scan_progress, live.scan_progress()
            if latest.scanned != self._scanned:
                self._scanned = latest.scanned
                if self._awaits_scan:  # those that run by themselves must not hide the keys
                    self._awaits_scan = False
                    self._pace.hurry()
                    self._changed(_scan_outcome(latest))
            if latest is not self._snapshot and not self._paused and self._pace.due:
                with self._pace.working():
                    self.refresh_now()
                    await self._canvas.wait_for_refresh()  # painting costs as much as drawing
            elif progress != self._scan_progress:
                self._canvas.redraw()
            await asyncio.sleep(min(self._interval, _POLL_SECONDS))
        self.exit()

    def refresh_now(self) -> None:
        self._take_snapshot()
        self._canvas.redraw()

    def _take_snapshot(self) -> None:
        self._snapshot = self._source.latest()
        self._header = Header(self._snapshot)
        self._trends.advance(self._snapshot.seconds)
        self._relist()

    def _selected(self) -> Row | None:
        return self._listing[self._cursor.index] if self._cursor.index < len(self._listing) else None

    def _relist(self) -> None:
        """The cursor stays with its row as the rows change places; at the top it stays at the top."""
        row = self._selected() if self._cursor.index or self._page else None
        self._listing.update(self._snapshot)
        if row and (index := self._listing.find(row.key)) is not None:
            self._cursor.index = index

    def draw(self, width: int, height: int) -> list[Text]:
        room = height - 1
        lines = self._draw_rows(width, room) if self._page is None else self._page(width)
        if self._page:
            self._page_top = max(0, min(self._page_top, len(lines) - room))
            lines = lines[self._page_top :]
        return [*(lines + [Text()] * room)[:room], self._footer(width, more=len(lines) > room)]

    def _draw_rows(self, width: int, height: int) -> list[Text]:
        listing, header = self._listing, self._header.lines(self._trends, width, height)
        room = height - len(header) - 2  # the tabs and the headings
        detail_room = room // 2 if room >= _FEWEST_LINES_TO_SPLIT else 0
        window = self._cursor.window(len(listing), room - detail_room)
        rows = [
            table.row_line(
                listing[index], listing, self._trends, width, index == self._cursor.index, self._short
            )
            for index in window
        ]
        if not rows:
            rows = [Text(self._why_no_rows())]
        if detail_room and (row := self._selected()):
            rows += [Text()] * (room - detail_room - len(rows))
            rows += Detail(row, self._trends, self._short).preview(width, detail_room)
        return [
            *header,
            table.tabs(listing, self._cursor.index, width),
            table.headings(listing, width),
            *rows,
        ]

    def _why_no_rows(self) -> str:
        if self._listing.tab == "Owners" and not self._snapshot.heap:
            return "No scan has named the owners yet: press s." if self._live else "This run has no scan."
        if self._listing.filter:
            return "Nothing matches the filter."
        return "Nothing allocated since the attach is held."

    def _footer(self, width: int, more: bool) -> Text:
        listing, progress = self._listing, self._scan_progress
        states = [
            "PAUSED" if self._paused else "",
            "" if progress is None else f"scanning {progress:.0%}",
            "" if listing.baseline is None else f"baseline at {format_duration(listing.baseline)}",
            f"filter: {printable(look.elide(listing.filter, _FILTER_WIDTH))}" if listing.filter else "",
        ]
        state = " · ".join(filter(None, states))
        right = Text.assemble((f" {state} " if state else "", "bold reverse"))
        hints = look.key_hints(width - len(right) - 1, *self._hints(more))
        left = Text(self._message, "bold") if self._message else hints
        left.rstrip()
        return look.spread(left, right, width)

    def _hints(self, more: bool) -> list[tuple[str, str]]:
        if self._page:
            return [
                ("Esc", "back"),
                ("↑↓", "scroll: more below" if more else "scroll"),
                ("e", "expand names"),
            ]
        return [hint for hint in _HINTS if self._live or hint[0] not in _ONLY_LIVE]

    def _changed(self, message: str = "", relist: bool = False) -> None:
        self._message = printable(message)
        if relist:
            self._relist()
        self._canvas.redraw()

    def _from_the_top(self) -> None:
        self._cursor.index, self._page = 0, None
        self._changed(relist=True)

    def _toggle_page(self, name: str, page: Callable[[int], list[Text]]) -> None:
        self._page = None if self._page and name == self._page_name else page
        self._page_name, self._page_top = name, 0
        self._changed()

    def _close_page(self) -> None:
        self._page = None
        self._changed()

    def action_move(self, direction: int, by: str) -> None:
        if self._page:
            self._page_top += direction * {"line": 1, "page": self.size.height - 2, "all": sys.maxsize}[by]
        else:
            self._cursor.move(direction, by)
        self._changed()

    def action_tab(self, number: int) -> None:
        self._listing.tab = TABS[number]
        self._from_the_top()

    def action_next_tab(self, step: int) -> None:
        self.action_tab((TABS.index(self._listing.tab) + step) % len(TABS))

    def action_unfold(self) -> None:
        if not self._page and (row := self._selected()) and row.folds:
            self._listing.unfold(row)
            self._changed(relist=True)

    def action_fold(self) -> None:
        if not self._page and (row := self._selected()):
            key = row.key if row.key in self._listing.unfolded else row.key[:-1]
            if key and (index := self._listing.find(key)) is not None:
                self._listing.unfolded.discard(key)
                self._cursor.index = index
                self._changed(relist=True)

    def action_details(self) -> None:
        if self._page:
            self._close_page()
        elif row := self._selected():
            blocks = read_blocks(row, self._source)
            self._toggle_page(
                "details",
                lambda width: Detail(self._selected() or row, self._trends, self._short).page(width, blocks),
            )

    def action_help(self) -> None:
        self._toggle_page("help", pages.help_page)

    def action_summary(self) -> None:
        self._toggle_page("summary", lambda width: pages.summary_page(self._snapshot, width))

    def action_escape(self) -> None:
        if self._page:
            self._close_page()
        else:
            self._set_filter("")

    def action_leave(self) -> None:
        """As in a pager, q leaves a page first: a run of days should not end by a slip."""
        if self._page:
            self._close_page()
        else:
            self.exit()

    def action_order(self) -> None:
        self._listing.order = ORDERS[(ORDERS.index(self._listing.order) + 1) % len(ORDERS)]
        self._from_the_top()

    def action_filter(self) -> None:
        self.ask(Prompt("Filter:", self._listing.filter, self._set_filter, as_typed=True))

    def _set_filter(self, text: str) -> None:
        if text != self._listing.filter:
            self._listing.filter = text
            self._from_the_top()

    def action_baseline(self) -> None:
        if self._live is None:
            return self._changed("For part of a recording, use `leaktop report --since`.")
        self._listing.toggle_baseline(self._snapshot)
        return self._changed(relist=True)

    def action_pause(self) -> None:
        self._paused = not self._paused
        self._changed()

    def action_expand(self) -> None:
        self._short = not self._short
        self._changed()

    def action_scan(self) -> None:
        if self._live is None:
            return self._changed("A recording cannot be scanned: that needs the running process.")
        self._live.request_scan()
        self._awaits_scan = True
        self._scan_progress = self._live.scan_progress() or 0
        return self._changed()

    def action_save(self) -> None:
        if (save := self._save) is None:
            return self._changed("There is nothing new to save.")
        name = new_recording_name(self._snapshot.target.pid)
        return self.ask(Prompt("Save as:", name, lambda path: self._start_saving(save, path)))

    def _start_saving(self, save: Callable[[str], None], path: str) -> None:
        async def write() -> None:
            try:
                await asyncio.to_thread(save, os.path.expanduser(path))
                self._changed(f"Saved {path}")
            except (LeaktopError, OSError) as error:
                self._changed(f"Not saved: {error}")

        if path:
            self._changed(f"Saving {path}…")
            self.run_worker(write())
