"""leaktop trim"""

from __future__ import annotations

import threading

import click

from tracer.cli.completion import complete_target
from tracer.cli.options import format_option
from tracer.cli.output import print_json, print_text
from tracer.cli.printing import tell
from tracer.cli.signals import stop_on_signals
from tracer.cli.tracing import require_root
from tracer.cli.values import DURATION
from tracer.errors import LeaktopError
from tracer.target.lookup import select
from tracer.target.process import Identity, Process
from tracer.views.trim import TrimReport, expectation, render_trim, trim_document


def _trim_one(identity: Identity, wait: float, stop: threading.Event) -> TrimReport:
    from tracer.accounting.returnable import estimate_returnable
    from tracer.engine.base import Subject
    from tracer.engine.claim import claim
    from tracer.engine.exports import ExportsCache
    from tracer.engine.gate.trim import require_trimmable, trim
    from tracer.target.modules import Modules

    with Process(identity) as process, claim(process.pid):
        subject = Subject(process, Modules(process), ExportsCache())
        require_trimmable(subject)
        if expected := estimate_returnable(process, subject.modules.loaded):
            tell(expectation(process.pid, *expected))
        done = trim(subject, wait, lambda: not stop.is_set(), tell)
        return TrimReport(process.pid, process.name, expected.size if expected else None, *done)


@click.command("trim", short_help="Make malloc return its free memory to the system.")
@click.argument("target", shell_complete=complete_target)
@click.option("--wait", type=DURATION, default=10.0, help="For the target to allocate. Default 10s.")
@format_option("json")
def command(target: str, wait: float, format_name: str) -> None:
    """Make malloc return its free memory to the system, without a restart.

    The next thread that allocates calls glibc's malloc_trim first. No block is freed. `leaktop mem` says
    beforehand how much would come back.

    \b
    Example:
      sudo leaktop trim condor_schedd
    """
    require_root()
    stop = stop_on_signals()
    reports, failures = [], []
    for identity in select(target).processes:  # a failure with one is no reason to pass over the others
        try:
            reports.append(_trim_one(identity, wait, stop))
        except LeaktopError as error:
            failures.append(error)
        if stop.is_set():
            break
    if reports and format_name == "json":
        print_json(trim_document(reports))
    elif reports:
        print_text(render_trim(reports))
    if failures:
        raise LeaktopError(" ".join(map(str, failures)), failures[0].remedy)
