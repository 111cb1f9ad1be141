"""A ClassAd for each process, for an HTCondor cron job to merge into its daemon's own."""

from __future__ import annotations

import math
import re
from pathlib import Path

from tracer.model import Job, Snapshot
from tracer.standing import Standing
from tracer.text import file_word, printable
from tracer.views.conclusions import suspects
from tracer.views.exports.common import (
    as_lines,
    descriptor_rate,
    is_attached,
    label_of,
    leak_rates,
    owner_label,
)
from tracer.views.exports.standings import board_of
from tracer.views.figures import HOUR
from tracer.views.names import call_chain

# An ad must stay small. Callers are added up to this width, and one long name is cut at twice it.
_CHAIN_WIDTH = 200


def render(snapshot: Snapshot) -> bytes:
    """Of the main process."""
    board = board_of(snapshot)
    return ad_of(board.standings[0], board.is_running)


def path_beside(first: Path, standing: Standing) -> Path:
    """Beside leaktop.ad, the schedd has leaktop-schedd.ad, and a second one leaktop-schedd.4242.ad."""
    name = file_word(standing.name.removeprefix("condor_"))
    pid = "" if standing.is_first_of_name else f".{standing.pid}"
    return first.with_name(f"{first.stem}-{name}{pid}{first.suffix}")


def ad_of(standing: Standing, is_running: bool) -> bytes:
    """Every attribute every time: a daemon keeps the last value of one that is left out."""
    result, job, rates = standing.result, standing.job or Job(None, None, None), leak_rates(standing)
    found = suspects(result) if result else []
    function, module = label_of(found[0]) if found else (None, None)
    soonest = next(iter(standing.forecasts), None)
    attributes = {
        "Process": standing.name,
        "Pid": standing.pid,
        "Attached": is_attached(standing, is_running),
        "Running": is_running,
        "State": standing.state,
        "Updated": int(standing.updated),
        "Seconds": int(result.seconds) if result else None,
        "ResultTime": int(standing.updated - standing.result_age) if result else None,
        "JobId": job.id,
        "Slot": job.slot,
        "JobOwner": job.owner,
        "Verdict": standing.verdict,
        "Findings": len(found) if result else None,
        "BytesPerHour": _hourly(sum(rates.values())) if rates else None,
        "LostBytesPerHour": _hourly(rates.get("lost")),
        "DescriptorsPerHour": _hourly(descriptor_rate(found)) if rates else None,
        "GrowthBytesPerHour": _hourly(standing.growth_rate),
        "TopFunction": function,
        "TopModule": module,
        "TopStack": call_chain(found[0].frames, _CHAIN_WIDTH)[: 2 * _CHAIN_WIDTH] if found else None,
        "TopOwner": owner_label(found[0].owner) if found and found[0].owner else None,
        "Limit": soonest.limit if soonest else None,
        "LimitTime": int(standing.updated + soonest.seconds) if soonest else None,
        "ResidentBytes": standing.memory.resident_bytes if standing.memory else None,
        "SmallestBytesPerHour": _hourly(result.smallest_leak or None) if result else None,
        "BlindSpots": len(result.blind_spots) if result else None,
    }
    return as_lines([f"Leaktop{name} = {_literal(value)}" for name, value in attributes.items()])


def _hourly(rate: float | None) -> int | None:
    return round(rate * HOUR) if rate is not None and math.isfinite(rate) else None


def _literal(value: object) -> str:
    if isinstance(value, str):
        # Old and new ClassAds escape these two differently, and HTCondor reads both kinds.
        return '"' + re.sub(r'["\\]', "?", printable(value)) + '"'
    return "undefined" if value is None else str(value).lower()
