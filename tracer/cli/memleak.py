"""leaktop memleak: BCC's memleak, with whole stacks and at leaktop's cost."""

from __future__ import annotations

import math
import queue
import re
import shlex
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import click

from tracer.cli.completion import complete_target
from tracer.cli.launching import see_to_its_end
from tracer.cli.output import deliver, print_text
from tracer.cli.printing import Interval, tell
from tracer.cli.signals import interrupts
from tracer.cli.tracing import SHORTEST_TICK, attached, require_root
from tracer.cli.values import DURATION
from tracer.command_line import of_words
from tracer.model import Snapshot
from tracer.target.command import Command
from tracer.target.lookup import Selection, select
from tracer.text import printable
from tracer.views.exports.memleak import Layout, render_live

if TYPE_CHECKING:
    from tracer.session.loop import Session

_DEFAULT_AGE_MS = 500  # as in BCC
_REFUSED = {
    "trace": "leaktop keeps totals in the kernel, and never sees single calls",
    "percpu": "leaktop does not trace the kernel",
    "ebpf": "leaktop's BPF programs are compiled when it is built",
    "symbols_prefix": "leaktop traces the allocator by its standard names",
}
_IGNORED = {
    "sample_rate": "leaktop samples each call site as its budget allows, and scales the totals",
    "wa_missing_free": "leaktop notices frees that it misses, and says so",
    "obj": "leaktop traces whichever library gives the target its malloc",
}


class _Reports:
    """Made in the loop's thread and printed in another, so that a slow reader never holds up the loop."""

    def __init__(self, session: Session, layout: Layout, interval: float, count: int | None) -> None:
        self._session, self._layout, self._interval, self._left = session, layout, Interval(interval), count
        self._ready: queue.SimpleQueue[tuple[bytes, Snapshot] | None] = queue.SimpleQueue()
        self._told: set[str] = set()

    def print_all(self) -> None:
        with ThreadPoolExecutor(1, "loop") as pool:
            running = pool.submit(self._session.run, self._add)
            running.add_done_callback(lambda _: self._ready.put(None))
            try:
                while report := self._ready.get():
                    self._print(*report)
            finally:
                self._session.stop()
            last = running.result()
        if last.ended not in ("stopped", "interrupted"):
            tell(f"{last.ended}; this last report counts blocks of every age")
            self._print(render_live(self._session, self._layout._replace(older=0, show_blocks=False)), last)

    def _add(self, snapshot: Snapshot) -> None:
        if not (self._ready.empty() and self._interval.takes(snapshot)):
            return
        self._ready.put((render_live(self._session, self._layout), snapshot))
        if self._left is not None:
            self._left -= 1
            if not self._left:
                self._session.stop()

    def _print(self, report: bytes, snapshot: Snapshot) -> None:
        deliver(report)
        notes = [f"blind spot: {spot.text}" for spot in snapshot.blind_spots]
        if not all(site.exact for site in snapshot.sites):
            notes.append(
                "note: busy stacks are sampled: their totals are estimates, and -a lists the samples"
            )
        for note in notes:
            if (wording := re.sub(r"[\d,.]+", "", note)) not in self._told:  # not again for a new figure
                self._told.add(wording)
                tell(note)


def _flag(name: str) -> str:
    return "/".join(next(option.opts for option in command.params if option.name == name))


def _check_foreign_flags(given: dict[str, Any]) -> None:
    for name, reason in _REFUSED.items():
        if given[name]:
            raise click.UsageError(f"{_flag(name)} cannot be honoured: {reason}.")
    for name, reason in _IGNORED.items():
        if given[name]:
            tell(f"note: {_flag(name)} is ignored: {reason}")


def _words(command_line: str) -> list[str]:
    try:
        if words := shlex.split(command_line):
            return words
    except ValueError as error:
        raise click.UsageError(f"-c: {error}.") from None
    raise click.UsageError("-c needs a command.")


@click.command("memleak", short_help="Print outstanding allocations as BCC's memleak does.")
@click.argument("interval", type=DURATION, default=5)
@click.argument("count", type=click.IntRange(min=1), required=False)
@click.option(
    "-p",
    "--pid",
    metavar="PID",
    shell_complete=complete_target,
    help="Trace this process: a pid, a name or a unit.",
)
@click.option("-c", "--command", "command_line", metavar="COMMAND", help="Run this, and trace it.")
@click.option("-a", "--show-allocs", is_flag=True, help="List each block's address and size too.")
@click.option(
    "-o", "--older", type=click.IntRange(min=0), metavar="MS", help="Leave out younger blocks. Default 500."
)
@click.option(
    "-T", "--top", type=click.IntRange(min=1), default=10, metavar="N", help="Stacks to show. Default 10."
)
@click.option("-z", "--min-size", type=click.IntRange(min=0), metavar="BYTES", help="No smaller blocks.")
@click.option("-Z", "--max-size", type=click.IntRange(min=0), metavar="BYTES", help="No larger blocks.")
@click.option(
    "--sort",
    type=click.Choice(["size", "count"]),
    default="size",
    help="Stacks by bytes, or by blocks. Default size.",
)
@click.option("--combined-only", is_flag=True, help="Totals of every age, without reading the blocks.")
@click.option(
    "--engine",
    type=click.Choice(["auto", "gate", "uprobe"]),
    default="auto",
    help="gate samples, and is cheap; uprobe is exact, and slow. auto prefers the gate.",
)
@click.option("-O", "--obj", metavar="OBJECT", help="Not needed: the allocator is found.")
@click.option("-s", "--sample-rate", type=int, hidden=True)
@click.option("--wa-missing-free", is_flag=True, hidden=True)
@click.option("-t", "--trace", is_flag=True, hidden=True)
@click.option("--percpu", is_flag=True, hidden=True)
@click.option("--ebpf", is_flag=True, hidden=True)
@click.option("--symbols-prefix", hidden=True)
def command(
    interval: float, count: int | None, pid: str | None, command_line: str | None, **given: Any
) -> None:
    """Print outstanding allocations as BCC's memleak does: every INTERVAL seconds (5), COUNT times.

    \b
    Example:
      sudo leaktop memleak -p 4242 -o 60000 10
    """
    _check_foreign_flags(given)
    if (pid is None) == (command_line is None):
        raise click.UsageError("Give either -p PID or -c COMMAND. leaktop does not trace the kernel.")
    words = None if command_line is None else _words(command_line)
    layout = _layout(given)
    from tracer.engine.base import ALL_SIZES

    largest = ALL_SIZES[1] if given["max_size"] is None else min(given["max_size"], ALL_SIZES[1])
    if (smallest := given["min_size"] or 0) > largest:
        raise click.UsageError("-z is greater than -Z.")
    require_root()
    from tracer.engine.launch import Launch
    from tracer.session.loop import Session
    from tracer.session.settings import Settings

    # At most a second, and a whole number of them in an interval.
    tick = max(interval / math.ceil(interval), SHORTEST_TICK)
    settings = Settings(given["engine"], may_scan=False, sizes=(smallest, largest), tick_seconds=tick)

    def report_on(traced_pid: int, target: Callable[[], Selection | Launch]) -> Session:
        print_text(f"Attaching to pid {traced_pid}, Ctrl+C to quit.")
        with attached(lambda: Session(target(), settings, tell)) as session:
            _Reports(session, layout, interval, count).print_all()
        return session

    if words:
        print_text(f"Executing '{printable(of_words(words))}' and tracing the resulting process.")
        child, has_printed_all = Command(words, {}), False
        try:
            session = report_on(child.pid, lambda: Launch(child))
            has_printed_all = session.latest().ended == "stopped"
        finally:
            see_to_its_end(child, has_printed_all or bool(interrupts))
    else:
        selection = select(pid or "")
        session = report_on(selection.processes[0].pid, lambda: selection)
    if session.failure:
        raise session.failure


def _layout(given: dict[str, Any]) -> Layout:
    older = given["older"]
    if given["combined_only"] and (older or given["show_allocs"]):
        raise click.UsageError("--combined-only reads no blocks, so it takes neither -o nor -a.")
    if older is None:
        older = 0 if given["combined_only"] else _DEFAULT_AGE_MS
    return Layout(given["top"], given["sort"], older / 1000, given["show_allocs"])
