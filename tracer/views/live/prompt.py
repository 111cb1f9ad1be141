"""A line to type in.

Textual's Input takes letters and editing keys by different routes, so keys that come in a burst, as over a
slow link, change places.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from rich.text import Text

from tracer.views.live import look


@dataclass
class Prompt:
    question: str
    text: str
    answer: Callable[[str], None]
    as_typed: bool = False  # `answer` gets every change, and an empty text on Escape

    def press(self, key: str, typed: str | None) -> bool:
        """Whether it stays open."""
        if key == "backspace":
            self.text = self.text[:-1]
        elif key == "ctrl+w":
            self.text = re.sub(r"\w*\W*$", "", self.text, count=1)
        elif key in ("ctrl+u", "escape"):
            self.text = ""
        elif typed:
            self.text += "".join(filter(str.isprintable, typed))
        if self.as_typed or key == "enter":
            self.answer(self.text)
        return key not in ("enter", "escape")

    def line(self, width: int) -> Text:
        text = look.elide(self.text, max(1, width - len(self.question) - 2))
        return Text.assemble((self.question, "bold"), " ", text, (" ", "reverse"))
