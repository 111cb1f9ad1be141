"""The lines of a suppression file, as people save it."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import NamedTuple

from tracer.errors import LeaktopError
from tracer.text import format_bytes

# Rules for 10,000 C++ stacks take about 15 MB and 200,000 lines. valgrind's own default file has 50 kB.
MOST_BYTES = 64_000_000
MOST_LINES = 1_000_000
LONGEST_LINE = 16_000  # characters. Few C++ names pass 2,000, and a longer one can end in `*`.
_QUOTED = 60  # characters of a bad line, so that the message fits a terminal's width or two

# In order of preference. Rules are no prose, so a detector that goes by language misreads even plain ASCII.
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252", "latin_1"]
_COMMENT = re.compile(r"(?:^|\s)#.*")  # a # with no space before it is part of a name, as in {lambda()#1}


class BadSuppressions(LeaktopError):
    remedy = "Give a LeakSanitizer file (lines of leak:PATTERN) or a valgrind file ({ ... } blocks)."


class Line(NamedTuple):
    path: Path
    number: int
    text: str

    def mistake(self, problem: str, remedy: str) -> BadSuppressions:
        shown = self.text if len(self.text) <= _QUOTED else self.text[:_QUOTED] + "..."
        return BadSuppressions(f'{self.path}, line {self.number}: {problem}: "{shown}"', remedy)


def _too_large(path: Path, limit: str) -> BadSuppressions:
    return BadSuppressions(
        f"{path} has more than {limit} of suppressions", "Keep only the rules that you need."
    )


def _read_text(path: Path) -> str:
    import charset_normalizer

    try:
        with path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise BadSuppressions(f"cannot read suppressions from {path}: {error.strerror}") from None
    if len(raw) > MOST_BYTES:
        raise _too_large(path, format_bytes(MOST_BYTES))
    readings = charset_normalizer.from_bytes(raw, cp_isolation=_ENCODINGS, threshold=math.inf)
    decoded = min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding), default=None)
    if decoded is None or "\0" in str(decoded):
        raise BadSuppressions(f"{path} is not a text file of suppressions")
    return str(decoded).replace("\ufeff", "")  # files that were joined with cat have byte-order marks inside


def read_lines(path: Path) -> list[Line]:
    """Those that say something, without comments or the space around them."""
    whole = _read_text(path).replace("\r\n", "\n").replace("\r", "\n")
    if whole.count("\n") > MOST_LINES:
        raise _too_large(path, f"{MOST_LINES:,} lines")
    lines = []
    for number, text in enumerate(whole.split("\n"), 1):
        if len(text) > LONGEST_LINE:
            problem = f"longer than {LONGEST_LINE:,} characters"
            raise Line(path, number, text).mistake(problem, "Shorten the pattern with *.")
        if text := (_COMMENT.sub("", text) if "#" in text else text).strip():
            lines.append(Line(path, number, text))
    return lines
