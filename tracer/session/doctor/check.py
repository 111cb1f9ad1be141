"""The outcome of one thing that the doctor tries."""

from __future__ import annotations

from typing import Literal, NamedTuple

GATE, UPROBE = ("gate",), ("uprobe",)
BOTH = GATE + UPROBE


class Check(NamedTuple):
    subject: str
    state: Literal["ok", "limited", "failed"]
    finding: str
    remedy: str = ""
    rules_out: tuple[str, ...] = ()  # engines
