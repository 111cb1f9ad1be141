"""Wires a session to the terminal, the sinks and the exit status, for every command that traces."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import click

from tracer.cli.options import Options
from tracer.cli.output import deliver
from tracer.cli.signals import on_ending_signals, stop_on_signals
from tracer.cli.sinks import Sinks
from tracer.cli.values import LEAK_FOUND
from tracer.errors import LeaktopError, NotPermitted
from tracer.model import LEAKING, Snapshot
from tracer.text import printable
from tracer.views import formats

if TYPE_CHECKING:
    from tracer.engine.launch import Launch
    from tracer.session.loop import Session


def require_root() -> None:
    if os.geteuid() != 0:
        raise NotPermitted("Tracing needs root.")


def has_live_view(options: Options) -> bool:
    plain = options.batch or options.interval is None or options.format_name != "text"
    return not plain and sys.stdin.isatty() and sys.stdout.isatty()


class _Messages:
    """Standard error, held back while the live view has the terminal."""

    def __init__(self) -> None:
        self.held: list[str] | None = None

    def tell(self, message: str) -> None:
        if self.held is not None:
            self.held.append(message)
            return
        with contextlib.suppress(OSError):  # the terminal may have been closed
            click.echo(printable(message), err=True)

    def release(self) -> None:
        held, self.held = self.held or [], None
        for message in held:
            self.tell(message)


class _Tables:
    """Prints from its own thread, and skips tables while a slow reader blocks it, so the loop never waits."""

    def __init__(self, interval: float, on_closed: Callable[[], None]) -> None:
        self._interval = self._due = interval
        self._on_closed = on_closed
        self._printer: threading.Thread | None = None

    def _print(self, snapshot: Snapshot) -> None:
        from tracer.views.text import render_table

        try:
            click.echo(f"{render_table(snapshot)}\n")
        except OSError:
            self._on_closed()

    def add(self, snapshot: Snapshot) -> None:
        if snapshot.seconds >= self._due - 0.05 and not (self._printer and self._printer.is_alive()):
            self._due = max(self._due + self._interval, snapshot.seconds + self._interval / 2)
            self._printer = threading.Thread(target=self._print, args=(snapshot,))
            self._printer.start()

    def close(self) -> None:
        if self._printer:
            self._printer.join()


def _run_with_view(session: Session, sinks: Sinks, messages: _Messages, interval: float) -> Snapshot:
    messages.held = []
    with ThreadPoolExecutor(1, "loop") as pool:
        running = pool.submit(session.run, sinks.add)
        try:
            from tracer.store.writer import save
            from tracer.views.live.app import show

            show(session, lambda path: save(session, path), interval)
        finally:
            session.stop()
            messages.release()
        return running.result()


def _run_plainly(session: Session, sinks: Sinks, options: Options) -> Snapshot:
    if options.interval is None or options.format_name != "text":
        return session.run(sinks.add)
    with contextlib.closing(_Tables(options.interval, session.stop)) as tables:

        def publish(snapshot: Snapshot) -> None:
            sinks.add(snapshot)
            tables.add(snapshot)

        return session.run(publish)


def _conclude(session: Session, options: Options, messages: _Messages) -> None:
    from tracer.views.text import render_summary

    snapshot = session.latest()
    if session.failure:
        messages.tell(f"warning: {session.failure} {session.failure.remedy}")
    if options.format_name == "text":
        deliver(f"{render_summary(snapshot)}\n".encode(sys.stdout.encoding, "backslashreplace"))
    else:
        deliver(formats.render(options.format_name, session))
    for spot in snapshot.blind_spots if options.format_name in formats.WITHOUT_BLIND_SPOTS else ():
        messages.tell(f"blind spot: {spot}")
    if options.fail_on_leak and any(site.verdict in LEAKING for site in snapshot.sites[:1]):
        sys.exit(LEAK_FOUND)
    if options.fail_on_leak and session.failure:
        raise LeaktopError("Whether it leaks is not known, as recording ended early.", session.failure.remedy)


def trace(
    find_target: Callable[[], int | Launch],
    options: Options,
    on_attached: Callable[[], object] = lambda: None,
) -> None:
    """`find_target` is called only once everything else is known to be in order."""
    if options.format_name in formats.BINARY and sys.stdout.isatty():
        raise click.UsageError(f"{options.format_name} is binary; redirect the output to a file.")
    require_root()
    from tracer.session.loop import Session
    from tracer.session.settings import Settings

    refine: Callable[[Snapshot], Snapshot] = lambda snapshot: snapshot  # noqa: E731
    if options.suppressions:
        from tracer.analysis.suppressions import load

        refine = load(options.suppressions).apply
    tick = min(max(options.interval or 1, 0.1), 1)
    settings = Settings(
        options.engine, options.budget, options.duration, options.module, options.scan, options.follow
    )._replace(tick_seconds=tick)
    messages = _Messages()
    with contextlib.closing(Sinks(options, messages.tell)) as sinks:
        target = find_target()
        interrupted = stop_on_signals()
        with contextlib.closing(Session(target, settings, messages.tell, refine)) as session:
            on_ending_signals(lambda: session.stop("interrupted"))
            if interrupted.is_set():
                session.stop("interrupted")
            on_attached()
            if has_live_view(options):
                sinks.add(_run_with_view(session, sinks, messages, options.interval or 1))
            else:
                sinks.add(_run_plainly(session, sinks, options))
        whole = sinks.close()
    _conclude(session, options, messages)
    if not whole:
        raise LeaktopError(f"{options.output} lacks the end of the run.", "Make room on its file system.")
