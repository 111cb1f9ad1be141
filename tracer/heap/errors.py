"""The one way in which a scan gives up."""

from __future__ import annotations

from tracer.blind_spots import BlindSpot
from tracer.errors import LeaktopError


class HeapUnreadable(LeaktopError):
    """The scan catches it, and reports the blind spot in place of a result."""

    def __init__(self, spot: BlindSpot) -> None:
        super().__init__(spot.sentence, spot.remedy)
        self.spot = spot

    @property
    def reason(self) -> str:
        """The clause that says why."""
        return self.spot.sentence.partition(": ")[2].rstrip(".")
