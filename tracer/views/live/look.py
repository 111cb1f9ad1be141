"""Styles and glyphs. Colour only ever repeats what the text says."""

from __future__ import annotations

import locale
import os
from collections.abc import Iterable, Sequence

from rich.text import Text

from tracer.model import Verdict

VERDICTS: dict[Verdict, str] = {
    "lost": "bold red",
    "growing": "bold magenta",
    "steady": "",
    "undecided": "dim",
}
WARNING = "black on bright_yellow"
LEVELS = " ▁▂▃▄▅▆▇█"
_ASCII = str.maketrans("▁▂▃▄▅▆▇█─│▸▾…±·↑↓←→", "_.,-=+*#-|+-~~|^v<>")


def speaks_unicode() -> bool:
    # Python turns LANG=C into LC_CTYPE=C.UTF-8, which says nothing about the terminal.
    coerced = os.environ.get("LANG") in ("C", "POSIX") and not os.environ.get("LC_ALL")
    if coerced and os.environ.get("LC_CTYPE", "C.UTF-8") == "C.UTF-8":
        return False
    return os.environ.get("LC_ALL") not in ("C", "POSIX") and locale.nl_langinfo(locale.CODESET) == "UTF-8"


def to_ascii(text: str) -> str:
    return text.translate(_ASCII).encode("ascii", "replace").decode()


def chart(values: Sequence[float], height: int) -> list[str]:
    """Bars from zero to the largest value, top line first."""
    top = max(values, default=0) or 1
    eighths = [max(1, round(8 * height * value / top)) if value > 0 else 0 for value in values]
    return [
        "".join(LEVELS[min(8, max(0, bar - 8 * line))] for bar in eighths) for line in reversed(range(height))
    ]


def sparkline(values: Iterable[float]) -> str:
    """Stops short of the cell's top, so that the rows do not merge into one block."""
    values = list(values)
    top = max(values, default=0) or 1
    return "".join(LEVELS[1 + round(5 * max(0, value) / top)] for value in values)


def elide(name: str, width: int) -> str:
    """Cut from the front: the end of a name or a path says most."""
    if len(name) <= width:
        return name
    tail = name[len(name) - max(0, width - 1) :]
    _, colons, whole = tail.partition("::")
    return "…" + (whole if colons and len(whole) > width // 3 else tail.lstrip(":"))


def key_hints(width: int, *hints: tuple[str, str]) -> Text:
    """As many as fit, the first ones first."""
    line = Text()
    for key, meaning in hints:
        if len(line) + len(key) + len(meaning) + 1 <= width:
            line.append(key, "bold").append(f" {meaning}  ")
    return line


def spread(left: Text, right: Text, width: int) -> Text:
    """One line, with `right` at its end. `left` gives way."""
    left = left.copy()
    left.truncate(max(0, width - right.cell_len - 1), overflow="ellipsis", pad=True)
    return Text.assemble(left, " ", right)
