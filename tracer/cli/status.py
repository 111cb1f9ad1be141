"""The exit status of --fail-on-leak."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from tracer.blind_spots import BlindSpot
from tracer.errors import LeaktopError
from tracer.model import Snapshot

FAILED, LEAK_FOUND = 1, 3


def has_leak(snapshot: Snapshot) -> bool:
    """As the headline has it. A finding may have no site."""
    from tracer.views.conclusions import suspects

    return bool(suspects(snapshot))


def exit_on_leak(leak_found: bool, blind_spots: Iterable[BlindSpot]) -> None:
    """Returns only if nothing leaks and nothing could have hidden a leak. A leak wins over a doubt."""
    if leak_found:
        sys.exit(LEAK_FOUND)
    for spot in blind_spots:
        if spot.could_hide_leak:
            raise LeaktopError(f"Whether it leaks is not known ({spot.code}). {spot.sentence}", spot.remedy)
