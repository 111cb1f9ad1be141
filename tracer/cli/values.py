"""Option values that several commands take."""

from __future__ import annotations

import math
import re

import click


class _Quantity(click.ParamType):  # type: ignore[type-arg]  # generic only in newer click
    def __init__(self, name: str, units: dict[str, float], examples: str) -> None:
        self.name = name
        self._units = units
        self._examples = examples

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> float:
        match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([a-z%]*)", str(value).strip().lower())
        amount = float(match[1]) * self._units.get(match[2], 0) if match else 0
        if not 0 < amount < math.inf:
            self.fail(f"{value!r} is not a positive {self.name}; try {self._examples}.", param, ctx)
        return amount


DURATION = _Quantity("duration", {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}, "90s, 15m, 12h or 7d")
PERCENT = _Quantity("percentage", {"": 1, "%": 1}, "2 or 0.5")
SIZE = _Quantity(
    "size",
    {"": 1, "b": 1}
    | {
        prefix + suffix: base**power
        for power, prefix in enumerate("kmgt", 1)
        for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
    },
    "500M, 2G or 2GB",
)
