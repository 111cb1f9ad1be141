"""Tells a mistyped command from a TARGET: `leaktop WORD` means `leaktop top WORD`, whatever the word."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import get_close_matches

import click

from tracer.errors import LeaktopError, NoSuchTarget
from tracer.text import printable

_LEAST_LIKENESS = 0.75  # one wrong letter in four, or one missing from three


def _likely_meant(word: str, known: Sequence[str]) -> str | None:
    if word.startswith("-"):  # `leaktop --scan 4242` is top with an option, and no slip for `scan`
        known = [each for each in known if each.startswith("--")]
    swapped = [each for each in known if sorted(each) == sorted(word.lower())]
    return next(iter(swapped or get_close_matches(word.lower(), known, 1, _LEAST_LIKENESS)), None)


def _names_a_process(word: str) -> bool:
    from tracer.target.lookup import select

    try:
        select(word)
    except LeaktopError as error:
        return not isinstance(error, NoSuchTarget)
    return True


def refuse_a_mistyped_command(words: Sequence[str], known: Sequence[str]) -> None:
    """Raises if the first word resembles a known one, unless a process is really called so, as `runc` is."""
    meant = _likely_meant(words[0], known)
    if not meant or _names_a_process(words[0]):
        return
    from tracer.cli.top import command as top

    problem, remedy = f"There is no command or process {words[0]!r}.", f"Did you mean `leaktop {meant}`?"
    try:
        top.make_context("top", list(words), help_option_names=[])
    except click.UsageError:
        raise click.UsageError(printable(f"{problem} {remedy}")) from None
    # It may be a script that looks for a daemon which is not running, and that expects status 1.
    raise NoSuchTarget(problem, remedy)
