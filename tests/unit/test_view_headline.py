"""The first two sentences of a summary: what grows, and when that ends badly."""

import pytest

from tests import sample_run as run
from tracer.model import Evidence, Finding, Forecast, Growth, Heap, Loss, Owner, Share, Snapshot, Target
from tracer.views.conclusions import forecasts, headline

LEAK = Finding((), (), "heap", "lost", 10_000, 300, 320, 0, 10)
UNEXPLAINED = Finding((), (), "mmap", "growing", 10**7, 0, 1e6, 0, 0)
MEASURED = Growth(0, 0, (), bytes_per_second=1e6, verdict="growing")


def snapshot(**fields):
    return Snapshot(Target(1, "daemon"), "gate", 0.0, 60.0, [run.TABLE], smallest_leak=0.0)._replace(**fields)


def test_it_starts_from_the_measured_growth_and_names_the_largest_part_first():
    growth = MEASURED._replace(account=(Share("unexplained", 999_680), Share("findings", 320)))
    assert headline(snapshot(growth=growth), [UNEXPLAINED, LEAK]) == (
        "Memory grows at +3.6 GB/h: unexplained (+3.6 GB/h); 1 leak (+1.2 MB/h)."
    )


def test_growth_of_free_space_is_said_though_it_is_no_finding():
    growth = MEASURED._replace(account=(Share("free space", 990_000), Share("unexplained", 10_000)))
    assert headline(snapshot(growth=growth), []) == (
        "No leak or hoard is found so far, but memory grows at +3.6 GB/h: free space (+3.6 GB/h)."
    )


def test_findings_that_exceed_the_measured_growth_still_add_up_to_it():
    growth = MEASURED._replace(account=(Share("findings", 3e6), Share("not resident", -2e6)))
    assert headline(snapshot(growth=growth), [LEAK._replace(bytes_per_second=3e6)]) == (
        "Memory grows at +3.6 GB/h: 1 leak (+10.8 GB/h); less 7.2 GB/h that is untouched or was free space."
    )


RISEN = Evidence("scans", 5e6, 30, 2, 0, 1.0)


@pytest.mark.parametrize(
    "fields",
    [
        {"heap": Heap(50, 0, 0, losses=(Loss(None, 200, 9, evidence=RISEN._replace(gain=400)),), scans=3)},
        {"heap": Heap(50, 0, 0, (Owner(("pool",), 10**7, 9, evidence=RISEN),), scans=3)},
        {"sites": [run.site(1, "keep", verdict="undecided")._replace(live_bytes=10**7), run.TABLE]},
    ],
    ids=["losses", "an owner", "a site"],
)
def test_it_never_says_no_growth_while_losses_rise_or_something_large_is_undecided(fields):
    assert headline(snapshot(), []).startswith("No growth found")
    assert headline(snapshot(**fields), []).startswith("No verdict yet")


def test_the_forecast_names_the_limit_that_comes_first_and_nothing_far_off():
    soon, late = Forecast("address space", 52 * 10**6, 1e6), Forecast("host", 10**12, 1e6)
    assert forecasts(snapshot(forecasts=(soon, late)), [LEAK]) == [
        "At this rate its limit on address space (ulimit -v) is reached in about 52 s (52.0 MB left)."
    ]
    assert forecasts(snapshot(forecasts=(late,)), [LEAK]) == []
    assert forecasts(snapshot(forecasts=(late,), seconds=3600), [LEAK]) != []
