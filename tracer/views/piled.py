"""What has piled up already, and where the measured growth goes, in words that every view shares."""

from __future__ import annotations

from tracer.model import Snapshot
from tracer.text import format_bytes, format_duration
from tracer.views.figures import format_rate

_NOTABLE_SHARE = 0.01  # of the process. Nearly every program has lost a few blocks as it started.
# Every heap has some free space. It is worth a sentence at this share of the process, and this size.
_MUCH_FREE_SHARE, _MUCH_FREE_BYTES = 1 / 3, 16 << 20
_AGREEMENT = 2  # a daemon's load easily differs by this factor from its average
_ACCOUNT_ROWS = {
    "findings": "the findings",
    "hidden": "suppressed or filtered out",
    "allocator overhead": "the allocator's headers and padding",
    "free space": "free space that the allocator keeps",
    "not resident": "allocated, but untouched or taken from free space",
}


def piled_up(snapshot: Snapshot) -> list[str]:
    """Why the process is as large as it is."""
    return [*_lost_and_hoarded(snapshot), *_kept_free(snapshot)]


def _kept_free(snapshot: Snapshot) -> list[str]:
    """Free space that was given back stays free in the heap, so the resident size bounds what counts."""
    heap, memory = snapshot.heap, snapshot.memory
    if not heap or not heap.free_bytes or not memory:
        return []
    kept = min(heap.free_bytes, memory.anonymous_bytes - heap.live_bytes - (heap.overhead_bytes or 0))
    if kept < max(_MUCH_FREE_SHARE * memory.resident_bytes, _MUCH_FREE_BYTES):
        return []
    return [
        f"Up to {format_bytes(kept)} of its resident memory is free space that malloc keeps, and no leak: "
        f"`leaktop mem {snapshot.target.pid}` says how much can be returned."
    ]


def _lost_and_hoarded(snapshot: Snapshot) -> list[str]:
    """A scan sees blocks of every age, so it can tell how much of the process a leak has become."""
    heap, memory = snapshot.heap, snapshot.memory
    if not heap:
        return []
    # An owner that is hidden by a suppression still holds its memory, but is not the user's concern.
    growing = [each for each in snapshot.findings if each.verdict == "growing" and each.owner]
    hoarded = sum(finding.piled_bytes or 0 for finding in growing)
    filled = heap.live_bytes - sum(owner.spare_bytes for owner in heap.owners)
    whole = max(memory.resident_bytes + memory.swap_bytes if memory else 0, filled)
    if heap.lost_bytes + hoarded <= _NOTABLE_SHARE * whole:
        return []
    is_certain = not any(loss.probable_blocks for loss in heap.losses)
    parts = []
    if heap.lost_bytes > _NOTABLE_SHARE * (heap.lost_bytes + hoarded):
        parts.append(f"{format_bytes(heap.lost_bytes)} is {'lost' if is_certain else 'lost or probably so'}")
    if hoarded:
        parts.append(f"{format_bytes(hoarded)} is held by what keeps growing")
    sentences = [f"Of its {format_bytes(whole)}, {' and '.join(parts)}."]
    if snapshot.growth and (age := snapshot.growth.process_seconds):
        lost = [each for each in snapshot.findings if each.verdict == "lost"]
        rate = sum(each.bytes_per_second for each in (*lost, *growing) if each.piled_bytes or each in lost)
        if any(rule.sites for rule in snapshot.suppressed) or "hidden" in dict(snapshot.growth.account):
            sentences.append(f"It has run for {format_duration(age)}.")  # some of today's rate is hidden
        else:
            sentences.append(_against_age(heap.lost_bytes + hoarded, rate, age))
    return sentences


def _against_age(piled: int, rate: float, age: float) -> str:
    start = f"It has run for {format_duration(age)}"
    if rate <= 0:
        return f"{start}, and was not seen to add to that now."
    needed = piled / rate
    if needed > _AGREEMENT * age:
        return f"{start}. Today's rate would need {format_duration(needed)} for that, so most came faster."
    if needed < age / _AGREEMENT:
        return (
            f"{start}. Today's rate needs only {format_duration(needed)} for that, so it was slower before."
        )
    return f"{start}, and today's rate explains that part."


def account(snapshot: Snapshot) -> tuple[str, list[str]]:
    """A heading, and rows that add up to it. None while the findings say all that there is to say."""
    growth = snapshot.growth
    if (
        not growth
        or growth.bytes_per_second is None
        or growth.verdict != "growing"
        or len(growth.account) < 2
    ):
        return "", []
    rows = [f"{format_rate(rate):>12}  {_ACCOUNT_ROWS.get(what, what)}" for what, rate in growth.account]
    return f"Measured growth, {format_rate(growth.bytes_per_second)}", rows
