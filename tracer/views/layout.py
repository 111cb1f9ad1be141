"""Lines and paragraphs of plain text."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable

from tracer.model import Job
from tracer.text import printable

WIDTH = 78  # of sentences: what a mail and a small terminal take
COMMAND_WIDTH = 60  # in a title, so that the pid still follows on the same line


def shortened(text: str, width: int) -> str:
    text = printable(text)
    return text if len(text) <= width else text[: width - 3] + "..."


def short_command(command: str) -> str:
    """Without the program's directory."""
    program, space, arguments = command.partition(" ")
    return program.rpartition("/")[2] + space + arguments


def in_job(job: Job | None) -> str:
    """What follows a pid, such as ", job 123.0 of alice in slot1_2"."""
    return f", {printable(str(job))}" if job else ""


def with_job(command: str, job: Job | None) -> str:
    """For a row. The job comes first, where a long command cannot push it off the screen."""
    return f"[{printable(' '.join(filter(None, job)) or 'job')}] {command}" if job else command


def wrapped(text: str, first: str = "", rest: str = "") -> list[str]:
    """A `command` stays on one line, so that it can be copied."""
    joined = re.sub(r"`leaktop [^`]*`|--duration \d", lambda command: command[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(
        joined,
        WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace("\0", " ") for line in lines]


def paragraphs(*blocks: list[str]) -> str:
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def section(heading: str, lines: Iterable[str]) -> list[str]:
    body = [f"  {line}" for line in lines]
    return [f"{heading}:", *body] if body else []


def bulleted(sentences: Iterable[str]) -> list[str]:
    return [line for sentence in sentences for line in wrapped(printable(sentence), "- ", "  ")]
