"""leaktop demo"""

from __future__ import annotations

import contextlib
import os
import subprocess
from typing import Any

import click

from tracer.built import built
from tracer.cli.options import Options, own_help, tracing_options, view_options
from tracer.cli.tracing import trace
from tracer.errors import LeaktopError
from tracer.target.lookup import Selection, select


@own_help(
    scan="Scan from time to time and before the final result, as by default, or never.",
    follow=None,  # the daemon has no children
)
@click.command("demo")
@view_options
@tracing_options
def command(**given: Any) -> None:
    """Start a small leaking daemon, and attach to it.

    It loses objects in a library and a FILE at every poll, and hoards a history that it never prunes. Its
    full cache, its one large block and its heavy churn only look like leaks.

    \b
    Example:
      sudo leaktop demo --duration 30s
    """
    with contextlib.ExitStack() as stack:
        reading, writing = os.pipe()

        def start() -> Selection:
            # It exits when its input closes. In its own session, it outlasts a Ctrl-C for the last scan.
            daemon = subprocess.Popen(
                [built("leaktop-demo")], stdin=reading, stdout=subprocess.PIPE, start_new_session=True
            )
            stack.enter_context(daemon)
            stack.callback(os.close, writing)
            if not daemon.stdout or daemon.stdout.readline() != b"ready\n":
                raise LeaktopError("The demo daemon did not start.", "It needs libstdc++.so.6; install that.")
            return select(str(daemon.pid))

        trace(
            start,
            Options(**given)._replace(scan=given["scan"] is not False),
            on_attached=lambda _: os.write(writing, b"start\n"),
        )
