"""Wires a session to the terminal, the sinks and the exit status, for every command that traces."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar, cast

import click

from tracer.cli.hangup import Hangup, save_as_nohup_would, silence_dead_terminal
from tracer.cli.options import Options, filters_of
from tracer.cli.output import deliver, print_text
from tracer.cli.printing import Tables, messages, tell
from tracer.cli.signals import on_ending_signals, stop_on_signals
from tracer.cli.sinks import Sinks
from tracer.cli.status import exit_on_leak, has_leak
from tracer.errors import NotPermitted
from tracer.files.places import CannotWrite
from tracer.model import Snapshot
from tracer.target.command import Command
from tracer.views import formats

if TYPE_CHECKING:
    from tracer.engine.launch import Launch
    from tracer.session.check.loop import Check
    from tracer.session.loop import Session
    from tracer.session.settings import Settings
    from tracer.target.lookup import Selection

# Seconds between two snapshots. The loop goes round no faster, and verdicts want one every second.
SHORTEST_TICK, LONGEST_TICK = 0.1, 1.0

Run = TypeVar("Run", bound="Session | Check")
Refiner = Callable[[Snapshot], Snapshot]


def require_root() -> None:
    if os.geteuid() != 0:
        raise NotPermitted("Tracing needs root.")


def has_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def has_live_view(options: Options) -> bool:
    plain = options.batch or options.interval is None or options.format_name != "text"
    return not plain and has_terminal()


@contextlib.contextmanager
def attached(attach: Callable[[], Run]) -> Iterator[Run]:
    """A signal ends the session in order, even one that comes during the attach."""
    interrupted = stop_on_signals()
    with contextlib.closing(attach()) as session:
        on_ending_signals(lambda: session.stop("interrupted"))
        if interrupted.is_set():
            session.stop("interrupted")
        yield session


def _save(session: Session, path: str) -> None:
    from tracer.store.writer import save

    save(session, path)


def _run_with_view(session: Session, sinks: Sinks, interval: float) -> Snapshot:
    messages.hold()
    with ThreadPoolExecutor(1, "loop") as pool:
        running = pool.submit(session.run, sinks.add)
        try:
            from tracer.views.live.app import show

            show(session, lambda path: _save(session, path), interval)
            session.stop()
        finally:
            session.stop("the view failed")  # only the first reason counts
            messages.release()
        return running.result()


def _run_plainly(session: Session | Check, sinks: Sinks, options: Options) -> Snapshot:
    if options.interval is None or options.format_name != "text":
        return session.run(sinks.add)
    with contextlib.closing(
        Tables(options.interval, lambda: session.stop("the output was closed"))
    ) as tables:

        def publish(snapshot: Snapshot) -> None:
            sinks.add(snapshot)
            tables.add(snapshot)

        return session.run(publish)


def _conclude(session: Session | Check, options: Options) -> None:
    from tracer.views.text import render_summary

    snapshot = session.latest()
    if session.failure:
        tell(f"warning: {session.failure} {session.failure.remedy}")
    if options.format_name == "text":
        print_text(render_summary(snapshot, conclusion_last=has_live_view(options)))
    else:
        deliver(formats.render(options.format_name, session))
    for spot in snapshot.blind_spots if options.format_name in formats.WITHOUT_BLIND_SPOTS else ():
        tell(f"blind spot: {spot.text}")
    if options.fail_on_leak or options.fail_on_lost:
        exit_on_leak(has_leak(snapshot), snapshot.blind_spots)


def _refiner(options: Options) -> Refiner:
    """The engine applies --module itself."""
    filters = filters_of(options.module, options.suppressions)
    if not options.suppressions:
        return lambda snapshot: snapshot._replace(filters=filters)
    from tracer.analysis.suppressions import load

    rules = load(options.suppressions)
    return lambda snapshot: rules.apply(snapshot)._replace(filters=filters)


def _settings(options: Options) -> Settings:
    from tracer.session.settings import Settings

    return Settings(
        options.engine,
        options.budget,
        options.duration,
        options.module,
        bool(options.scan),
        options.follow,
        tick_seconds=min(max(options.interval or LONGEST_TICK, SHORTEST_TICK), LONGEST_TICK),
        counts_every_loss=options.fail_on_lost,
        lists_every_site=options.format_name != "text" or options.output is not None,
        may_scan=options.scan is not False,
    )


def _begin(target: Selection | Launch | Command, options: Options, refine: Refiner) -> Session | Check:
    if isinstance(target, Command):
        from tracer.session.check.loop import Check

        return Check(target, _settings(options), tell, refine)
    from tracer.session.loop import Session

    return Session(target, _settings(options), tell, refine)


def trace(
    find_target: Callable[[], Selection | Launch | Command],
    options: Options,
    on_attached: Callable[[Session | Check], object] = lambda _: None,
    on_opened: Callable[[Sinks], object] = lambda _: None,
) -> None:
    """`find_target` is called only once everything else is known to be in order.

    A bare command is checked, and for that the options must ask for no view.
    """
    if options.format_name in formats.BINARY and sys.stdout.isatty():
        raise click.UsageError(f"{options.format_name} is binary; redirect the output to a file.")
    require_root()
    refine = _refiner(options)
    hangup = None
    with contextlib.closing(Sinks(options, tell)) as sinks:
        on_opened(sinks)
        target = find_target()
        with attached(lambda: _begin(target, options, refine)) as session:
            on_attached(session)
            if has_live_view(options):
                hangup = Hangup()
                sinks.add(_run_with_view(cast("Session", session), sinks, options.interval or 1))
            else:
                sinks.add(_run_plainly(session, sinks, options))
        problem = sinks.close()
    if hangup and hangup.happened:
        silence_dead_terminal()
        if problem or not options.output:
            save_as_nohup_would(session)
    _conclude(session, options)
    if problem:
        raise CannotWrite(f"{options.output} lacks the end of the run: {problem}")
