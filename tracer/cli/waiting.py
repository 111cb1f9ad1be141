"""--when-above: waits, unattached, until a process is large enough to be worth a trace."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence

import click

from tracer.cli.signals import stop_on_signals
from tracer.cli.sinks import Sinks
from tracer.errors import LeaktopError, NoSuchTarget
from tracer.model import Memory
from tracer.standing import Board, Standing
from tracer.target.jobs import job_of
from tracer.target.lookup import LASTING_SECONDS, MOST_AT_ONCE, Selection, select
from tracer.target.process import Identity
from tracer.target.table import Entry, age_of, reread
from tracer.target.tree import Counters, Tree, read_counters
from tracer.text import format_bytes, printable
from tracer.views.exports.common import process_name
from tracer.views.exports.standings import with_firsts_of_names

_LOOK_AGAIN_SECONDS = 0.5  # a look reads only a few files of /proc


def _bytes_held(counters: Counters) -> int:
    return counters.resident_bytes + counters.swap_bytes


def _lasting_members(tree: Tree, fits: Callable[[Entry], bool]) -> list[Identity]:
    lasting = (each.identity for each in tree.members() if age_of(each.identity) >= LASTING_SECONDS)
    return [entry.identity for entry in map(reread, lasting) if entry and fits(entry)]


class Wait:
    def __init__(self, target: str, size: float, follows: bool) -> None:
        self._target, self._size, self._follows = target, size, follows
        self._named: dict[Identity, Standing] = {}
        self._publish: Callable[[Board], None] = lambda _: None

    def report_to(self, sinks: Sinks) -> None:
        self._publish = sinks.show_waiting

    def until_large(self) -> Selection:
        """A target that is given by name may be restarted meanwhile."""
        target, stop = self._target, stop_on_signals()
        selection: Selection | None = select(target)
        click.echo(f"waiting until {printable(target)} holds {format_bytes(self._size)}", err=True)
        while not stop.is_set():
            if selection and (large := self._await_size(selection, stop)):
                return large
            if stop.is_set():
                break
            last = next(iter(self._named.values()), Standing(target, None, "absent", 0))
            self._publish(Board((last._replace(state="ended", updated=time.time()),)))
            if selection and not selection.fits:
                raise LeaktopError(f"Process {target} ended before it was that large.", "Give a name.")
            time.sleep(_LOOK_AGAIN_SECONDS)
            try:
                selection = select(target)
            except NoSuchTarget:
                selection = None
        click.echo("stopped before the target was that large; nothing was recorded", err=True)
        raise click.exceptions.Exit

    def _await_size(self, selection: Selection, stop: threading.Event) -> Selection | None:
        """The target's processes, once one of them is that large. None if all have ended."""
        fits, tree = (lambda _: True) if self._follows else selection.fits, Tree(selection.processes)
        while not stop.is_set():
            running = [each for each in selection.processes if reread(each)]
            present = dict.fromkeys([*running, *(_lasting_members(tree, fits) if fits else ())])
            sizes = [(each, counters) for each in present if (counters := read_counters(each))]
            if not sizes:
                return None
            if large := [each for each, counters in sizes if _bytes_held(counters) >= self._size]:
                # A child that was not there at the look-up is traced at once only if it is the reason.
                return selection._replace(processes=tuple(dict.fromkeys([*running, *large]))[:MOST_AT_ONCE])
            self._show(sizes[:MOST_AT_ONCE])
            time.sleep(_LOOK_AGAIN_SECONDS)
        return None

    def _show(self, sizes: Sequence[tuple[Identity, Counters]]) -> None:
        named, standings = {}, []
        for identity, counters in sizes:
            if not (standing := self._named.get(identity)):
                if not (entry := reread(identity)):
                    continue
                standing = Standing(
                    process_name(entry.command()), entry.pid, "waiting", 0, job=job_of(identity)
                )
            named[identity] = standing
            memory = Memory(
                counters.virtual_bytes, counters.resident_bytes, counters.anonymous_bytes, counters.swap_bytes
            )
            standings.append(standing._replace(updated=time.time(), memory=memory))
        self._named = named
        self._publish(Board(with_firsts_of_names(standings)))
