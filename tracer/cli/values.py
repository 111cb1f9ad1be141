"""Option values that several commands take."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from functools import partial

import click

_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}\b)")  # leaktop prints these
_SIZE_UNITS: dict[str, float] = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}


def read_seconds(text: str) -> float | None:
    import pytimeparse2  # type: ignore[import-untyped]

    if ":" in text:  # 1:30 could be minutes or hours
        return None
    seconds = pytimeparse2.parse(_THOUSANDS_COMMA.sub("", text))
    return float(seconds) if isinstance(seconds, (int, float)) else None


def _read_amount(units: Mapping[str, float], text: str) -> float | None:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([a-z%]*)", text.lower())
    return float(match[1]) * units[match[2]] if match and match[2] in units else None


class _Quantity(click.ParamType):  # type: ignore[type-arg]  # generic only in newer click
    def __init__(self, name: str, read: Callable[[str], float | None], examples: str) -> None:
        self.name = name
        self._read = read
        self._examples = examples

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> float:
        amount = self._read(str(value).strip()) or 0
        if not 0 < amount < math.inf:
            self.fail(f"{value!r} is not a positive {self.name}; try {self._examples}.", param, ctx)
        return amount


DURATION = _Quantity("duration", read_seconds, "90s, 15min, 1h30m or 7d")
PERCENT = _Quantity("percentage", partial(_read_amount, {"": 1, "%": 1}), "2 or 0.5")
SIZE = _Quantity("size", partial(_read_amount, _SIZE_UNITS), "500M, 2Gi or 2GB")
