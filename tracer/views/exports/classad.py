"""A ClassAd, for an HTCondor cron job to merge into its daemon's own."""

from __future__ import annotations

import math
import re

from tracer.analysis.forecast import expected
from tracer.model import Snapshot
from tracer.text import printable
from tracer.views.conclusions import suspects
from tracer.views.exports.common import as_lines, label_of, overall_verdict, owner_label, process_name
from tracer.views.figures import HOUR
from tracer.views.names import call_chain

_CHAIN_WIDTH = 200


def render(snapshot: Snapshot) -> bytes:
    """Every attribute every time: a daemon keeps the last value of one that is left out."""
    found = suspects(snapshot)
    verdict = overall_verdict(snapshot, found)
    function, module = label_of(found[0]) if found else (None, None)

    def hourly(rates: list[float]) -> int | None:
        return round(HOUR * sum(rates)) if verdict != "undecided" else None

    lost = [finding.bytes_per_second for finding in found if finding.verdict == "lost"]
    smallest = snapshot.smallest_leak
    soonest = next(iter(expected(snapshot)), None)
    attributes = {
        "Process": process_name(snapshot),
        "Pid": snapshot.target.pid,
        "Attached": snapshot.ended is None,
        "Updated": int(snapshot.started + snapshot.seconds),
        "Seconds": int(snapshot.seconds),
        "Verdict": verdict,
        "Findings": len(found),
        "BytesPerHour": hourly([finding.bytes_per_second for finding in found]),
        "LostBytesPerHour": hourly(lost) if lost or snapshot.scanned is not None else None,
        "DescriptorsPerHour": hourly([f.blocks_per_second for f in found if f.kind == "fd"]),
        "TopFunction": function,
        "TopModule": module,
        "TopStack": call_chain(found[0].frames, _CHAIN_WIDTH)[: 2 * _CHAIN_WIDTH] if found else None,
        "TopOwner": owner_label(found[0].owner) if found and found[0].owner else None,
        "Limit": soonest.limit if soonest else None,
        "LimitTime": int(snapshot.started + snapshot.seconds + soonest.seconds) if soonest else None,
        "ResidentBytes": snapshot.memory.resident_bytes if snapshot.memory else None,
        "SmallestBytesPerHour": round(smallest * HOUR) if smallest and math.isfinite(smallest) else None,
        "BlindSpots": len(snapshot.blind_spots),
    }
    return as_lines([f"Leaktop{name} = {_literal(value)}" for name, value in attributes.items()])


def _literal(value: object) -> str:
    if isinstance(value, str):
        # Old and new ClassAds escape these two differently, and HTCondor reads both kinds.
        return '"' + re.sub(r'["\\]', "?", printable(value)) + '"'
    return "undefined" if value is None else str(value).lower()
