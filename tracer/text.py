"""Makes text and figures fit to print."""

from __future__ import annotations

import re

_LONGEST_FILE_WORD = 64


def printable(text: str) -> str:
    """Spell out control characters, so that text from a target cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def file_word(text: str) -> str:
    """A target's name, made fit for part of a file's name: no dot, slash or dash, and nothing for a shell."""
    return re.sub(r"[^A-Za-z0-9_]", "_", text)[:_LONGEST_FILE_WORD] or "_"


def decode(raw: bytes) -> str:
    """Text from a target's bytes. Holds no surrogates, so it can be stored and encoded anywhere."""
    return raw.decode("utf-8", "backslashreplace")


def format_bytes(count: float) -> str:
    """In three digits at most. The bounds are where rounding would give a fourth."""
    unit, *larger = "B", "kB", "MB", "GB", "TB"
    while larger and abs(count) >= 999.5:
        count, unit = count / 1000, larger.pop(0)
    return f"{count:.0f} {unit}" if unit == "B" or abs(count) >= 99.95 else f"{count:.1f} {unit}"


def format_duration(seconds: float) -> str:
    """In the largest unit of which there are at least two, since "1 h" would hide too much."""
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s"
