"""Completes a TARGET in the shell."""

from __future__ import annotations

import re

import click


def complete_target(_context: click.Context, _parameter: object, typed: str) -> list[str]:
    """Names of running processes, or their pids once a digit is typed."""
    from tracer.target.lookup import other_processes

    running = [process for process in other_processes() if process.resident_bytes]
    words = {str(process.pid) if typed[:1].isdigit() else process.name() for process in running}
    # Any user can name a process, and the shell would put that name on root's command line unquoted.
    return sorted(
        word for word in words if word.startswith(typed) and re.fullmatch(r"\w[\w.+-]*", word, re.ASCII)
    )
