"""leaktop watch"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tracer.cli.completion import complete_target
from tracer.cli.options import collector_options, format_option
from tracer.cli.output import check_recording, print_json, print_text
from tracer.cli.printing import tell
from tracer.cli.signals import stop_on_signals
from tracer.cli.values import DURATION, SIZE
from tracer.errors import NotPermitted
from tracer.text import format_bytes

if TYPE_CHECKING:
    from tracer.standing import Board

_SMALLEST_FOLDER = 10e6  # the recording of a large daemon takes a few MB


@click.command("watch", short_help="Watch for weeks, and investigate what grows.")
@click.argument("targets", metavar="[TARGET]...", nargs=-1, shell_complete=complete_target)
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(readable=False, path_type=Path),
    metavar="FOLDER",
    help="Keep a recording and a summary of each investigation here.",
)
@click.option("--tree", is_flag=True, help="Watch the targets' descendants too.")
@click.option(
    "--patience", type=DURATION, default="30m", help="How long a process must have grown. Default 30m."
)
@click.option("--jobs", is_flag=True, help="Stop and trace users' jobs too. Otherwise they are only watched.")
@click.option("--trim", is_flag=True, help="Make malloc return its free memory, where that is much.")
@click.option(
    "--max-size", type=SIZE, default="500MB", help="Of the folder; the oldest go first. Default 500MB."
)
@click.option("--notify", metavar="COMMAND", help="Run this for each alert, with the summary as its input.")
@click.option("-d", "--duration", type=DURATION, help="Stop after this long: 90s, 15m, 12h, 7d.")
@format_option("json")
@collector_options
def command(
    targets: tuple[str, ...],
    output: Path,
    tree: bool,
    patience: float,
    jobs: bool,
    trim: bool,
    max_size: float,
    notify: str | None,
    duration: float | None,
    format_name: str,
    textfile: Path | None,
    listen: str | None,
    classad: Path | None,
) -> None:
    """Watch for weeks, and investigate what grows. With no TARGET, watch HTCondor's daemons and jobs.

    It only reads /proc until a process has grown for longer than --patience, or nears a limit. That one is
    scanned, traced if that adds a stack, and left again. A name is followed across restarts.

    \b
    Example:
      sudo leaktop watch -o /var/lib/leaktop/watch --listen 9477
      sudo leaktop watch nginx postgres --tree --patience 2h -o leaks
    """
    from tracer.views.exports.collectors import Collectors
    from tracer.watching.folder import Folder
    from tracer.watching.notices import Notices
    from tracer.watching.outcome import outcome_document, render_outcome
    from tracer.watching.roster import Roster
    from tracer.watching.service import Plan, Service

    if max_size < _SMALLEST_FOLDER:
        least = format_bytes(_SMALLEST_FOLDER)
        raise click.UsageError(
            f"--max-size {format_bytes(max_size)} has no room for a recording; give {least} or more."
        )
    if os.geteuid() != 0:
        raise NotPermitted("Investigating a process needs root.")
    stop, folder = stop_on_signals(), Folder(output)
    check_recording(None, format_name, [], {"--textfile": textfile, "--classad": classad})
    roster = Roster(targets, tree, jobs, tell)
    with contextlib.ExitStack() as stack:
        stack.enter_context(folder.claimed())
        collectors = stack.enter_context(contextlib.closing(Collectors(textfile, listen, classad)))
        if listen:
            tell(f"serving metrics at {collectors.url}")

        def publish(board: Board) -> None:
            known = collectors.problems
            collectors.offer(lambda: board, at_once=True)
            for problem in collectors.problems - known:
                tell(f"warning: {problem}")

        notices = stack.enter_context(contextlib.closing(Notices(notify, tell)))
        plan = Plan(patience, max_size, trim, duration)
        service = Service(roster, folder, plan, notices, publish if textfile or listen or classad else None)
        service.run(stop)
    cases = [case for case in folder.cases() if case.boot == service.boot and case.began >= service.began]
    if format_name == "json":
        print_json(outcome_document(service.census, cases, folder))
    else:
        print_text(render_outcome(service.census, cases, folder))
