"""The lines of a suppression file, as people save it."""

from __future__ import annotations

import codecs
import re
from pathlib import Path
from typing import NamedTuple

from tracer.errors import LeaktopError
from tracer.model import Frame
from tracer.text import decode, printable

_LARGEST_FILE = 16 << 20
_COMMENT = re.compile(r"(?:^|\s)#.*")  # a # with no space before it is part of a name, as in {lambda()#1}


class BadSuppressions(LeaktopError):
    remedy = "Give a LeakSanitizer file (lines of leak:PATTERN) or a valgrind file ({ ... } blocks)."


class Line(NamedTuple):
    path: Path
    number: int
    text: str

    def mistake(self, problem: str, remedy: str) -> BadSuppressions:
        shown = self.text if len(self.text) <= 60 else self.text[:57] + "..."
        return BadSuppressions(f'{self.path}, line {self.number}: {problem}: "{shown}"', remedy)


def no_rule(lead: Frame | None) -> str:
    """A comment, for a leak that the format could hide only along with much else."""
    where = lead and (lead.function or (lead.module and f"{lead.module}+{lead.offset or 0:#x}"))
    return f"# This format cannot name the leak at {printable(where or 'unknown code')} alone."


def read_lines(path: Path) -> list[Line]:
    """Those that say something, without comments or the space around them."""
    try:
        with path.open("rb") as file:
            raw = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise BadSuppressions(f"cannot read suppressions from {path}: {error.strerror}") from None
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = raw.decode("utf-16", "replace") if is_utf16 else decode(raw)
    if "\0" in text or len(raw) > _LARGEST_FILE:
        raise BadSuppressions(f"{path} is not a text file of suppressions")
    # Files that were joined with cat have a byte-order mark in the middle.
    lines = re.split(r"\r\n|\r|\n", text.replace("\ufeff", ""))
    texts = (_COMMENT.sub("", line).strip() for line in lines)
    return [Line(path, number, text) for number, text in enumerate(texts, 1) if text]
