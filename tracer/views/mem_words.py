"""Layout that the views of `scan` and `mem` share."""

from __future__ import annotations

import re
import textwrap

from tracer.footprint import MemoryReport
from tracer.text import printable


def shortened(text: str, width: int) -> str:
    text = printable(text)
    return text if len(text) <= width else text[: width - 3] + "..."


def short_command(command: str) -> str:
    """Without the program's directory."""
    program, space, arguments = command.partition(" ")
    return program.rpartition("/")[2] + space + arguments


def wrapped(text: str) -> list[str]:
    """A `command` stays on one line, so that it can be copied."""
    joined = re.sub(r"`leaktop [^`]*`|--duration \d", lambda command: command[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(joined, 78, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]


def paragraphs(*blocks: list[str]) -> str:
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def closing(report: MemoryReport) -> list[str]:
    notes = [f"Ended early: {report.ended}."] if report.ended else []
    notes += [f"Blind spot: {printable(spot)}" for spot in report.blind_spots]
    return [line for note in notes for line in wrapped(note)]
