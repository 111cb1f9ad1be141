"""Durations, sizes and dates, as people type them and as leaktop prints them."""

from datetime import date, datetime, time, timezone

import click
import pytest

from tracer.cli.moments import MOMENT
from tracer.cli.values import DURATION, SIZE
from tracer.text import format_bytes, format_duration

LOCAL = datetime(2026, 12, 26, 21, 24, 11)
UTC = LOCAL.replace(tzinfo=timezone.utc)


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (DURATION, "90", 90),
        (DURATION, ".5", 0.5),
        (DURATION, "15M", 900),
        (DURATION, "1h30m", 5400),
        (DURATION, "5min", 300),
        (DURATION, " 1 hour, 5 minutes ", 3900),
        (DURATION, "2w", 14 * 86400),
        *((DURATION, format_duration(seconds), seconds) for seconds in (45, 600, 7200, 86400 * 1500)),
        (SIZE, "2G", 2 << 30),
        (SIZE, "2Gi", 2 << 30),
        (SIZE, "2 GiB", 2 << 30),
        (SIZE, "2GB", 2e9),
        (SIZE, format_bytes(1_500_000), 1_500_000),
        (MOMENT, "2h", 7200),
        (MOMENT, "-1h30m", -5400),
        (MOMENT, "0", 0),
        (MOMENT, "10000000", 10_000_000),
        (MOMENT, "20261226", datetime(2026, 12, 26)),
        (MOMENT, "20261226-212411", LOCAL),
        (MOMENT, "2026-01-02", datetime(2026, 1, 2)),
        (MOMENT, "26.12.2026 21:24:11", LOCAL),
        (MOMENT, "12/26/26 21:24:11", LOCAL),  # as in HTCondor's logs
        (MOMENT, "2026-12-26 21:24:11 UTC", UTC),
        (MOMENT, "2026-12-26T21:24:11.000Z", UTC),
        (MOMENT, "2026-12-26 23:24:11+02:00", UTC),
        (MOMENT, "Sat Dec 26 21:24:11 UTC 2026", UTC),
        (MOMENT, str(LOCAL.timestamp()), LOCAL),
    ],
)
def test_a_value_is_read(kind, text, value):
    assert kind.convert(text, None, None) == value


def test_a_time_of_day_is_todays():
    before, moment, after = date.today(), MOMENT.convert("14:00", None, None), date.today()
    assert moment.time() == time(14) and before <= moment.date() <= after


@pytest.mark.parametrize(
    ("kind", "text", "reason"),
    [
        *((DURATION, text, "not a positive") for text in ("", "0", "-1", "nan", "1,5h", "1:30", "9" * 400)),
        (SIZE, "2X", "not a positive"),
        *((MOMENT, text, "not a time") for text in ("", "soon", "1h30", "May", "20261340", "0000-01-01")),
        (MOMENT, "01/02/2026", "either way round"),
        (MOMENT, "2026-12-26 21:24 XYZT", "time zone"),
        (MOMENT, "2026-12-26 21:24 UTC+2", "offset alone"),
    ],
)
def test_a_value_that_is_wrong_or_unclear_is_refused(kind, text, reason):
    with pytest.raises(click.BadParameter, match=reason):
        kind.convert(text, None, None)
