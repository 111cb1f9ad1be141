"""leaktop mem"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from tracer.blind_spots.memory import EXITED_BEFORE_BREAKDOWN
from tracer.cli.completion import complete_target
from tracer.cli.options import Options, format_option, rows_option
from tracer.cli.output import print_json, print_text
from tracer.cli.signals import stop_on_signals
from tracer.cli.tracing import has_live_view, trace
from tracer.cli.values import DURATION
from tracer.errors import NoSuchTarget, TargetGone
from tracer.footprint import MemoryReport
from tracer.pace import Pace
from tracer.target.lookup import Selection, select
from tracer.target.process import Identity, Process
from tracer.text import format_duration

if TYPE_CHECKING:
    from tracer.accounting.watch import Watch
    from tracer.views.choice import Choice, Menu

# Enough for a verdict, and enough for churn not to show where sampling is cheap.
_FEWEST_SAMPLES, _WANTED_SAMPLES = 12, 48
_SHARE_OF_A_CORE = 0.05  # someone is waiting, but a tree may have thousands of processes
_MEASURING_SECONDS = 0.5  # for each refresh of the live list, so that it keeps answering


def _watch_for(watch: Watch, duration: float | None, stop: threading.Event) -> MemoryReport:
    """Samples evenly for so long, and less often where that is dear. The last moment is always sampled."""
    ended = None
    if duration:
        click.echo(f"watching for {format_duration(duration)}; Ctrl-C ends it sooner", err=True)
        end, widest = time.monotonic() + duration, duration / _FEWEST_SAMPLES
        step = min(1, duration / _WANTED_SAMPLES)
        pace = Pace(_SHARE_OF_A_CORE, longest=widest - step)
        while not ended and (left := end - time.monotonic()) > 0:
            if stop.wait(min(left, step)):
                ended = "interrupted"
            if pace.due or ended or left <= step:
                with pace.working():
                    ended = ended if watch.sample() else "the target exited"
        stop.clear()
    watch.measure(stop=stop.is_set)
    return watch.report()._replace(ended=ended)


def _in_detail(target: str, duration: float | None, swap_in: bool) -> MemoryReport:
    """The processes that TARGET stands for, each with where its memory is."""
    from tracer.accounting.breakdown import break_down
    from tracer.accounting.returnable import estimate_returnable
    from tracer.accounting.watch import Watch
    from tracer.target.modules import Modules
    from tracer.target.table import reread

    with contextlib.ExitStack() as stack:
        main, *workers = select(target).processes
        opened = {main.pid: stack.enter_context(Process(main))}
        for worker in workers:
            with contextlib.suppress(NoSuchTarget, TargetGone):
                opened[worker.pid] = stack.enter_context(Process(worker))
        entries = list(filter(None, (reread(process.identity) for process in opened.values())))
        stop = stop_on_signals()
        report = _watch_for(Watch(lambda: [e for e in entries if opened[e.pid].alive()]), duration, stop)
        if not report.processes:
            raise opened[main.pid].gone()
        footprints, spots = [], list(report.blind_spots)
        for footprint in report.processes:
            try:
                detailed, own = break_down(
                    opened[footprint.pid], footprint, swap_in, lambda: not stop.is_set()
                )
                process = opened[footprint.pid]
                if detailed.heap_free_bytes and (
                    found := estimate_returnable(process, Modules(process).loaded)
                ):
                    detailed = detailed._replace(trimmable_bytes=found.size)
            except TargetGone:
                detailed, own = footprint, (EXITED_BEFORE_BREAKDOWN(),)
            footprints.append(detailed)
            spots += [spot.in_process(footprint.pid) if workers else spot for spot in own]
    return report._replace(processes=tuple(footprints), blind_spots=tuple(spots))


def _watch_tree(target: str) -> Watch:
    from tracer.accounting.watch import Watch
    from tracer.target.tree import Tree, read_counters

    selection = select(target, most=None)
    if not read_counters(selection.processes[0]):
        Process(selection.processes[0]).close()  # says why: it is a kernel thread, or has gone
    return Watch(Tree(selection.processes, selection.unit).members, is_a_tree=True)


def _choose(watch: Watch) -> Choice | None:
    from tracer.views.live.picker import pick
    from tracer.views.mem_tree import tree_menu

    def menus() -> Iterator[Menu]:
        while True:  # a new Watch has its first sample already
            watch.measure(seconds=_MEASURING_SECONDS)
            yield tree_menu(watch.report())
            watch.sample()

    return pick(menus().__next__, interval=1, tree=True)


@click.command("mem", short_help="Show where the memory is, or which process of a tree grows.")
@click.argument("target", shell_complete=complete_target)
@click.option("--tree", is_flag=True, help="Rank TARGET and its descendants. Live, on a terminal.")
@click.option("-d", "--duration", type=DURATION, help="Watch for growth for this long: 90s, 15m, 12h, 7d.")
@format_option("json")
@click.option("-b", "--batch", is_flag=True, help="No live view, as without a terminal.")
@rows_option(12, "Processes in the table")
@click.option("--swap-in", is_flag=True, help="Read the heap even if that brings it back from swap.")
def command(
    target: str, tree: bool, duration: float | None, format_name: str, batch: bool, rows: int, swap_in: bool
) -> None:
    """Show where a process's memory is, or which process of a tree grows.

    Nothing is traced, and nothing is stopped.

    \b
    Example:
      sudo leaktop mem condor_schedd
      sudo leaktop mem --tree condor_master --duration 5m
    """
    from tracer.views.mem import memory_document, render_process
    from tracer.views.mem_tree import render_tree

    if tree and sys.stderr.isatty():  # thousands of them take seconds
        click.echo("reading the processes", err=True)
    if not tree:
        report = _in_detail(target, duration, swap_in)
    elif duration or not has_live_view(Options(batch=batch, format_name=format_name)):
        report = _watch_for(_watch_tree(target), duration, stop_on_signals())
    elif chosen := _choose(watch := _watch_tree(target)):
        return trace(lambda: Selection((Identity(*chosen.identity),)), Options())
    else:
        watch.measure(stop=stop_on_signals().is_set)
        report = watch.report()
    if format_name == "json":
        return print_json(memory_document(report))
    if tree or len(report.processes) > 1:
        print_text(render_tree(report._replace(blind_spots=report.blind_spots if tree else ()), rows))
    if not tree:  # of several, the one that is ranked first
        print_text("\n" * (len(report.processes) > 1) + render_process(report))
    return None
