"""The values of --since and --until: an offset into the run, or a date."""

from __future__ import annotations

import re
import warnings
from datetime import datetime

import click

from tracer.cli.values import read_seconds

# No run lasts the 31 years that this is as an offset, so from here on a number is Unix time, as in the JSON.
_FIRST_UNIX_TIME = 1e9
# 20261226, alone or with a time of day as in the names of the files that the live view saves.
_COMPACT_DATE = re.compile(r"(20\d{6})(?:[-_ T]?(\d{4}|\d{6}))?")
_EXAMPLES = "try 2h, -30m or '2030-01-31 14:00'"


class _Unclear(ValueError):
    """The text is a date, but could mean two."""


def _read_date(text: str) -> datetime:
    from dateutil import parser

    if re.search(r"(?i)(UTC|GMT)\s*[-+]\d", text):
        raise _Unclear("east and west are written both ways after UTC; give the offset alone, as in +02:00")
    with warnings.catch_warnings():
        warnings.simplefilter("error", parser.UnknownTimezoneWarning)
        try:
            moment = parser.parse(text)
        except parser.UnknownTimezoneWarning:
            raise _Unclear("its time zone is not known here; give an offset, as in +02:00") from None
    # The parser takes what the text lacks from a default, and so finds a date in nearly anything.
    one, other = (parser.parse(text, default=datetime(2000, n, n)) for n in (1, 3))
    has_month, has_day = one.month == other.month, one.day == other.day
    if has_month != has_day or not (has_day or ":" in text):
        raise ValueError(text)
    if not re.match(r"\d{4}", text) and parser.parse(text, dayfirst=True) != moment:
        raise _Unclear("the day and the month could be either way round; write it as 2030-01-31")
    moment.timestamp()  # fails for a year that the system cannot convert
    return moment


def read_moment(text: str) -> datetime | float:
    """Seconds count from the attach or, if negative, from the end. A time of day alone is today's."""
    if compact := _COMPACT_DATE.fullmatch(text):
        return _read_date("T".join(filter(None, compact.groups())))
    seconds = read_seconds(text.removeprefix("@"))
    if seconds is None:
        return _read_date(text)
    return datetime.fromtimestamp(seconds) if seconds >= _FIRST_UNIX_TIME else seconds


class _Moment(click.ParamType):  # type: ignore[type-arg]  # generic only in newer click
    name = "time"

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> datetime | float:
        try:
            return read_moment(str(value).strip())
        except _Unclear as reason:
            self.fail(f"{value!r} is ambiguous: {reason}.", param, ctx)
        except (ValueError, OverflowError, OSError):
            self.fail(f"{value!r} is not a time; {_EXAMPLES}.", param, ctx)


MOMENT = _Moment()
