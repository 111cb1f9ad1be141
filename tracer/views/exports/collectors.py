"""Keeps Prometheus and HTCondor up to date: --textfile, --listen and --classad."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from pathlib import Path

from tracer.standing import Board
from tracer.text import printable
from tracer.views.exports import classad, status_file

_INTERVAL = 5.0  # seconds between two writings of the files; no collector reads them more often


class Collectors:
    """A bad path or port is refused when this is made."""

    def __init__(self, textfile: Path | None, listen: str | None, ad_file: Path | None) -> None:
        self._textfile, self._ad_file = textfile, ad_file
        self._files, self._written_at = status_file.StatusFiles(), -math.inf
        self._make_board: Callable[[], Board] | None = None
        self._server = None
        for path in filter(None, (textfile, ad_file)):
            status_file.check(path)
        if textfile or listen:
            from tracer.views.exports.prometheus import Exposition, Server

            # node_exporter merges its files, and refuses series that two of them have.
            self._in_file = Exposition(textfile=printable(textfile.stem) if textfile else "")
            self._server = Server(listen) if listen else None

    @property
    def url(self) -> str | None:
        return self._server.url if self._server else None

    @property
    def problems(self) -> set[str]:
        return self._files.problems

    def offer(self, make_board: Callable[[], Board], at_once: bool = False) -> None:
        """`make_board` is called only when the figures are wanted, and may be so from another thread."""
        self._make_board = make_board
        if self._server:
            self._server.exposition.make_board = make_board
        is_due = at_once or time.monotonic() - self._written_at >= _INTERVAL
        if is_due and (self._textfile or self._ad_file):
            self._write(make_board())

    def close(self) -> None:
        """The files stay, with the last figures and the news that leaktop has ended."""
        if make_board := self._make_board:
            self.offer(lambda: make_board()._replace(is_running=False), at_once=True)
        if self._server:
            self._server.close()
        self._make_board = self._server = None

    def _write(self, board: Board) -> None:
        self._written_at, contents = time.monotonic(), {}
        if self._textfile:
            contents[self._textfile] = self._in_file.render(board)
        if self._ad_file and board.standings:
            contents[self._ad_file] = classad.ad_of(board.standings[0], board.is_running)
            # A trace's first process is always its main one. That of `watch` changes, so it needs its own.
            is_of_watch = bool(board.counts)
            for standing in board.standings if is_of_watch else board.standings[1:]:
                path = classad.path_beside(self._ad_file, standing)
                if path in contents:  # two names that are spelled alike in a file's name
                    path = classad.path_beside(self._ad_file, standing._replace(is_first_of_name=False))
                contents[path] = classad.ad_of(standing, board.is_running)
        self._files.replace(contents)
